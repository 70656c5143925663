//! A sandbox on this host, as every task but its owner sees it.
//!
//! One task, in `owner`, changes a sandbox. Others send it requests, so a caller that hangs up
//! cannot leave a change half made.

mod fence;
mod logs;
mod metrics;
mod owner;
mod rules;
mod snapshot;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use berth_model::volume::VolumeMount;
use berth_model::{Resources, SandboxId, SnapshotId};
use berth_proto::host::{AuditEvent, EndCause, RunningSandbox, SandboxRef, StartPath};
use bytes::Bytes;
use serde_json::Value;
use tokio::sync::{Mutex, Notify, OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use self::logs::Logs;
use self::metrics::Samples;
pub use self::owner::Owner;
pub use self::rules::Rules;
pub use self::snapshot::SnapshotOrder;
use crate::clock;
use crate::journal::{self, Journal, JournalError};
use crate::machines::Instance;
use crate::records::SandboxRecord;
use crate::relay::Watchers;

const MAX_OPEN_CALLS: usize = 512;
const INBOX_SIZE: usize = 64;
const RULES_WAIT: Duration = Duration::from_secs(10);

/// Why a sandbox is no more.
#[derive(Clone, Debug)]
pub struct Ending {
    pub cause: EndCause,
    pub reason: String,
}

impl Ending {
    pub fn new(cause: EndCause, reason: impl Into<String>) -> Self {
        let reason = reason.into();
        Self { cause, reason }
    }

    pub fn status(&self, sandbox: &SandboxId) -> Status {
        Status::not_found(format!("sandbox {sandbox} has ended: {}", self.reason))
    }
}

#[derive(Clone)]
enum Phase {
    Starting,
    Running(Arc<Instance>, StartPath),
    /// It never ran, so another host may still start it.
    Failed(Status),
    Ended(Ending),
}

/// How far a snapshot has got.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Hold {
    None,
    Saving,
    /// Frozen for a pause, as it stays from here on.
    Storing,
    AwaitingVerdict,
    Thawing,
}

pub enum Change {
    Deadline(i64),
    Rules(Arc<Rules>),
    /// Notes a pause that is about to begin, for whichever host agent has to abandon it.
    Pausing(SnapshotId),
}

pub struct Request {
    change: Change,
    reply: oneshot::Sender<Result<(), Status>>,
}

pub struct Sandbox {
    pub id: SandboxId,
    pub generation: u64,
    pub team: String,
    pub resources: Resources,
    pub volumes: Vec<VolumeMount>,
    pub logs: Logs,
    pub samples: Samples,
    pub watchers: Watchers,
    open_calls: Arc<Semaphore>,
    open_tunnels: Arc<Semaphore>,
    /// Tells open calls to hang up, for a checkpoint.
    pub cut: Notify,
    deadline_unix_ms: watch::Sender<i64>,
    /// An adopted sandbox has none until the control plane has sent them again.
    rules: watch::Sender<Option<Arc<Rules>>>,
    phase: watch::Sender<Phase>,
    hold: watch::Sender<Hold>,
    /// Frozen, until the control plane says that this generation still stands.
    fenced: watch::Sender<bool>,
    audit_grant: Bytes,
    snapshot_turn: Arc<Mutex<()>>,
    inbox: mpsc::Sender<Request>,
    /// Apart from the inbox, so that a kill is never turned away as one request too many.
    killed: CancellationToken,
    eviction: OnceLock<String>,
    journal: Arc<Journal>,
}

impl Sandbox {
    fn new(
        record: &SandboxRecord,
        resources: Resources,
        rules: Option<Rules>,
        journal: Arc<Journal>,
    ) -> (Arc<Self>, mpsc::Receiver<Request>) {
        let (inbox, requests) = mpsc::channel(INBOX_SIZE);
        let sandbox = Self {
            id: record.id.clone(),
            generation: record.generation,
            team: record.team.clone(),
            resources,
            volumes: record.volumes.clone(),
            logs: Logs::default(),
            samples: Samples::default(),
            watchers: Watchers::default(),
            fenced: watch::Sender::new(false),
            audit_grant: record.audit_grant.clone().into(),
            open_calls: Arc::new(Semaphore::new(MAX_OPEN_CALLS)),
            open_tunnels: Arc::new(Semaphore::new(MAX_OPEN_CALLS)),
            deadline_unix_ms: watch::Sender::new(record.deadline_unix_ms),
            rules: watch::Sender::new(rules.map(Arc::new)),
            phase: watch::Sender::new(Phase::Starting),
            hold: watch::Sender::new(Hold::None),
            snapshot_turn: Arc::default(),
            cut: Notify::new(),
            inbox,
            killed: CancellationToken::new(),
            eviction: OnceLock::new(),
            journal,
        };
        (Arc::new(sandbox), requests)
    }

