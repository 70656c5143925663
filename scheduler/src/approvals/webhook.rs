//! Announces held requests to the operator's URL.

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use berth_model::approval::Approval;
use reqwest::Url;
use serde_json::json;
use tokio::sync::Semaphore;

use crate::webhooks::signed;
use crate::{Error, Scheduler};

/// Before each attempt.
const PAUSES: [Duration; 4] = [
    Duration::ZERO,
    Duration::from_secs(1),
    Duration::from_secs(5),
    Duration::from_secs(30),
];
/// Sandboxes choose how many requests there are, so a dead receiver must not let them pile up.
const MAX_UNDER_WAY: usize = 256;
const MIN_SECRET_BYTES: usize = 16;

#[derive(Clone)]
pub struct Webhook {
    url: Url,
    key: Vec<u8>,
    client: reqwest::Client,
    under_way: Arc<Semaphore>,
}

impl Webhook {
    /// `secret` is either `whsec_` and Base64, or any other text as it stands.
    pub fn new(url: &str, secret: &str) -> Result<Self, Error> {
        let url = Url::parse(url)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| {
            Error::invalid("the webhook's URL must start with http:// or https://")
        })?;
        let key = match secret.strip_prefix("whsec_") {
            Some(encoded) => BASE64_STANDARD.decode(encoded).ok(),
            None => Some(secret.into()),
        };
        let key = key.filter(|key| key.len() >= MIN_SECRET_BYTES).ok_or_else(|| {
            Error::invalid(format!(
                "the webhook's secret must have {MIN_SECRET_BYTES} bytes or more, in Base64 if it starts with whsec_"
            ))
        })?;
        Ok(Self {
            url,
            key,
            client: signed::client().build().map_err(Error::internal)?,
            under_way: Arc::new(Semaphore::new(MAX_UNDER_WAY)),
        })
    }

    async fn deliver(&self, id: &str, body: &str) {
        for pause in PAUSES {
            tokio::time::sleep(pause).await;
            match signed::post(&self.client, &self.url, &self.key, id, body).await {
                Ok(status) if status.is_success() => return,
                Ok(status) => {
                    tracing::warn!(approval = id, %status, "the webhook refused an announcement")
                }
                Err(error) => {
                    tracing::warn!(approval = id, ?error, "cannot reach the webhook")
                }
            }
        }
    }
}

impl Scheduler {
    /// Query, headers and body stay here: whoever may see them asks the API.
    pub(super) fn announce(&self, approval: &Approval) {
        let Some(webhook) = self.0.config.webhook.clone() else {
            return;
        };
        let Ok(permit) = webhook.under_way.clone().try_acquire_owned() else {
            tracing::warn!(approval = %approval.id, "the webhook is too far behind to be told");
            return;
        };
        let (id, request) = (approval.id.to_string(), &approval.request);
        let body = json!({
            "type": "approval.requested",
            "timestamp": approval.created_at,
            "data": {
                "id": id,
                "team": approval.team,
                "sandbox": approval.sandbox,
                "started_by": approval.started_by,
                "rule": request.rule,
                "method": request.method,
                "url": request.url_without_query(),
                "expires_at": approval.expires_at,
            },
        });
        self.until_shutdown(async move {
            let _permit = permit;
            webhook.deliver(&id, &body.to_string()).await;
        });
    }
}
