//! Why a call failed, in the terms that the host is told.

use std::fmt::{self, Display};
use std::io;

use berth_proto::guest::{ErrorCode, Frame};
use berth_proto::wire::WireError;

pub type Result<T> = std::result::Result<T, Failure>;

#[derive(Debug)]
pub struct Failure {
    pub code: ErrorCode,
    pub message: String,
}

impl Failure {
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { code, message }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::Invalid, message)
    }

    pub fn denied(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::Denied, message)
    }

    pub fn exhausted(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::Exhausted, message)
    }

    pub fn hung_up() -> Self {
        Self::new(ErrorCode::Internal, "the host closed the call")
    }
}

impl Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}

impl From<Failure> for Frame {
    fn from(failure: Failure) -> Self {
        // Messages quote the caller's input, which may be as large as a whole frame.
        Frame::error(failure.code, format!("{:.8192}", failure.message))
    }
}

impl From<WireError> for Failure {
    fn from(error: WireError) -> Self {
        match error {
            WireError::Io(_) => Self::hung_up(),
            error => Self::invalid(error.to_string()),
        }
    }
}

/// Turns a system error into a [`Failure`] that says what was being done.
pub trait Context<T> {
    fn context(self, action: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn context(self, action: impl Display) -> Result<T> {
        self.map_err(|error| {
            let error = error.into();
            let cause = match error.raw_os_error() {
                Some(number) => nix::errno::Errno::from_raw(number).desc().to_lowercase(),
                None => error.to_string(),
            };
            Failure::new(code_of(&error), format!("{action}: {cause}"))
        })
    }
}

fn code_of(error: &io::Error) -> ErrorCode {
    use libc::*;
    match error.raw_os_error() {
        Some(ENOENT | ESRCH) => ErrorCode::NotFound,
        Some(EEXIST | ENOTEMPTY) => ErrorCode::AlreadyExists,
        Some(EACCES | EPERM | EROFS) => ErrorCode::Denied,
        Some(ENOSPC | EDQUOT | EFBIG) => ErrorCode::DiskFull,
        Some(EAGAIN | EMFILE | ENFILE | ENOMEM) => ErrorCode::Exhausted,
        Some(E2BIG | EBUSY | EINVAL | EISDIR | ELOOP | ENAMETOOLONG | ENOTDIR | ENXIO) => {
            ErrorCode::Invalid
        }
        Some(ENOTSUP | EPIPE | ETXTBSY) => ErrorCode::Invalid,
        Some(_) => ErrorCode::Internal,
        // What does not come from the kernel is a library's verdict on the caller's input.
        None => ErrorCode::Invalid,
    }
}
