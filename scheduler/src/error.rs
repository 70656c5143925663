//! The one error that operations give. Its message is fit to show to the caller.

use berth_model::limits::LimitError;
use berth_model::{Forbidden, Sandbox, UnknownIsolation, UnknownWord};
use berth_store::StoreError;
use tonic::{Code, Status};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    Invalid,
    Unauthenticated,
    Denied,
    /// There is no such thing in the caller's team.
    NotFound,
    /// The sandbox has ended, and the message says why.
    Gone,
    /// The sandbox is paused or still starting.
    NotRunning,
    Conflict,
    /// A quota or another limit.
    Exhausted,
    /// A rate limit, which is counted anew every second.
    Throttled,
    /// A volume has reached its cap.
    DiskFull,
    /// No host has room.
    Full,
    /// Worth another try.
    Unavailable,
    Internal,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { kind, message }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    /// Logs the cause, which tenants must not see.
    pub fn internal(cause: impl std::fmt::Display) -> Self {
        tracing::error!(%cause, "an operation failed");
        let message = "internal error; the server's log has the cause";
        Self::new(ErrorKind::Internal, message)
    }

    pub(crate) fn no_database() -> Self {
        Self::new(
            ErrorKind::Unavailable,
            "the database is unavailable; try again",
        )
    }

    pub(crate) fn no_sandbox(id_or_name: &str) -> Self {
        let shown = berth_model::limits::quoted(id_or_name);
        let message = format!("sandbox {shown} was not found");
        Self::new(ErrorKind::NotFound, message)
    }

    pub(crate) fn no_team(id_or_name: &str) -> Self {
        let shown = berth_model::limits::quoted(id_or_name);
        let message = format!("the team {shown} was not found; `berth team ls` lists yours");
        Self::new(ErrorKind::NotFound, message)
    }

    /// Why a sandbox that does not run cannot be used.
    pub(crate) fn not_running(sandbox: &Sandbox) -> Self {
        let (id, state) = (&sandbox.id, sandbox.state());
        match &sandbox.end {
            Some(end) => {
                let message = format!("sandbox {id} has ended: {}", end.reason);
                Self::new(ErrorKind::Gone, message)
            }
            None => Self::new(ErrorKind::NotRunning, format!("sandbox {id} is {state}")),
        }
    }
}

impl From<LimitError> for Error {
    fn from(error: LimitError) -> Self {
        Self::invalid(error.to_string())
    }
}

impl From<Forbidden> for Error {
    fn from(error: Forbidden) -> Self {
        Self::new(ErrorKind::Denied, error.to_string())
    }
}

impl From<UnknownWord> for Error {
    fn from(error: UnknownWord) -> Self {
        Self::invalid(error.to_string())
    }
}

impl From<UnknownIsolation> for Error {
    fn from(error: UnknownIsolation) -> Self {
        Self::invalid(error.to_string())
    }
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        if let Some(message) = error.exceeded_quota() {
            return Self::new(ErrorKind::Exhausted, message);
        }
        if !error.is_transient() {
            return Self::internal(error);
        }
        tracing::warn!(%error, "the database is unavailable");
        Self::no_database()
    }
}

/// What a host answered, or why it could not be asked.
impl From<Status> for Error {
    fn from(status: Status) -> Self {
        // Only a status made on this side, from a broken connection, has a source.
        if let Some(cause) = std::error::Error::source(&status) {
            tracing::debug!(%cause, "a host cannot be reached");
            let message = "the sandbox's host cannot be reached; try again";
            return Self::new(ErrorKind::Unavailable, message);
        }
        let kind = match status.code() {
            Code::NotFound => ErrorKind::Gone,
            Code::InvalidArgument | Code::OutOfRange => ErrorKind::Invalid,
            Code::PermissionDenied => ErrorKind::Denied,
            Code::ResourceExhausted => ErrorKind::Exhausted,
            Code::FailedPrecondition | Code::AlreadyExists => ErrorKind::Conflict,
            Code::Unavailable | Code::DeadlineExceeded | Code::Aborted | Code::Cancelled => {
                ErrorKind::Unavailable
            }
            _ => ErrorKind::Internal,
        };
        Self::new(kind, status.message())
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error.kind {
            ErrorKind::Invalid => Code::InvalidArgument,
            ErrorKind::Unauthenticated => Code::Unauthenticated,
            ErrorKind::Denied => Code::PermissionDenied,
            ErrorKind::NotFound | ErrorKind::Gone => Code::NotFound,
            ErrorKind::NotRunning => Code::FailedPrecondition,
            ErrorKind::Conflict => Code::AlreadyExists,
            ErrorKind::Exhausted | ErrorKind::Throttled | ErrorKind::Full => {
                Code::ResourceExhausted
            }
            ErrorKind::DiskFull => Code::OutOfRange,
            ErrorKind::Unavailable => Code::Unavailable,
            ErrorKind::Internal => Code::Internal,
        };
        Self::new(code, error.message)
    }
}
