//! Held requests. Each leaves the state `waiting` once, together with the record of that.

use std::time::Duration;

use berth_model::approval::{Approval, ApprovalId, ApprovalState, HeldRequest, Scope};
use berth_model::audit::{Event, SYSTEM};
use berth_model::{SandboxId, TeamId};
use chrono::{DateTime, Utc};
use serde_json::{Value, json};
use sqlx::types::Json;
use uuid::Uuid;

use crate::audit::record;
use crate::database::Connection;
use crate::error::parse;
use crate::{Store, StoreError};

/// How long a request counts as held after its replica last said so.
const HOLD: Duration = Duration::from_secs(15);
/// Of each sandbox, since a guest can send and hang up without end. The audit trail has them all.
const SETTLED_KEPT: i64 = 100;

struct ApprovalRow {
    id: Uuid,
    team: Uuid,
    sandbox: String,
    started_by: String,
    rule: String,
    method: String,
    url: String,
    headers: Value,
    body_start: Vec<u8>,
    body_continues: bool,
    created_at: DateTime<Utc>,
    expires_at: DateTime<Utc>,
    state: String,
    scope: String,
    decided_by: Option<String>,
}

/// A checked query for `ApprovalRow`s, whose columns go between the two pieces of SQL.
macro_rules! approval_query {
    ($before:tt, $after:tt $(, $argument:expr)* $(,)?) => {
        sqlx::query_as!(
            ApprovalRow,
            $before
                + " id, team, sandbox, started_by, rule, method, url, headers, body_start,
                    body_continues, created_at, expires_at, state, scope, decided_by "
                + $after
            $(, $argument)*
        )
    };
}

impl TryFrom<ApprovalRow> for Approval {
    type Error = StoreError;

    fn try_from(row: ApprovalRow) -> Result<Self, StoreError> {
        Ok(Self {
            id: ApprovalId(row.id),
            team: TeamId(row.team),
            sandbox: parse(&row.sandbox)?,
            started_by: row.started_by,
            request: HeldRequest {
                rule: row.rule,
                method: row.method,
                url: row.url,
                headers: serde_json::from_value(row.headers).map_err(StoreError::value)?,
                body_start: row.body_start,
                body_continues: row.body_continues,
            },
            created_at: row.created_at,
            expires_at: row.expires_at,
            state: parse(&row.state)?,
            scope: parse(&row.scope)?,
            decided_by: row.decided_by,
        })
    }
}

fn all(rows: Vec<ApprovalRow>) -> Result<Vec<Approval>, StoreError> {
    rows.into_iter().map(Approval::try_from).collect()
}

/// The record of the state that `approval` has just entered. Bodies stay out of the trail.
pub fn approval_event(approval: &Approval) -> Event {
    let request = &approval.request;
    let detail = json!({
        "approval": approval.id,
        "rule": request.rule,
        "method": request.method,
        "url": request.url_without_query(),
        "scope": approval.scope,
    });
    let sandbox = format!("sandbox:{}", approval.sandbox);
    let (kind, actor) = match approval.state {
        ApprovalState::Waiting => ("approval.request", &*sandbox),
        _ => (
            "approval.decide",
            approval.decided_by.as_deref().unwrap_or(SYSTEM),
        ),
    };
    let event = Event::new(kind, actor, detail).of_sandbox(&approval.sandbox);
    event.with_outcome(approval.state.as_str())
}

async fn record_each(
    connection: &mut Connection,
    rows: Vec<ApprovalRow>,
) -> Result<Vec<Approval>, StoreError> {
    let approvals = all(rows)?;
    for approval in &approvals {
        record(&mut *connection, approval.team, &approval_event(approval)).await?;
    }
    Ok(approvals)
}

