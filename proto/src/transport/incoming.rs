//! Accepts connections, and tells each request who sent it.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio::time::{Sleep, sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_stream::wrappers::{TcpListenerStream, UnixListenerStream};
use tonic::transport::server::Connected;

use super::{CONNECT_WAIT, Credentials, Peer};

const HANDSHAKES_AT_ONCE: usize = 1024;
/// Enough to join, which is all that a client without a certificate may do.
const ANONYMOUS_LIFE: Duration = Duration::from_secs(20);
/// Accepting fails when descriptors have run out, which takes a moment to pass.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub struct Listener(BoxStream<'static, io::Result<Connection>>);

impl From<UnixListener> for Listener {
    fn from(listener: UnixListener) -> Self {
        let accepted = UnixListenerStream::new(listener);
        Self(
            accepted
                .map(|stream| Ok(Connection::new(stream?, Peer::Local)))
                .boxed(),
        )
    }
}

impl Listener {
    /// Hangs up on every peer that is not `welcome`.
    pub fn tls(
        listener: TcpListener,
        credentials: &Arc<Credentials>,
        welcome: fn(&Peer) -> bool,
    ) -> io::Result<Self> {
        let acceptor = credentials.acceptor()?;
        let connections = TcpListenerStream::new(listener)
            .then(|accepted| async {
                if accepted.is_err() {
                    sleep(ACCEPT_PAUSE).await;
                }
                accepted
            })
            .map(move |accepted| handshake(acceptor.clone(), accepted))
            .buffer_unordered(HANDSHAKES_AT_ONCE)
            .filter_map(move |outcome| async move {
                let outcome = outcome.inspect_err(|error| tracing::debug!(%error, "no handshake"));
                outcome
                    .ok()
                    .filter(|connection| welcome(&connection.peer))
                    .map(Ok)
            });
        Ok(Self(connections.boxed()))
    }

    pub fn incoming(self) -> BoxStream<'static, io::Result<Connection>> {
        self.0
    }
}

async fn handshake(
    acceptor: TlsAcceptor,
    accepted: io::Result<TcpStream>,
) -> io::Result<Connection> {
    let stream = accepted?;
    stream.set_nodelay(true)?;
    let stream = timeout(CONNECT_WAIT, acceptor.accept(stream)).await??;
    let certificate = stream
        .get_ref()
        .1
        .peer_certificates()
        .and_then(<[_]>::first);
    let peer = certificate.and_then(|certificate| Peer::named_by(certificate));
    Ok(Connection::new(stream, peer.unwrap_or(Peer::Anonymous)))
}

trait Stream: AsyncRead + AsyncWrite + Send {}

impl<T: AsyncRead + AsyncWrite + Send> Stream for T {}

pub struct Connection {
    stream: Pin<Box<dyn Stream>>,
    peer: Peer,
    end: Option<Pin<Box<Sleep>>>,
}

impl Connection {
    fn new(stream: impl Stream + 'static, peer: Peer) -> Self {
        Self {
            stream: Box::pin(stream),
            end: (peer == Peer::Anonymous).then(|| Box::pin(sleep(ANONYMOUS_LIFE))),
            peer,
        }
    }
}

impl Connected for Connection {
    type ConnectInfo = Peer;

    fn connect_info(&self) -> Peer {
        self.peer.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if let Some(end) = &mut self.end
            && end.as_mut().poll(context).is_ready()
        {
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        }
        self.stream.as_mut().poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.stream.as_mut().poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.stream.as_mut().poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream.as_mut().poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream.as_mut().poll_shutdown(context)
    }
}
