//! E2B's dialect: its control plane, and `envd`, which is its name for a sandbox's own API.

pub(crate) mod control;
pub(crate) mod envd;
mod error;
mod extract;

use axum::extract::OriginalUri;
use berth_model::limits::quoted;
use http::{HeaderMap, HeaderName, Method, StatusCode};
use subtle::ConstantTimeEq;

pub(crate) use self::error::ApiError;

/// No guest listens here for us: the API answers in envd's place.
pub(crate) const ENVD_PORT: u16 = 49983;
/// Clients choose features by this number.
const ENVD_VERSION: &str = "0.6.13";
pub(crate) const FILES_PATH: &str = "/files";

pub(crate) const API_KEY: HeaderName = HeaderName::from_static("x-api-key");
pub(crate) const ACCESS_TOKEN: HeaderName = HeaderName::from_static("x-access-token");
pub(crate) const TRAFFIC_TOKEN: HeaderName = HeaderName::from_static("e2b-traffic-access-token");

/// Whether the header holds this token. The time it takes does not tell how close a guess was.
pub(crate) fn carries(headers: &HeaderMap, name: HeaderName, token: &str) -> bool {
    let mut values = headers.get_all(name).into_iter();
    values.any(|value| value.as_bytes().ct_eq(token.as_bytes()).into())
}

pub(crate) async fn no_route(method: Method, OriginalUri(uri): OriginalUri) -> ApiError {
    let message = format!("there is no route {method} {}", quoted(uri.path()));
    ApiError::new(StatusCode::NOT_FOUND, message)
}

async fn wrong_method(method: Method, OriginalUri(uri): OriginalUri) -> ApiError {
    let message = format!("{} does not take {method}", quoted(uri.path()));
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message)
}
