//! Lets one start, pause, deadline or repair at a time have a sandbox in hand, so that an older one
//! cannot overtake a newer. A kill waits for no turn.
//!
//! Within a process they queue. In a fleet the head of the queue also holds a row in Postgres, which
//! runs out if its replica dies. Turns only keep order: what keeps a sandbox from running twice is
//! its generation.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use berth_model::SandboxId;
use berth_store::Store;
use tokio::sync::{Mutex as Queue, OwnedMutexGuard};
use tokio::time::sleep;
use tokio_util::sync::{CancellationToken, DropGuard};
use uuid::Uuid;

use crate::{Error, ErrorKind, lock};

const HELD_FOR: Duration = Duration::from_secs(10);
/// A new sandbox's turn first shows in Postgres after this long, which few creates take.
pub(crate) const EXTEND_EVERY: Duration = Duration::from_secs(2);
/// Each holds one of the operations that all teams share.
const MAX_WAITING: usize = 128;
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Dropping it ends the turn.
pub(crate) struct Turn {
    _alone: Option<OwnedMutexGuard<()>>,
    _shared: Option<DropGuard>,
}

pub(crate) struct Turns {
    queues: Mutex<HashMap<SandboxId, Weak<Queue<()>>>>,
    /// Set where there may be other replicas.
    shared: Option<Store>,
}

impl Turns {
    pub(crate) fn new(shared: Option<Store>) -> Self {
        let queues = Mutex::default();
        Self { queues, shared }
    }

    pub(crate) async fn wait(&self, id: &SandboxId) -> Result<Turn, Error> {
        let queue = self.queue(id);
        if Arc::strong_count(&queue) > MAX_WAITING {
            let message = format!("{MAX_WAITING} calls already wait for sandbox {id}; try again");
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        let (head, holder) = (queue.lock_owned().await, Uuid::new_v4());
        while !self.claim(id, holder).await? {
            sleep(POLL_INTERVAL).await;
        }
        Ok(self.keep(id, holder, head, true))
    }

    pub(crate) async fn take_if_free(&self, id: &SandboxId) -> Result<Option<Turn>, Error> {
        let (Ok(head), holder) = (self.queue(id).try_lock_owned(), Uuid::new_v4()) else {
            return Ok(None);
        };
        let is_free = self.claim(id, holder).await?;
        Ok(is_free.then(|| self.keep(id, holder, head, true)))
    }

    /// For a sandbox that nobody else knows of yet. It costs a create no query.
    pub(crate) async fn first(&self, id: &SandboxId) -> Turn {
        let head = self.queue(id).lock_owned().await;
        self.keep(id, Uuid::new_v4(), head, false)
    }

    /// Whether an operation of this process has it.
    pub(crate) fn is_taken(&self, id: &SandboxId) -> bool {
        self.queue(id).try_lock().is_err()
    }

    /// Forgets the queues that nobody is in, and the turns of replicas that died.
    pub(crate) async fn sweep(&self) -> Result<(), Error> {
        lock(&self.queues).retain(|_, queue| queue.strong_count() > 0);
        if let Some(store) = &self.shared {
            store.prune_turns().await?;
        }
        Ok(())
    }

    async fn claim(&self, id: &SandboxId, holder: Uuid) -> Result<bool, Error> {
        match &self.shared {
            Some(store) => Ok(store.hold_turn(id, holder, HELD_FOR).await?),
            None => Ok(true),
        }
    }

    fn keep(
        &self,
        id: &SandboxId,
        holder: Uuid,
        head: OwnedMutexGuard<()>,
        mut written: bool,
    ) -> Turn {
        let Some(store) = self.shared.clone() else {
            return Turn {
                _alone: Some(head),
                _shared: None,
            };
        };
        let (id, ended) = (id.clone(), CancellationToken::new());
        let _shared = Some(ended.clone().drop_guard());
        tokio::spawn(async move {
            // Should either write fail, the row runs out by itself.
            while ended
                .run_until_cancelled(sleep(EXTEND_EVERY))
                .await
                .is_some()
            {
                store.hold_turn(&id, holder, HELD_FOR).await.ok();
                written = true;
            }
            if written {
                store.end_turn(&id, holder).await.ok();
            }
            drop(head);
        });
        Turn {
            _alone: None,
            _shared,
        }
    }

    fn queue(&self, id: &SandboxId) -> Arc<Queue<()>> {
        let mut queues = lock(&self.queues);
        queues.get(id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let queue = Arc::default();
            queues.insert(id.clone(), Arc::downgrade(&queue));
            queue
        })
    }
}
