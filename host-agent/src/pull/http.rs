//! Requests to addresses that a tenant or its registry chose. Every hop is checked before it is
//! dialled, and only the checked addresses are dialled.

use std::error::Error;
use std::time::Duration;

use berth_gateway::{Outbound, Way};
use berth_model::policy::Endpoint;
use http::header::{self, HeaderMap};
use reqwest::redirect::Policy;
use reqwest::{Certificate, Client, Proxy, Response};
use url::{Position, Url};

use super::PullError;

const MAX_REDIRECTS: usize = 5;
const CONNECT_WAIT: Duration = Duration::from_secs(20);
/// For any one read.
const SILENCE_WAIT: Duration = Duration::from_secs(60);
const USER_AGENT: &str = concat!("berth/", env!("CARGO_PKG_VERSION"));

/// Gives the answer, and whether it came from the origin that was asked. No other origin is sent
/// the `Authorization` header.
pub async fn get(
    outbound: &Outbound,
    first: &Url,
    mut headers: HeaderMap,
) -> Result<(Response, bool), PullError> {
    let mut url = first.clone();
    for _ in 0..=MAX_REDIRECTS {
        let same_origin = url.origin() == first.origin();
        if !same_origin {
            headers.remove(header::AUTHORIZATION);
        }
        let response = get_once(outbound, &url, headers.clone()).await?;
        let location = response.headers().get(header::LOCATION);
        match location.filter(|_| response.status().is_redirection()) {
            Some(location) => url = onward(&url, location.to_str().unwrap_or_default())?,
            None => return Ok((response, same_origin)),
        }
    }
    let message = format!("the registry redirects more than {MAX_REDIRECTS} times");
    Err(PullError::Registry(message))
}

/// Where a server at `from` sends its client next. HTTPS never leads to plain HTTP.
pub fn onward(from: &Url, address: &str) -> Result<Url, PullError> {
    let usable = |url: &Url| url.scheme() == "https" || url.scheme() == from.scheme();
    let url = from.join(address).ok().filter(usable);
    url.ok_or_else(|| PullError::Registry("the registry names an address that is not HTTPS".into()))
}

async fn get_once(
    outbound: &Outbound,
    url: &Url,
    headers: HeaderMap,
) -> Result<Response, PullError> {
    let host = url.host_str().unwrap_or_default();
    let endpoint = Endpoint {
        host: host.parse().map_err(|error| failure(host, &error))?,
        port: url.port_or_known_default().unwrap_or_default(),
    };
    let failed = |error: reqwest::Error| failure(&endpoint.to_string(), &error.without_url());
    let roots = outbound.roots().iter();
    let client = Client::builder()
        .tls_certs_only(roots.filter_map(|root| Certificate::from_der(root).ok()))
        .redirect(Policy::none())
        .no_proxy()
        .http1_only()
        .user_agent(USER_AGENT)
        .connect_timeout(CONNECT_WAIT)
        .read_timeout(SILENCE_WAIT);
    let mut dialled = url.clone();
    let client = match outbound.way_to(&endpoint).await? {
        Way::Proxy(proxy) => client.proxy(Proxy::all(proxy).map_err(failed)?),
        Way::Direct(addresses) => {
            // With a port in the URL, the library would dial that in place of the operator's.
            if url.domain().is_some() {
                dialled.set_port(None).ok();
            }
            client.resolve_to_addrs(host, &addresses)
        }
    };
    let request = client
        .build()
        .map_err(failed)?
        .get(dialled)
        .headers(headers);
    let authority = &url[Position::BeforeHost..Position::AfterPort];
    let request = request.header(header::HOST, authority);
    request.send().await.map_err(failed)
}

/// Gives the whole body, unless it is longer than `max_bytes`.
pub async fn body(mut response: Response, max_bytes: usize) -> Result<Vec<u8>, PullError> {
    let mut body = Vec::new();
    while let Some(part) = response.chunk().await.map_err(cut_short)? {
        body.extend_from_slice(&part);
        if body.len() > max_bytes {
            let message = format!("the registry's answer is over {max_bytes} bytes long");
            return Err(PullError::Registry(message));
        }
    }
    Ok(body)
}

pub fn cut_short(error: reqwest::Error) -> PullError {
    failure("the registry", &error.without_url())
}

fn failure(whom: &str, mut error: &dyn Error) -> PullError {
    while let Some(cause) = error.source() {
        error = cause;
    }
    PullError::Registry(format!("cannot read from {whom}: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn https_never_leads_to_another_scheme() {
        let from = Url::parse("https://a.test/v2/x").unwrap();
        assert_eq!(onward(&from, "/y").unwrap().as_str(), "https://a.test/y");
        for address in ["http://a.test/", "file:///etc/passwd", "https://"] {
            assert!(onward(&from, address).is_err(), "{address}");
        }
    }
}
