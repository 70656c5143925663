//! The gRPC connection, plain or over TLS, to the origin that REST uses.

use std::time::Duration;

use tonic::transport::{Channel, ClientTlsConfig, Endpoint};

use crate::client::CONNECT_WAIT;
use crate::{Client, Error, Result};

/// Finds a dead server, and keeps a quiet terminal open through load balancers.
const PING_INTERVAL: Duration = Duration::from_secs(30);
/// As large as HTTP/2 allows, so that one unread command does not hold up the others.
const CONNECTION_WINDOW_BYTES: u32 = (1 << 31) - 1;

impl Client {
    pub(crate) async fn channel(&self) -> Result<Channel> {
        let connect = || async { self.connect() };
        self.channel.get_or_try_init(connect).await.cloned()
    }

    /// Wraps a message with the caller's token.
    pub(crate) fn grpc_request<T>(&self, message: T) -> tonic::Request<T> {
        let mut request = tonic::Request::new(message);
        let headers = request.metadata_mut().as_mut();
        headers.extend(self.credentials.clone());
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
        let name = self.url.host_str().unwrap_or_default();
        let tls = ClientTlsConfig::new().with_native_roots();
        let endpoint = endpoint.tls_config(tls.domain_name(name.trim_matches(['[', ']'])));
        let endpoint =
            endpoint.map_err(|error| Error::Invalid(format!("set up TLS: {error:?}")))?;
        Ok(endpoint.connect_lazy())
    }
}
