//! Lets this process send one start, deadline or repair at a time for each sandbox, so that an
//! older one cannot overtake a newer. A kill waits for no turn.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use berth_model::SandboxId;
use tokio::sync::{Mutex as Queue, OwnedMutexGuard};

use crate::lock;

pub(crate) type Turn = OwnedMutexGuard<()>;

#[derive(Default)]
pub(crate) struct Turns(Mutex<HashMap<SandboxId, Weak<Queue<()>>>>);

impl Turns {
    pub(crate) async fn wait(&self, id: &SandboxId) -> Turn {
        self.queue(id).lock_owned().await
    }

    pub(crate) fn take_if_free(&self, id: &SandboxId) -> Option<Turn> {
        self.queue(id).try_lock_owned().ok()
    }

    /// Forgets the queues that nobody is in.
    pub(crate) fn sweep(&self) {
        lock(&self.0).retain(|_, queue| queue.strong_count() > 0);
    }

    fn queue(&self, id: &SandboxId) -> Arc<Queue<()>> {
        let mut queues = lock(&self.0);
        queues.get(id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let queue = Arc::default();
            queues.insert(id.clone(), Arc::downgrade(&queue));
            queue
        })
    }
}
