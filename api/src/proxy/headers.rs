//! What the proxy changes in a request and in its response.

use axum::extract::Request;
use berth_model::Credential;
use berth_scheduler::Route;
use bytes::Bytes;
use http::uri::{Authority, PathAndQuery};
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, Uri, Version, header};
use http_body::Frame;

use crate::e2b::{ACCESS_TOKEN, API_KEY, TRAFFIC_TOKEN, carries};
use crate::target::{self, PORT_HEADER, SANDBOX_HEADER, Target};

const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");

/// These describe one connection, and the proxy has two.
const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

/// `None` if the mask does not give a host with an optional port.
pub(crate) fn masked_host(mask: &str, port: u16) -> Option<HeaderValue> {
    let host: Authority = mask.replace("${PORT}", &port.to_string()).parse().ok()?;
    let plain = host.as_str() == host.host() || host.port_u16().is_some();
    let plain = plain && !host.host().is_empty() && !host.as_str().contains('@');
    host.as_str().parse().ok().filter(|_| plain)
}

/// After any other upgrade, such as h2c, requests would go on without passing the guard.
pub(super) fn wants_websocket(headers: &HeaderMap) -> bool {
    let upgrade = headers.get(header::UPGRADE);
    upgrade.is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

pub(super) fn prepare_request(request: &mut Request, route: &Route, target: &Target) {
    let asked_host = target::host(request).and_then(|host| HeaderValue::from_str(host).ok());
    let asked_host = asked_host.unwrap_or(HeaderValue::from_static("localhost"));
    let path = request.uri().path_and_query().cloned();
    *request.uri_mut() = Uri::from(path.unwrap_or(PathAndQuery::from_static("/")));
    *request.version_mut() = Version::HTTP_11;

    let headers = request.headers_mut();
    remove_hop_by_hop(headers, wants_websocket(headers));
    remove_credentials(headers, route);
    join_cookies(headers);

    let mask = route.ingress.mask_host.as_deref();
    match mask.and_then(|mask| masked_host(mask, target.port)) {
        Some(masked) => {
            headers.insert(header::HOST, masked);
            headers.insert(FORWARDED_HOST, asked_host)
        }
        None => headers.insert(header::HOST, asked_host),
    };
}

pub(super) fn prepare_response<B>(response: &mut Response<B>) {
    let websocket = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    *response.version_mut() = Version::HTTP_11;
    let headers = response.headers_mut();
    // The guest's body was framed by this header, so a length beside it would be a lie.
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    remove_hop_by_hop(headers, websocket);
}

pub(super) fn without_trailers(frame: Frame<Bytes>) -> Frame<Bytes> {
    Frame::data(frame.into_data().unwrap_or_default())
}

fn remove_hop_by_hop(headers: &mut HeaderMap, websocket: bool) {
    let lists = headers.get_all(header::CONNECTION).into_iter();
    let named = lists.flat_map(|list| list.to_str().unwrap_or_default().split(','));
    let named: Vec<HeaderName> = named.filter_map(|name| name.trim().parse().ok()).collect();
    for name in named.iter().map(HeaderName::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
    if websocket {
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
    }
}

/// The guest's own server may use some of these names, so only Berth's values go.
fn remove_credentials(headers: &mut HeaderMap, route: &Route) {
    for name in [SANDBOX_HEADER, PORT_HEADER, TRAFFIC_TOKEN] {
        headers.remove(name);
    }
    if carries(headers, ACCESS_TOKEN, &route.tokens.access) {
        headers.remove(ACCESS_TOKEN);
    }
    for name in [API_KEY, header::AUTHORIZATION] {
        let values = headers.get_all(&name).into_iter();
        let mut words = values.flat_map(|value| value.to_str().unwrap_or_default().split(' '));
        if words.any(|word| Credential::parse(word).is_some()) {
            headers.remove(name);
        }
    }
}

/// HTTP/2 may send each cookie as a header of its own, and HTTP/1.1 allows one header.
fn join_cookies(headers: &mut HeaderMap) {
    let cookies = headers.get_all(header::COOKIE).into_iter();
    let cookies: Vec<_> = cookies.map(HeaderValue::as_bytes).collect();
    if cookies.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..]))
    {
        headers.insert(header::COOKIE, joined);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mask_gives_a_host_or_nothing() {
        assert_eq!(
            masked_host("localhost:${PORT}", 80).unwrap(),
            "localhost:80"
        );
        assert_eq!(
            masked_host("app.example.test", 80).unwrap(),
            "app.example.test"
        );
        for mask in [
            "",
            ":80",
            "a b",
            "a\r\nb: c",
            "http://a",
            "u@a",
            "a:port",
            "a/b",
        ] {
            assert_eq!(masked_host(mask, 80), None, "{mask:?}");
        }
    }
}