    pub fn reference(&self) -> SandboxRef {
        SandboxRef {
            id: self.id.to_string(),
            generation: self.generation,
        }
    }

    pub fn report(&self) -> RunningSandbox {
        RunningSandbox {
            sandbox: Some(self.reference()),
            deadline_unix_ms: *self.deadline_unix_ms.borrow(),
            rules_version: self.rules().map_or(0, |rules| rules.version),
        }
    }

    pub fn rules(&self) -> Option<Arc<Rules>> {
        self.rules.borrow().clone()
    }

    pub async fn known_rules(&self) -> Result<Arc<Rules>, Status> {
        let mut rules = self.rules.subscribe();
        let _ = timeout(RULES_WAIT, rules.wait_for(Option::is_some)).await;
        let unknown =
            || Status::unavailable("the host is still fetching the sandbox's policy; retry");
        self.rules().ok_or_else(unknown)
    }

    /// Waits out a start, which is itself bounded.
    pub async fn running(&self) -> Result<(Arc<Instance>, StartPath), Status> {
        self.wait_for(|phase| match phase {
            Phase::Starting => None,
            Phase::Running(instance, path) => Some(Ok((instance.clone(), *path))),
            Phase::Failed(status) => Some(Err(status.clone())),
            Phase::Ended(ending) => Some(Err(ending.status(&self.id))),
        })
        .await
    }

    /// Waits until nothing in the sandbox can run, and gives what to tell those who call it.
    pub async fn gone(&self) -> Status {
        self.wait_for(|phase| match phase {
            Phase::Starting | Phase::Running(..) => None,
            Phase::Failed(status) => Some(status.clone()),
            Phase::Ended(ending) => Some(ending.status(&self.id)),
        })
        .await
    }

    /// Anybody can connect to a public port, so those connections cannot take the owner's places.
    pub fn take_place(&self, is_tunnel: bool) -> Result<OwnedSemaphorePermit, Status> {
        let (places, what) = match is_tunnel {
            true => (&self.open_tunnels, "connections to its ports"),
            false => (&self.open_calls, "calls"),
        };
        places.clone().try_acquire_owned().map_err(|_| {
            Status::unavailable(format!(
                "the sandbox already has {MAX_OPEN_CALLS} open {what}"
            ))
        })
    }

    /// As the host measures it.
    pub fn disk_bytes(&self) -> u64 {
        match &*self.phase.borrow() {
            Phase::Running(instance, _) => instance.machine.usage().unwrap_or_default().disk_bytes,
            _ => 0,
        }
    }

    /// Kills it for a reason of the host's own.
    pub fn evict(&self, reason: String) {
        self.eviction.get_or_init(|| reason);
        self.kill();
    }

    pub fn kill(&self) {
        self.killed.cancel();
    }

    pub async fn change(&self, change: Change) -> Result<(), Status> {
        let (reply, outcome) = oneshot::channel();
        let sent = self.inbox.try_send(Request { change, reply });
        if let Err(mpsc::error::TrySendError::Full(_)) = sent {
            return Err(Status::unavailable("the sandbox is busy; retry"));
        }
        match outcome.await {
            Ok(outcome) => outcome,
            Err(_) => Err(self.gone().await),
        }
    }

    /// Adds to the audit trail. If this fails, the action must not be taken.
    pub fn record(
        &self,
        kind: &str,
        actor: &str,
        outcome: &str,
        mut detail: Value,
    ) -> Result<(), JournalError> {
        let rules = self.rules();
        let secrets = rules.as_deref().map(Rules::secret_values);
        journal::clean(&mut detail, &secrets.unwrap_or_default());
        self.logs.note(kind, outcome, &detail);
        self.journal.append(&AuditEvent {
            id: uuid::Uuid::now_v7().to_string(),
            unix_micros: clock::unix_micros(),
            team: self.team.clone(),
            sandbox: self.id.to_string(),
            kind: kind.into(),
            actor: actor.into(),
            outcome: outcome.into(),
            detail_json: detail.to_string(),
            grant: self.audit_grant.clone(),
        })
    }

    async fn wait_for<T>(&self, pick: impl Fn(&Phase) -> Option<T>) -> T {
        let mut phase = self.phase.subscribe();
        loop {
            if let Some(found) = pick(&phase.borrow_and_update()) {
                return found;
            }
            // It cannot fail: `self` holds the sender.
            let _ = phase.changed().await;
        }
    }
}
