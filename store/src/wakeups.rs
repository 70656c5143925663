//! Tells every replica that something in Postgres has changed.
//!
//! A wake-up can be lost, so whoever waits for one also looks for themselves now and then.

use std::time::Duration;

use berth_model::SandboxId;
use berth_model::approval::ApprovalId;
use futures::StreamExt;
use serde::{Deserialize, Serialize};
use tokio::sync::broadcast;
use tokio::task::JoinHandle;
use uuid::Uuid;

use crate::Store;

/// Wake-ups that a listener may fall behind by before it loses some.
const BACKLOG: usize = 1024;
const RESUBSCRIBE_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Wakeup {
    /// The way to this sandbox has changed.
    Route(SandboxId),
    /// Somebody has lost a right.
    Credentials,
    /// The token or session with this hash has ended, or has moved to another team.
    Credential([u8; 32]),
    /// A held request has been decided.
    Approval(ApprovalId),
}

#[derive(Serialize, Deserialize)]
struct Message {
    from: Uuid,
    wakeup: Wakeup,
}

pub(crate) struct Wakeups {
    replica: Uuid,
    channel: String,
    local: broadcast::Sender<Wakeup>,
    listener: JoinHandle<()>,
}

impl Wakeups {
    pub(crate) fn listen(client: redis::Client, channel: String) -> Self {
        let (replica, local) = (Uuid::new_v4(), broadcast::Sender::new(BACKLOG));
        let listener = tokio::spawn({
            let (channel, local) = (channel.clone(), local.clone());
            async move {
                loop {
                    if let Err(error) = relay(&client, &channel, replica, &local).await {
                        tracing::debug!(%error, "cannot listen to Redis");
                    }
                    tokio::time::sleep(RESUBSCRIBE_AFTER).await;
                }
            }
        });
        Self {
            replica,
            channel,
            local,
            listener,
        }
    }
}

impl Drop for Wakeups {
    fn drop(&mut self) {
        self.listener.abort();
    }
}

/// Passes on what other replicas publish, until the connection is lost.
async fn relay(
    client: &redis::Client,
    channel: &str,
    replica: Uuid,
    local: &broadcast::Sender<Wakeup>,
) -> redis::RedisResult<()> {
    let mut subscription = client.get_async_pubsub().await?;
    subscription.subscribe(channel).await?;
    let mut messages = subscription.on_message();
    while let Some(message) = messages.next().await {
        if let Ok(Message { from, wakeup }) = serde_json::from_slice(message.get_payload_bytes())
            && from != replica
        {
            local.send(wakeup).ok();
        }
    }
    Ok(())
}

impl Store {
    /// Reaches this process's listeners even without Redis.
    pub async fn wake(&self, wakeup: Wakeup) {
        self.wakeups.local.send(wakeup.clone()).ok();
        let from = self.wakeups.replica;
        if let Ok(json) = serde_json::to_string(&Message { from, wakeup }) {
            let mut command = redis::cmd("PUBLISH");
            command.arg(&self.wakeups.channel).arg(json);
            self.hints.ask::<()>(&command).await;
        }
    }

    pub fn wakeups(&self) -> broadcast::Receiver<Wakeup> {
        self.wakeups.local.subscribe()
    }
}
