//! The HTTP client for one Firecracker process, which is trusted no more than its guest.

mod requests;
#[cfg(test)]
mod tests;

use std::error::Error;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use tokio::net::UnixStream;
use tokio::time::timeout;

pub use self::requests::Operation;
use self::requests::Request;
use super::output::printable;
use crate::driver::{DriverError, IoContext};

/// The socket's name, in the jail and in the VM's folder.
pub const SOCKET: &str = "api.sock";
const MAX_ANSWER_BYTES: usize = 16 << 10;

type AnyError = Box<dyn Error + Send + Sync>;

#[derive(Deserialize)]
struct Fault {
    fault_message: String,
}

pub struct Api {
    /// The socket is dialled through this, since its own path may pass 108 bytes.
    folder: File,
    patience: Duration,
}

impl Api {
    pub fn in_folder(folder: &Path, patience: Duration) -> Result<Self, DriverError> {
        let folder = File::open(folder).context("open the VM's folder")?;
        Ok(Self { folder, patience })
    }

    pub fn patience(&self) -> Duration {
        self.patience
    }

    pub async fn connect(&self) -> std::io::Result<UnixStream> {
        let folder = self.folder.as_raw_fd();
        UnixStream::connect(format!("/proc/self/fd/{folder}/{SOCKET}")).await
    }

    pub async fn perform(&self, operation: Operation<'_>) -> Result<(), DriverError> {
        let patience = self.patience + operation.extra_time();
        for request in operation.requests() {
            let cause = match timeout(patience, self.send(&request)).await {
                Ok(Ok(())) => continue,
                Ok(Err(error)) => printable(&error.to_string()),
                Err(_) => format!("Firecracker did not answer within {patience:?}"),
            };
            return Err(DriverError::Runtime {
                action: operation.action(),
                message: format!("{} {}: {cause}", request.method, request.path),
            });
        }
        Ok(())
    }

    async fn send(&self, request: &Request) -> Result<(), AnyError> {
        let message = http::Request::builder()
            .method(&request.method)
            .uri(&request.path)
            .header(CONTENT_TYPE, "application/json")
            .body(Full::new(Bytes::from(request.body.to_string())))?;
        let stream = TokioIo::new(self.connect().await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
        // The connection ends when the exchange drops its sender.
        let exchange = async move {
            let (head, body) = sender.send_request(message).await?.into_parts();
            if head.status.is_success() {
                return Ok(());
            }
            let body = Limited::new(body, MAX_ANSWER_BYTES).collect().await?;
            Err(match serde_json::from_slice::<Fault>(&body.to_bytes()) {
                Ok(fault) => fault.fault_message.into(),
                Err(_) => format!("Firecracker answered {}", head.status).into(),
            })
        };
        tokio::join!(exchange, connection).0
    }
}
