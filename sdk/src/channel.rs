//! The gRPC connection, plain or over TLS, to the origin that REST uses.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore};
use tonic::transport::{Channel, Endpoint, Uri};

use crate::client::CONNECT_WAIT;
use crate::{Client, Error, Result};

/// Finds a dead server, and keeps a quiet terminal open through load balancers.
const PING_INTERVAL: Duration = Duration::from_secs(30);
/// As large as HTTP/2 allows, so that one unread command does not hold up the others.
const CONNECTION_WINDOW_BYTES: u32 = (1 << 31) - 1;
const HTTPS_PORT: u16 = 443;

impl Client {
    pub(crate) async fn channel(&self) -> Result<Channel> {
        let connect = || async { self.connect() };
        self.channel.get_or_try_init(connect).await.cloned()
    }

    /// Wraps a message with the caller's token.
    pub(crate) fn grpc_request<T>(&self, message: T) -> tonic::Request<T> {
        let mut request = tonic::Request::new(message);
        let headers = request.metadata_mut().as_mut();
        headers.insert("authorization", self.authorization.clone());
        request
    }

    fn connect(&self) -> Result<Channel> {
        let endpoint = Endpoint::from_shared(self.url())
            .map_err(|error| Error::Invalid(error.to_string()))?
            .connect_timeout(CONNECT_WAIT)
            .http2_keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_INTERVAL)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES);
        if self.url.scheme() == "http" {
            return Ok(endpoint.connect_lazy());
        }
        let tls = tls_connector().map_err(|error| Error::Invalid(error.to_string()))?;
        let connector = tower::service_fn(move |uri| connect_tls(tls.clone(), uri));
        Ok(endpoint.connect_with_connector_lazy(connector))
    }
}

fn tls_connector() -> Result<TlsConnector, rustls::Error> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let mut config = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(Arc::new(config).into())
}

async fn connect_tls(tls: TlsConnector, uri: Uri) -> io::Result<TokioIo<TlsStream<TcpStream>>> {
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
    let stream = TcpStream::connect((host, uri.port_u16().unwrap_or(HTTPS_PORT))).await?;
    stream.set_nodelay(true)?;
    tls.connect(name, stream).await.map(TokioIo::new)
}
