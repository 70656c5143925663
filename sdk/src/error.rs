//! The SDK's one error type.

use berth_proto::public::ERROR_CODE_KEY;

/// The result of any call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Each message is one line, complete without its source.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The server refused the call, or could not carry it out.
    #[error("{message}")]
    Api {
        /// One of the stable codes of the API, such as `not_found`.
        code: String,
        /// The cause, for people.
        message: String,
    },
    /// Nothing was sent, because a setting or an argument cannot be used.
    #[error("{0}")]
    Invalid(String),
    /// No connection could be made, so the call had no effect.
    #[error(
        "cannot reach Berth at {url} ({cause}); start it with `berth up`, or correct BERTH_URL"
    )]
    Unreachable {
        /// The server's origin.
        url: String,
        /// What the system said.
        cause: String,
    },
    /// The call was cut short, and may have had its effect.
    #[error("the call to Berth broke off: {0}")]
    Interrupted(String),
    /// The answer is not one that Berth gives.
    #[error("unexpected answer ({0}); check that BERTH_URL leads to a Berth server")]
    Unexpected(String),
    /// A file on this machine, or git, failed.
    #[error("{0}")]
    Local(String),
    /// Changes collide with the folder's own, or are not safe to apply. Nothing was changed.
    #[error("nothing was applied, because of {} path(s) with a conflict", .0.len())]
    Conflict(Vec<crate::Obstacle>),
}

impl Error {
    /// The API's stable code, if the server gave one.
    pub fn code(&self) -> Option<&str> {
        match self {
            Self::Api { code, .. } => Some(code),
            _ => None,
        }
    }

    /// Whether the sandbox, file or other thing that the call named does not exist, or no longer.
    pub fn is_not_found(&self) -> bool {
        matches!(self.code(), Some("not_found" | "sandbox_ended"))
    }

    pub(crate) fn from_http(error: reqwest::Error) -> Self {
        let cause = root_cause(&error);
        match error.url() {
            Some(url) if error.is_connect() => Self::Unreachable {
                url: url.origin().ascii_serialization(),
                cause,
            },
            _ if error.is_builder() => Self::Invalid(cause),
            _ => Self::Interrupted(cause),
        }
    }

    pub(crate) fn from_grpc(status: tonic::Status) -> Self {
        let code = status.metadata().get(ERROR_CODE_KEY);
        match code.and_then(|code| code.to_str().ok()) {
            Some(code) => Self::Api {
                code: code.to_owned(),
                message: status.message().to_owned(),
            },
            None => Self::Interrupted(root_cause(&status)),
        }
    }
}

/// The layers above it only say that a request failed.
fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