impl Store {
    /// Gives false if the sandbox has `most_waiting` requests waiting already.
    pub async fn insert_approval(
        &self,
        approval: &Approval,
        most_waiting: u32,
    ) -> Result<bool, StoreError> {
        let request = &approval.request;
        let mut transaction = self.db.begin().await?;
        let insert = sqlx::query!(
            "INSERT INTO approvals (
                 id, team, sandbox, started_by, rule, method, url, headers, body_start,
                 body_continues, created_at, expires_at, held_until, state, scope
             )
             SELECT $1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12,
                 now() + make_interval(secs => $13), 'waiting', 'once'
             WHERE (SELECT count(*) FROM approvals WHERE sandbox = $3 AND state = 'waiting') < $14",
            approval.id.0,
            approval.team.0,
            approval.sandbox.as_str(),
            approval.started_by,
            request.rule,
            request.method,
            request.url,
            Json(&request.headers) as _,
            request.body_start,
            request.body_continues,
            approval.created_at,
            approval.expires_at,
            HOLD.as_secs_f64(),
            i64::from(most_waiting),
        );
        if insert.execute(&mut *transaction).await?.rows_affected() == 0 {
            return Ok(false);
        }
        let forget = sqlx::query!(
            "DELETE FROM approvals WHERE id IN (
                 SELECT id FROM approvals WHERE sandbox = $1 AND state <> 'waiting' AND scope = 'once'
                     AND held_until < now()
                 ORDER BY id DESC OFFSET $2
             )",
            approval.sandbox.as_str(),
            SETTLED_KEPT,
        );
        forget.execute(&mut *transaction).await?;
        record(&mut *transaction, approval.team, &approval_event(approval)).await?;
        transaction.commit().await?;
        Ok(true)
    }

    pub async fn approval(
        &self,
        team: TeamId,
        id: ApprovalId,
    ) -> Result<Option<Approval>, StoreError> {
        let row = approval_query!(
            "SELECT",
            "FROM approvals WHERE team = $1 AND id = $2",
            team.0,
            id.0
        );
        row.fetch_optional(&self.db)
            .await?
            .map(Approval::try_from)
            .transpose()
    }

    /// The oldest come first, since IDs grow with time.
    pub async fn waiting_approvals(
        &self,
        team: TeamId,
        after: Option<ApprovalId>,
        limit: u32,
    ) -> Result<Vec<Approval>, StoreError> {
        let rows = approval_query!(
            "SELECT",
            "FROM approvals
             WHERE team = $1 AND state = 'waiting' AND least(expires_at, held_until) > now()
                 AND ($2::uuid IS NULL OR id > $2)
             ORDER BY id LIMIT $3",
            team.0,
            after.map(|id| id.0),
            i64::from(limit),
        );
        all(rows.fetch_all(&self.db).await?)
    }

    /// The approval, if any, that lets this sandbox past this rule for the rest of its life.
    pub async fn standing_approval(
        &self,
        team: TeamId,
        sandbox: &SandboxId,
        rule: &str,
    ) -> Result<Option<Approval>, StoreError> {
        let row = approval_query!(
            "SELECT",
            "FROM approvals
             WHERE team = $1 AND sandbox = $2 AND rule = $3 AND state = 'approved' AND scope = 'sandbox'
             ORDER BY id LIMIT 1",
            team.0,
            sandbox.as_str(),
            rule,
        );
        row.fetch_optional(&self.db)
            .await?
            .map(Approval::try_from)
            .transpose()
    }

    /// Says that the request is still held, and gives its state.
    pub async fn keep_holding(
        &self,
        approval: &Approval,
    ) -> Result<Option<ApprovalState>, StoreError> {
        let state = sqlx::query_scalar!(
            "UPDATE approvals SET held_until = now() + make_interval(secs => $3)
             WHERE team = $1 AND id = $2 RETURNING state",
            approval.team.0,
            approval.id.0,
            HOLD.as_secs_f64(),
        );
        state
            .fetch_optional(&self.db)
            .await?
            .as_deref()
            .map(parse)
            .transpose()
    }

    /// Gives what it settled: nothing if `approval` no longer waits, and otherwise that one and
    /// those that its scope covers. A person can settle only what is held and has not expired.
    pub async fn settle_approval(
        &self,
        approval: &Approval,
        state: ApprovalState,
        scope: Scope,
        person: Option<&str>,
    ) -> Result<Vec<Approval>, StoreError> {
        let mut transaction = self.db.begin().await?;
        let rows = approval_query!(
            "UPDATE approvals SET state = $5, scope = $6, decided_by = $7
             WHERE team = $1 AND sandbox = $2 AND state = 'waiting'
                 AND (id = $3 OR ($6 = 'sandbox' AND rule = $4))
                 AND ($7::text IS NULL OR least(expires_at, held_until) > now())
             RETURNING",
            "",
            approval.team.0,
            approval.sandbox.as_str(),
            approval.id.0,
            approval.request.rule,
            state.as_str(),
            scope.as_str(),
            person,
        );
        let rows = rows.fetch_all(&mut *transaction).await?;
        if !rows.iter().any(|row| row.id == approval.id.0) {
            return Ok(Vec::new());
        }
        let settled = record_each(&mut transaction, rows).await?;
        transaction.commit().await?;
        Ok(settled)
    }

    /// Across teams: withdraws the requests whose replica has gone.
    pub async fn withdraw_abandoned_approvals(&self) -> Result<(), StoreError> {
        let mut transaction = self.db.begin().await?;
        let rows = approval_query!(
            "UPDATE approvals SET state = 'withdrawn' WHERE state = 'waiting' AND held_until < now()
             RETURNING",
            "",
        );
        let rows = rows.fetch_all(&mut *transaction).await?;
        record_each(&mut transaction, rows).await?;
        Ok(transaction.commit().await?)
    }
}
