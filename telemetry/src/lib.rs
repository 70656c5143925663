//! Logs, traces and metrics for every server role.
//!
//! Nothing is exported by default: a span or a metric holds only what its caller names, and callers
//! name no value that a user or a guest chose. Until [`start`] turns them on, spans and metrics cost
//! one atomic load each.

mod calls;
mod exporter;
mod logs;
pub mod metrics;
mod scrape;
mod settings;
mod span;

use std::io;
use std::net::SocketAddr;

use tokio_util::task::AbortOnDropHandle;

pub use self::calls::{TraceCalls, Traced};
pub use self::settings::{LogFormat, Settings};
pub use self::span::{REQUEST_ID, RequestId, Span, SpanBody, carry};

#[derive(Debug, thiserror::Error)]
pub enum TelemetryError {
    #[error("cannot listen on {0}, which is telemetry.metrics_listen: {1}")]
    Listen(SocketAddr, io::Error),
    #[error("cannot export to telemetry.otlp_endpoint: {0}")]
    Exporter(#[from] opentelemetry_otlp::ExporterBuildError),
}

/// Dropping it closes the metrics listener and sends the last spans.
pub struct Telemetry {
    _metrics: Option<AbortOnDropHandle<()>>,
    _traces: Option<exporter::Exporting>,
}

/// Call it once, inside the runtime and before anything logs. `role` is the command's name.
pub fn start(role: &'static str, settings: &Settings) -> Result<Telemetry, TelemetryError> {
    logs::install(settings.log_format, settings.log_requests);
    let listen = |address| {
        scrape::listen(role, address).map_err(|error| TelemetryError::Listen(address, error))
    };
    let export = |endpoint| exporter::start(role, endpoint, settings.trace_ratio.0);
    Ok(Telemetry {
        _metrics: settings.metrics_listen.map(listen).transpose()?,
        _traces: settings.otlp_endpoint.as_ref().map(export).transpose()?,
    })
}

/// For a command that does one thing and ends, in place of [`start`].
pub fn log_as_text() {
    logs::install(LogFormat::Text, false);
}

/// The `target` of the line that each request logs if `log_requests` is set.
pub const REQUEST_LOG: &str = "requests";
