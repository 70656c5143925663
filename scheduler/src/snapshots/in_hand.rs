//! Keeps the snapshots that this replica is writing or using, and that nothing holds yet.
//!
//! Each is kept for a short while, again and again. So what a replica leaves when it dies is soon
//! collected, and stops counting against its team's quota.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use berth_model::{SnapshotId, TeamId};

use crate::{Error, Scheduler, lock};

pub(crate) const RENEW_EVERY: Duration = Duration::from_secs(5);
const KEPT_FOR: Duration = Duration::from_secs(30);

/// When each is given up even if its taker has not released it.
#[derive(Default)]
pub(crate) struct InHand(Mutex<HashMap<SnapshotId, Instant>>);

impl Scheduler {
    /// Has `write` make a new snapshot. If that succeeds, the snapshot lasts until
    /// [`Self::release`] or for `at_most`.
    pub(crate) async fn new_snapshot<T, Writing: Future<Output = Result<T, Error>>>(
        &self,
        team: TeamId,
        at_most: Duration,
        write: impl FnOnce(SnapshotId) -> Writing,
    ) -> Result<T, Error> {
        let id = SnapshotId::random();
        self.store().begin_snapshot(team, id, KEPT_FOR).await?;
        lock(&self.0.in_hand.0).insert(id, Instant::now() + at_most);
        let written = write(id).await;
        if written.is_err() {
            // Releasing it also stops a host that is still writing, at its next pin.
            self.release(team, id).await;
        }
        written
    }

    /// If this fails, the snapshot is only collected later.
    pub(crate) async fn release(&self, team: TeamId, snapshot: SnapshotId) {
        lock(&self.0.in_hand.0).remove(&snapshot);
        if let Err(error) = self.store().release_snapshot(team, snapshot).await {
            tracing::debug!(%snapshot, %error, "cannot release a snapshot");
        }
    }

    pub(crate) async fn renew_snapshots(self) -> Result<(), Error> {
        let ids: Vec<_> = {
            let mut in_hand = lock(&self.0.in_hand.0);
            in_hand.retain(|_, until| *until > Instant::now());
            in_hand.keys().copied().collect()
        };
        if !ids.is_empty() {
            // A dead connection must not use up the time in which another could renew them.
            let renewal = self.store().renew_snapshots(&ids, KEPT_FOR);
            let renewed = tokio::time::timeout(RENEW_EVERY, renewal).await;
            renewed.map_err(Error::internal)??;
        }
        Ok(())
    }
}
