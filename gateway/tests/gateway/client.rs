//! What a guest does: look names up, connect, and speak TLS and HTTP.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use bytes::Bytes;
use hickory_proto::op::{Message, Query};
use hickory_proto::rr::{Name, RecordType};
use http::request::Builder;
use http::{HeaderMap, Request, Response, Version};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream, UdpSocket};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::network::RESOLVER;
use crate::rig::{GREETER_PORT, GREETING, PATIENCE, Rig};

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for T {}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Reply {
    pub async fn read(response: Response<Incoming>) -> Self {
        let (head, body) = response.into_parts();
        let body = timeout(PATIENCE, body.collect())
            .await
            .unwrap()
            .unwrap()
            .to_bytes();
        Self {
            status: head.status.as_u16(),
            headers: head.headers,
            text: String::from_utf8(body.into()).unwrap(),
        }
    }

    #[track_caller]
    pub fn expect(&self, status: u16, part: &str) {
        assert!(
            self.status == status && self.text.contains(part),
            "{self:?}"
        );
    }
}

pub fn query(name: &str, kind: RecordType) -> Vec<u8> {
    let mut message = Message::query();
    message.add_query(Query::query(Name::from_ascii(name).unwrap(), kind));
    message.to_vec().unwrap()
}

impl Rig {
    pub fn udp(&self) -> UdpSocket {
        let socket = self
            .namespaces
            .as_guest(|| std::net::UdpSocket::bind("127.0.0.1:0"))
            .unwrap();
        socket.connect(RESOLVER).unwrap();
        socket.set_nonblocking(true).unwrap();
        UdpSocket::from_std(socket).unwrap()
    }

    pub async fn ask_dns(&self, name: &str, kind: RecordType) -> Message {
        let (socket, mut datagram) = (self.udp(), [0; 512]);
        socket.send(&query(name, kind)).await.unwrap();
        let length = timeout(PATIENCE, socket.recv(&mut datagram))
            .await
            .unwrap()
            .unwrap();
        Message::from_vec(&datagram[..length]).unwrap()
    }

    pub async fn resolve(&self, host: &str) -> Ipv4Addr {
        if let Ok(address) = host.parse() {
            return address;
        }
        let answer = self.ask_dns(host, RecordType::A).await;
        match answer
            .answers
            .first()
            .and_then(|record| record.data.ip_addr())
        {
            Some(IpAddr::V4(address)) => address,
            _ => panic!("no address for {host}: {answer:?}"),
        }
    }

    pub async fn connect(&self, host: &str, port: u16) -> io::Result<TcpStream> {
        let address = self.resolve(host).await;
        self.namespaces
            .as_guest(TcpSocket::new_v4)?
            .connect((address, port).into())
            .await
    }

    /// Trusts the installation's root and the mocks'. An address as `name` sends no SNI.
    pub async fn handshake(
        &self,
        stream: TcpStream,
        name: &str,
        protocol: &str,
    ) -> io::Result<TlsStream<TcpStream>> {
        let mut roots = rustls::RootCertStore::empty();
        roots
            .add(CertificateDer::from_pem_slice(self.root.pem().as_bytes()).unwrap())
            .unwrap();
        for mock in [&self.api, &self.other] {
            roots
                .add(CertificateDer::from_pem_file(&mock.root).unwrap())
                .unwrap();
        }
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let builder = rustls::ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions();
        let mut config = builder
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        config.alpn_protocols = vec![protocol.into()];
        let name = ServerName::try_from(name.to_owned()).unwrap();
        timeout(
            PATIENCE,
            TlsConnector::from(Arc::new(config)).connect(name, stream),
        )
        .await
        .unwrap()
    }

    pub async fn tls(&self, host: &str) -> TlsStream<TcpStream> {
        self.handshake(self.connect(host, 443).await.unwrap(), host, "http/1.1")
            .await
            .unwrap()
    }

    /// Whether the gateway, and not the server, answers TLS to `host`.
    pub async fn opens(&self, host: &str) -> bool {
        self.tls(host)
            .await
            .get_ref()
            .1
            .peer_certificates()
            .unwrap()
            .len()
            == 2
    }

    /// Sends the request on a connection of its own, in the version of HTTP that it names.
    pub async fn begin(
        &self,
        request: Builder,
        body: impl Into<Bytes>,
    ) -> hyper::Result<Response<Incoming>> {
        let mut request = request.body(Full::new(body.into())).unwrap();
        let (url, is_http2) = (request.uri().clone(), request.version() == Version::HTTP_2);
        let (host, secure) = (url.host().unwrap(), url.scheme_str() == Some("https"));
        let port = url.port_u16().unwrap_or(if secure { 443 } else { 80 });
        let stream = self.connect(host, port).await.unwrap();
        let stream: Box<dyn Stream> = match secure {
            true => Box::new(
                self.handshake(stream, host, if is_http2 { "h2" } else { "http/1.1" })
                    .await
                    .unwrap(),
            ),
            false => Box::new(stream),
        };
        if is_http2 {
            let (mut sender, connection) =
                http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await?;
            tokio::spawn(connection);
            return timeout(PATIENCE, sender.send_request(request))
                .await
                .unwrap();
        }
        *request.uri_mut() = url.path_and_query().unwrap().as_str().parse().unwrap();
        let authority = url.authority().unwrap().as_str().parse().unwrap();
        request.headers_mut().entry("host").or_insert(authority);
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection.with_upgrades());
        timeout(PATIENCE, sender.send_request(request))
            .await
            .unwrap()
    }

    pub async fn send(&self, request: Builder, body: impl Into<Bytes>) -> Reply {
        Reply::read(self.begin(request, body).await.unwrap()).await
    }

    pub async fn get(&self, url: &str) -> Reply {
        self.send(Request::get(url), "").await
    }

    /// A connection on which the greeter has spoken, or `None` if the gateway refused it.
    pub async fn greeted(&self, host: &str) -> Option<TcpStream> {
        let mut stream = self.connect(host, GREETER_PORT).await.ok()?;
        let mut greeting = [0; GREETING.len()];
        timeout(PATIENCE, stream.read_exact(&mut greeting))
            .await
            .unwrap()
            .ok()?;
        assert_eq!(greeting, GREETING);
        Some(stream)
    }
}

pub async fn echoes(stream: &mut impl Stream) -> bool {
    let mut echo = [0; 4];
    let _ = stream.write_all(b"ping").await;
    timeout(PATIENCE, stream.read_exact(&mut echo))
        .await
        .unwrap()
        .is_ok()
        && &echo == b"ping"
}

/// Writes `text`, and returns all that comes back until the connection ends in any way.
pub async fn converse(mut stream: impl Stream, text: &str) -> String {
    let mut answer = Vec::new();
    let _ = stream.write_all(text.as_bytes()).await;
    let _ = timeout(PATIENCE, stream.read_to_end(&mut answer))
        .await
        .unwrap();
    String::from_utf8_lossy(&answer).into_owned()
}
