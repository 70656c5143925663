//! Writing sandboxes. A change of lifecycle takes effect only on the lifecycle it was decided from.

use std::ops::Range;

use berth_model::audit::{Event, SYSTEM};
use berth_model::{
    End, EndCause, HostId, Isolation, Lifecycle, Pairs, Sandbox, SnapshotId, StartPath, State,
};
use chrono::{DateTime, TimeDelta, Utc};
use serde_json::json;
use sqlx::types::Json;

use crate::audit;
use crate::error::{number, parse};
use crate::sandbox_row::{one, sandbox_query};
use crate::{Store, StoreError};

/// Rows that one statement prunes, so that none holds its locks for long.
const PRUNE_BATCH: u32 = 1000;

#[derive(Clone, Debug)]
pub struct Idempotency {
    pub key: String,
    pub request_hash: Vec<u8>,
}

/// What is stored with a new sandbox, beside its record.
pub struct Admission<'a> {
    pub env: &'a Pairs,
    pub sealed_access: Option<Vec<u8>>,
    pub idempotency: Option<&'a Idempotency>,
    pub event: Event,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Insertion {
    Done,
    /// The same request, under the same key, has made this sandbox.
    Repeat(berth_model::SandboxId),
    KeyUsedOtherwise,
    NameTaken,
    /// What was in the way has gone since.
    TryAgain,
}

/// What changes along with a lifecycle.
#[derive(Clone, Debug, Default)]
pub struct Change {
    pub placement: Option<(HostId, Isolation)>,
    pub start_path: Option<StartPath>,
    /// Moves the start and the deadline later.
    pub delay: TimeDelta,
    /// Replaces the start and the deadline.
    pub run: Option<Range<DateTime<Utc>>>,
    /// What it is paused into.
    pub snapshot: Option<SnapshotId>,
    /// Recorded with the change, unless that is an end.
    pub event: Option<Event>,
    /// Of several, the first stands.
    pub end: Option<End>,
    /// Who asked for the end, if anybody did.
    pub actor: Option<String>,
}

impl Change {
    fn end_event(&self, sandbox: &Sandbox) -> Option<Event> {
        let end = self.end.as_ref().filter(|_| sandbox.end.is_none())?;
        let (kind, outcome) = match end.cause {
            EndCause::Killed => ("sandbox.kill", "ok"),
            EndCause::Expired => ("sandbox.expire", "ok"),
            _ => ("sandbox.end", "failed"),
        };
        let detail = json!({ "cause": end.cause, "reason": end.reason });
        let event = Event::new(kind, self.actor.as_deref().unwrap_or(SYSTEM), detail);
        Some(event.of_sandbox(&sandbox.id).with_outcome(outcome))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeadlineChange {
    Replace,
    OnlyExtend,
}

impl Store {
    /// Does not wait for the disk: nobody hears of the sandbox before the transition that starts
    /// it, and that one's commit covers both.
    pub async fn insert_sandbox(
        &self,
        sandbox: &Sandbox,
        admission: &Admission<'_>,
    ) -> Result<Insertion, StoreError> {
        let _lane = self.lanes.enter(sandbox.team).await?;
        let (env, idempotency) = (admission.env, admission.idempotency);
        let key = idempotency.map(|given| given.key.as_str());
        let hash = idempotency.map(|given| &given.request_hash[..]);
        let inserted = sqlx::query!(
            "WITH inserted AS (INSERT INTO sandboxes (
                 id, team, name, template, cpus, memory_mib, disk_mib, metadata, settings, env,
                 wanted, observed, generation, host, isolation, idempotency_key, request_hash,
                 created_by, started_at, deadline, access, snapshot
             )
             SELECT $1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18,
                 $19, $20, $21, $23
             WHERE commit_durably(false) ON CONFLICT DO NOTHING RETURNING team)
             INSERT INTO audit_inbox (team, event) SELECT team, $22 FROM inserted",
            sandbox.id.as_str(),
            sandbox.team.0,
            sandbox.name,
            sandbox.template,
            number::<_, i32>(sandbox.resources.cpus)?,
            number::<_, i32>(sandbox.resources.memory_mib)?,
            number::<_, i32>(sandbox.resources.disk_mib)?,
            Json(&sandbox.metadata) as _,
            Json(&sandbox.settings) as _,
            Json(env) as _,
            sandbox.lifecycle.wanted.as_str(),
            sandbox.lifecycle.observed.as_str(),
            number::<_, i64>(sandbox.lifecycle.generation)?,
            sandbox.host.0,
            sandbox.isolation.as_str(),
            key,
            hash,
            sandbox.created_by,
            sandbox.started_at,
            sandbox.deadline,
            admission.sealed_access,
            audit::to_json(&admission.event)?,
            sandbox.snapshot.map(|snapshot| snapshot.0),
        );
        if inserted.execute(&self.db).await?.rows_affected() == 1 {
            return Ok(Insertion::Done);
        }

        let obstacle = sqlx::query!(
            r#"SELECT id, (idempotency_key = $2) IS TRUE AS "same_key!", request_hash FROM sandboxes
               WHERE team = $1 AND (idempotency_key = $2 OR (name = $3 AND wanted <> 'ended'))
               ORDER BY 2 DESC LIMIT 1"#,
            sandbox.team.0,
            key,
            sandbox.name,
        );
        Ok(match obstacle.fetch_optional(&self.db).await? {
            None => Insertion::TryAgain,
            Some(row) if !row.same_key => Insertion::NameTaken,
            Some(row) if row.request_hash.as_deref() == hash => Insertion::Repeat(parse(&row.id)?),
            Some(_) => Insertion::KeyUsedOtherwise,
        })
    }

