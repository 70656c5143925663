//! What a team may use, and what it has used.

use axum::extract::State;
use axum::response::Response;
use berth_model::Caller;
use berth_model::quota::{self, Step, UsageFilter};
use berth_scheduler::{PageRequest, Scheduler};
use chrono::{DateTime, SecondsFormat, Utc};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::audit::csv_cell;
use super::extract::{Auth, Json, Query};
use super::{Page, download};
use crate::public::{Api, Result};

const CSV_HEADING: &str =
    "team,start,sandboxes_created,sandbox_hours,cpu_hours,memory_gib_hours,stored_gib_hours\r\n";

pub(super) fn routes() -> OpenApiRouter<Api> {
    OpenApiRouter::new()
        .routes(routes!(get_quota, set_quota))
        .routes(routes!(list_usage))
        .routes(routes!(export_usage))
}

/// Null, or left out, means no limit.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct QuotaLimits {
    /// Those that run or are starting. Paused ones count only as stored bytes.
    sandboxes: Option<u32>,
    cpus: Option<u32>,
    memory_mib: Option<u32>,
    /// Paused sandboxes, snapshots, templates and volumes.
    stored_mib: Option<u32>,
    /// For the team's programs together, and again for its people.
    requests_per_second: Option<u32>,
}

#[derive(Serialize, ToSchema)]
struct QuotaInUse {
    sandboxes: u64,
    cpus: u64,
    memory_mib: u64,
    stored_mib: u64,
}

#[derive(Serialize, ToSchema)]
struct Quota {
    limits: QuotaLimits,
    in_use: QuotaInUse,
}

async fn view(scheduler: &Scheduler, caller: &Caller) -> Result<Json<Quota>> {
    let (limits, in_use) = scheduler.quota(caller).await?;
    Ok(Json(Quota {
        limits: QuotaLimits {
            sandboxes: limits.sandboxes,
            cpus: limits.cpus,
            memory_mib: limits.memory_mib,
            stored_mib: limits.stored_mib,
            requests_per_second: limits.requests_per_second,
        },
        in_use: QuotaInUse {
            sandboxes: in_use.sandboxes,
            cpus: in_use.cpus,
            memory_mib: in_use.memory_mib,
            stored_mib: in_use.stored_mib,
        },
    }))
}

/// Show the team's quota, and how much of it is in use
#[utoipa::path(
    get, path = "/quota",
    responses((status = OK, body = Quota, description = "The quota"))
)]
async fn get_quota(State(scheduler): State<Scheduler>, Auth(caller): Auth) -> Result<Json<Quota>> {
    view(&scheduler, &caller).await
}

/// Replace the team's quota, as an operator
#[utoipa::path(
    put, path = "/quota", request_body = QuotaLimits,
    responses((status = OK, body = Quota, description = "The quota. Nothing that exceeds it is ended"))
)]
async fn set_quota(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Json(limits): Json<QuotaLimits>,
) -> Result<Json<Quota>> {
    let quota = quota::Quota {
        sandboxes: limits.sandboxes,
        cpus: limits.cpus,
        memory_mib: limits.memory_mib,
        stored_mib: limits.stored_mib,
        requests_per_second: limits.requests_per_second,
    };
    scheduler.set_quota(&caller, quota).await?;
    view(&scheduler, &caller).await
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct UsageQuery {
    /// Counts the hours that start at this time or later.
    since: Option<DateTime<Utc>>,
    /// Counts the hours that start before this time.
    until: Option<DateTime<Utc>>,
    /// `hour`, `day` (the default) or `month`, in UTC.
    #[param(value_type = Option<String>)]
    step: Option<Step>,
    /// Every team's, for an operator.
    #[serde(default)]
    all_teams: bool,
    /// From 1 to 1000, which is the default.
    limit: Option<u32>,
    /// The `next_cursor` of the page before.
    cursor: Option<String>,
}

impl UsageQuery {
    fn split(self) -> (UsageFilter, PageRequest) {
        let filter = UsageFilter {
            since: self.since,
            until: self.until,
            step: self.step.unwrap_or(Step::Day),
            all_teams: self.all_teams,
        };
        let (limit, token) = (self.limit, self.cursor);
        (filter, PageRequest { limit, token })
    }
}

/// What one team held in one period: sizes as they were asked for, not load.
#[derive(Serialize, ToSchema)]
struct Usage {
    team: String,
    start: DateTime<Utc>,
    sandboxes_created: u64,
    sandbox_hours: f64,
    cpu_hours: f64,
    memory_gib_hours: f64,
    stored_gib_hours: f64,
}

impl From<quota::Usage> for Usage {
    fn from(usage: quota::Usage) -> Self {
        Self {
            team: usage.team_name,
            start: usage.start,
            sandboxes_created: usage.sandboxes_created,
            sandbox_hours: usage.sandbox_hours,
            cpu_hours: usage.cpu_hours,
            memory_gib_hours: usage.memory_gib_hours,
            stored_gib_hours: usage.stored_gib_hours,
        }
    }
}

fn csv_line(usage: &quota::Usage) -> String {
    format!(
        "{},{},{},{},{},{},{}\r\n",
        csv_cell(&usage.team_name),
        usage.start.to_rfc3339_opts(SecondsFormat::Secs, true),
        usage.sandboxes_created,
        usage.sandbox_hours,
        usage.cpu_hours,
        usage.memory_gib_hours,
        usage.stored_gib_hours,
    )
}

/// List usage by period, oldest first
#[utoipa::path(
    get, path = "/usage", params(UsageQuery),
    responses((status = OK, body = Page<Usage>, description = "One page. Periods without use are left out"))
)]
async fn list_usage(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Query(query): Query<UsageQuery>,
) -> Result<Json<Page<Usage>>> {
    let (filter, page) = query.split();
    let page = scheduler.usage(&caller, filter, page).await?;
    Ok(Json(Page::new(page.items, page.next)))
}

/// Export usage for a spreadsheet
#[utoipa::path(
    get, path = "/usage/export", params(UsageQuery),
    responses((status = OK, body = String, content_type = "text/csv",
        description = "Every period. A failure midway breaks the connection"))
)]
async fn export_usage(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Query(query): Query<UsageQuery>,
) -> Result<Response> {
    let (filter, first) = query.split();
    let read = move |page| {
        let (scheduler, caller) = (scheduler.clone(), caller.clone());
        async move {
            let found = scheduler.usage(&caller, filter, page).await?;
            let next = found.next.map(|token| PageRequest {
                limit: None,
                token: Some(token),
            });
            Ok((found.items.iter().map(csv_line).collect(), next))
        }
    };
    download::in_pages("text/csv", CSV_HEADING, first, read).await
}
