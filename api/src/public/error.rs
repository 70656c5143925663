//! The one error of our APIs, and the one place where it becomes an HTTP or a gRPC status.

use axum::response::{IntoResponse, Response};
use berth_model::limits::LimitError;
use berth_proto::guest;
use berth_proto::public::ERROR_CODE_KEY;
use berth_scheduler::ErrorKind;
use http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, StatusCode};
use serde::Serialize;
use tonic::metadata::MetadataValue;
use tonic::{Code, Status};
use utoipa::ToSchema;

use crate::guest::GuestError;

/// A message may quote the caller or the guest, and under gRPC it travels in a header.
const MAX_MESSAGE_BYTES: usize = 1024;

berth_model::word_enum! {
    /// Callers branch on these words, so they never change.
    ErrorCode, "error code" {
        InvalidRequest = "invalid_request",
        Unauthenticated = "unauthenticated",
        PermissionDenied = "permission_denied",
        NotFound = "not_found",
        SandboxEnded = "sandbox_ended",
        MethodNotAllowed = "method_not_allowed",
        NotRunning = "not_running",
        Conflict = "conflict",
        BodyTooLarge = "body_too_large",
        LimitReached = "limit_reached",
        RateLimited = "rate_limited",
        Internal = "internal",
        GuestFailed = "guest_failed",
        NoCapacity = "no_capacity",
        Unavailable = "unavailable",
        DiskFull = "disk_full",
    }
}

impl ErrorCode {
    fn statuses(self) -> (StatusCode, Code) {
        match self {
            Self::InvalidRequest => (StatusCode::BAD_REQUEST, Code::InvalidArgument),
            Self::Unauthenticated => (StatusCode::UNAUTHORIZED, Code::Unauthenticated),
            Self::PermissionDenied => (StatusCode::FORBIDDEN, Code::PermissionDenied),
            Self::NotFound | Self::SandboxEnded => (StatusCode::NOT_FOUND, Code::NotFound),
            Self::MethodNotAllowed => (StatusCode::METHOD_NOT_ALLOWED, Code::Unimplemented),
            Self::NotRunning => (StatusCode::CONFLICT, Code::FailedPrecondition),
            Self::Conflict => (StatusCode::CONFLICT, Code::AlreadyExists),
            Self::BodyTooLarge => (StatusCode::PAYLOAD_TOO_LARGE, Code::OutOfRange),
            Self::LimitReached | Self::RateLimited => {
                (StatusCode::TOO_MANY_REQUESTS, Code::ResourceExhausted)
            }
            Self::Internal => (StatusCode::INTERNAL_SERVER_ERROR, Code::Internal),
            Self::GuestFailed => (StatusCode::BAD_GATEWAY, Code::Aborted),
            Self::NoCapacity => (StatusCode::SERVICE_UNAVAILABLE, Code::ResourceExhausted),
            Self::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, Code::Unavailable),
            Self::DiskFull => (StatusCode::INSUFFICIENT_STORAGE, Code::ResourceExhausted),
        }
    }
}

/// Why a call failed.
#[derive(Debug, Serialize, ToSchema, thiserror::Error)]
#[error("{message}")]
#[schema(as = Error)]
pub(crate) struct ApiError {
    /// A stable word, for programs.
    #[schema(value_type = String, examples("not_found"))]
    pub code: ErrorCode,
    /// The cause, for people.
    pub message: String,
}

impl ApiError {
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        let mut message = message.into();
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        Self { code, message }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::InvalidRequest, message)
    }
}

impl From<berth_scheduler::Error> for ApiError {
    fn from(error: berth_scheduler::Error) -> Self {
        let code = match error.kind {
            ErrorKind::Invalid => ErrorCode::InvalidRequest,
            ErrorKind::Unauthenticated => ErrorCode::Unauthenticated,
            ErrorKind::Denied => ErrorCode::PermissionDenied,
            ErrorKind::NotFound => ErrorCode::NotFound,
            ErrorKind::Gone => ErrorCode::SandboxEnded,
            ErrorKind::NotRunning => ErrorCode::NotRunning,
            ErrorKind::Conflict => ErrorCode::Conflict,
            ErrorKind::Exhausted => ErrorCode::LimitReached,
            ErrorKind::Throttled => ErrorCode::RateLimited,
            ErrorKind::DiskFull => ErrorCode::DiskFull,
            ErrorKind::Full => ErrorCode::NoCapacity,
            ErrorKind::Unavailable => ErrorCode::Unavailable,
            ErrorKind::Internal => ErrorCode::Internal,
        };
        Self::new(code, error.message)
    }
}

impl From<LimitError> for ApiError {
    fn from(error: LimitError) -> Self {
        Self::invalid(error.to_string())
    }
}

impl From<GuestError> for ApiError {
    fn from(error: GuestError) -> Self {
        use guest::ErrorCode as Guest;
        let code = match error {
            GuestError::Scheduler(error) => return error.into(),
            GuestError::Upload(_) => ErrorCode::InvalidRequest,
            GuestError::Guest { code, .. } => match code {
                Guest::Invalid | Guest::UnknownUser => ErrorCode::InvalidRequest,
                Guest::NotFound => ErrorCode::NotFound,
                Guest::AlreadyExists => ErrorCode::Conflict,
                Guest::Denied => ErrorCode::PermissionDenied,
                Guest::DiskFull => ErrorCode::DiskFull,
                Guest::Exhausted => ErrorCode::LimitReached,
                _ => ErrorCode::GuestFailed,
            },
            _ => ErrorCode::GuestFailed,
        };
        Self::new(code, error.to_string())
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let (status, _) = self.code.statuses();
        let worth_retrying = matches!(self.code, ErrorCode::RateLimited | ErrorCode::Unavailable);
        let advice = worth_retrying.then_some([(RETRY_AFTER, "1")]);
        let mut response = (status, advice, axum::Json(self)).into_response();
        if status == StatusCode::UNAUTHORIZED {
            let challenge = HeaderValue::from_static("Bearer");
            response.headers_mut().insert(WWW_AUTHENTICATE, challenge);
        }
        response
    }
}

impl From<ApiError> for Status {
    fn from(error: ApiError) -> Self {
        let (_, code) = error.code.statuses();
        let mut status = Self::new(code, error.message);
        let word = MetadataValue::from_static(error.code.as_str());
        status.metadata_mut().insert(ERROR_CODE_KEY, word);
        status
    }
}
