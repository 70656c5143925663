//! Where the team is told of its sandboxes' lives. All of it is for administrators.

use chrono::{DateTime, Utc};
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::client::Page;
use crate::{Client, Result};

/// A URL that is sent signed events.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Webhook {
    /// Its ID.
    pub id: String,
    /// Where events are posted.
    pub url: String,
    /// Such as `sandbox.ended`.
    pub events: Vec<String>,
    /// When it was added.
    pub created_at: DateTime<Utc>,
    /// Verifies the deliveries. Only [`Client::add_webhook`] gives it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
}

/// One event on its way to a webhook.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WebhookDelivery {
    /// Sent as the header `webhook-id`, the same in every attempt.
    pub id: String,
    /// Such as `sandbox.ended`.
    pub event: String,
    /// The sandbox's ID.
    pub sandbox: String,
    /// When the event happened.
    pub created_at: DateTime<Utc>,
    /// `pending`, `delivered` or `failed`.
    pub state: String,
    /// How often it has been sent.
    pub attempts: u32,
    /// The status of the last answer, or why there was none.
    pub last_result: Option<String>,
}

impl Client {
    /// Has `url` told of these events, or of all if none is named.
    pub async fn add_webhook(&self, url: &str, events: &[String]) -> Result<Webhook> {
        let call = self.call(Method::POST, &["webhooks"])?;
        let body = json!({ "url": url, "events": events });
        call.json_body(&body).json().await
    }

    /// The team's webhooks.
    pub async fn webhooks(&self) -> Result<Vec<Webhook>> {
        let call = self.call(Method::GET, &["webhooks"])?;
        call.json().await.map(|page: Page<_>| page.items)
    }

    /// Also drops what was still to be delivered to it.
    pub async fn remove_webhook(&self, id: &str) -> Result<()> {
        self.call(Method::DELETE, &["webhooks", id])?.done().await
    }

    /// A webhook's last 100 deliveries, newest first.
    pub async fn webhook_deliveries(&self, id: &str) -> Result<Vec<WebhookDelivery>> {
        let call = self.call(Method::GET, &["webhooks", id, "deliveries"])?;
        call.json().await.map(|page: Page<_>| page.items)
    }
}
