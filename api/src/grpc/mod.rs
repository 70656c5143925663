//! Our gRPC API, with the standard health and reflection services, which need no token.

mod convert;
mod exec;
mod health;
mod service;
mod upload;

use std::convert::Infallible;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::response::IntoResponse;
use berth_proto::public::DESCRIPTORS;
use berth_proto::public::sandboxes_server::SandboxesServer;
use tokio_util::sync::CancellationToken;
use tonic::Streaming;
use tonic::server::NamedService;
use tonic_reflection::server::{Builder, Error as ReflectionError};
use tower::Service;

use crate::public::{Api, ApiError, Result};

/// As for a REST body.
const MAX_MESSAGE_BYTES: usize = 2 << 20;
const FIRST_MESSAGE_WAIT: Duration = Duration::from_secs(30);

pub(crate) fn router(api: Api, shutdown: CancellationToken) -> Result<Router, ReflectionError> {
    let reflection = || {
        Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    Ok(Router::new()
        .merge(mount(health::service(api.scheduler.clone(), shutdown)))
        .merge(mount(reflection().build_v1()?))
        .merge(mount(reflection().build_v1alpha()?))
        .merge(mount(
            SandboxesServer::new(api).max_decoding_message_size(MAX_MESSAGE_BYTES),
        )))
}

fn mount<S>(service: S) -> Router
where
    S: NamedService + Service<Request, Error = Infallible> + Clone + Send + Sync + 'static,
    S::Response: IntoResponse,
    S::Future: Send,
{
    Router::new().route_service(&format!("/{}/{{method}}", S::NAME), service)
}

/// The next message of a stream whose client has no reason to be silent for long.
async fn message_within<T>(wait: Duration, messages: &mut Streaming<T>) -> Result<Option<T>> {
    match tokio::time::timeout(wait, messages.message()).await {
        Ok(message) => message.map_err(unreadable),
        Err(_) => Err(ApiError::invalid(format!("no message came for {wait:?}"))),
    }
}

fn unreadable(status: tonic::Status) -> ApiError {
    ApiError::invalid(format!("cannot read a message: {}", status.message()))
}
