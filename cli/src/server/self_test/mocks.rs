//! The whole outside world of the test, on loopback. It notes every byte that reaches it.

use std::fmt::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, UdpSocket};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs;

/// Allowed, with the secret and the approval gate.
pub const API: &str = "api.berth.test";
/// Allowed, without them.
pub const OTHER: &str = "other.berth.test";
/// Allowed, and left to the mock resolver.
pub const RESOLVED: &str = "resolved.berth.test";
pub const UNLISTED: &str = "unlisted.berth.test";
pub const RAW_PORT: u16 = 5432;
const MAX_REQUEST_BYTES: u64 = 16 << 10;

#[derive(Clone, Default)]
struct Arrivals(Arc<Mutex<Vec<String>>>);

impl Arrivals {
    fn note(&self, text: String) {
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push(text);
    }
}

pub struct Mocks {
    certificate: String,
    https: SocketAddr,
    raw: SocketAddr,
    dns: SocketAddr,
    arrivals: Arrivals,
    servers: JoinSet<()>,
}

impl Mocks {
    pub async fn start() -> Result<Self> {
        let identity =
            rcgen::generate_simple_self_signed([API, OTHER, UNLISTED].map(String::from))?;
        let tls = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(
                vec![identity.cert.der().clone()],
                identity.signing_key.into(),
            )?;
        let loopback = (Ipv4Addr::LOCALHOST, 0);
        let (https, raw) = (
            TcpListener::bind(loopback).await?,
            TcpListener::bind(loopback).await?,
        );
        let (dns, arrivals) = (UdpSocket::bind(loopback).await?, Arrivals::default());
        let mut mocks = Self {
            certificate: identity.cert.pem(),
            https: https.local_addr()?,
            raw: raw.local_addr()?,
            dns: dns.local_addr()?,
            arrivals: arrivals.clone(),
            servers: JoinSet::new(),
        };
        mocks
            .servers
            .spawn(serve(https, Some(Arc::new(tls).into()), arrivals.clone()));
        mocks.servers.spawn(serve(raw, None, arrivals.clone()));
        mocks.servers.spawn(resolve(dns, arrivals));
        Ok(mocks)
    }

    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    pub fn egress_config(&self, certificate_file: &str) -> String {
        let dns = self.dns;
        let mut config = format!(
            "[egress]\nextra_roots = ['{certificate_file}']\ndns_servers = ['{dns}']\n[egress.hosts]\n"
        );
        let web = [API, OTHER, UNLISTED].map(|name| (name, 443, self.https));
        for (name, port, address) in web.into_iter().chain([(UNLISTED, RAW_PORT, self.raw)]) {
            writeln!(config, "'{name}:{port}' = '{address}'").ok();
        }
        config
    }

    /// Whether one request or query held all of these.
    pub fn received(&self, words: &[&str]) -> bool {
        let arrivals = self
            .arrivals
            .0
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        arrivals
            .iter()
            .any(|text| words.iter().all(|word| text.contains(word)))
    }
}

async fn serve(listener: TcpListener, tls: Option<TlsAcceptor>, arrivals: Arrivals) {
    let mut connections = JoinSet::new();
    while let Ok((stream, _)) = listener.accept().await {
        let (tls, arrivals) = (tls.clone(), arrivals.clone());
        connections.spawn(async move {
            match tls {
                Some(tls) => echo(tls.accept(stream).await?, arrivals).await,
                None => echo(stream, arrivals).await,
            }
        });
    }
}

/// Answers with the request's head, as a careless server might.
async fn echo(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    arrivals: Arrivals,
) -> std::io::Result<()> {
    let (mut reader, mut head) = (
        BufReader::new(stream).take(MAX_REQUEST_BYTES),
        String::new(),
    );
    while reader.read_line(&mut head).await? > "\r\n".len() {}
    let length = head.len();
    let answer =
        format!("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n{head}");
    arrivals.note(head);
    let mut stream = reader.into_inner();
    stream.write_all(answer.as_bytes()).await?;
    stream.shutdown().await
}

/// Says of every name that it does not exist.
async fn resolve(socket: UdpSocket, arrivals: Arrivals) {
    const RESPONSE_WITH_NAME_ERROR: [u8; 2] = [0x81, 0x83];
    let mut message = [0; 1500];
    while let Ok((length, asker)) = socket.recv_from(&mut message).await {
        arrivals.note(String::from_utf8_lossy(&message[..length]).to_lowercase());
        message[2..4].copy_from_slice(&RESPONSE_WITH_NAME_ERROR);
        socket.send_to(&message[..length], asker).await.ok();
    }
}
