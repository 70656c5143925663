//! The audit trail: taking events in, chaining them, and reading them back.
//!
//! Writers only append to an inbox. A background task chains what has arrived, so no create or kill
//! ever waits for the chain.

mod checkpoint;
mod verify;

use std::time::Duration;

use berth_model::audit::{Event, Filter, Row};
use berth_model::{Caller, SandboxId, TeamId, limits};
use berth_proto::host::AuditEvent;
use chrono::DateTime;
use serde_json::Value;
use tokio::time::Instant;

pub(crate) use self::checkpoint::Checkpoints;
pub use self::verify::Verification;
use crate::{Error, ErrorKind, Scheduler};

const CHAIN_EVERY: Duration = Duration::from_millis(250);
const CHECKPOINT_EVERY: Duration = Duration::from_secs(2);
const PRUNE_EVERY: Duration = Duration::from_secs(3600);
/// Batches that one team gets before the others have their turn, or before a reader is answered.
const MAX_BATCHES: usize = 20;
pub const MAX_AUDIT_ROWS: u32 = 1000;
pub const MAX_AUDIT_WAIT: Duration = Duration::from_secs(60);
const MAX_FILTER_BYTES: usize = 255;

impl Scheduler {
    pub(crate) fn start_audit_upkeep(&self) {
        self.every(CHAIN_EVERY, "chain audit events", |scheduler| async move {
            for team in scheduler.store().teams_with_unchained_events().await? {
                scheduler.chain(team).await?;
            }
            Ok(())
        });
        self.every(
            CHECKPOINT_EVERY,
            "write audit checkpoints",
            Self::checkpoint_all,
        );
        self.every(PRUNE_EVERY, "prune the audit trail", Self::prune_audit);
    }

    /// For an orderly stop: puts all that has arrived in the chain and under a checkpoint.
    pub async fn seal_audit(&self) -> Result<(), Error> {
        for team in self.store().teams_with_unchained_events().await? {
            self.chain(team).await?;
        }
        self.clone().checkpoint_all().await
    }

    async fn chain(&self, team: TeamId) -> Result<(), Error> {
        let key = self.0.keyring.chain_key(team);
        for _ in 0..MAX_BATCHES {
            if !self.store().chain_events(team, &key).await? {
                break;
            }
        }
        Ok(())
    }

    pub(crate) async fn take_events(&self, events: Vec<AuditEvent>) -> Result<(), Error> {
        // Refusing the batch would only have the host send it again, for ever.
        let events = events.into_iter().filter_map(|event| {
            let id = event.id.clone();
            from_host(event).or_else(|| {
                tracing::error!(?id, "a host shipped a malformed audit event");
                None
            })
        });
        Ok(self.store().record_all(&Vec::from_iter(events)).await?)
    }

    /// Passes `outcome` on, and first records it if it is a refusal of the caller's rights.
    pub(crate) async fn record_refusal<T>(
        &self,
        caller: &Caller,
        kind: &str,
        mut detail: Value,
        outcome: Result<T, Error>,
    ) -> Result<T, Error> {
        if let Err(Error {
            kind: ErrorKind::Denied | ErrorKind::Exhausted,
            message,
        }) = &outcome
        {
            detail["reason"] = message.as_str().into();
            let sandbox = detail
                .as_object_mut()
                .and_then(|fields| fields.remove("sandbox"));
            let mut event = Event::new(kind, &caller.actor, detail).with_outcome("denied");
            event.sandbox = sandbox.and_then(|id| id.as_str().map(str::to_owned));
            self.store().record(caller.team, &event).await?;
        }
        outcome
    }

    /// Includes all that had reached Postgres before the call. If no row matches, it waits up to
    /// `wait` for one. The filter may name a sandbox by its name.
    pub async fn audit(
        &self,
        caller: &Caller,
        mut filter: Filter,
        limit: u32,
        wait: Duration,
    ) -> Result<Vec<Row>, Error> {
        limits::check_range("the page's limit", limit, 1..=MAX_AUDIT_ROWS)?;
        for text in [&filter.kind, &filter.actor, &filter.outcome]
            .into_iter()
            .flatten()
        {
            limits::check_text("the filter", text, MAX_FILTER_BYTES)?;
        }
        // An ID needs no look-up, and the trail outlasts the record of a sandbox.
        if let Some(name) = filter
            .sandbox
            .take_if(|text| text.parse::<SandboxId>().is_err())
        {
            filter.sandbox = Some(self.find(caller, &name).await?.id.to_string());
        }
        self.chain(caller.team).await?;
        let give_up = Instant::now() + wait.min(MAX_AUDIT_WAIT);
        loop {
            let rows = self.store().audit_rows(caller.team, &filter, limit).await?;
            if !rows.is_empty() || Instant::now() >= give_up {
                return Ok(rows);
            }
            tokio::time::sleep(CHAIN_EVERY).await;
        }
    }
}

fn from_host(event: AuditEvent) -> Option<(TeamId, Event)> {
    let parsed = Event {
        id: event.id.parse().ok()?,
        time: DateTime::from_timestamp_micros(event.unix_micros)?,
        kind: event.kind,
        actor: event.actor,
        sandbox: Some(event.sandbox).filter(|id| !id.is_empty()),
        outcome: event.outcome,
        detail: event.detail_json,
    };
    Some((event.team.parse().ok()?, parsed))
}
