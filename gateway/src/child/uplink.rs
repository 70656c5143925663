//! The child's calls to its parent.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use berth_model::SandboxId;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::net::unix::OwnedWriteHalf;
use tokio::sync::{mpsc, oneshot};

use crate::channel::{self, Call, QUEUE_LENGTH, ToParent};
use crate::{EventError, lock};

type Reply = Result<Value, EventError>;

pub struct Uplink {
    queue: mpsc::Sender<ToParent>,
    waiting: Mutex<HashMap<u64, oneshot::Sender<Reply>>>,
    next_id: AtomicU64,
}

impl Uplink {
    pub fn start(mut socket: OwnedWriteHalf) -> Self {
        let (queue, mut outgoing) = mpsc::channel(QUEUE_LENGTH);
        tokio::spawn(async move {
            while let Some(message) = outgoing.recv().await
                && channel::send(&mut socket, &message, &[]).await.is_ok()
            {}
        });
        Self {
            queue,
            waiting: Mutex::default(),
            next_id: AtomicU64::new(0),
        }
    }

    pub async fn tell(&self, message: ToParent) {
        // Without a parent, this process is about to end.
        let _ = self.queue.send(message).await;
    }

    /// Dropping the future tells the parent that nobody waits any more.
    pub async fn call<T: DeserializeOwned>(
        &self,
        sandbox: &SandboxId,
        call: Call,
    ) -> Result<T, EventError> {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let (sender, reply) = oneshot::channel();
        lock(&self.waiting).insert(id, sender);
        let _open = OpenCall { uplink: self, id };
        self.tell(ToParent::Call(id, sandbox.clone(), call)).await;
        let unanswered = || EventError("the host agent gave no answer".into());
        serde_json::from_value(reply.await.map_err(|_| unanswered())??).map_err(|_| unanswered())
    }

    pub fn deliver(&self, id: u64, reply: Reply) {
        if let Some(caller) = lock(&self.waiting).remove(&id) {
            let _ = caller.send(reply);
        }
    }
}

struct OpenCall<'a> {
    uplink: &'a Uplink,
    id: u64,
}

impl Drop for OpenCall<'_> {
    fn drop(&mut self) {
        if lock(&self.uplink.waiting).remove(&self.id).is_some() {
            let (queue, id) = (self.uplink.queue.clone(), self.id);
            tokio::spawn(async move { queue.send(ToParent::Cancel(id)).await.is_ok() });
        }
    }
}
