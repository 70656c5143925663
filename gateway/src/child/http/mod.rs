//! Connections that the gateway reads as HTTP: plain ones, and TLS that it has opened.

mod body;
mod exchange;
mod gather;
pub mod headers;
mod hold;
pub mod mcp;
mod upstream;

use std::convert::Infallible;
use std::io::{self, Cursor};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use berth_model::policy::{Endpoint, Host};
use futures::future::BoxFuture;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::timeout;

use self::upstream::Upstream;
use super::connection::{Connection, Early, reset_on_close};
use super::hop::Stream;
use super::refusal::Refusal;
use super::route::Sight;
use super::sandbox::Scope;
use super::tls::HTTP_2;
use crate::channel::Kind;
use crate::lock;

const HANDSHAKE_WAIT: Duration = Duration::from_secs(30);
/// For a request's head, and so also for an idle HTTP/1.1 connection.
const HEAD_WAIT: Duration = Duration::from_secs(300);
const DRAIN_WAIT: Duration = Duration::from_secs(10);
const MAX_STREAMS: u32 = 100;
const MAX_HEAD_BYTES: u32 = 64 * 1024;
/// TLS asks for 4 KiB at a time, which would be a system call each.
const TLS_READ_BYTES: usize = 64 * 1024;

/// One connection from a guest, and the requests on it.
struct Session {
    connection: Connection,
    sight: Sight,
    is_http2: bool,
    /// From the SNI, or else the first request. Every request must name the same.
    name: OnceLock<Host>,
    upstream: OnceLock<Upstream>,
    early: Mutex<Option<Early>>,
    /// A second handle on the guest's socket.
    socket: OwnedFd,
    had_request: AtomicBool,
    /// Carries on when an upgrade has ended the HTTP part.
    tunnel: Mutex<Option<BoxFuture<'static, ()>>>,
}

impl<F: Future + Send + 'static> hyper::rt::Executor<F> for Scope {
    fn execute(&self, work: F) {
        self.spawn(work);
    }
}

pub async fn serve_plain(
    connection: Connection,
    guest: TcpStream,
    seen: Vec<u8>,
    is_http2: bool,
    early: Option<Early>,
) -> io::Result<()> {
    let session = Session::new(connection, &guest, Sight::PlainHttp, early)?;
    Arc::new(Session {
        is_http2,
        ..session
    })
    .serve(rewind(guest, seen))
    .await
}

pub async fn serve_tls(
    connection: Connection,
    guest: TcpStream,
    seen: Vec<u8>,
    name: Host,
    early: Option<Early>,
) -> io::Result<()> {
    let acceptor = connection
        .sandbox
        .services
        .tls
        .acceptor(&name)
        .map_err(io::Error::other)?;
    let mut session = Session::new(connection, &guest, Sight::OpenedTls, early)?;
    session.name = name.clone().into();
    let buffered = BufReader::with_capacity(TLS_READ_BYTES, rewind(guest, seen));
    let opened = timeout(HANDSHAKE_WAIT, acceptor.accept(buffered))
        .await
        .unwrap_or_else(|late| Err(late.into()));
    session.is_http2 = opened
        .as_ref()
        .is_ok_and(|tls| tls.get_ref().1.alpn_protocol() == Some(HTTP_2));
    let session = Arc::new(session);
    let failure = match opened {
        Ok(stream) => session
            .serve(stream)
            .await
            .err()
            .filter(|_| !session.had_request.load(Ordering::Relaxed)),
        Err(error) => Some(error),
    };
    if !session.had_request.load(Ordering::Relaxed) {
        session.record_unused(&name, failure).await;
    }
    Ok(())
}

/// The guest's stream as it was before `seen` was read from it.
fn rewind(guest: TcpStream, seen: Vec<u8>) -> impl Stream {
    let (reader, writer) = tokio::io::split(guest);
    tokio::io::join(Cursor::new(seen).chain(reader), writer)
}

