//! Errors as E2B's clients parse them. They crash on a body without `code`, retry some statuses
//! unless told not to, and tell a dead sandbox from a closed port by the words of the message.

use axum::Json;
use axum::response::{IntoResponse, Response};
use berth_proto::guest::ErrorCode;
use berth_scheduler::{Error, ErrorKind};
use http::StatusCode;
use serde::{Serialize, Serializer};

use crate::guest::GuestError;
use crate::target::TargetError;

const SANDBOX_NOT_FOUND: &str = "The sandbox was not found";
const PORT_NOT_OPEN: &str = "The sandbox is running but the port is not open";

#[derive(Debug, Serialize)]
pub(crate) struct ApiError {
    #[serde(rename = "code", serialize_with = "as_number")]
    pub status: StatusCode,
    pub message: String,
    #[serde(rename = "sandboxId", skip_serializing_if = "Option::is_none")]
    sandbox: Option<String>,
    #[serde(skip)]
    worth_retrying: bool,
}

fn as_number<S: Serializer>(status: &StatusCode, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_u16(status.as_u16())
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self {
            status,
            message: message.into(),
            sandbox: None,
            worth_retrying: false,
        }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn unauthorized(message: impl Into<String>) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, message)
    }

    /// `feature` completes "Berth does not support".
    pub fn unsupported(feature: &str) -> Self {
        let message = format!("Berth does not support {feature}");
        Self::new(StatusCode::NOT_IMPLEMENTED, message)
    }

    pub fn worth_retrying(mut self) -> Self {
        self.worth_retrying = true;
        self
    }

    /// Names the sandbox in a 502, as E2B's proxy does.
    pub fn about(mut self, sandbox: &impl ToString) -> Self {
        if self.status == StatusCode::BAD_GATEWAY {
            self.sandbox = Some(sandbox.to_string());
        }
        self
    }

    /// Why traffic did not reach a sandbox. A 404 would read as a missing file or process.
    pub fn unreachable(error: Error) -> Self {
        let gateway = |message| Self::new(StatusCode::BAD_GATEWAY, message);
        match error.kind {
            ErrorKind::NotFound => gateway(SANDBOX_NOT_FOUND.to_owned()),
            ErrorKind::Gone | ErrorKind::NotRunning => {
                gateway(format!("{SANDBOX_NOT_FOUND}: {error}"))
            }
            _ => error.into(),
        }
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let status = match error.kind {
            ErrorKind::Invalid => StatusCode::BAD_REQUEST,
            ErrorKind::Unauthenticated => StatusCode::UNAUTHORIZED,
            ErrorKind::Denied => StatusCode::FORBIDDEN,
            ErrorKind::NotFound | ErrorKind::Gone => StatusCode::NOT_FOUND,
            ErrorKind::NotRunning | ErrorKind::Conflict => StatusCode::CONFLICT,
            ErrorKind::Exhausted | ErrorKind::Throttled => StatusCode::TOO_MANY_REQUESTS,
            ErrorKind::DiskFull => StatusCode::INSUFFICIENT_STORAGE,
            ErrorKind::Full | ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            ErrorKind::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self {
            worth_retrying: matches!(error.kind, ErrorKind::Unavailable | ErrorKind::Throttled),
            ..Self::new(status, error.message)
        }
    }
}

impl From<GuestError> for ApiError {
    fn from(error: GuestError) -> Self {
        let status = match error {
            GuestError::Scheduler(error) => return Self::unreachable(error),
            GuestError::Cut | GuestError::Unexpected => StatusCode::BAD_GATEWAY,
            GuestError::Upload(_) => StatusCode::BAD_REQUEST,
            GuestError::Guest { code, .. } => match code {
                ErrorCode::Invalid => StatusCode::BAD_REQUEST,
                ErrorCode::UnknownUser => StatusCode::UNAUTHORIZED,
                ErrorCode::Denied => StatusCode::FORBIDDEN,
                ErrorCode::NotFound => StatusCode::NOT_FOUND,
                ErrorCode::AlreadyExists => StatusCode::CONFLICT,
                ErrorCode::Exhausted => StatusCode::TOO_MANY_REQUESTS,
                ErrorCode::DiskFull => StatusCode::INSUFFICIENT_STORAGE,
                ErrorCode::Unsupported => StatusCode::NOT_IMPLEMENTED,
                ErrorCode::Internal | ErrorCode::WrongKey => StatusCode::INTERNAL_SERVER_ERROR,
                ErrorCode::PortClosed => {
                    let message = format!("{PORT_NOT_OPEN}: {error}");
                    return Self::new(StatusCode::BAD_GATEWAY, message);
                }
            },
        };
        Self::new(status, error.to_string())
    }
}

impl From<TargetError> for ApiError {
    fn from(error: TargetError) -> Self {
        match error {
            TargetError::BadPort => {
                Self::invalid("the E2b-Sandbox-Port header must be a port from 1 to 65535")
            }
            TargetError::SharedOrigin => Self::invalid(
                "this server has a sandbox domain, so a sandbox is reached only at \
                 <port>-<id>.<domain>; unset E2B_SANDBOX_URL",
            ),
            TargetError::NoSuchSandbox(id) => {
                Self::new(StatusCode::BAD_GATEWAY, SANDBOX_NOT_FOUND).about(&id)
            }
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let advice = match self.worth_retrying {
            true => ("retry-after", "1"),
            false => ("should-retry", "false"),
        };
        (self.status, [advice], Json(self)).into_response()
    }
}
