//! Reading, following, exporting and verifying the audit trail.

mod export;

use std::time::Duration;

use axum::extract::State;
use axum::response::Response;
use berth_model::audit::{Filter, Row};
use berth_scheduler::{MAX_AUDIT_ROWS, Scheduler};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use self::export::Format;
pub(crate) use self::export::cell as csv_cell;
use super::extract::{Auth, Json, Query};
use super::{Page, download};
use crate::public::{Api, Result};

const DEFAULT_ROWS: u32 = 100;

pub(super) fn routes() -> OpenApiRouter<Api> {
    OpenApiRouter::new()
        .routes(routes!(list_audit))
        .routes(routes!(export_audit))
        .routes(routes!(verify_audit))
}

#[derive(Serialize, ToSchema)]
struct AuditRow {
    /// The row's place in the team's trail, from 1.
    seq: i64,
    time: DateTime<Utc>,
    kind: String,
    actor: String,
    sandbox: Option<String>,
    outcome: String,
    #[schema(value_type = Object)]
    detail: Value,
}

impl From<Row> for AuditRow {
    fn from(Row { seq, event, .. }: Row) -> Self {
        // Only tampering makes it anything but JSON, and then it is evidence to be shown.
        let detail = serde_json::from_str(&event.detail);
        Self {
            seq,
            time: event.time,
            kind: event.kind,
            actor: event.actor,
            sandbox: event.sandbox,
            outcome: event.outcome,
            detail: detail.unwrap_or_else(|_| serde_json::json!({ "malformed": event.detail })),
        }
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct AuditQuery {
    /// An ID, or the name of a sandbox that is still remembered.
    sandbox: Option<String>,
    /// A kind such as `egress.request`, or a family such as `egress`.
    kind: Option<String>,
    actor: Option<String>,
    outcome: Option<String>,
    since: Option<DateTime<Utc>>,
    until: Option<DateTime<Utc>>,
    /// The `seq` of the last row already seen, which is what `next_cursor` holds.
    cursor: Option<i64>,
    #[serde(default)]
    newest_first: bool,
    /// For a listing: from 1 to 1000. The default is 100.
    limit: Option<u32>,
    /// For a listing: if no row matches, wait this long for one, but no more than 60.
    #[serde(default)]
    wait_seconds: u32,
    /// For an export: `jsonl`, the default, or `csv`.
    #[serde(default)]
    #[param(value_type = Option<String>)]
    format: Format,
}

impl AuditQuery {
    fn filter(self) -> Filter {
        let mut filter = Filter {
            sandbox: self.sandbox,
            kind: self.kind,
            actor: self.actor,
            outcome: self.outcome,
            since: self.since,
            until: self.until,
            newest_first: self.newest_first,
            ..Filter::default()
        };
        continue_from(&mut filter, self.cursor);
        filter
    }
}

fn continue_from(filter: &mut Filter, seq: Option<i64>) {
    match filter.newest_first {
        true => filter.before_seq = seq,
        false => filter.after_seq = seq,
    }
}

/// The last row of a full page, after which there may be more.
fn next_cursor(rows: &[Row], limit: u32) -> Option<i64> {
    rows.last()
        .filter(|_| rows.len() == limit as usize)
        .map(|row| row.seq)
}

/// List or follow the audit trail
#[utoipa::path(
    get, path = "/audit", params(AuditQuery),
    responses((status = OK, body = Page<AuditRow>, description = "One page"))
)]
async fn list_audit(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Query(query): Query<AuditQuery>,
) -> Result<Json<Page<AuditRow>>> {
    let wait = Duration::from_secs(query.wait_seconds.into());
    let limit = query.limit.unwrap_or(DEFAULT_ROWS);
    let rows = scheduler
        .audit(&caller, query.filter(), limit, wait)
        .await?;
    let next = next_cursor(&rows, limit).map(|seq| seq.to_string());
    Ok(Json(Page::new(rows, next)))
}

/// Export every matching row
#[utoipa::path(
    get, path = "/audit/export", params(AuditQuery),
    responses((status = OK, description = "The rows. A failure midway breaks the connection",
        content((String = "application/jsonl"), (String = "text/csv"))))
)]
async fn export_audit(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Query(query): Query<AuditQuery>,
) -> Result<Response> {
    let format = query.format;
    let read = move |mut filter: Filter| {
        let (scheduler, caller) = (scheduler.clone(), caller.clone());
        async move {
            let rows = scheduler
                .audit(&caller, filter.clone(), MAX_AUDIT_ROWS, Duration::ZERO)
                .await?;
            let next = next_cursor(&rows, MAX_AUDIT_ROWS);
            continue_from(&mut filter, next);
            let lines = rows.into_iter().map(|row| format.line(&row.into()));
            Ok((lines.collect(), next.map(|_| filter)))
        }
    };
    download::in_pages(
        format.content_type(),
        format.heading(),
        query.filter(),
        read,
    )
    .await
}

#[derive(Serialize, ToSchema)]
struct Verification {
    intact: bool,
    /// What is wrong, for people.
    faults: Vec<String>,
    /// Retention has removed the rows up to here.
    pruned_through: i64,
    last_seq: i64,
    /// Rows up to here are under a signed checkpoint.
    checkpointed_through: i64,
    /// Verifies the checkpoints: Ed25519, in hex.
    public_key: String,
}

/// Check that no row was changed, removed or cut from the end
#[utoipa::path(
    post, path = "/audit/verify",
    responses((status = OK, body = Verification, description = "The findings, good or bad"))
)]
async fn verify_audit(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
) -> Result<Json<Verification>> {
    let found = scheduler.verify_audit(&caller).await?;
    Ok(Json(Verification {
        intact: found.faults.is_empty(),
        faults: found.faults.iter().map(ToString::to_string).collect(),
        pruned_through: found.pruned_through,
        last_seq: found.last_seq,
        checkpointed_through: found.checkpointed_through,
        public_key: found.public_key,
    }))
}
