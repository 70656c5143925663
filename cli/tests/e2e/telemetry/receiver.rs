//! An OTLP/HTTP receiver that keeps what it is sent.

use std::sync::{Arc, Mutex};

use axum::Router;
use axum::routing::post;
use bytes::Bytes;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use crate::harness::eventually;

pub struct Receiver {
    pub url: String,
    batches: Arc<Mutex<Vec<ExportTraceServiceRequest>>>,
    _server: AbortOnDropHandle<()>,
}

impl Receiver {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let batches: Arc<Mutex<Vec<_>>> = Arc::default();
        let kept = batches.clone();
        let take = async move |body: Bytes| {
            let batch = ExportTraceServiceRequest::decode(body).unwrap();
            kept.lock().unwrap().push(batch);
        };
        let routes = Router::new().route("/v1/traces", post(take));
        let server = tokio::spawn(async { axum::serve(listener, routes).await.unwrap() });
        Self {
            url,
            batches,
            _server: AbortOnDropHandle::new(server),
        }
    }

    pub fn everything(&self) -> String {
        format!("{:?}", self.batches.lock().unwrap())
    }

    pub fn trace(&self, id: &str) -> Vec<Span> {
        let batches = self.batches.lock().unwrap();
        let services = batches.iter().flat_map(|batch| &batch.resource_spans);
        let scopes = services.flat_map(|service| &service.scope_spans);
        let spans = scopes.flat_map(|scope| &scope.spans);
        let in_trace = spans.filter(|span| hex::encode(&span.trace_id) == id);
        in_trace.cloned().collect()
    }

    /// The names of the spans that lead from the caller's span `root` down to one named `last`.
    pub async fn lineage(&self, trace: &str, root: &str, last: &str) -> Vec<String> {
        eventually("a whole trace", async || {
            let spans = self.trace(trace);
            let mut span = spans.iter().find(|span| span.name == last)?;
            let mut names = vec![span.name.clone()];
            while hex::encode(&span.parent_span_id) != root {
                let parent = &span.parent_span_id;
                span = spans.iter().find(|other| other.span_id == *parent)?;
                names.insert(0, span.name.clone());
            }
            Some(names)
        })
        .await
    }
}
