//! Keeping a sandbox's state: pausing, resuming, forking and named snapshots.
//!
//! A sandbox counts as running until its snapshot is stored and its row says paused, and as paused
//! again if a resume fails. So a crash at any step leaves exactly one copy that can be used.

mod collector;
mod fork;
mod in_hand;
mod ledger;
mod named;
mod pause;
mod resume;

use std::time::Duration;

use berth_model::{Sandbox, SnapshotId, State};
use berth_proto::host::SnapshotRequest;
use berth_store::Written;

pub use self::fork::FORK_COUNT;
pub(crate) use self::in_hand::{InHand, RENEW_EVERY};
pub(crate) use self::ledger::LedgerService;
pub use self::named::SnapshotFilter;
pub(crate) use self::pause::FAILED_PAUSE_REST;
pub(crate) use self::resume::Restart;
pub use self::resume::Resume;
use crate::{Error, ErrorKind, Scheduler, fleet, metrics};

const SNAPSHOT_WAIT: Duration = Duration::from_secs(30 * 60);
const SNAPSHOT_KEPT: Duration = Duration::from_secs(40 * 60);

/// What a host is to store, and whether the sandbox then stays frozen.
#[derive(Clone, Copy)]
pub(crate) struct Capture {
    pub memory: bool,
    pub freeze: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Taken {
    pub id: SnapshotId,
    pub bytes_stored: u64,
}

impl Scheduler {
    /// The caller must have something hold the snapshot, and then call `release`.
    pub(crate) async fn take_snapshot(
        &self,
        sandbox: &Sandbox,
        capture: Capture,
    ) -> Result<Taken, Error> {
        if sandbox.state() != State::Running {
            return Err(Error::not_running(sandbox));
        }
        let write = |id| self.store_snapshot(id, sandbox, capture);
        let taking = self.new_snapshot(sandbox.team, SNAPSHOT_KEPT, write);
        metrics::snapshot(sandbox, taking).await
    }

    async fn store_snapshot(
        &self,
        id: SnapshotId,
        sandbox: &Sandbox,
        capture: Capture,
    ) -> Result<Taken, Error> {
        self.store().assign_snapshot(id, sandbox.host).await?;
        let request = SnapshotRequest {
            sandbox: fleet::current(sandbox),
            snapshot: id.to_string(),
            memory: capture.memory,
            freeze: capture.freeze,
        };
        let mut host = self.host_client(sandbox.host).await?;
        let answer = match fleet::within(SNAPSHOT_WAIT, host.snapshot(request)).await {
            Ok(answer) => answer,
            Err(error) => return Err(self.explain(sandbox.team, &sandbox.id, error).await),
        };
        let written = Written {
            root: Some(answer.root.parse().map_err(Error::internal)?),
            has_memory: capture.memory,
            bytes_stored: answer.bytes_stored,
        };
        if !self.store().commit_snapshot(id, written).await? {
            return Err(Error::new(
                ErrorKind::Unavailable,
                "the snapshot took too long; try again",
            ));
        }
        let bytes_stored = answer.bytes_stored;
        Ok(Taken { id, bytes_stored })
    }

    /// The sandbox as it is now, for one who has just taken its turn.
    pub(crate) async fn reload(&self, sandbox: &Sandbox) -> Result<Sandbox, Error> {
        let found = self.store().sandbox(sandbox.team, &sandbox.id).await?;
        found.ok_or_else(|| Error::no_sandbox(sandbox.id.as_str()))
    }
}
