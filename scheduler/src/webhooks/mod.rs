//! A team's webhooks, which are told when its sandboxes start, pause, resume and end.

mod courier;
pub(crate) mod signed;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use berth_model::audit::Event;
use berth_model::limits::quoted;
use berth_model::webhook::{Delivery, EventKind, Webhook, WebhookId};
use berth_model::{Caller, Permission};
use serde_json::json;

pub(crate) use self::courier::Courier;
use crate::types::time_token;
use crate::{Error, ErrorKind, Page, PageRequest, Scheduler, now};

const MAX_WEBHOOKS: u32 = 10;

impl Scheduler {
    /// No `events` means all. Gives the webhook and the secret that signs its deliveries.
    pub async fn add_webhook(
        &self,
        caller: &Caller,
        url: &str,
        events: &[EventKind],
    ) -> Result<(Webhook, String), Error> {
        self.require(caller, Permission::Administer).await?;
        let url = self.0.courier.destinations.check(url.trim());
        let url = url.map_err(Error::invalid)?;
        let is_wanted = |kind: &EventKind| events.is_empty() || events.contains(kind);
        let webhook = Webhook {
            id: WebhookId::random(),
            url: url.to_string(),
            events: EventKind::ALL.into_iter().filter(is_wanted).collect(),
            created_at: now(),
        };
        // The rest of such a URL often holds a token.
        let origin = url.origin().ascii_serialization();
        let detail = json!({ "id": webhook.id, "origin": origin, "events": webhook.events });
        let event = Event::new("webhook.add", &caller.actor, detail);
        let store = self.store();
        let added = store.add_webhook(caller.team, &webhook, MAX_WEBHOOKS, &event);
        if !added.await? {
            let message = format!("a team may have {MAX_WEBHOOKS} webhooks; remove one");
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        let secret = BASE64_STANDARD.encode(self.webhook_key(webhook.id));
        Ok((webhook, format!("whsec_{secret}")))
    }

    pub async fn webhooks(&self, caller: &Caller) -> Result<Vec<Webhook>, Error> {
        self.require(caller, Permission::Administer).await?;
        Ok(self.store().webhooks(caller.team).await?)
    }

    pub async fn remove_webhook(&self, caller: &Caller, id: &str) -> Result<(), Error> {
        let id = self.find_webhook(caller, id).await?;
        let event = Event::new("webhook.remove", &caller.actor, json!({ "id": id }));
        Ok(self.store().remove_webhook(caller.team, id, &event).await?)
    }

    /// The newest first.
    pub async fn deliveries(
        &self,
        caller: &Caller,
        id: &str,
        page: PageRequest,
    ) -> Result<Page<Delivery>, Error> {
        let id = self.find_webhook(caller, id).await?;
        let (limit, store) = (page.checked_limit()?, self.store());
        let rows = store.deliveries(caller.team, id, page.after()?, limit + 1);
        Ok(Page::of(rows.await?, limit, |last| {
            time_token(last.created_at, last.id)
        }))
    }

    async fn find_webhook(&self, caller: &Caller, id: &str) -> Result<WebhookId, Error> {
        let mut known = self.webhooks(caller).await?.into_iter().map(|hook| hook.id);
        known.find(|known| id.parse() == Ok(*known)).ok_or_else(|| {
            let message = format!("webhook {} was not found", quoted(id));
            Error::new(ErrorKind::NotFound, message)
        })
    }

    fn webhook_key(&self, id: WebhookId) -> [u8; 32] {
        let material = [&self.0.keyring.root[..], id.0.as_bytes()].concat();
        blake3::derive_key("berth webhook secret v1", &material)
    }
}
