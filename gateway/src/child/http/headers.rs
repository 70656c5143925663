//! The headers that name a request's host, and those that belong to one connection only.

use berth_model::policy::{Endpoint, Host};
use http::header::{
    CONNECTION, CONTENT_LENGTH, COOKIE, EXPECT, HOST, TE, TRANSFER_ENCODING, UPGRADE,
};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, StatusCode};

use crate::child::refusal::Refusal;

/// Some frameworks let these replace a request's method.
const METHOD_OVERRIDES: [&str; 3] = [
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
];
const MAX_METHODS: usize = 4;

/// The host that the request names, if it names one. All the places that can name it must agree.
pub fn stated_host(head: &Parts, port: u16) -> Result<Option<Host>, Refusal> {
    let in_headers = head
        .headers
        .get_all(HOST)
        .iter()
        .map(|value| value.to_str().unwrap_or(""));
    let mut stated: Option<Host> = None;
    for text in head
        .uri
        .authority()
        .map(|authority| authority.as_str())
        .into_iter()
        .chain(in_headers)
    {
        let endpoint = Endpoint::with_default_port(text, port).map_err(|error| {
            Refusal::denied(format!("the request's host is invalid: {error}"))
                .with_status(StatusCode::BAD_REQUEST)
        })?;
        if endpoint.port != port
            || *stated.get_or_insert_with(|| endpoint.host.clone()) != endpoint.host
        {
            return Err(Refusal::denied(format!(
                "the request names {endpoint}, which is not where it was sent"
            )));
        }
    }
    Ok(stated)
}

/// Every method that a server may take the request for.
pub fn methods(head: &Parts) -> Result<Vec<String>, Refusal> {
    let overrides = METHOD_OVERRIDES
        .iter()
        .flat_map(|name| head.headers.get_all(*name));
    let overrides = overrides.flat_map(|value| value.as_bytes().split(|byte| *byte == b','));
    let text = |method: &[u8]| String::from_utf8_lossy(method.trim_ascii()).into_owned();
    let methods: Vec<_> = overrides
        .map(text)
        .chain([head.method.to_string()])
        .collect();
    if methods.len() > MAX_METHODS {
        return Err(Refusal::denied(
            "the request overrides its method too many times",
        ));
    }
    Ok(methods)
}

/// Removes what describes the connection that a message came on. `Transfer-Encoding` stays, since
/// it alone tells hyper that a `GET` has a body.
pub fn remove_hop_headers(headers: &mut HeaderMap) {
    let values = headers
        .get_all(CONNECTION)
        .iter()
        .filter_map(|value| value.to_str().ok());
    let listed: Vec<String> = values
        .flat_map(|value| value.split(','))
        .map(|name| name.trim().to_ascii_lowercase())
        .collect();
    let fixed = [
        "connection",
        "keep-alive",
        "proxy-authorization",
        "proxy-connection",
        "upgrade",
    ];
    for name in listed.iter().map(String::as_str).chain(fixed) {
        if name != TE && name != HOST {
            headers.remove(name);
        }
    }
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
}

/// Makes a guest's headers fit for a server that may speak either version of HTTP.
pub fn prepare_request(headers: &mut HeaderMap, from_http2: bool, upgrade: Option<&HeaderValue>) {
    remove_hop_headers(headers);
    // The gateway itself tells the guest to continue.
    headers.remove(EXPECT);
    if let Some(protocol) = upgrade {
        set_upgrade(headers, protocol.clone());
    }
    if from_http2 {
        headers.remove(HOST);
        let cookies: Vec<_> = headers
            .get_all(COOKIE)
            .iter()
            .map(HeaderValue::as_bytes)
            .collect();
        if cookies.len() > 1
            && let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..]))
        {
            headers.insert(COOKIE, joined);
        }
    }
}

pub fn set_upgrade(headers: &mut HeaderMap, protocol: HeaderValue) {
    headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(UPGRADE, protocol);
}

/// The upgrade that may be passed on. What follows one is not read, so it must not be more HTTP,
/// and a host with a `deny` or `ask` rule gets none but WebSocket.
pub fn allowed_upgrade(headers: &HeaderMap, restricted: bool) -> Option<HeaderValue> {
    let value = headers.get(UPGRADE)?;
    let protocol = value.to_str().ok()?.to_ascii_lowercase();
    let carries_http = ["h2", "http", "tls"]
        .iter()
        .any(|name| protocol.contains(name));
    (protocol == "websocket" || !restricted && !carries_http).then(|| value.clone())
}