impl Session {
    fn new(
        connection: Connection,
        guest: &TcpStream,
        sight: Sight,
        early: Option<Early>,
    ) -> io::Result<Self> {
        Ok(Self {
            connection,
            sight,
            is_http2: false,
            name: OnceLock::new(),
            upstream: OnceLock::new(),
            early: Mutex::new(early),
            socket: guest.as_fd().try_clone_to_owned()?,
            had_request: AtomicBool::new(false),
            tunnel: Mutex::default(),
        })
    }

    async fn serve(self: &Arc<Self>, guest: impl Stream + 'static) -> io::Result<()> {
        let session = self.clone();
        let service = service_fn(move |request| {
            session.had_request.store(true, Ordering::Relaxed);
            let session = session.clone();
            async move { Ok::<_, Infallible>(exchange::answer(&session, request).await) }
        });
        let served = if self.is_http2 {
            let (guest, sending) = gather::gather(guest);
            let serving = http2::Builder::new(self.connection.scope.clone())
                .auto_date_header(false)
                .max_concurrent_streams(MAX_STREAMS)
                .max_header_list_size(MAX_HEAD_BYTES)
                .serve_connection(TokioIo::new(guest), service);
            // A failure to send also fails the next read or write.
            tokio::join!(serving, sending).0
        } else {
            http1::Builder::new()
                .auto_date_header(false)
                .preserve_header_case(true)
                .half_close(true)
                .timer(TokioTimer::new())
                .header_read_timeout(HEAD_WAIT)
                .serve_connection(TokioIo::new(guest), service)
                .with_upgrades()
                .await
        };
        let tunnel = lock(&self.tunnel).take();
        if let Some(tunnel) = tunnel {
            tunnel.await;
        }
        match served {
            // hyper has answered a malformed request with a status of its own.
            Err(error) if !error.is_parse() => Err(io::Error::other(error)),
            _ => self.close_gently().await,
        }
    }

    /// A close with unread bytes is a reset, and a guest that is still uploading would never see
    /// why it was refused.
    async fn close_gently(&self) -> io::Result<()> {
        reset_on_close(&self.socket, false)?;
        let mut guest = TcpStream::from_std(self.socket.try_clone()?.into())?;
        // hyper may have done so already.
        let _ = guest.shutdown().await;
        let _ = timeout(
            DRAIN_WAIT,
            tokio::io::copy(&mut guest, &mut tokio::io::sink()),
        )
        .await;
        Ok(())
    }

    /// An attempt leaves a row even if it never became a request.
    async fn record_unused(&self, name: &Host, failure: Option<io::Error>) {
        let Connection {
            sandbox, dialled, ..
        } = &self.connection;
        let endpoint = Endpoint {
            host: name.clone(),
            port: dialled.port(),
        };
        let decision = sandbox.rules().policy.decide_connection(&endpoint);
        let refusal = match (Refusal::if_denied(decision), failure) {
            (Err(refusal), _) => refusal,
            (Ok(_), Some(error)) => Refusal::failed(format!(
                "TLS to this host is opened, and the client sent no HTTP request in it; it may \
                 not trust the installation's root certificate ({error})"
            )),
            (Ok(_), None) => return,
        };
        let detail = json!({"host": name, "port": endpoint.port, "protocol": "tls"});
        sandbox
            .record_refusal(Kind::Connect, detail, &refusal)
            .await;
    }

    /// Whether the guest has closed the connection, even if bytes before the close are unread.
    fn guest_has_left(&self) -> bool {
        let closed = PollFlags::from_bits_retain(libc::POLLRDHUP);
        let mut socket = [PollFd::new(self.socket.as_fd(), closed)];
        self.connection.scope.has_ended() || poll(&mut socket, PollTimeout::ZERO) != Ok(0)
    }

    fn scheme(&self) -> &'static str {
        if self.sight == Sight::OpenedTls {
            "https"
        } else {
            "http"
        }
    }
}
