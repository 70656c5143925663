//! The E2B, REST and gRPC front ends and the port proxy, all on one port.
//!
//! A request that names a sandbox and a port goes to that sandbox. Every other request is for the
//! control plane. No guest chooses a byte of the control plane's answers without [`guard`].

mod admission;
mod body;
mod e2b;
#[doc(hidden)]
pub mod fuzz;
mod grpc;
mod guard;
mod guest;
mod listener;
mod observe;
mod proxy;
mod public;
mod rest;
mod target;
mod tls;

use std::io;
use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use axum::routing::{any_service, get};
use berth_scheduler::Scheduler;
use http::StatusCode;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use crate::e2b::ApiError;
use crate::proxy::Proxy;
use crate::target::Target;
pub use crate::tls::{Tls, TlsError};

#[derive(Clone, Debug, Default)]
pub struct ApiConfig {
    /// Gives each port of each sandbox an origin of its own, `<port>-<id>.<domain>`. It may end
    /// in `:PORT`.
    pub sandbox_domain: Option<String>,
    pub tls: Option<Tls>,
    /// Serves the web console's pages and files.
    pub console: Router,
}

/// Serves until `shutdown`, and then gives requests in flight a moment to finish.
pub async fn serve(
    listener: TcpListener,
    scheduler: Scheduler,
    config: ApiConfig,
    shutdown: CancellationToken,
) -> io::Result<()> {
    let envd = e2b::envd::router(scheduler.clone(), &config);
    let control = control_plane(&scheduler, &config, &shutdown)?;
    let control = control.route(e2b::FILES_PATH, any_service(envd.clone()));
    let acceptor = config.tls.as_ref().map(Tls::acceptor);
    if let Some(tls) = config.tls.clone() {
        tokio::spawn(
            shutdown
                .clone()
                .run_until_cancelled_owned(tls.keep_reloading()),
        );
    }
    // The test that walks every route finds them here.
    tracing::trace!(target: "berth_routes", ?control, ?envd, "every route");
    let front = Arc::new(Front {
        control: observe::name_routes(control),
        envd: observe::name_routes(envd),
        proxy: Proxy::new(scheduler, shutdown.clone()).map_err(io::Error::other)?,
        config,
    });
    let handle = move |request| {
        let front = Arc::clone(&front);
        observe::request(request, |request| front.handle(request))
    };
    listener::run(listener, acceptor, handle, shutdown).await;
    Ok(())
}

fn control_plane(
    scheduler: &Scheduler,
    config: &ApiConfig,
    shutdown: &CancellationToken,
) -> io::Result<Router> {
    let api = public::Api {
        scheduler: scheduler.clone(),
        sandbox_domain: config.sandbox_domain.clone(),
    };
    Ok(Router::new()
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(readiness))
        .with_state(scheduler.clone())
        .merge(e2b::control::router(scheduler.clone(), config))
        .merge(config.console.clone())
        .merge(rest::router(api.clone()))
        .merge(grpc::router(api, shutdown.clone()).map_err(io::Error::other)?)
        .fallback(e2b::no_route)
        .layer(from_fn_with_state(scheduler.clone(), admission::watch)))
}

async fn readiness(State(scheduler): State<Scheduler>) -> (StatusCode, &'static str) {
    if !scheduler.ready() {
        (StatusCode::SERVICE_UNAVAILABLE, "no host is ready\n")
    } else if scheduler.store().ping().await.is_err() {
        (StatusCode::SERVICE_UNAVAILABLE, "the database is down\n")
    } else {
        (StatusCode::OK, "ready\n")
    }
}

struct Front {
    config: ApiConfig,
    control: Router,
    envd: Router,
    proxy: Proxy,
}

impl Front {
    async fn handle(self: Arc<Self>, mut request: Request) -> Response {
        let router = match Target::of(&request, self.config.sandbox_domain.as_deref()) {
            Ok(None) => &self.control,
            Ok(Some(target)) if target.port == e2b::ENVD_PORT => {
                request.extensions_mut().insert(target);
                &self.envd
            }
            Ok(Some(target)) => return self.proxy.handle(target, request).await,
            Err(error) => return ApiError::from(error).into_response(),
        };
        router.clone().oneshot(request).await.into_response()
    }
}
