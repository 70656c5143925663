//! Pause, resume, fork and snapshots.

use axum::extract::State;
use berth_scheduler::{PageRequest, Scheduler, SnapshotFilter};
use http::StatusCode;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Page;
use super::extract::{Auth, Json, Path, Query};
use super::sandboxes::SandboxPath;
use crate::public::state::{CreateSnapshot, ForkSandbox, Forks, PauseSandbox, ResumeSandbox};
use crate::public::views::{Sandbox, Snapshot};
use crate::public::{Api, Result};

pub(super) fn routes() -> OpenApiRouter<Api> {
    OpenApiRouter::new()
        .routes(routes!(pause_sandbox))
        .routes(routes!(resume_sandbox))
        .routes(routes!(fork_sandbox))
        .routes(routes!(create_snapshot))
        .routes(routes!(list_snapshots))
        .routes(routes!(remove_snapshot))
}

/// Store a sandbox and free its place on the host
///
/// After a failure it is still running.
#[utoipa::path(
    post, path = "/sandboxes/{sandbox}/pause", params(SandboxPath), request_body = PauseSandbox,
    responses((status = OK, body = Sandbox, description = "It is stored"))
)]
async fn pause_sandbox(
    State(api): State<Api>,
    Auth(caller): Auth,
    Path(path): Path<SandboxPath>,
    Json(request): Json<PauseSandbox>,
) -> Result<Json<Sandbox>> {
    api.pause_sandbox(&caller, &path.sandbox, request)
        .await
        .map(Json)
}

/// Resume a paused sandbox, or extend the life of a running one
///
/// After a failure it is still paused.
#[utoipa::path(
    post, path = "/sandboxes/{sandbox}/resume", params(SandboxPath), request_body = ResumeSandbox,
    responses((status = OK, body = Sandbox, description = "It is running"))
)]
async fn resume_sandbox(
    State(api): State<Api>,
    Auth(caller): Auth,
    Path(path): Path<SandboxPath>,
    Json(request): Json<ResumeSandbox>,
) -> Result<Json<Sandbox>> {
    api.resume_sandbox(&caller, &path.sandbox, request)
        .await
        .map(Json)
}

/// Start copies of a running sandbox, with its memory and files
#[utoipa::path(
    post, path = "/sandboxes/{sandbox}/fork", params(SandboxPath), request_body = ForkSandbox,
    responses((status = CREATED, body = Forks, description = "At least one has started"))
)]
async fn fork_sandbox(
    State(api): State<Api>,
    Auth(caller): Auth,
    Path(path): Path<SandboxPath>,
    Json(request): Json<ForkSandbox>,
) -> Result<(StatusCode, Json<Forks>)> {
    let forks = api.fork_sandbox(&caller, &path.sandbox, request).await?;
    Ok((StatusCode::CREATED, Json(forks)))
}

/// Take a snapshot of a sandbox, which runs on
#[utoipa::path(
    post, path = "/sandboxes/{sandbox}/snapshots", params(SandboxPath),
    request_body = CreateSnapshot,
    responses((status = CREATED, body = Snapshot, description = "It is stored"))
)]
async fn create_snapshot(
    State(api): State<Api>,
    Auth(caller): Auth,
    Path(path): Path<SandboxPath>,
    Json(request): Json<CreateSnapshot>,
) -> Result<(StatusCode, Json<Snapshot>)> {
    let snapshot = api
        .snapshot_sandbox(&caller, &path.sandbox, request)
        .await?;
    Ok((StatusCode::CREATED, Json(snapshot)))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct SnapshotQuery {
    /// Only those taken of the sandbox with this ID.
    sandbox: Option<String>,
    /// Only those of this name.
    name: Option<String>,
    #[param(minimum = 1, maximum = 100)]
    limit: Option<u32>,
    /// The `next_cursor` of the page before.
    cursor: Option<String>,
}

/// List snapshots, newest first
#[utoipa::path(
    get, path = "/snapshots", params(SnapshotQuery),
    responses((status = OK, body = Page<Snapshot>, description = "One page"))
)]
async fn list_snapshots(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Query(query): Query<SnapshotQuery>,
) -> Result<Json<Page<Snapshot>>> {
    let SnapshotQuery {
        sandbox,
        name,
        limit,
        cursor: token,
    } = query;
    let (filter, page) = (
        SnapshotFilter { sandbox, name },
        PageRequest { limit, token },
    );
    let page = scheduler.snapshots(&caller, filter, page).await?;
    Ok(Json(Page::new(page.items, page.next)))
}

/// Remove a snapshot
#[utoipa::path(
    delete, path = "/snapshots/{snapshot}",
    params(("snapshot" = String, Path, description = "Its ID or name, with `/` as `%2F`.")),
    responses((status = NO_CONTENT, description = "It is gone"))
)]
async fn remove_snapshot(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(snapshot): Path<String>,
) -> Result<StatusCode> {
    scheduler.remove_template(&caller, &snapshot).await?;
    Ok(StatusCode::NO_CONTENT)
}
