//! Where a team is told of its sandboxes' lives, and when a delivery is tried again.

use std::time::Duration;

use chrono::{DateTime, Utc};

crate::uuid_id!(WebhookId, "webhook");
crate::uuid_id!(DeliveryId, "delivery");

/// After the first failed attempt, the second, and so on.
const RETRY_SECONDS: [u64; 9] = [1, 5, 30, 120, 600, 1800, 7200, 21_600, 43_200];

crate::word_enum! {
    EventKind, "event" {
        Started = "sandbox.started",
        Paused = "sandbox.paused",
        Resumed = "sandbox.resumed",
        Ended = "sandbox.ended",
    }
}

impl EventKind {
    pub const ALL: [Self; 4] = [Self::Started, Self::Paused, Self::Resumed, Self::Ended];
}

crate::word_enum! {
    DeliveryState, "state of a delivery" {
        Pending = "pending",
        Delivered = "delivered",
        Failed = "failed",
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Webhook {
    pub id: WebhookId,
    pub url: String,
    pub events: Vec<EventKind>,
    pub created_at: DateTime<Utc>,
}

/// One event on its way to one webhook.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Delivery {
    pub id: DeliveryId,
    pub event: EventKind,
    pub sandbox: String,
    pub data: serde_json::Value,
    pub created_at: DateTime<Utc>,
    pub state: DeliveryState,
    pub attempts: u32,
    pub last_result: Option<String>,
}

impl Delivery {
    /// The wait after its latest attempt has failed, or `None` if that was the last.
    pub fn retry_after(&self) -> Option<Duration> {
        let seconds = RETRY_SECONDS.get(self.attempts.saturating_sub(1) as usize)?;
        Some(Duration::from_secs(*seconds))
    }
}
