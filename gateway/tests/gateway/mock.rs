//! An HTTP and HTTPS server that stands for the outside world, with an authority of its own.
//!
//! | Path | Answer |
//! |---|---|
//! | `/echo` | The request's headers, as the body and in `x-echo` |
//! | `/events`, `/events/N` | An event stream, endless or of `N` events, with one event for each [`Mock::send_event`] |
//! | `/bytes/N` | `N` bytes |
//! | `/redirect?URL` | 302 to `URL` |
//! | `/socket` | 101, and then whatever it receives |
//! | `/private/**` | 401 unless the request has `Authorization` |
//! | others | `ok` |

#![allow(dead_code, reason = "two test binaries share it, and each uses a part")]

use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures::StreamExt;
use http::{HeaderMap, Request, Response, Version};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::PrivatePkcs8KeyDer;
use tempfile::NamedTempFile;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;

/// A request that arrived whole.
#[derive(Clone, Debug)]
pub struct Seen {
    pub method: String,
    pub host: String,
    /// With its query.
    pub path: String,
    pub version: Version,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Seen {
    /// Empty if the header is absent.
    pub fn header(&self, name: &str) -> &str {
        self.headers
            .get(name)
            .map_or("", |value| value.to_str().unwrap())
    }
}

pub struct Mock {
    pub https: SocketAddr,
    pub http: SocketAddr,
    /// The PEM of the authority that signed the server's certificate.
    pub root: NamedTempFile,
    pub acceptor: TlsAcceptor,
    names: Vec<String>,
    state: Arc<State>,
    _servers: JoinSet<()>,
}

struct State {
    seen: Mutex<Vec<Seen>>,
    connections: AtomicUsize,
    events: Semaphore,
}

impl Mock {
    /// Serves on loopback, with a certificate for `names`.
    pub async fn start(names: &[&str]) -> Self {
        let anywhere = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        Self::start_at(names, anywhere, anywhere, &["h2", "http/1.1"]).await
    }

    pub async fn start_at(
        names: &[&str],
        https: SocketAddr,
        http: SocketAddr,
        protocols: &[&str],
    ) -> Self {
        let names: Vec<String> = names.iter().map(ToString::to_string).collect();
        let (root, acceptor) = certify(&names, protocols);
        let state = Arc::new(State {
            seen: Mutex::default(),
            connections: AtomicUsize::new(0),
            events: Semaphore::new(0),
        });
        let (secure, plain) = (
            TcpListener::bind(https).await.unwrap(),
            TcpListener::bind(http).await.unwrap(),
        );
        let (https, http) = (secure.local_addr().unwrap(), plain.local_addr().unwrap());
        let mut servers = JoinSet::new();
        servers.spawn(accept(secure, Some(acceptor.clone()), state.clone()));
        servers.spawn(accept(plain, None, state.clone()));
        Self {
            https,
            http,
            root,
            acceptor,
            names,
            state,
            _servers: servers,
        }
    }

    /// The operator's `[egress]` table that leads ports 443 and 80 of the names here.
    pub fn config(&self) -> String {
        let (root, https, http) = (self.root.path(), self.https, self.http);
        let mapping = |name| format!("'{name}:443' = '{https}'\n'{name}:80' = '{http}'\n");
        let hosts: String = self.names.iter().map(mapping).collect();
        format!("[egress]\nextra_roots = [{root:?}]\n[egress.hosts]\n{hosts}")
    }

    pub fn requests(&self) -> Vec<Seen> {
        self.state.seen.lock().unwrap().clone()
    }

    pub fn last_request(&self) -> Seen {
        self.requests().pop().expect("the mock has seen a request")
    }

    pub fn connections(&self) -> usize {
        self.state.connections.load(Ordering::SeqCst)
    }

