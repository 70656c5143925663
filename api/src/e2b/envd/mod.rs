//! What E2B's clients expect of the daemon in a sandbox, translated to Berth's guest protocol.
//!
//! Nothing here takes an API key. The sandbox's access token, or a signature made with it, is the
//! proof, and every answer counts as guest content.

pub(crate) mod files;
mod filesystem;
mod process;
mod rpc;
pub(crate) mod signature;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::get;
use axum::{Extension, Json, Router};
use berth_model::Pairs;
use berth_proto::guest::GetEnvironment;
use berth_proto::guest::request::Call;
use berth_scheduler::{Route, Scheduler, Tokens};
use http::StatusCode;
use tokio::time::timeout;

use self::signature::Signatures;
use super::{ACCESS_TOKEN, ApiError, FILES_PATH, carries};
use crate::guest::{Guest, GuestError};
use crate::target::Target;
use crate::{ApiConfig, guard};

#[expect(
    clippy::allow_attributes_without_reason,
    reason = "generated code gives none"
)]
#[allow(clippy::all, clippy::pedantic)]
mod messages {
    include!(concat!(env!("OUT_DIR"), "/e2b.rs"));
}

/// Actors in the audit trail, which cannot tell who holds a token.
const TOKEN_ACTOR: &str = "token:access";
const SIGNATURE_ACTOR: &str = "token:signed-url";
const HEALTH_ACTOR: &str = "anonymous";

/// A host refuses at once for a sandbox that it lacks, so a longer silence is a busy guest.
const HEALTH_WAIT: Duration = Duration::from_secs(2);

#[derive(Clone)]
struct Envd {
    scheduler: Scheduler,
    signatures: Arc<Signatures>,
}

/// Requests carry their [`Target`] as an extension, but for signed URLs that name no sandbox.
pub(crate) fn router(scheduler: Scheduler, config: &ApiConfig) -> Router {
    let envd = Envd {
        scheduler,
        signatures: Arc::new(Signatures::new(config)),
    };
    let services = rpc::service();
    Router::new()
        .route_service("/process.Process/{method}", services.clone())
        .route_service("/filesystem.Filesystem/{method}", services)
        .route("/envs", get(environment))
        .route_layer(middleware::from_fn_with_state(envd.clone(), require_token))
        .route("/health", get(health))
        .route(FILES_PATH, files::routes())
        .method_not_allowed_fallback(super::wrong_method)
        .fallback(super::no_route)
        .layer(middleware::from_fn(|request: Request, next: Next| {
            guard::exchange(request, |request| next.run(request))
        }))
        .with_state(envd)
}

impl Envd {
    /// Only a request that `knows` the access token wakes a paused sandbox.
    async fn route(
        &self,
        target: &Target,
        knows: impl Fn(&str) -> bool,
    ) -> Result<Route, ApiError> {
        let welcome = |tokens: &Tokens, _: &_| knows(&tokens.access);
        let route = self.scheduler.route_or_wake(&target.sandbox, welcome).await;
        route.map_err(|error| ApiError::unreachable(error).about(&target.sandbox))
    }
}

async fn require_token(
    State(envd): State<Envd>,
    Extension(target): Extension<Target>,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let headers = request.headers();
    let shows = |token: &str| carries(headers, ACCESS_TOKEN, token);
    let route = envd.route(&target, shows).await?;
    if !shows(&route.tokens.access) {
        let message = "the X-Access-Token header is missing or is not this sandbox's";
        return Err(ApiError::unauthorized(message));
    }
    let guest = Guest::new(&envd.scheduler, route, TOKEN_ACTOR);
    request.extensions_mut().insert(guest);
    Ok(next.run(request).await)
}

/// Asks the host, since clients come here just after a broken stream, when a route may be stale.
/// For the same reason it wakes nothing: a pause breaks streams.
async fn health(
    State(envd): State<Envd>,
    Extension(target): Extension<Target>,
) -> Result<StatusCode, ApiError> {
    let route = envd.route(&target, |_| false).await?;
    let guest = Guest::new(&envd.scheduler, route, HEALTH_ACTOR);
    let probe = async {
        let call = Call::GetEnvironment(GetEnvironment {});
        guest.ask(call).await?.first().await
    };
    match timeout(HEALTH_WAIT, probe).await {
        Ok(Err(error @ (GuestError::Scheduler(_) | GuestError::Cut))) => {
            Err(ApiError::from(error).about(&target.sandbox))
        }
        _ => Ok(StatusCode::NO_CONTENT),
    }
}

async fn environment(Extension(guest): Extension<Guest>) -> Result<Json<Pairs>, ApiError> {
    Ok(Json(guest.environment().await?))
}
