//! Spans, and the request ID that travels with them through tasks and on to hosts.

use std::fmt;
use std::pin::Pin;
use std::sync::OnceLock;
use std::task::{self, Poll};

use http::{HeaderMap, HeaderName, HeaderValue};
use http_body::{Body, Frame, SizeHint};
use opentelemetry::context::{FutureExt, WithContext};
use opentelemetry::propagation::{Extractor, Injector, TextMapPropagator};
use opentelemetry::trace::{SpanBuilder, SpanKind, Status, TraceContextExt};
use opentelemetry::{Context, KeyValue, TraceId};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracer;
use uuid::Uuid;

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const TRACEPARENT: &str = "traceparent";

/// Empty while traces are off.
pub(crate) static TRACER: OnceLock<SdkTracer> = OnceLock::new();

#[derive(Clone, Copy)]
pub struct RequestId(Uuid);

impl RequestId {
    pub fn random() -> Self {
        Self(Uuid::now_v7())
    }

    pub(crate) fn current() -> Option<Self> {
        Context::map_current(|context| context.get().copied())
    }

    pub(crate) fn sent_in(headers: &HeaderMap) -> Option<Self> {
        let id = Uuid::try_parse_ascii(headers.get(REQUEST_ID)?.as_bytes());
        id.ok().map(Self)
    }

    pub fn to_header(self) -> HeaderValue {
        HeaderValue::try_from(self.to_string()).expect("a UUID is plain ASCII")
    }
}

impl fmt::Display for RequestId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// One step of a request. It ends when it is dropped.
pub struct Span(Context);

impl Span {
    /// A step of whatever the current task is doing.
    pub fn start(name: &'static str) -> Self {
        Self::under(Context::current(), name, SpanKind::Internal)
    }

    /// The handling of a request, within the trace that its `traceparent` header names.
    pub fn serve(headers: &HeaderMap, id: RequestId) -> Self {
        let mut parent = Context::new().with_value(id);
        if TRACER.get().is_some() {
            parent = TraceContextPropagator::new().extract_with_context(&parent, &Headers(headers));
        }
        let span = Self::under(parent, "request", SpanKind::Server);
        span.set("berth.request_id", id);
        span
    }

    fn under(parent: Context, name: &'static str, kind: SpanKind) -> Self {
        let Some(tracer) = TRACER.get() else {
            return Self(parent);
        };
        let span = SpanBuilder::from_name(name).with_kind(kind);
        Self(parent.with_span(span.start_with_context(tracer, &parent)))
    }

    /// `value` must hold nothing that a user or a guest chose.
    pub fn set(&self, key: &'static str, value: impl fmt::Display) {
        if self.is_recording() {
            let attribute = KeyValue::new(key, value.to_string());
            self.0.span().set_attribute(attribute);
        }
    }

    pub fn set_number(&self, key: &'static str, value: i64) {
        self.0.span().set_attribute(KeyValue::new(key, value));
    }

    pub fn rename(&self, name: impl fmt::Display) {
        if self.is_recording() {
            self.0.span().update_name(name.to_string());
        }
    }

    /// Takes the kind of error and not its message, which may quote a request.
    pub fn fail(&self, kind: impl fmt::Debug) {
        if self.is_recording() {
            self.set("error.type", format_args!("{kind:?}"));
            self.0.span().set_status(Status::error(""));
        }
    }

    fn is_recording(&self) -> bool {
        self.0.has_active_span() && self.0.span().is_recording()
    }

    /// The spans and log lines of `work` belong to this span.
    pub fn over<F: Future>(&self, work: F) -> WithContext<F> {
        work.with_context(self.0.clone())
    }

    pub fn within<T>(&self, work: impl FnOnce() -> T) -> T {
        let _attached = self.0.clone().attach();
        work()
    }

    /// Keeps the span open for as long as a response is being sent.
    pub fn until_end_of<B>(self, body: B) -> SpanBody<B> {
        SpanBody { body, span: self }
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        // Tasks that it started may hold its context for much longer.
        self.0.span().end();
    }
}

/// Wrap a future in this before spawning it, so that it stays a part of the current request.
pub fn carry<F: Future>(work: F) -> WithContext<F> {
    work.with_current_context()
}

pub struct SpanBody<B> {
    body: B,
    span: Span,
}

impl<B: Body + Unpin> Body for SpanBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut task::Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let Self { body, span } = self.get_mut();
        span.within(|| Pin::new(body).poll_frame(context))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

pub(crate) fn current_trace_id() -> Option<TraceId> {
    let id = Context::map_current(|context| context.span().span_context().trace_id());
    (id != TraceId::INVALID).then_some(id)
}

/// Has the receiver of a request go on with the current one.
pub(crate) fn pass_on(headers: &mut HeaderMap) {
    if let Some(id) = RequestId::current() {
        headers.insert(REQUEST_ID, id.to_header());
    }
    if TRACER.get().is_some() {
        TraceContextPropagator::new().inject(&mut Headers(headers));
    }
}

/// Only `traceparent` passes. `tracestate` is a stranger's free text.
struct Headers<H>(H);

impl Extractor for Headers<&HeaderMap> {
    fn get(&self, key: &str) -> Option<&str> {
        let value = self.0.get(key).filter(|_| key == TRACEPARENT)?;
        value.to_str().ok()
    }

    fn keys(&self) -> Vec<&str> {
        vec![TRACEPARENT]
    }
}

impl Injector for Headers<&mut HeaderMap> {
    fn set(&mut self, key: &str, value: String) {
        if let (TRACEPARENT, Ok(value)) = (key, value.try_into()) {
            self.0.insert(TRACEPARENT, value);
        }
    }
}
