//! A team's activity at a glance.

use axum::extract::State;
use berth_scheduler::Scheduler;
use chrono::{DateTime, Utc};
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::extract::{Auth, Json};
use crate::public::{Api, Result};

pub(super) fn routes() -> OpenApiRouter<Api> {
    OpenApiRouter::new().routes(routes!(get_overview))
}

#[derive(Serialize, ToSchema)]
struct Overview {
    /// Sandboxes in this state now.
    starting: i64,
    running: i64,
    paused: i64,
    waiting_approvals: i64,
    /// From a new sandbox's record to its running, over all of `hours`. Null if none started.
    start_ms_median: Option<f64>,
    start_ms_p95: Option<f64>,
    /// The present hour and the 23 before it, oldest first.
    hours: Vec<OverviewHour>,
}

#[derive(Serialize, ToSchema)]
struct OverviewHour {
    start: DateTime<Utc>,
    /// New sandboxes that came to run. Resumes do not count.
    starts: i64,
    /// Those of them that a pool had ready.
    pool_hits: i64,
    /// Audit rows with the outcome `denied`.
    denials: i64,
}

/// Count the team's sandboxes, starts, denials and waiting approvals
#[utoipa::path(
    get, path = "/overview",
    responses((status = OK, body = Overview, description = "The figures"))
)]
async fn get_overview(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
) -> Result<Json<Overview>> {
    let overview = scheduler.overview(&caller).await?;
    let hours = overview.hours.into_iter().map(|hour| OverviewHour {
        start: hour.start,
        starts: hour.starts,
        pool_hits: hour.pool_hits,
        denials: hour.denials,
    });
    Ok(Json(Overview {
        starting: overview.starting,
        running: overview.running,
        paused: overview.paused,
        waiting_approvals: overview.waiting_approvals,
        start_ms_median: overview.start_ms_median,
        start_ms_p95: overview.start_ms_p95,
        hours: hours.collect(),
    }))
}
