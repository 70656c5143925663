//! Channels over mutual TLS, which notice a peer that has gone silent.

use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::pki_types::ServerName;
use tonic::transport::{Channel, Uri};

use super::{CONNECT_WAIT, Credentials, Peer, endpoint};

const PING_INTERVAL: Duration = Duration::from_secs(2);
const PING_WAIT: Duration = Duration::from_secs(8);
/// A channel dials for one waiting call after another, so without this each would wait in turn.
const REST_AFTER_SILENCE: Duration = Duration::from_secs(1);
/// A refusal comes sooner than this, and costs the next call nothing.
const SLOW_FAILURE: Duration = Duration::from_millis(500);

/// Accepts `HOST:PORT`, with an IPv6 address in brackets.
pub fn check_address(address: &str) -> io::Result<()> {
    let uri = address.parse::<Uri>().ok();
    let plain =
        |uri: &Uri| uri.scheme().is_none() && uri.port().is_some() && !address.contains('@');
    if uri.is_some_and(|uri| plain(&uri)) {
        return Ok(());
    }
    let message = format!("the address {address:?} is not of the form HOST:PORT");
    Err(io::Error::new(io::ErrorKind::InvalidInput, message))
}

/// A channel that connects when first used, and again after a failure, and only to `expected`.
pub fn tls_channel(
    address: &str,
    credentials: &Arc<Credentials>,
    expected: &Peer,
) -> io::Result<Channel> {
    check_address(address)?;
    let name = ServerName::try_from(expected.name().unwrap_or_default());
    let dialer = Arc::new(Dialer {
        address: address.to_owned(),
        name: name.map_err(io::Error::other)?,
        tls: credentials.connector()?,
        rests_until: Mutex::default(),
    });
    let connector = tower::service_fn(move |_| {
        let dialer = dialer.clone();
        async move { dialer.dial().await.map(TokioIo::new) }
    });
    Ok(endpoint()
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_WAIT)
        .connect_with_connector_lazy(connector))
}

struct Dialer {
    address: String,
    name: ServerName<'static>,
    tls: TlsConnector,
    rests_until: Mutex<Option<Instant>>,
}

impl Dialer {
    async fn dial(&self) -> io::Result<TlsStream<TcpStream>> {
        let rests_until = || {
            self.rests_until
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
        };
        let silent = || io::Error::new(io::ErrorKind::TimedOut, "it does not answer");
        let began = Instant::now();
        if *rests_until() > Some(began) {
            return Err(silent());
        }
        let connect = async {
            let stream = TcpStream::connect(&self.address).await?;
            stream.set_nodelay(true)?;
            self.tls.connect(self.name.clone(), stream).await
        };
        let outcome = tokio::time::timeout(CONNECT_WAIT, connect).await;
        let outcome = outcome.unwrap_or_else(|_| Err(silent()));
        if outcome.is_err() && began.elapsed() > SLOW_FAILURE {
            *rests_until() = Some(Instant::now() + REST_AFTER_SILENCE);
        }
        outcome.map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", self.address)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_a_host_and_a_port() {
        for good in ["a.example.test:7071", "192.0.2.1:1", "[2001:db8::1]:7071"] {
            assert!(check_address(good).is_ok(), "{good}");
        }
        for bad in [
            "",
            "a",
            "a:",
            "a:99999",
            "unix:/run/x",
            "https://a:1",
            "a:1/b",
            "u@a:1",
        ] {
            assert!(check_address(bad).is_err(), "{bad}");
        }
    }
}
