//! The connections to the server behind one guest connection. They are never shared with another.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::BoxFuture;
use http::header::PROXY_AUTHORIZATION;
use http::{HeaderValue, Request, Response, Uri};
use hyper::body::Incoming;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::BufReader;
use tokio::time::timeout;

use super::body::RequestBody;
use super::{MAX_HEAD_BYTES, Session, TLS_READ_BYTES};
use crate::child::destination::Destination;
use crate::child::hop::Stream;
use crate::child::limits::Paced;
use crate::child::refusal::Refusal;
use crate::child::route::{DIAL_WAIT, Lease, Link, Route, Sight};
use crate::child::tls::{HTTP_1, HTTP_2};
use crate::lock;

const IDLE_WAIT: Duration = Duration::from_secs(60);

pub struct Upstream {
    client: Client<Dialer, RequestBody>,
    /// Set if requests are handed to the company's proxy and it wants a login.
    proxy_login: Option<HeaderValue>,
}

impl Upstream {
    /// `route` is that of the session's first request.
    pub fn new(session: &Arc<Session>, route: &Route) -> Self {
        let is_plain = session.sight == Sight::PlainHttp;
        // Such a proxy goes where the URL says, which must be what policy decided on.
        let by_name = session.name.get() == Some(&route.destination.endpoint.host);
        let proxy = route
            .forwarding_proxy()
            .filter(|_| is_plain && !session.is_http2 && by_name);
        let dialer = Dialer {
            session: Arc::downgrade(session),
            forwarding: proxy.is_some(),
        };
        let client = Client::builder(session.connection.scope.clone())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_WAIT)
            .http1_preserve_header_case(true)
            .http2_max_header_list_size(MAX_HEAD_BYTES)
            .http2_only(is_plain && session.is_http2)
            .build(dialer);
        let proxy_login = proxy.and_then(|proxy| proxy.authorization()?.try_into().ok());
        Self {
            client,
            proxy_login,
        }
    }

    /// Sends at most once: hyper tries again only if none of the request was written.
    pub async fn send(
        &self,
        mut request: Request<RequestBody>,
    ) -> Result<Response<Incoming>, Refusal> {
        if let Some(login) = &self.proxy_login {
            request
                .headers_mut()
                .insert(PROXY_AUTHORIZATION, login.clone());
        }
        let failed = |error| Refusal::caused_by("the server gave no answer", &error);
        self.client.request(request).await.map_err(failed)
    }
}

#[derive(Clone)]
struct Dialer {
    session: Weak<Session>,
    forwarding: bool,
}

impl Dialer {
    async fn dial(self) -> Result<Dialled, Refusal> {
        let gone = || Refusal::failed("the client has left");
        let session = self.session.upgrade().ok_or_else(gone)?;
        let name = session.name.get().ok_or_else(gone)?;
        let (sandbox, scope) = (&session.connection.sandbox, &session.connection.scope);
        let rules = sandbox.rules();
        let destination =
            Destination::named(sandbox, &rules, session.connection.dialled, name).await?;
        let route = Route::plan(sandbox, &rules, &destination, session.sight).await?;
        let early = lock(&session.early)
            .take()
            .and_then(|early| early.if_it_serves(&route));
        let Link { wire, lease } = match early {
            _ if self.forwarding => route.open_forwarding(sandbox, scope).await?,
            Some(link) => link,
            None => route.open(sandbox, scope).await?,
        };
        let paced = Paced::new(wire, &sandbox.pacer);
        if session.sight == Sight::PlainHttp {
            return Ok(Dialled {
                stream: TokioIo::new(Box::new(paced)),
                is_proxy: self.forwarding,
                is_http2: false,
                _lease: lease,
            });
        }
        // A guest that speaks HTTP/1.1 may ask for an upgrade, which HTTP/2 cannot carry.
        let protocols: &[&[u8]] = if session.is_http2 {
            &[HTTP_2, HTTP_1]
        } else {
            &[HTTP_1]
        };
        let buffered = BufReader::with_capacity(TLS_READ_BYTES, paced);
        let handshake = timeout(
            DIAL_WAIT,
            sandbox.services.tls.to_server(buffered, name, protocols),
        );
        let stream = handshake.await.unwrap_or_else(|late| Err(late.into())).map_err(|error| {
            Refusal::failed(format!(
                "TLS to {name} failed: {error}; if it has a private authority, the operator can \
                 add that to `extra_roots`"
            ))
        })?;
        Ok(Dialled {
            is_http2: stream.get_ref().1.alpn_protocol() == Some(HTTP_2),
            stream: TokioIo::new(Box::new(stream)),
            is_proxy: false,
            _lease: lease,
        })
    }
}

impl tower::Service<Uri> for Dialer {
    type Response = Dialled;
    type Error = Refusal;
    type Future = BoxFuture<'static, Result<Dialled, Refusal>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Refusal>> {
        Poll::Ready(Ok(()))
    }

    /// The URL is the guest's text, so it has no say in where the connection goes.
    fn call(&mut self, _: Uri) -> Self::Future {
        Box::pin(self.clone().dial())
    }
}

struct Dialled {
    stream: TokioIo<Box<dyn Stream>>,
    is_proxy: bool,
    is_http2: bool,
    _lease: Lease,
}

impl Connection for Dialled {
    fn connected(&self) -> Connected {
        let connected = Connected::new().proxy(self.is_proxy);
        if self.is_http2 {
            connected.negotiated_h2()
        } else {
            connected
        }
    }
}

impl Read for Dialled {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        match Pin::new(&mut self.stream).poll_read(context, buffer) {
            // Many servers close TLS without saying so. HTTP notices a cut message by itself.
            Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {
                Poll::Ready(Ok(()))
            }
            other => other,
        }
    }
}

impl Write for Dialled {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