    pub fn send_event(&self) {
        self.state.events.add_permits(1);
    }
}

fn certify(names: &[String], protocols: &[&str]) -> (NamedTempFile, TlsAcceptor) {
    let mut root = CertificateParams::default();
    root.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    root.distinguished_name
        .push(DnType::CommonName, "Mock root");
    let root = CertifiedIssuer::self_signed(root, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let leaf = CertificateParams::new(names)
        .unwrap()
        .signed_by(&key, &root)
        .unwrap();
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let mut config = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(
            vec![leaf.der().clone()],
            PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
        )
        .unwrap();
    config.alpn_protocols = protocols
        .iter()
        .map(|name| name.as_bytes().to_vec())
        .collect();
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, root.pem()).unwrap();
    (file, Arc::new(config).into())
}

async fn accept(listener: TcpListener, acceptor: Option<TlsAcceptor>, state: Arc<State>) {
    while let Ok((stream, _)) = listener.accept().await {
        state.connections.fetch_add(1, Ordering::SeqCst);
        let (acceptor, state) = (acceptor.clone(), state.clone());
        tokio::spawn(async move {
            match acceptor {
                None => serve(stream, state).await,
                Some(acceptor) => {
                    if let Ok(stream) = acceptor.accept(stream).await {
                        serve(stream, state).await;
                    }
                }
            }
        });
    }
}

async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, state: Arc<State>) {
    let service = hyper::service::service_fn(move |request| answer(request, state.clone()));
    let mut builder = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
    builder.http1().half_close(true);
    let _ = builder
        .serve_connection_with_upgrades(TokioIo::new(stream), service)
        .await;
}

async fn answer(
    mut request: Request<Incoming>,
    state: Arc<State>,
) -> hyper::Result<Response<BoxBody<Bytes, Infallible>>> {
    let upgrade = hyper::upgrade::on(&mut request);
    let (head, body) = request.into_parts();
    let in_header = head.headers.get("host").map(|host| host.to_str().unwrap());
    let seen = Seen {
        method: head.method.to_string(),
        host: head.uri.host().or(in_header).unwrap_or_default().to_owned(),
        path: head.uri.path_and_query().unwrap().to_string(),
        version: head.version,
        headers: head.headers.clone(),
        body: body.collect().await?.to_bytes(),
    };
    state.seen.lock().unwrap().push(seen.clone());

    let text = |text: String| Full::from(text).boxed();
    let response = Response::builder();
    let segments: Vec<&str> = head.uri.path().split('/').skip(1).collect();
    let response = match segments[..] {
        ["echo"] => {
            let lines = seen
                .headers
                .keys()
                .map(|name| format!("{name}: {}\n", seen.header(name.as_str())));
            response
                .header("x-echo", seen.header("authorization"))
                .body(text(lines.collect()))
        }
        ["events", ref count @ ..] => {
            let count = count
                .first()
                .map_or(u32::MAX, |count| count.parse().unwrap());
            let events = futures::stream::iter(0..count).then(move |number: u32| {
                let state = state.clone();
                async move {
                    state.events.acquire().await.unwrap().forget();
                    Ok(Frame::data(Bytes::from(format!("data: {number}\n\n"))))
                }
            });
            response
                .header("content-type", "text/event-stream")
                .body(BodyExt::boxed(StreamBody::new(events)))
        }
        ["bytes", count] => response.body(text("x".repeat(count.parse().unwrap()))),
        ["redirect"] => response
            .status(302)
            .header("location", head.uri.query().unwrap())
            .body(text(String::new())),
        ["socket"] if seen.headers.contains_key("upgrade") => {
            tokio::spawn(async move {
                let (mut reader, mut writer) = tokio::io::split(TokioIo::new(upgrade.await.ok()?));
                tokio::io::copy(&mut reader, &mut writer).await.ok()
            });
            let switched = response.status(101).header("connection", "upgrade");
            switched
                .header("upgrade", seen.header("upgrade"))
                .body(text(String::new()))
        }
        ["private", ..] if seen.header("authorization").is_empty() => response
            .status(401)
            .header("www-authenticate", "Basic realm=\"mock\"")
            .body(text(String::new())),
        _ => response.body(text("ok".into())),
    };
    Ok(response.unwrap())
}
