//! The guard on guest content that shares an origin with the control plane.
//!
//! A browser trusts whatever comes from an origin, so a guest's bytes must not run as that origin,
//! see or set its cookies, stay in its cache, or leave any setting behind in it.

use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};

use crate::e2b::ApiError;

/// Each of these outlives its response and speaks for the whole origin.
const ORIGIN_WIDE_HEADERS: [&str; 12] = [
    "accept-ch",
    "alt-svc",
    "clear-site-data",
    "nel",
    "origin-agent-cluster",
    "report-to",
    "reporting-endpoints",
    "service-worker-allowed",
    "set-cookie",
    "set-cookie2",
    "strict-transport-security",
    "use-as-dictionary",
];

const SERVICE_WORKER: HeaderName = HeaderName::from_static("service-worker");

/// Guards both directions of an exchange with a guest.
pub(crate) async fn exchange<Answer: Future<Output = Response>>(
    mut request: Request,
    send: impl FnOnce(Request) -> Answer,
) -> Response {
    request.headers_mut().remove(header::COOKIE);
    let mut response = if request.headers().contains_key(SERVICE_WORKER) {
        let message = "a sandbox cannot install a service worker on the server's own origin";
        ApiError::new(StatusCode::FORBIDDEN, message).into_response()
    } else {
        send(request).await
    };
    confine(response.headers_mut());
    response
}

/// Makes a response harmless whatever a guest put in it.
pub(crate) fn confine(headers: &mut HeaderMap) {
    for name in ORIGIN_WIDE_HEADERS {
        headers.remove(name);
    }
    let value = HeaderValue::from_static;
    // Browsers enforce every policy that they are sent, so the guest's own can stay.
    headers.append(header::CONTENT_SECURITY_POLICY, value("sandbox"));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, value("nosniff"));
    // Routed by a header, a guest can answer for any path, the console's included.
    headers.insert(header::CACHE_CONTROL, value("no-store"));
}
