//! The listener that Prometheus scrapes. It is apart from the API, so that tenants never reach it.

use std::io;
use std::net::SocketAddr;

use axum::Router;
use axum::routing::get;
use http::header::CONTENT_TYPE;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use crate::metrics::{self, Gauge};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

static BUILD: Gauge<2> = Gauge::new("build_info", "Always 1", ["role", "version"]);

pub(crate) fn listen(role: &str, address: SocketAddr) -> io::Result<AbortOnDropHandle<()>> {
    let listener = std::net::TcpListener::bind(address)?;
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    tracing::info!(address = %listener.local_addr()?, "serving metrics");
    metrics::enable();
    BUILD.set([role, env!("CARGO_PKG_VERSION")], 1.0);

    let page = async || ([(CONTENT_TYPE, OPEN_METRICS)], metrics::render());
    let routes = Router::new().route("/metrics", get(page));
    Ok(AbortOnDropHandle::new(tokio::spawn(async move {
        if let Err(error) = axum::serve(listener, routes).await {
            tracing::error!(%error, "stopped serving metrics");
        }
    })))
}
