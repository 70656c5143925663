//! The fleet's hosts, and the tokens with which they join. For operators.

use axum::extract::State;
use berth_scheduler::{HostState, Scheduler};
use chrono::{DateTime, Utc};
use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Page;
use super::extract::{Auth, Json, Path, Query};
use crate::public::{Api, Result};

pub(super) fn routes() -> OpenApiRouter<Api> {
    OpenApiRouter::new()
        .routes(routes!(list_hosts))
        .routes(routes!(remove_host))
        .routes(routes!(drain_host))
        .routes(routes!(undrain_host))
        .routes(routes!(create_join_token))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct HostPath {
    /// The host's ID or name.
    host: String,
}

#[derive(Serialize, ToSchema)]
struct Host {
    id: String,
    name: String,
    /// Where replicas reach it. Empty while it is joining.
    address: String,
    /// `joining`, `ready`, `silent` or `lost`.
    state: String,
    /// A drain is done when `sandboxes` is 0.
    draining: bool,
    isolation: Option<String>,
    runtime_version: String,
    sandboxes: u64,
    max_sandboxes: u32,
    memory_claimed_mib: u64,
    memory_mib: u64,
    /// Sandboxes that wait in its pools.
    pooled: u32,
    seen_at: Option<DateTime<Utc>>,
}

impl From<berth_scheduler::Host> for Host {
    fn from(host: berth_scheduler::Host) -> Self {
        let facts = host.facts;
        Self {
            id: facts.id.to_string(),
            name: facts.name,
            address: facts.address,
            state: host.state.to_string(),
            draining: host.draining,
            isolation: (host.state != HostState::Joining).then(|| facts.isolation.to_string()),
            runtime_version: facts.runtime_version,
            sandboxes: host.sandboxes,
            max_sandboxes: facts.max_sandboxes,
            memory_claimed_mib: host.memory_claimed_mib,
            memory_mib: facts.memory_mib,
            pooled: host.pooled,
            seen_at: host.seen_at,
        }
    }
}

/// List the hosts, by name
#[utoipa::path(
    get, path = "/hosts",
    responses((status = OK, body = Page<Host>, description = "All of them"))
)]
async fn list_hosts(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
) -> Result<Json<Page<Host>>> {
    Ok(Json(Page::whole(scheduler.hosts(&caller).await?)))
}

/// Move a host's sandboxes to others, and give it no new ones
#[utoipa::path(
    post, path = "/hosts/{host}/drain", params(HostPath),
    responses((status = OK, body = Host, description = "The host, which empties in the background"))
)]
async fn drain_host(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<HostPath>,
) -> Result<Json<Host>> {
    Ok(Json(
        scheduler
            .set_draining(&caller, &path.host, true)
            .await?
            .into(),
    ))
}

/// Let a host take sandboxes again
#[utoipa::path(
    post, path = "/hosts/{host}/undrain", params(HostPath),
    responses((status = OK, body = Host, description = "The host"))
)]
async fn undrain_host(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<HostPath>,
) -> Result<Json<Host>> {
    Ok(Json(
        scheduler
            .set_draining(&caller, &path.host, false)
            .await?
            .into(),
    ))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct RemoveHost {
    /// Remove it even if it holds sandboxes, which are then lost.
    #[serde(default)]
    force: bool,
}

/// Remove a host, and refuse its certificate for good
#[utoipa::path(
    delete, path = "/hosts/{host}", params(HostPath, RemoveHost),
    responses((status = NO_CONTENT, description = "It is removed"))
)]
async fn remove_host(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<HostPath>,
    Query(query): Query<RemoveHost>,
) -> Result<StatusCode> {
    scheduler
        .remove_host(&caller, &path.host, query.force)
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewJoinToken {
    /// Up to seven days. The default is an hour.
    valid_seconds: Option<u32>,
}

#[derive(Serialize, ToSchema)]
struct JoinToken {
    /// It is shown only here.
    token: String,
    expires_at: DateTime<Utc>,
}

/// Make a token that lets one host join
#[utoipa::path(
    post, path = "/join-tokens", request_body = NewJoinToken,
    responses((status = CREATED, body = JoinToken, description = "The token"))
)]
async fn create_join_token(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Json(request): Json<NewJoinToken>,
) -> Result<(StatusCode, Json<JoinToken>)> {
    let (token, expires_at) = scheduler.join_token(&caller, request.valid_seconds).await?;
    Ok((StatusCode::CREATED, Json(JoinToken { token, expires_at })))
}