    /// Every change of lifecycle passes here. Gives `None` if another came first, or if the
    /// pause has been abandoned.
    pub async fn transition(
        &self,
        sandbox: &Sandbox,
        next: Lifecycle,
        change: &Change,
    ) -> Result<Option<Sandbox>, StoreError> {
        let (from, end) = (sandbox.lifecycle, change.end.as_ref());
        // Callers see only the state, and a lost write that left it alone would be redone. A
        // generation that was lost would be given to a second host.
        let durable = next.state() != from.state() || next.generation != from.generation;
        let other_event = || Some(change.event.clone()?.of_sandbox(&sandbox.id));
        let event = change.end_event(sandbox).or_else(other_event);
        let row = sandbox_query!(
            "WITH changed AS (UPDATE sandboxes SET
                 wanted = $6, observed = $7, generation = $8,
                 host = coalesce($9, host), isolation = coalesce($10, isolation),
                 start_path = coalesce($11, start_path), has_run = has_run OR $7 = 'running',
                 started_at = coalesce($19, started_at) + $12::bigint * interval '1 millisecond',
                 deadline = coalesce($20, deadline) + $12::bigint * interval '1 millisecond',
                 ended_at = coalesce(ended_at, $13), end_cause = coalesce(end_cause, $14),
                 end_reason = coalesce(end_reason, $15),
                 snapshot = CASE WHEN $16 THEN NULL ELSE coalesce($21, snapshot) END,
                 moving = CASE WHEN $4 = 'paused' THEN $3 = 'running' ELSE moving END,
                 paused_at = CASE WHEN $7 = 'paused' THEN now() END,
                 env = CASE WHEN $16 THEN '{}' ELSE env END,
                 access = CASE WHEN $16 THEN NULL ELSE access END
             WHERE team = $1 AND id = $2 AND wanted = $3 AND observed = $4 AND generation = $5
                 AND commit_durably($17) AND ($21::uuid IS NULL OR EXISTS (
                     SELECT FROM snapshots WHERE id = $21 AND NOT abandoned FOR SHARE
                 ))
             RETURNING *), recorded AS (
                 INSERT INTO audit_inbox (team, event)
                 SELECT team, $18 FROM changed WHERE $18::text IS NOT NULL
             )
             SELECT",
            "FROM changed",
            sandbox.team.0,
            sandbox.id.as_str(),
            from.wanted.as_str(),
            from.observed.as_str(),
            number::<_, i64>(from.generation)?,
            next.wanted.as_str(),
            next.observed.as_str(),
            number::<_, i64>(next.generation)?,
            change.placement.map(|(host, _)| host.0),
            change.placement.map(|(_, isolation)| isolation.as_str()),
            change.start_path.map(StartPath::as_str),
            change.delay.num_milliseconds(),
            end.map(|end| end.at),
            end.map(|end| end.cause.as_str()),
            end.map(|end| end.reason.as_str()),
            next.state() == State::Ended,
            durable,
            event.as_ref().map(audit::to_json).transpose()?,
            change.run.as_ref().map(|run| run.start),
            change.run.as_ref().map(|run| run.end),
            change.snapshot.map(|snapshot| snapshot.0),
        );
        one(row.fetch_optional(&self.db).await?)
    }

    /// Removes a sandbox that no host would start, which frees its name and idempotency key.
    /// Gives false if something else has become of it.
    pub async fn discard_sandbox(&self, sandbox: &Sandbox) -> Result<bool, StoreError> {
        let deleted = sqlx::query!(
            "DELETE FROM sandboxes
             WHERE team = $1 AND id = $2 AND generation = $3 AND state = 'starting'
                 AND NOT has_run",
            sandbox.team.0,
            sandbox.id.as_str(),
            number::<_, i64>(sandbox.lifecycle.generation)?,
        );
        Ok(deleted.execute(&self.db).await?.rows_affected() == 1)
    }

    /// Gives `None` if the sandbox does not run.
    pub async fn set_deadline(
        &self,
        sandbox: &Sandbox,
        deadline: DateTime<Utc>,
        change: DeadlineChange,
    ) -> Result<Option<Sandbox>, StoreError> {
        let row = sandbox_query!(
            "UPDATE sandboxes SET deadline = CASE WHEN $4 THEN greatest(deadline, $3) ELSE $3 END
             WHERE team = $1 AND id = $2 AND state = 'running'
             RETURNING",
            "",
            sandbox.team.0,
            sandbox.id.as_str(),
            deadline,
            change == DeadlineChange::OnlyExtend,
        );
        one(row.fetch_optional(&self.db).await?)
    }

    /// Across teams: removes sandboxes that ended, or that were asked for and never started,
    /// before these times.
    pub async fn prune_sandboxes(
        &self,
        ended_before: DateTime<Utc>,
        asked_before: DateTime<Utc>,
    ) -> Result<(), StoreError> {
        loop {
            let deleted = sqlx::query!(
                "DELETE FROM sandboxes WHERE id IN (
                     SELECT id FROM sandboxes
                     WHERE (observed = 'ended' AND ended_at < $1)
                         OR (observed = 'starting' AND NOT has_run AND started_at < $2)
                     LIMIT $3 FOR UPDATE SKIP LOCKED
                 )",
                ended_before,
                asked_before,
                i64::from(PRUNE_BATCH),
            );
            if deleted.execute(&self.db).await?.rows_affected() < u64::from(PRUNE_BATCH) {
                return Ok(());
            }
        }
    }
}
