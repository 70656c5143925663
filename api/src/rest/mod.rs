//! Our REST API. Each module declares its routes once, for the router and for `openapi.json`.

mod approvals;
pub(crate) mod audit;
mod changes;
mod download;
mod exec;
mod extract;
mod files;
mod hosts;
mod identity;
mod mcp;
mod observe;
mod openapi;
mod overview;
mod policy;
mod pools;
mod quotas;
mod sandboxes;
mod secrets;
mod state;
mod templates;
mod tenancy;
mod terminal;
mod tunnel;
mod volumes;
mod webhooks;

use axum::Router;
use axum::extract::OriginalUri;
use axum::middleware::map_response;
use axum::response::Response;
use axum::routing::{any, get};
use berth_scheduler::PageRequest;
use http::Method;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;

use crate::guard;
use crate::public::{Api, ApiError, ErrorCode};

const PREFIX: &str = "/berth/v1";

pub(crate) fn router(api: Api) -> Router {
    let (routes, declared) = OpenApiRouter::new()
        .merge(sandboxes::routes())
        .merge(state::routes())
        .merge(exec::routes())
        .merge(terminal::routes())
        .merge(tunnel::routes())
        .merge(files::routes())
        .merge(overview::routes())
        .merge(volumes::routes())
        .merge(changes::routes())
        .merge(observe::routes())
        .merge(pools::routes())
        .merge(quotas::routes())
        .merge(webhooks::routes())
        .merge(templates::routes())
        .merge(hosts::routes())
        .merge(policy::routes())
        .merge(secrets::routes())
        .merge(mcp::routes())
        .merge(approvals::routes())
        .merge(audit::routes())
        .merge(tenancy::routes())
        .split_for_parts();
    let routes = routes
        .route(
            "/openapi.json",
            get(axum::Json(openapi::document(declared))),
        )
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        // On every answer, since file names and error messages are a guest's content too.
        .layer(map_response(confine));
    Router::new()
        .nest(PREFIX, routes)
        // The one path under the prefix that a nested fallback does not get.
        .route(&format!("{PREFIX}/"), any(no_route))
        .merge(identity::routes())
        .with_state(api)
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct PageQuery {
    /// From 1 to 100, which is the default.
    limit: Option<u32>,
    /// The `next_cursor` of the page before.
    cursor: Option<String>,
}

impl From<PageQuery> for PageRequest {
    fn from(PageQuery { limit, cursor }: PageQuery) -> Self {
        Self {
            limit,
            token: cursor,
        }
    }
}

/// The shape of every list.
#[derive(Serialize, ToSchema)]
pub(crate) struct Page<T> {
    pub items: Vec<T>,
    /// The `cursor` for the next page, or null on the last.
    pub next_cursor: Option<String>,
}

impl<T> Page<T> {
    pub fn new(items: impl IntoIterator<Item = impl Into<T>>, next_cursor: Option<String>) -> Self {
        let items = items.into_iter().map(Into::into).collect();
        Self { items, next_cursor }
    }

    /// A list that has only one page.
    pub fn whole(items: impl IntoIterator<Item = impl Into<T>>) -> Self {
        Self::new(items, None)
    }
}

async fn confine(mut response: Response) -> Response {
    guard::confine(response.headers_mut());
    if let Some(cookies) = response.extensions_mut().remove::<tenancy::SetCookies>() {
        cookies.write(response.headers_mut());
    }
    response
}

async fn no_route(OriginalUri(uri): OriginalUri) -> ApiError {
    let message = format!(
        "there is no route {}; see {PREFIX}/openapi.json",
        uri.path()
    );
    ApiError::new(ErrorCode::NotFound, message)
}

async fn wrong_method(method: Method, OriginalUri(uri): OriginalUri) -> ApiError {
    let message = format!(
        "{} does not take {method}; see {PREFIX}/openapi.json",
        uri.path()
    );
    ApiError::new(ErrorCode::MethodNotAllowed, message)
}
