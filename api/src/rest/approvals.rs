//! Requests that wait for a person.

use axum::extract::State;
use berth_model::approval::{self, Ruling, Scope};
use berth_scheduler::Scheduler;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::extract::{Auth, Json, Path, Query};
use super::{Page, PageQuery};
use crate::public::{Api, Result};

pub(super) fn routes() -> OpenApiRouter<Api> {
    OpenApiRouter::new()
        .routes(routes!(list_approvals))
        .routes(routes!(get_approval))
        .routes(routes!(approve_request))
        .routes(routes!(deny_request))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct ApprovalPath {
    /// The approval's ID.
    approval: String,
}

#[derive(Serialize, ToSchema)]
struct Approval {
    id: String,
    sandbox: String,
    /// Who created the sandbox.
    started_by: String,
    /// The rule that holds the request.
    rule: String,
    /// Set for a call of an MCP tool, whose body is all of its arguments.
    tool: Option<HeldTool>,
    method: String,
    url: String,
    /// Pairs of name and value, with credentials masked.
    #[schema(value_type = Vec<Vec<String>>)]
    headers: Vec<(String, String)>,
    /// Bytes that are not UTF-8 show as U+FFFD.
    body_start: String,
    /// Whether the body is longer than what is shown.
    body_continues: bool,
    /// `waiting`, `approved`, `denied`, `expired` or `withdrawn`.
    state: String,
    /// `once` or `sandbox`.
    scope: String,
    decided_by: Option<String>,
    created_at: DateTime<Utc>,
    expires_at: DateTime<Utc>,
}

#[derive(Serialize, ToSchema)]
struct HeldTool {
    server: String,
    name: String,
}

impl From<approval::Approval> for Approval {
    fn from(approval: approval::Approval) -> Self {
        let request = approval.request;
        Self {
            id: approval.id.to_string(),
            sandbox: approval.sandbox.to_string(),
            started_by: approval.started_by,
            tool: request.tool_call().map(|(server, name)| HeldTool {
                server: server.to_owned(),
                name: name.to_owned(),
            }),
            rule: request.rule,
            method: request.method,
            url: request.url,
            headers: request.headers,
            body_start: String::from_utf8_lossy(&request.body_start).into_owned(),
            body_continues: request.body_continues,
            state: approval.state.to_string(),
            scope: approval.scope.to_string(),
            decided_by: approval.decided_by,
            created_at: approval.created_at,
            expires_at: approval.expires_at,
        }
    }
}

/// List the requests that wait, oldest first
#[utoipa::path(
    get, path = "/approvals", params(PageQuery),
    responses((status = OK, body = Page<Approval>, description = "One page"))
)]
async fn list_approvals(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<Approval>>> {
    let page = scheduler.approvals(&caller, page.into()).await?;
    Ok(Json(Page::new(page.items, page.next)))
}

/// Show a held request, also once it is decided
#[utoipa::path(
    get, path = "/approvals/{approval}", params(ApprovalPath),
    responses((status = OK, body = Approval, description = "The request and its state"))
)]
async fn get_approval(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<ApprovalPath>,
) -> Result<Json<Approval>> {
    Ok(Json(
        scheduler.approval(&caller, &path.approval).await?.into(),
    ))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Approve {
    /// `once`, the default, or `sandbox` for all that this rule holds for this sandbox.
    #[serde(default)]
    #[schema(value_type = String)]
    scope: Scope,
}

/// Let a held request go, as a person
#[utoipa::path(
    post, path = "/approvals/{approval}/approve", params(ApprovalPath), request_body = Approve,
    responses((status = OK, body = Approval, description = "It is sent if its client still waits"))
)]
async fn approve_request(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<ApprovalPath>,
    Json(request): Json<Approve>,
) -> Result<Json<Approval>> {
    let ruling = Ruling::Approve(request.scope);
    Ok(Json(
        scheduler
            .decide(&caller, &path.approval, ruling)
            .await?
            .into(),
    ))
}

/// Refuse a held request, as a person
#[utoipa::path(
    post, path = "/approvals/{approval}/deny", params(ApprovalPath),
    responses((status = OK, body = Approval, description = "Its client gets a 403"))
)]
async fn deny_request(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<ApprovalPath>,
) -> Result<Json<Approval>> {
    Ok(Json(
        scheduler
            .decide(&caller, &path.approval, Ruling::Deny)
            .await?
            .into(),
    ))
}
