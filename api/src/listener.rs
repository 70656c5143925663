//! Accepts connections, plain or TLS, and bounds their number, their silences and the time they get at shutdown.

use std::convert::Infallible;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::extract::Request;
use axum::response::Response;
use futures::FutureExt;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::body;

const MAX_CONNECTIONS: usize = 16_384;
const MAX_STREAMS_PER_CONNECTION: u32 = 1024;
const MAX_HEADER_BYTES: u32 = 256 << 10;
/// Many streams' worth, so that a command that does not read its input holds up no other call.
const CONNECTION_WINDOW_BYTES: u32 = 16 << 20;
const HANDSHAKE_WAIT: Duration = Duration::from_secs(10);
const FIRST_REQUEST_WAIT: Duration = Duration::from_secs(10);
/// Longer than clients pool connections, so that we never close one as they reuse it.
const NEXT_REQUEST_WAIT: Duration = Duration::from_secs(620);
/// How long a peer may be silent before it is asked whether it is still there.
const PROBE_AFTER: Duration = Duration::from_secs(60);
const SHUTDOWN_WAIT: Duration = Duration::from_secs(2);
/// Accepting fails when descriptors run out, and trying again at once would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

const TOO_MANY_CONNECTIONS: &[u8] = b"HTTP/1.1 503 Service Unavailable\r\n\
    content-type: application/json\r\nconnection: close\r\n\r\n\
    {\"code\":503,\"message\":\"the server has too many connections; try again\"}";
const NOT_TLS: &[u8] = b"HTTP/1.1 400 Bad Request\r\n\
    content-type: application/json\r\nconnection: close\r\n\r\n\
    {\"code\":400,\"message\":\"this port speaks TLS; use https://\"}";

pub(crate) async fn run<Handle, Answer>(
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    handle: Handle,
    shutdown: CancellationToken,
) where
    Handle: Fn(Request) -> Answer + Clone + Send + Sync + 'static,
    Answer: Future<Output = Response> + Send + 'static,
{
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let connections = TaskTracker::new();
    while let Some(accepted) = shutdown.run_until_cancelled(listener.accept()).await {
        match accepted {
            Ok((stream, _)) => {
                if let Some(connection) = Connection::admit(stream, &places) {
                    let (handle, shutdown) = (handle.clone(), shutdown.clone());
                    match tls.clone() {
                        None => connections.spawn(serve(connection, handle, shutdown)),
                        Some(tls) => connections.spawn(async move {
                            let secured = timeout(HANDSHAKE_WAIT, connection.secure(tls));
                            if let Some(Ok(Ok(stream))) =
                                shutdown.run_until_cancelled(secured).await
                            {
                                serve(stream, handle, shutdown).await;
                            }
                        }),
                    };
                }
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                sleep(ACCEPT_PAUSE).await;
            }
        }
    }
    drop(listener);
    connections.close();
    connections.wait().await;
}

async fn serve<Handle, Answer>(
    connection: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    handle: Handle,
    shutdown: CancellationToken,
) where
    Handle: Fn(Request) -> Answer + Send + Sync + 'static,
    Answer: Future<Output = Response> + Send + 'static,
{
    let spoke = CancellationToken::new();
    let service = service_fn(|request| {
        spoke.cancel();
        handle(body::bound(request)).map(Ok::<_, Infallible>)
    });
    let protocols = protocols();
    let mut serving =
        pin!(protocols.serve_connection_with_upgrades(TokioIo::new(connection), service));
    tokio::select! {
        _ = &mut serving => {}
        Err(_) = timeout(FIRST_REQUEST_WAIT, spoke.cancelled()) => {}
        () = shutdown.cancelled() => {
            serving.as_mut().graceful_shutdown();
            timeout(SHUTDOWN_WAIT, serving).await.ok();
        }
    }
}

fn protocols() -> Builder<TokioExecutor> {
    let mut builder = Builder::new(TokioExecutor::new());
    builder
        .http1()
        .timer(TokioTimer::new())
        .header_read_timeout(NEXT_REQUEST_WAIT)
        .max_buf_size(MAX_HEADER_BYTES as usize);
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(PROBE_AFTER)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION)
        .max_header_list_size(MAX_HEADER_BYTES);
    builder
}

/// The socket holds its own place, so that it still counts after an upgrade.
struct Connection {
    stream: TcpStream,
    _place: OwnedSemaphorePermit,
}

impl Connection {
    fn admit(stream: TcpStream, places: &Arc<Semaphore>) -> Option<Self> {
        let socket = SockRef::from(&stream);
        let Ok(_place) = Arc::clone(places).try_acquire_owned() else {
            socket.send(TOO_MANY_CONNECTIONS).ok();
            return None;
        };
        // These fail only if the peer has already gone.
        socket.set_tcp_nodelay(true).ok()?;
        let probes = TcpKeepalive::new().with_time(PROBE_AFTER);
        socket.set_tcp_keepalive(&probes).ok()?;
        Some(Self { stream, _place })
    }

    async fn secure(mut self, tls: TlsAcceptor) -> io::Result<TlsStream<Self>> {
        let mut first = [0];
        self.stream.peek(&mut first).await?;
        // An HTTP method begins with a letter, and a handshake does not.
        if !first[0].is_ascii_alphabetic() {
            return tls.accept(self).await;
        }
        self.stream.write_all(NOT_TLS).await?;
        self.stream.shutdown().await?;
        // Closing with the request unread would reset the connection, and lose the answer.
        tokio::io::copy(&mut self.stream, &mut tokio::io::sink()).await?;
        Err(io::ErrorKind::InvalidData.into())
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use axum::body::Body;
    use tokio::io::AsyncReadExt;

    use super::*;

    #[tokio::test]
    async fn shutdown_does_not_wait_for_an_endless_answer() {
        let shutdown = CancellationToken::new();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap());
        let endless = |_| async {
            let chunks = futures::stream::pending::<io::Result<Vec<u8>>>();
            Response::new(Body::from_stream(chunks))
        };
        let server = tokio::spawn(run(listener, None, endless, shutdown.clone()));
        let mut client = client.await.unwrap();
        let request = b"GET / HTTP/1.1\r\nhost: berth\r\n\r\n";
        client.write_all(request).await.unwrap();
        let mut status = [0; 12];
        client.read_exact(&mut status).await.unwrap();
        assert_eq!(&status, b"HTTP/1.1 200");

        shutdown.cancel();
        assert!(timeout(SHUTDOWN_WAIT * 30, server).await.is_ok());
    }
}
