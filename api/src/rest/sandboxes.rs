//! Creating, finding and ending sandboxes.

use axum::extract::State;
use berth_model::SandboxFilter;
use berth_model::limits::{quoted, timeout_from_seconds};
use berth_scheduler::{PageRequest, Scheduler};
use http::{HeaderMap, StatusCode};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Page;
use super::extract::{Auth, Json, Path, Query};
use crate::public::create::CreateSandbox;
use crate::public::views::Sandbox;
use crate::public::{Api, ApiError, Result};

pub(super) fn routes() -> OpenApiRouter<Api> {
    OpenApiRouter::new()
        .routes(routes!(create_sandbox, list_sandboxes))
        .routes(routes!(get_sandbox, kill_sandbox))
        .routes(routes!(set_timeout))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct SandboxPath {
    /// The sandbox's ID or name.
    pub sandbox: String,
}

/// Create a sandbox
#[utoipa::path(
    post, path = "/sandboxes",
    params(("Idempotency-Key" = Option<String>, Header, nullable = false,
        description = "Creates with the same key make one sandbox.")),
    request_body = CreateSandbox,
    responses((status = CREATED, body = Sandbox, description = "It is ready for commands"))
)]
async fn create_sandbox(
    State(api): State<Api>,
    Auth(caller): Auth,
    headers: HeaderMap,
    Json(request): Json<CreateSandbox>,
) -> Result<(StatusCode, Json<Sandbox>)> {
    let key = headers
        .get("idempotency-key")
        .map(|key| key.to_str().map(String::from));
    let key = key
        .transpose()
        .map_err(|_| ApiError::invalid("Idempotency-Key must be ASCII"))?;
    let sandbox = api.create(&caller, request, key).await?;
    Ok((StatusCode::CREATED, Json(sandbox)))
}

/// List sandboxes, newest first
///
/// Each parameter `metadata.KEY=VALUE` keeps only the sandboxes with that label.
#[utoipa::path(
    get, path = "/sandboxes",
    params(
        ("template" = Option<String>, Query, description = "Only those of this template."),
        ("state" = Option<String>, Query,
            description = "States, with commas between them. The default is all but `ended`."),
        ("search" = Option<String>, Query,
            description = "Part of the ID, name, template or creator, or of a label as `KEY=VALUE`."),
        ("limit" = Option<u32>, Query, minimum = 1, maximum = 100),
        ("cursor" = Option<String>, Query, description = "The `next_cursor` of the page before."),
    ),
    responses((status = OK, body = Page<Sandbox>, description = "One page"))
)]
async fn list_sandboxes(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Query(parameters): Query<Vec<(String, String)>>,
) -> Result<Json<Page<Sandbox>>> {
    let (filter, page) = listing(parameters)?;
    let page = scheduler.list(&caller, filter, page).await?;
    Ok(Json(Page::new(page.items, page.next)))
}

fn listing(parameters: Vec<(String, String)>) -> Result<(SandboxFilter, PageRequest)> {
    let (mut filter, mut page) = (SandboxFilter::default(), PageRequest::default());
    for (name, value) in parameters {
        let refusal = |fault| ApiError::invalid(format!("the parameter {} {fault}", quoted(&name)));
        let repeated = match (name.as_str(), name.strip_prefix("metadata.")) {
            (_, Some(key)) => filter.metadata.insert(key.to_owned(), value).is_some(),
            ("template", _) => filter.template.replace(value).is_some(),
            ("search", _) => filter.search.replace(value).is_some(),
            ("state", _) => {
                let states: Result<_, _> = value.split(',').map(str::parse).collect();
                let states = states.map_err(berth_scheduler::Error::from)?;
                !std::mem::replace(&mut filter.states, states).is_empty()
            }
            ("cursor", _) => page.token.replace(value).is_some(),
            ("limit", _) => {
                let limit = value
                    .parse()
                    .map_err(|_| refusal("must be a positive number"))?;
                page.limit.replace(limit).is_some()
            }
            _ => {
                return Err(refusal(
                    "is unknown; use state, search, template, metadata.KEY, limit or cursor",
                ));
            }
        };
        if repeated {
            return Err(refusal("is given twice"));
        }
    }
    Ok((filter, page))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct DescribeQuery {
    /// Describes one that ended in the last day, which is otherwise the error `sandbox_ended`.
    #[serde(default)]
    include_ended: bool,
}

/// Describe a sandbox
#[utoipa::path(
    get, path = "/sandboxes/{sandbox}", params(SandboxPath, DescribeQuery),
    responses((status = OK, body = Sandbox, description = "The sandbox"))
)]
async fn get_sandbox(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<SandboxPath>,
    Query(query): Query<DescribeQuery>,
) -> Result<Json<Sandbox>> {
    let sandbox = match query.include_ended {
        true => scheduler.find(&caller, &path.sandbox).await?,
        false => scheduler.get(&caller, &path.sandbox).await?,
    };
    Ok(Json(sandbox.into()))
}

/// End a sandbox and discard its files
#[utoipa::path(
    delete, path = "/sandboxes/{sandbox}", params(SandboxPath),
    responses((status = NO_CONTENT, description = "It has ended"))
)]
async fn kill_sandbox(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<SandboxPath>,
) -> Result<StatusCode> {
    scheduler.kill(&caller, &path.sandbox).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct SetTimeout {
    /// Counted from now.
    #[schema(minimum = 0)]
    timeout_seconds: i64,
}

/// Move a sandbox's end, earlier or later
#[utoipa::path(
    put, path = "/sandboxes/{sandbox}/timeout", params(SandboxPath), request_body = SetTimeout,
    responses((status = OK, body = Sandbox, description = "The sandbox, with its new end"))
)]
async fn set_timeout(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<SandboxPath>,
    Json(request): Json<SetTimeout>,
) -> Result<Json<Sandbox>> {
    let timeout = timeout_from_seconds(request.timeout_seconds)?;
    Ok(Json(
        scheduler
            .set_timeout(&caller, &path.sandbox, timeout)
            .await?
            .into(),
    ))
}
