//! Sends finished spans over OTLP/HTTP, from a thread of its own.
//!
//! Its queue is bounded and drops what does not fit, so a slow receiver never slows a request.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::{ExporterBuildError, WithExportConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{Sampler, SdkTracerProvider, SpanData, SpanExporter};

use crate::settings::Endpoint;
use crate::span::TRACER;

const LAST_EXPORT_WAIT: Duration = Duration::from_secs(2);

pub(crate) struct Exporting(SdkTracerProvider);

impl Drop for Exporting {
    fn drop(&mut self) {
        self.0.shutdown_with_timeout(LAST_EXPORT_WAIT).ok();
    }
}

pub(crate) fn start(
    role: &str,
    endpoint: &Endpoint,
    ratio: f64,
) -> Result<Exporting, ExporterBuildError> {
    let otlp = opentelemetry_otlp::SpanExporter::builder().with_http();
    let otlp = otlp.with_endpoint(endpoint.0.as_str()).build()?;
    let failing = AtomicBool::new(false);
    let resource = Resource::builder()
        .with_service_name(format!("berth-{role}"))
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
    let unless_the_caller_chose = Box::new(Sampler::TraceIdRatioBased(ratio));
    let provider = SdkTracerProvider::builder()
        .with_batch_exporter(Reporting { otlp, failing })
        .with_sampler(Sampler::ParentBased(unless_the_caller_chose))
        .with_resource(resource.build())
        .build();
    TRACER.get_or_init(|| provider.tracer("berth"));
    Ok(Exporting(provider))
}

/// The library would lose spans without a word.
#[derive(Debug)]
struct Reporting {
    otlp: opentelemetry_otlp::SpanExporter,
    failing: AtomicBool,
}

impl SpanExporter for Reporting {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let outcome = self.otlp.export(batch).await;
        let failed_before = self.failing.swap(outcome.is_err(), Ordering::Relaxed);
        if let (Err(error), false) = (&outcome, failed_before) {
            tracing::warn!(%error, "spans are being lost; check telemetry.otlp_endpoint");
        }
        outcome
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.otlp.set_resource(resource);
    }
}
