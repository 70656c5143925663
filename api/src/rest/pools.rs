//! Pools of sandboxes that are restored ahead of demand.

use axum::extract::State;
use berth_scheduler::Scheduler;
use serde::Deserialize;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Page;
use super::extract::{Auth, Json, Path};
use crate::public::views::Pool;
use crate::public::{Api, Result};

pub(super) fn routes() -> OpenApiRouter<Api> {
    OpenApiRouter::new()
        .routes(routes!(list_pools))
        .routes(routes!(set_pool))
}

/// List the pools
#[utoipa::path(
    get, path = "/pools",
    responses((status = OK, body = Page<Pool>, description = "All of them"))
)]
async fn list_pools(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
) -> Result<Json<Page<Pool>>> {
    Ok(Json(Page::whole(scheduler.pools(&caller).await?)))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct SetPool {
    /// How many sandboxes each host keeps ready.
    target: u32,
}

/// Size a template's pool, as an administrator
#[utoipa::path(
    put, path = "/pools/{template}", params(("template" = String, Path)), request_body = SetPool,
    responses((status = OK, body = Pool, description = "The pool, which fills in the background"))
)]
async fn set_pool(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(template): Path<String>,
    Json(request): Json<SetPool>,
) -> Result<Json<Pool>> {
    Ok(Json(
        scheduler
            .set_pool(&caller, &template, request.target)
            .await?
            .into(),
    ))
}
