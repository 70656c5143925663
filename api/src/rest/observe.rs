//! A sandbox's ports, log and use of resources.

use axum::extract::State;
use berth_scheduler::Scheduler;
use chrono::{DateTime, Utc};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Page;
use super::extract::{Auth, Json, Path, Query};
use super::sandboxes::SandboxPath;
use crate::public::views::{LogLine, Port, Sample};
use crate::public::{Api, Result};

pub(super) fn routes() -> OpenApiRouter<Api> {
    OpenApiRouter::new()
        .routes(routes!(list_ports))
        .routes(routes!(get_logs))
        .routes(routes!(get_metrics))
}

/// List the TCP ports on which a sandbox listens
#[utoipa::path(
    get, path = "/sandboxes/{sandbox}/ports", params(SandboxPath),
    responses((status = OK, body = Page<Port>, description = "All of them"))
)]
async fn list_ports(
    State(api): State<Api>,
    Auth(caller): Auth,
    Path(path): Path<SandboxPath>,
) -> Result<Json<Page<Port>>> {
    Ok(Json(Page::whole(api.ports(&caller, &path.sandbox).await?)))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct LogQuery {
    /// Only lines from this time on.
    since: Option<DateTime<Utc>>,
}

/// Read a sandbox's log
#[utoipa::path(
    get, path = "/sandboxes/{sandbox}/logs", params(SandboxPath, LogQuery),
    responses((status = OK, body = Page<LogLine>, description = "Oldest first"))
)]
async fn get_logs(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<SandboxPath>,
    Query(query): Query<LogQuery>,
) -> Result<Json<Page<LogLine>>> {
    let since = query.since.map_or(0, |time| time.timestamp_millis());
    Ok(Json(Page::whole(
        scheduler.logs(&caller, &path.sandbox, since).await?,
    )))
}

/// Read a sandbox's recent use of CPU, memory and disk
#[utoipa::path(
    get, path = "/sandboxes/{sandbox}/metrics", params(SandboxPath),
    responses((status = OK, body = Page<Sample>, description = "Oldest first"))
)]
async fn get_metrics(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<SandboxPath>,
) -> Result<Json<Page<Sample>>> {
    let metrics = scheduler.metrics(&caller, &path.sandbox).await?;
    Ok(Json(Page::whole(metrics.samples)))
}
