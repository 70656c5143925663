//! How the control plane and host agents connect to each other: by Unix sockets on one machine, and
//! by mutual TLS in a fleet.

mod dial;
mod incoming;
mod tls;

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hyper_util::rt::TokioIo;
use tokio::net::{UnixListener, UnixStream};
use tonic::transport::{Channel, Endpoint, Server};

pub use self::dial::{check_address, tls_channel};
pub use self::incoming::Listener;
pub use self::tls::{Credentials, Peer};

/// All that a call whose reader has stalled can hold in memory.
const STREAM_WINDOW_BYTES: u32 = 1 << 20;
/// As large as HTTP/2 allows, so that stalled calls do not hold up the others.
const CONNECTION_WINDOW_BYTES: u32 = (1 << 31) - 1;
/// Even if all of them stall, they leave half of the connection's window.
pub const STREAMS_PER_CONNECTION: usize = 1024;
const FRAME_BYTES: u32 = 256 << 10;
const CONNECT_WAIT: Duration = Duration::from_secs(5);
/// A server drops the calls of a client that has been silent for twice this long.
const SERVER_PING_INTERVAL: Duration = Duration::from_secs(20);

/// The form in which a host announces a Unix socket.
pub fn unix_address(path: &Path) -> String {
    format!("unix:{}", path.display())
}

/// A channel that connects when first used, and again after a failure.
pub fn channel(address: &str) -> io::Result<Channel> {
    let Some(path) = address.strip_prefix("unix:").map(PathBuf::from) else {
        let message = format!("the address {address:?} is not of the form unix:PATH");
        return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
    };
    let connector = tower::service_fn(move |_| {
        let path = path.clone();
        async move { UnixStream::connect(path).await.map(TokioIo::new) }
    });
    Ok(endpoint()
        .connect_timeout(CONNECT_WAIT)
        .connect_with_connector_lazy(connector))
}

fn endpoint() -> Endpoint {
    Endpoint::from_static("http://berth")
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
}

/// Whether a call failed before it was sent, so that it certainly had no effect.
pub fn was_never_sent(status: &tonic::Status) -> bool {
    let first = std::error::Error::source(status);
    std::iter::successors(first, |error| error.source())
        .any(|error| error.is::<tonic::ConnectError>())
}

pub fn server() -> Server {
    Server::builder()
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .http2_keepalive_interval(Some(SERVER_PING_INTERVAL))
        .http2_keepalive_timeout(Some(SERVER_PING_INTERVAL))
        // Hanging up is how a guest call ends, so many early resets are no attack here.
        .http2_max_pending_accept_reset_streams(Some(4096))
}

/// Listens for the socket's owner alone, in place of any socket that a crash left at `path`.
pub fn listen(path: &Path) -> io::Result<UnixListener> {
    match std::fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    let listener = UnixListener::bind(path)?;
    std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o600))?;
    Ok(listener)
}
