//! Watches that a client polls. Each is an open call into the guest, whose events wait here.
//!
//! No event is dropped in silence: a watcher that overflows or breaks hands over what it holds,
//! and then says why it stopped.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use berth_model::SandboxId;
use berth_model::limits::quoted;
use berth_proto::guest::FileEvent;
use berth_proto::guest::frame::Body;
use connectrpc::ConnectError;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::guest::{Answers, GuestError, bytes_held};

const MAX_WATCHERS_PER_SANDBOX: usize = 64;
const MAX_HELD_BYTES: usize = 2 << 20;
/// How long a stopped watcher keeps its last events and its reason for stopping.
const STOPPED_KEPT: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub(super) struct Watchers {
    by_sandbox: Arc<Mutex<HashMap<SandboxId, HashMap<String, Watcher>>>>,
    shutdown: CancellationToken,
}

struct Watcher {
    events: Vec<FileEvent>,
    held_bytes: usize,
    stopped: Option<ConnectError>,
    _collector: DropGuard,
}

impl Watchers {
    pub fn new(shutdown: CancellationToken) -> Self {
        let by_sandbox = Arc::default();
        Self {
            by_sandbox,
            shutdown,
        }
    }

    pub fn add(&self, sandbox: &SandboxId, answers: Answers) -> Result<String, ConnectError> {
        let mut all = self.lock();
        let watchers = all.entry(sandbox.clone()).or_default();
        if watchers.len() >= MAX_WATCHERS_PER_SANDBOX {
            return Err(ConnectError::resource_exhausted(format!(
                "the sandbox has {MAX_WATCHERS_PER_SANDBOX} watchers already; stop one"
            )));
        }
        let id = uuid::Uuid::new_v4().to_string();
        let removed = self.shutdown.child_token();
        let watcher = Watcher {
            events: Vec::new(),
            held_bytes: 0,
            stopped: None,
            _collector: removed.clone().drop_guard(),
        };
        watchers.insert(id.clone(), watcher);
        let collector = self.clone().collect(sandbox.clone(), id.clone(), answers);
        tokio::spawn(removed.run_until_cancelled_owned(collector));
        Ok(id)
    }

    pub fn take_events(
        &self,
        sandbox: &SandboxId,
        id: &str,
    ) -> Result<Vec<FileEvent>, ConnectError> {
        self.with(sandbox, id, |watcher| match &watcher.stopped {
            Some(reason) if watcher.events.is_empty() => Err(reason.clone()),
            _ => {
                watcher.held_bytes = 0;
                Ok(std::mem::take(&mut watcher.events))
            }
        })
    }

    pub fn remove(&self, sandbox: &SandboxId, id: &str) -> Result<(), ConnectError> {
        let mut all = self.lock();
        let watchers = all.get_mut(sandbox).ok_or_else(|| unknown(id))?;
        watchers.remove(id).ok_or_else(|| unknown(id))?;
        if watchers.is_empty() {
            all.remove(sandbox);
        }
        Ok(())
    }

    async fn collect(self, sandbox: SandboxId, id: String, mut answers: Answers) {
        let reason = loop {
            let held = match answers.next().await {
                Ok(Some(body)) => self.with(&sandbox, &id, |watcher| watcher.hold(body)),
                Ok(None) => Err(ConnectError::aborted("the sandbox ended the watch")),
                Err(error) => Err(error.into()),
            };
            if let Err(reason) = held {
                break reason;
            }
        };
        drop(answers);
        let stop = |watcher: &mut Watcher| Ok(watcher.stopped.replace(reason));
        if self.with(&sandbox, &id, stop).is_ok() {
            tokio::time::sleep(STOPPED_KEPT).await;
            self.remove(&sandbox, &id).ok();
        }
    }

    fn with<T>(
        &self,
        sandbox: &SandboxId,
        id: &str,
        action: impl FnOnce(&mut Watcher) -> Result<T, ConnectError>,
    ) -> Result<T, ConnectError> {
        let mut all = self.lock();
        let watcher = all.get_mut(sandbox).and_then(|all| all.get_mut(id));
        action(watcher.ok_or_else(|| unknown(id))?)
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<SandboxId, HashMap<String, Watcher>>> {
        let by_sandbox = self.by_sandbox.lock();
        by_sandbox.unwrap_or_else(PoisonError::into_inner)
    }
}

impl Watcher {
    fn hold(&mut self, answer: Body) -> Result<(), ConnectError> {
        self.held_bytes += size_of::<FileEvent>() + bytes_held(&answer);
        match answer {
            _ if self.held_bytes > MAX_HELD_BYTES => Err(ConnectError::resource_exhausted(
                "the watcher stopped because too many events were waiting; poll more often",
            )),
            Body::FileEvent(event) => {
                self.events.push(event);
                Ok(())
            }
            _ => Err(GuestError::Unexpected.into()),
        }
    }
}

fn unknown(id: &str) -> ConnectError {
    ConnectError::not_found(format!("there is no watcher {}", quoted(id)))
}
