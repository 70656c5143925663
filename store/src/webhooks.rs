//! Teams' webhooks, and the deliveries that a trigger queues for them.

use std::time::Duration;

use berth_model::TeamId;
use berth_model::audit::Event;
use berth_model::webhook::{Delivery, DeliveryId, DeliveryState, Webhook, WebhookId};
use chrono::{DateTime, Utc};
use uuid::Uuid;

use crate::error::{number, parse};
use crate::{Store, StoreError, audit};

struct DeliveryRow {
    id: Uuid,
    event: String,
    sandbox: String,
    data: serde_json::Value,
    created_at: DateTime<Utc>,
    state: String,
    attempts: i32,
    last_result: Option<String>,
}

impl TryFrom<DeliveryRow> for Delivery {
    type Error = StoreError;

    fn try_from(row: DeliveryRow) -> Result<Self, StoreError> {
        Ok(Self {
            id: DeliveryId(row.id),
            event: parse(&row.event)?,
            sandbox: row.sandbox,
            data: row.data,
            created_at: row.created_at,
            state: parse(&row.state)?,
            attempts: number(row.attempts)?,
            last_result: row.last_result,
        })
    }
}

impl Store {
    /// Gives false if the team already has `most`.
    pub async fn add_webhook(
        &self,
        team: TeamId,
        webhook: &Webhook,
        most: u32,
        event: &Event,
    ) -> Result<bool, StoreError> {
        let mut transaction = self.db.begin().await?;
        let turn = sqlx::query!("SELECT FROM teams WHERE id = $1 FOR NO KEY UPDATE", team.0);
        turn.execute(&mut *transaction).await?;
        let events: Vec<_> = webhook.events.iter().map(ToString::to_string).collect();
        let insert = sqlx::query!(
            "INSERT INTO webhooks (id, team, url, events, created_at) SELECT $1, $2, $3, $4, $5
             WHERE (SELECT count(*) FROM webhooks WHERE team = $2) < $6",
            webhook.id.0,
            team.0,
            webhook.url,
            &events,
            webhook.created_at,
            i64::from(most),
        );
        if insert.execute(&mut *transaction).await?.rows_affected() == 0 {
            return Ok(false);
        }
        audit::record(&mut *transaction, team, event).await?;
        transaction.commit().await?;
        Ok(true)
    }

    pub async fn webhooks(&self, team: TeamId) -> Result<Vec<Webhook>, StoreError> {
        let rows = sqlx::query!(
            "SELECT id, url, events, created_at FROM webhooks WHERE team = $1 ORDER BY created_at",
            team.0,
        );
        let rows = rows.fetch_all(&self.db).await?.into_iter();
        rows.map(|row| {
            let events = row.events.iter().map(|event| parse(event));
            Ok(Webhook {
                id: WebhookId(row.id),
                url: row.url,
                events: events.collect::<Result<_, _>>()?,
                created_at: row.created_at,
            })
        })
        .collect()
    }

    /// Its deliveries stop at once, and are pruned later.
    pub async fn remove_webhook(
        &self,
        team: TeamId,
        id: WebhookId,
        event: &Event,
    ) -> Result<(), StoreError> {
        let remove = sqlx::query!(
            "WITH removed AS (DELETE FROM webhooks WHERE team = $1 AND id = $2 RETURNING team)
             INSERT INTO audit_inbox (team, event) SELECT team, $3 FROM removed",
            team.0,
            id.0,
            audit::to_json(event)?,
        );
        remove.execute(&self.db).await?;
        Ok(())
    }

