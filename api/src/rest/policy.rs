//! The team's and the organisation's policy, and what each sandbox asks of the network.

use axum::extract::State;
use berth_model::Caller;
use berth_model::policy::NetworkRequest;
use berth_scheduler::{PolicyChange, Scheduler};
use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::extract::{Auth, Json, Path};
use super::sandboxes::SandboxPath;
use crate::public::create::StrictNetwork;
use crate::public::{Api, Result};

pub(super) fn routes() -> OpenApiRouter<Api> {
    OpenApiRouter::new()
        .routes(routes!(get_policy, apply_policy))
        .routes(routes!(get_organisation_policy, apply_organisation_policy))
        .routes(routes!(allow_host))
        .routes(routes!(deny_host))
        .routes(routes!(check_policy))
        .routes(routes!(get_network, set_network))
}

#[derive(Serialize, ToSchema)]
struct Policy {
    /// The TOML file, as it was applied.
    text: String,
    /// 0 for the built-in policy, and one more with each change.
    version: u64,
}

impl From<berth_scheduler::Policy> for Policy {
    fn from(policy: berth_scheduler::Policy) -> Self {
        Self {
            text: policy.text,
            version: policy.version,
        }
    }
}

/// Show the team's policy
#[utoipa::path(
    get, path = "/policy",
    responses((status = OK, body = Policy, description = "The policy in force"))
)]
async fn get_policy(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
) -> Result<Json<Policy>> {
    Ok(Json(scheduler.policy(&caller).await?.into()))
}

async fn change(
    scheduler: &Scheduler,
    caller: &Caller,
    change: PolicyChange,
) -> Result<Json<Policy>> {
    Ok(Json(scheduler.change_policy(caller, change).await?.into()))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct ApplyPolicy {
    /// A TOML file. If it is refused, the old policy stays in force.
    text: String,
}

/// Replace the team's policy, as an administrator
#[utoipa::path(
    put, path = "/policy", request_body = ApplyPolicy,
    responses((status = OK, body = Policy, description = "Running sandboxes are under it"))
)]
async fn apply_policy(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Json(request): Json<ApplyPolicy>,
) -> Result<Json<Policy>> {
    change(&scheduler, &caller, PolicyChange::Replace(request.text)).await
}

/// Show the organisation's policy, which caps every team's
#[utoipa::path(
    get, path = "/organisation/policy",
    responses((status = OK, body = Policy, description = "The policy in force"))
)]
async fn get_organisation_policy(
    State(scheduler): State<Scheduler>,
    _: Auth,
) -> Result<Json<Policy>> {
    Ok(Json(scheduler.organisation_policy().await?.into()))
}

/// Replace the organisation's policy, as an operator
#[utoipa::path(
    put, path = "/organisation/policy", request_body = ApplyPolicy,
    responses((status = OK, body = Policy, description = "Running sandboxes are under it"))
)]
async fn apply_organisation_policy(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Json(request): Json<ApplyPolicy>,
) -> Result<Json<Policy>> {
    let applied = scheduler.apply_organisation_policy(&caller, request.text);
    Ok(Json(applied.await?.into()))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct PolicyHost {
    /// A name, wildcard, address, range or preset, as in the policy file.
    host: String,
}

/// Add a host to the policy's default, as an administrator
#[utoipa::path(
    post, path = "/policy/allow", request_body = PolicyHost,
    responses((status = OK, body = Policy, description = "The edited policy"))
)]
async fn allow_host(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Json(request): Json<PolicyHost>,
) -> Result<Json<Policy>> {
    change(&scheduler, &caller, PolicyChange::Allow(request.host)).await
}

/// Close a host to every sandbox of the team, as an administrator
#[utoipa::path(
    post, path = "/policy/deny", request_body = PolicyHost,
    responses((status = OK, body = Policy, description = "The edited policy"))
)]
async fn deny_host(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Json(request): Json<PolicyHost>,
) -> Result<Json<Policy>> {
    change(&scheduler, &caller, PolicyChange::Deny(request.host)).await
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct CheckPolicy {
    url: String,
    /// The default is GET.
    method: Option<String>,
    /// The default is a sandbox that asked for nothing.
    sandbox: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Decision {
    /// `allow`, `deny` or `ask`.
    action: String,
    /// The rule that decided, if one did.
    rule: Option<String>,
    reason: String,
}

/// Explain what would become of a request, without sending it
#[utoipa::path(
    post, path = "/policy/check", request_body = CheckPolicy,
    responses((status = OK, body = Decision, description = "The decision"))
)]
async fn check_policy(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Json(request): Json<CheckPolicy>,
) -> Result<Json<Decision>> {
    let (sandbox, method) = (
        request.sandbox.as_deref(),
        request.method.as_deref().unwrap_or("GET"),
    );
    let decision = scheduler
        .check_policy(&caller, sandbox, method, &request.url)
        .await?;
    Ok(Json(Decision {
        action: decision.action.to_string(),
        rule: decision.rule,
        reason: decision.reason,
    }))
}

/// Show what a sandbox has asked of the network
#[utoipa::path(
    get, path = "/sandboxes/{sandbox}/network", params(SandboxPath),
    responses((status = OK, body = Object, description = "The fields of E2B's `network`"))
)]
async fn get_network(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<SandboxPath>,
) -> Result<Json<NetworkRequest>> {
    Ok(Json(scheduler.network(&caller, &path.sandbox).await?))
}

/// Replace what a sandbox asks of the network
#[utoipa::path(
    put, path = "/sandboxes/{sandbox}/network", params(SandboxPath),
    request_body(content = Object, description = "The fields of E2B's `network`"),
    responses((status = NO_CONTENT, description = "It is in force"))
)]
async fn set_network(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<SandboxPath>,
    Json(network): Json<StrictNetwork>,
) -> Result<StatusCode> {
    scheduler
        .set_network(&caller, &path.sandbox, network.into())
        .await?;
    Ok(StatusCode::NO_CONTENT)
}
