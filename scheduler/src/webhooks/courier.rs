//! Delivers what Postgres has queued, at least once, from whichever replica claims it.
//!
//! Each webhook has a task of its own and each team a share of them, so that a slow receiver
//! delays only its own team.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;
use std::time::Duration;

use berth_model::TeamId;
use berth_model::policy::AddressGuard;
use berth_model::webhook::{Delivery, DeliveryState, WebhookId};
use futures::future::try_join_all;
use serde_json::json;

use super::signed::{self, ANSWER_WAIT};
use crate::destination::Destinations;
use crate::{Error, Scheduler, lock};

const LOOK_EVERY: Duration = Duration::from_secs(1);
const PRUNE_EVERY: Duration = Duration::from_secs(300);
const WEBHOOKS_AT_ONCE: usize = 256;
const OF_ONE_TEAM_AT_ONCE: usize = 4;
const BATCH: u32 = 16;
/// Then the webhook gives up its place, in case others wait for one.
const TURN: Duration = Duration::from_secs(10);
const DELIVERIES_KEPT: u32 = 50_000;
const DELIVERY_KEPT_FOR: Duration = Duration::from_secs(3 * 24 * 3600);

pub(crate) struct Courier {
    pub(super) destinations: Destinations,
    client: reqwest::Client,
    busy: Mutex<HashMap<WebhookId, TeamId>>,
}

impl Courier {
    pub(crate) fn new(guard: AddressGuard) -> Result<Self, Error> {
        let destinations = Destinations::new(guard, "webhooks");
        let client = destinations.confine(signed::client()).build();
        Ok(Self {
            client: client.map_err(Error::internal)?,
            destinations,
            busy: Mutex::default(),
        })
    }
}

impl Scheduler {
    pub(crate) fn start_courier(&self) {
        self.every(LOOK_EVERY, "look for due webhooks", Self::dispatch);
        self.every(PRUNE_EVERY, "prune deliveries", |scheduler| async move {
            let store = scheduler.store();
            let pruned = store.prune_deliveries(DELIVERIES_KEPT, DELIVERY_KEPT_FOR);
            Ok(pruned.await?)
        });
    }

    async fn dispatch(self) -> Result<(), Error> {
        for (id, team, url) in self.store().due_webhooks().await? {
            let mut busy = lock(&self.0.courier.busy);
            let of_team = busy.values().filter(|other| **other == team).count();
            let is_full = busy.len() >= WEBHOOKS_AT_ONCE || of_team >= OF_ONE_TEAM_AT_ONCE;
            if is_full || busy.insert(id, team).is_some() {
                continue;
            }
            let scheduler = self.clone();
            self.until_shutdown(async move {
                if let Err(error) = scheduler.serve_webhook(id, &url).await {
                    tracing::debug!(webhook = %id, %error, "cannot deliver");
                }
                lock(&scheduler.0.courier.busy).remove(&id);
            });
        }
        Ok(())
    }

    async fn serve_webhook(&self, id: WebhookId, url: &str) -> Result<(), Error> {
        let (start, lease) = (tokio::time::Instant::now(), ANSWER_WAIT * (BATCH + 1));
        while start.elapsed() < TURN {
            let claimed = self.store().claim_deliveries(id, BATCH, lease).await?;
            if claimed.is_empty() {
                break;
            }
            // One sandbox's events go in turn, so that they normally arrive in order.
            let mut lives = BTreeMap::<_, Vec<_>>::new();
            for delivery in &claimed {
                lives.entry(&delivery.sandbox).or_default().push(delivery);
            }
            let lives: Vec<_> = lives.into_values().collect();
            let sends: Vec<_> = lives
                .iter()
                .map(|life| self.deliver(id, url, life))
                .collect();
            try_join_all(sends).await?;
        }
        Ok(())
    }

    async fn deliver(&self, id: WebhookId, url: &str, life: &[&Delivery]) -> Result<(), Error> {
        for delivery in life {
            let outcome = self.attempt(id, url, delivery).await;
            let wait = delivery.retry_after();
            let (state, result) = match outcome {
                Ok(result) => (DeliveryState::Delivered, result),
                Err(result) if wait.is_some() => (DeliveryState::Pending, result),
                Err(result) => (DeliveryState::Failed, result),
            };
            self.store()
                .record_attempt(delivery.id, state, &result, wait.unwrap_or_default())
                .await?;
        }
        Ok(())
    }

    /// Either way, says what happened. The answer's body is never read.
    async fn attempt(
        &self,
        id: WebhookId,
        url: &str,
        delivery: &Delivery,
    ) -> Result<String, String> {
        let courier = &self.0.courier;
        // The operator may have closed its address since it was added.
        let url = courier.destinations.check(url)?;
        let body = json!({
            "type": delivery.event,
            "timestamp": delivery.created_at,
            "data": delivery.data,
        });
        let (key, message, body) = (
            self.webhook_key(id),
            delivery.id.to_string(),
            body.to_string(),
        );
        match signed::post(&courier.client, &url, &key, &message, &body).await {
            Ok(status) if status.is_success() => Ok(format!("HTTP {status}")),
            Ok(status) => Err(format!("HTTP {status}")),
            Err(error) => Err(root_cause(&error)),
        }
    }
}

fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
