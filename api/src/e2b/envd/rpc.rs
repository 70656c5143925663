//! What the two Connect services share: who is acting, errors, and streams that stay alive.

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use berth_proto::guest::ErrorCode;
use berth_proto::guest::frame::Body;
use berth_scheduler::ErrorKind;
use connectrpc::{
    ConnectError, ConnectRpcService, DeadlinePolicy, Limits, RequestContext, Response, Router,
    ServiceResult, ServiceStream,
};
use http::header;
use tokio::time::timeout;

use super::filesystem::FilesystemService;
use super::process::ProcessService;
use crate::e2b::ApiError;
use crate::guest::{Answers, Guest, GuestError};

/// Input arrives as base64 inside JSON, so this holds 12 MiB of it.
const MAX_MESSAGE_BYTES: usize = 16 << 20;
const DEFAULT_KEEPALIVE_SECONDS: u64 = 90;
const MAX_KEEPALIVE_SECONDS: u64 = 3600;

pub(super) fn service() -> ConnectRpcService {
    let router = Router::new()
        .add_service(Arc::new(ProcessService))
        .add_service(Arc::new(FilesystemService));
    let limits = Limits::default()
        .with_max_request_body_size(MAX_MESSAGE_BYTES)
        .with_max_message_size(MAX_MESSAGE_BYTES);
    ConnectRpcService::new(router)
        .with_limits(limits)
        .with_deadline_policy(DeadlinePolicy::new().with_enforce_on_streams(true))
}

/// The sandbox whose token was shown, as the Unix user that Basic credentials name.
pub(super) fn guest(context: &RequestContext) -> Result<Guest, ConnectError> {
    let guest = context.extensions().get::<Guest>().cloned();
    let guest = guest.ok_or_else(|| ConnectError::unauthenticated("no access token was shown"))?;
    let credentials = context.header(header::AUTHORIZATION);
    let Some(encoded) = credentials.and_then(|value| value.as_bytes().strip_prefix(b"Basic "))
    else {
        return Ok(guest);
    };
    let decoded = STANDARD.decode(encoded).ok();
    let decoded = decoded.and_then(|bytes| String::from_utf8(bytes).ok());
    let decoded = decoded
        .ok_or_else(|| ConnectError::unauthenticated("the Basic credentials are malformed"))?;
    Ok(guest.for_user(decoded.split(':').next().unwrap_or_default()))
}

/// Streams `first` and then each answer, with `keepalive` whenever the guest has been silent for
/// as long as the client asked.
pub(super) fn relay<T: Clone + Send + 'static>(
    context: &RequestContext,
    mut answers: Answers,
    first: T,
    keepalive: T,
    translate: impl Fn(Body) -> Result<T, ConnectError> + Send + 'static,
) -> ServiceResult<ServiceStream<T>> {
    let asked = context.header("keepalive-ping-interval");
    let seconds = asked.and_then(|value| value.to_str().ok()?.parse().ok());
    let seconds = seconds.unwrap_or(DEFAULT_KEEPALIVE_SECONDS);
    let interval = Duration::from_secs(seconds.clamp(1, MAX_KEEPALIVE_SECONDS));
    Response::stream_ok(async_stream::try_stream! {
        yield first;
        loop {
            let message = match timeout(interval, answers.next()).await {
                Err(_silence) => keepalive.clone(),
                Ok(answer) => match answer.map_err(broken_stream)? {
                    Some(body) => translate(body)?,
                    None => break,
                },
            };
            yield message;
        }
    })
}

/// With these words clients ask `/health`, and then tell the user that the sandbox died meanwhile.
fn broken_stream(error: GuestError) -> ConnectError {
    match error {
        GuestError::Scheduler(_) | GuestError::Cut => ConnectError::unavailable(format!(
            "the connection to the sandbox ended before the stream completed: {error}"
        )),
        _ => error.into(),
    }
}

impl From<GuestError> for ConnectError {
    fn from(error: GuestError) -> Self {
        use connectrpc::ErrorCode as Code;
        let code = match &error {
            GuestError::Scheduler(error) => match error.kind {
                ErrorKind::Invalid => Code::InvalidArgument,
                ErrorKind::Unauthenticated => Code::Unauthenticated,
                ErrorKind::Denied => Code::PermissionDenied,
                ErrorKind::DiskFull | ErrorKind::Exhausted | ErrorKind::Throttled => {
                    Code::ResourceExhausted
                }
                ErrorKind::Conflict => Code::FailedPrecondition,
                ErrorKind::Internal => Code::Internal,
                // Never `not_found`, which clients take for a missing file or process.
                ErrorKind::NotFound
                | ErrorKind::Gone
                | ErrorKind::NotRunning
                | ErrorKind::Full
                | ErrorKind::Unavailable => Code::Unavailable,
            },
            GuestError::Guest { code, .. } => match code {
                ErrorCode::Invalid => Code::InvalidArgument,
                ErrorCode::NotFound => Code::NotFound,
                ErrorCode::AlreadyExists => Code::AlreadyExists,
                ErrorCode::Denied => Code::PermissionDenied,
                ErrorCode::UnknownUser => Code::Unauthenticated,
                ErrorCode::DiskFull | ErrorCode::Exhausted => Code::ResourceExhausted,
                ErrorCode::PortClosed => Code::Unavailable,
                ErrorCode::Unsupported => Code::Unimplemented,
                ErrorCode::Internal | ErrorCode::WrongKey => Code::Internal,
            },
            GuestError::Cut => Code::Unavailable,
            GuestError::Unexpected => Code::Internal,
            GuestError::Upload(_) => Code::InvalidArgument,
        };
        Self::new(code, ApiError::from(error).message)
    }
}
