//! E2B's control plane: the routes that take an API key.

mod builds;
mod create;
mod list;
mod mcp;
mod network;
mod sandbox;
mod secrets;
mod snapshots;
mod telemetry;
mod templates;
mod view;
mod volumes;

use axum::Router;
use axum::extract::FromRef;
use axum::routing::{delete, get, patch, post, put};
use berth_scheduler::Scheduler;

use crate::ApiConfig;

#[derive(Clone)]
struct Control {
    scheduler: Scheduler,
    sandbox_domain: Option<String>,
}

impl FromRef<Control> for Scheduler {
    fn from_ref(control: &Control) -> Self {
        control.scheduler.clone()
    }
}

pub(crate) fn router(scheduler: Scheduler, config: &ApiConfig) -> Router {
    Router::new()
        .route("/sandboxes", post(create::create).get(list::list))
        .route("/v2/sandboxes", post(create::create).get(list::list))
        .route(
            "/sandboxes/{id}",
            get(sandbox::inspect).delete(sandbox::kill),
        )
        .route("/sandboxes/{id}/connect", post(sandbox::connect))
        .route("/v2/sandboxes/{id}/connect", post(sandbox::connect))
        .route("/sandboxes/{id}/timeout", post(sandbox::set_timeout))
        .route("/sandboxes/{id}/metrics", get(telemetry::metrics))
        .route("/sandboxes/{id}/logs", get(telemetry::logs))
        .route("/sandboxes/{id}/network", put(network::replace))
        .route("/sandboxes/{id}/pause", post(snapshots::pause))
        .route("/sandboxes/{id}/fork", post(snapshots::fork))
        .route("/sandboxes/{id}/snapshots", post(snapshots::take))
        .route("/snapshots", get(snapshots::list))
        .route("/templates/{id}", delete(snapshots::remove))
        .route("/templates", get(templates::list))
        .route("/templates/aliases/{name}", get(templates::find))
        .route(
            "/templates/tags",
            post(templates::tag).delete(templates::untag),
        )
        .route("/templates/{id}/tags", get(templates::tags))
        .route("/v2/templates/{id}", patch(templates::publish))
        .route("/v3/templates", post(builds::request))
        .route(
            "/templates/{id}/files/{digest}",
            get(builds::upload_address).put(builds::upload),
        )
        .route("/v2/templates/{id}/builds/{build}", post(builds::start))
        .route("/templates/{id}/builds/{build}/status", get(builds::status))
        .route("/secrets", post(secrets::create).get(secrets::list))
        .route(
            "/secrets/{id}",
            get(secrets::inspect)
                .post(secrets::update)
                .delete(secrets::remove),
        )
        .route("/volumes", post(volumes::create).get(volumes::list))
        .route(
            "/volumes/{id}",
            get(volumes::inspect).delete(volumes::remove),
        )
        .route(
            "/volumecontent/{id}/file",
            get(volumes::read_file).put(volumes::write_file),
        )
        .route(
            "/volumecontent/{id}/dir",
            get(volumes::list_dir).post(volumes::make_dir),
        )
        .route(
            "/volumecontent/{id}/path",
            get(volumes::stat)
                .patch(volumes::update)
                .delete(volumes::remove_path),
        )
        .method_not_allowed_fallback(super::wrong_method)
        .with_state(Control {
            scheduler,
            sandbox_domain: config.sandbox_domain.clone(),
        })
}