    /// The newest first.
    pub async fn deliveries(
        &self,
        team: TeamId,
        webhook: WebhookId,
        before: Option<(DateTime<Utc>, DeliveryId)>,
        limit: u32,
    ) -> Result<Vec<Delivery>, StoreError> {
        let rows = sqlx::query_as!(
            DeliveryRow,
            "SELECT id, event, sandbox, data, created_at, state, attempts, last_result
             FROM webhook_deliveries
             WHERE webhook = (SELECT id FROM webhooks WHERE team = $1 AND id = $2)
                 AND (created_at, id) < (coalesce($3::timestamptz, 'infinity'), $4)
             ORDER BY created_at DESC, id DESC LIMIT $5",
            team.0,
            webhook.0,
            before.map(|(time, _)| time),
            before.map_or(Uuid::nil(), |(_, id)| id.0),
            i64::from(limit),
        );
        let rows = rows.fetch_all(&self.db).await?.into_iter();
        rows.map(Delivery::try_from).collect()
    }

    /// Across teams: the webhooks for which a delivery is due, each with its team and URL, in
    /// random order.
    pub async fn due_webhooks(&self) -> Result<Vec<(WebhookId, TeamId, String)>, StoreError> {
        let rows = sqlx::query!(
            "SELECT id, team, url FROM webhooks WHERE EXISTS (
                 SELECT FROM webhook_deliveries
                 WHERE webhook = webhooks.id AND state = 'pending' AND due_at <= now()
             ) ORDER BY random()"
        );
        let rows = rows.fetch_all(&self.db).await?.into_iter();
        Ok(rows
            .map(|row| (WebhookId(row.id), TeamId(row.team), row.url))
            .collect())
    }

    /// Counts an attempt at up to `limit` due deliveries, and keeps other replicas from them for
    /// `lease`. The oldest come first.
    pub async fn claim_deliveries(
        &self,
        webhook: WebhookId,
        limit: u32,
        lease: Duration,
    ) -> Result<Vec<Delivery>, StoreError> {
        let rows = sqlx::query_as!(
            DeliveryRow,
            "WITH due AS MATERIALIZED (
                 SELECT id AS due_id FROM webhook_deliveries
                 WHERE webhook = (SELECT id FROM webhooks WHERE id = $1)
                     AND state = 'pending' AND due_at <= now()
                 ORDER BY due_at LIMIT $2 FOR UPDATE SKIP LOCKED
             ), claimed AS (
                 UPDATE webhook_deliveries
                 SET attempts = attempts + 1, due_at = now() + make_interval(secs => $3)
                 FROM due WHERE id = due_id AND commit_durably(false) RETURNING *
             )
             SELECT id, event, sandbox, data, created_at, state, attempts, last_result
             FROM claimed ORDER BY created_at",
            webhook.0,
            i64::from(limit),
            lease.as_secs_f64(),
        );
        let rows = rows.fetch_all(&self.db).await?.into_iter();
        rows.map(Delivery::try_from).collect()
    }

    /// One that stays pending is due again after `wait`.
    pub async fn record_attempt(
        &self,
        id: DeliveryId,
        state: DeliveryState,
        result: &str,
        wait: Duration,
    ) -> Result<(), StoreError> {
        let update = sqlx::query!(
            "UPDATE webhook_deliveries
             SET state = $2, last_result = $3, due_at = now() + make_interval(secs => $4)
             WHERE id = $1 AND state = 'pending' AND commit_durably(false)",
            id.0,
            state.as_str(),
            result,
            wait.as_secs_f64(),
        );
        update.execute(&self.db).await?;
        Ok(())
    }

    /// Across teams: keeps each webhook's newest `most` deliveries, for no longer than `kept`.
    pub async fn prune_deliveries(&self, most: u32, kept: Duration) -> Result<(), StoreError> {
        let prune = sqlx::query!(
            "DELETE FROM webhook_deliveries WHERE id IN (
                 SELECT id FROM (
                     SELECT id, webhook, created_at,
                         row_number() OVER (PARTITION BY webhook ORDER BY created_at DESC) AS place
                     FROM webhook_deliveries
                 ) AS ranked
                 WHERE place > $1 OR created_at < now() - make_interval(secs => $2)
                     OR webhook NOT IN (SELECT id FROM webhooks)
             )",
            i64::from(most),
            kept.as_secs_f64(),
        );
        prune.execute(&self.db).await?;
        Ok(())
    }
}
