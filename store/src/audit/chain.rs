//! Moves events from the inbox to the end of their team's chain.

use std::collections::HashSet;

use berth_model::TeamId;
use berth_model::audit::{ChainKey, Event, Link, SYSTEM};
use serde_json::json;

use crate::database::Connection;
use crate::{Store, StoreError};

/// Events that one transaction chains.
const BATCH: u16 = 500;

impl Store {
    pub async fn teams_with_unchained_events(&self) -> Result<Vec<TeamId>, StoreError> {
        let teams = sqlx::query_scalar!(
            "SELECT id FROM teams WHERE EXISTS (SELECT FROM audit_inbox WHERE team = teams.id)"
        );
        Ok(teams
            .fetch_all(&self.db)
            .await?
            .into_iter()
            .map(TeamId)
            .collect())
    }

    /// The end of one team's chain, or of every team's.
    pub async fn audit_heads(
        &self,
        only: Option<TeamId>,
    ) -> Result<Vec<(TeamId, Link)>, StoreError> {
        let heads = sqlx::query!(
            "SELECT team, seq, hash FROM audit_heads WHERE $1::uuid IS NULL OR team = $1",
            only.map(|team| team.0),
        );
        let heads = heads.fetch_all(&self.db).await?.into_iter();
        Ok(heads
            .map(|head| {
                (
                    TeamId(head.team),
                    Link {
                        seq: head.seq,
                        hash: head.hash,
                    },
                )
            })
            .collect())
    }

    /// Chains one batch, and says whether more may be waiting.
    pub async fn chain_events(&self, team: TeamId, key: &ChainKey) -> Result<bool, StoreError> {
        let mut transaction = self.db.begin().await?;
        let head = lock_head(&mut transaction, team).await?;
        let taken = sqlx::query_scalar!(
            "DELETE FROM audit_inbox WHERE team = $1 AND arrival IN (
                 SELECT arrival FROM audit_inbox WHERE team = $1 ORDER BY arrival LIMIT $2
             ) RETURNING event",
            team.0,
            i64::from(BATCH),
        );
        let taken = taken.fetch_all(&mut *transaction).await?;
        if taken.is_empty() {
            transaction.rollback().await?;
            return Ok(false);
        }
        let mut events: Vec<Event> = taken.iter().map(|json| decode(json)).collect();
        drop_repeats(&mut transaction, team, &mut events).await?;
        events.sort_by_key(|event| event.time);
        append(&mut transaction, team, key, head, &events).await?;
        transaction.commit().await?;
        Ok(taken.len() == usize::from(BATCH))
    }
}

async fn lock_head(connection: &mut Connection, team: TeamId) -> Result<Link, StoreError> {
    let head = sqlx::query_as!(
        Link,
        "INSERT INTO audit_heads (team, seq, hash) VALUES ($1, 0, '')
         ON CONFLICT (team) DO UPDATE SET team = excluded.team RETURNING seq, hash",
        team.0,
    );
    let head = head.fetch_one(&mut *connection).await?;
    // Rows beyond the head mean tampering, which must not stop the recording.
    let beyond = sqlx::query_as!(
        Link,
        "SELECT seq, hash FROM audit WHERE team = $1 AND seq > $2 ORDER BY seq DESC LIMIT 1",
        team.0,
        head.seq,
    );
    Ok(beyond.fetch_optional(connection).await?.unwrap_or(head))
}

/// An event that could never be stored would block all those behind it, so a note takes its place.
fn decode(json: &str) -> Event {
    let storable = |event: &Event| {
        let texts = [&event.kind, &event.actor, &event.outcome, &event.detail];
        let mut texts = texts.into_iter().chain(&event.sandbox);
        event.time.timestamp() >= 0
            && event
                .sandbox
                .as_ref()
                .is_none_or(|id| id.parse::<berth_model::SandboxId>().is_ok())
            && texts.all(|text| !text.contains('\0'))
    };
    serde_json::from_str(json)
        .ok()
        .filter(storable)
        .unwrap_or_else(|| {
            let detail = json!({ "reason": "malformed", "event": json });
            Event::new("audit.dropped", SYSTEM, detail).with_outcome("failed")
        })
}

async fn drop_repeats(
    connection: &mut Connection,
    team: TeamId,
    events: &mut Vec<Event>,
) -> Result<(), StoreError> {
    let ids: Vec<_> = events.iter().map(|event| event.id).collect();
    let known = sqlx::query_scalar!(
        "SELECT id FROM audit WHERE team = $1 AND id = ANY($2)",
        team.0,
        &ids
    );
    let mut seen: HashSet<_> = known.fetch_all(connection).await?.into_iter().collect();
    events.retain(|event| seen.insert(event.id));
    Ok(())
}

async fn append(
    connection: &mut Connection,
    team: TeamId,
    key: &ChainKey,
    mut head: Link,
    events: &[Event],
) -> Result<(), StoreError> {
    fn column<'a, T>(events: &'a [Event], field: impl FnMut(&'a Event) -> T) -> Vec<T> {
        events.iter().map(field).collect()
    }
    let start = head.seq;
    let hashes = column(events, |event| {
        head = key.extend(&head, event);
        head.hash.clone()
    });
    sqlx::query!(
        "WITH moved AS (UPDATE audit_heads SET seq = $2, hash = $3 WHERE team = $1)
         INSERT INTO audit (team, seq, id, time, kind, actor, sandbox, outcome, detail, hash)
         SELECT $1, $4 + place, id, time, kind, actor, sandbox, outcome, detail, hash
         FROM unnest(
             $5::uuid[], $6::timestamptz[], $7::text[], $8::text[], $9::text[], $10::text[],
             $11::text[], $12::bytea[]
         ) WITH ORDINALITY AS new (id, time, kind, actor, sandbox, outcome, detail, hash, place)",
        team.0,
        head.seq,
        head.hash,
        start,
        &column(events, |event| event.id),
        &column(events, |event| event.time),
        column(events, |event| event.kind.as_str()) as _,
        column(events, |event| event.actor.as_str()) as _,
        column(events, |event| event.sandbox.as_deref()) as _,
        column(events, |event| event.outcome.as_str()) as _,
        column(events, |event| event.detail.as_str()) as _,
        &hashes,
    )
    .execute(connection)
    .await?;
    Ok(())
}
