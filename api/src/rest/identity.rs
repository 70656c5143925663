//! What a service needs to verify identity tokens, at the paths where OpenID Connect puts it.

use axum::extract::State;
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Json, Router};
use berth_scheduler::Scheduler;
use serde_json::json;

use crate::public::Api;

const KEYS_PATH: &str = "/.well-known/jwks.json";

pub(super) fn routes() -> Router<Api> {
    Router::new()
        .route(KEYS_PATH, get(keys))
        .route("/.well-known/openid-configuration", get(discovery))
}

async fn keys(State(scheduler): State<Scheduler>) -> impl IntoResponse {
    Json(scheduler.identity_keys())
}

async fn discovery(State(scheduler): State<Scheduler>) -> impl IntoResponse {
    let issuer = scheduler.public_url();
    Json(json!({
        "issuer": issuer,
        "jwks_uri": format!("{issuer}{KEYS_PATH}"),
        "response_types_supported": ["id_token"],
        "subject_types_supported": ["public"],
        "id_token_signing_alg_values_supported": ["ES256"],
    }))
}
