//! The parts of a request, each refused in E2B's dialect when it is malformed.

use std::time::Duration;

use axum::extract::{FromRef, FromRequest, FromRequestParts, Request};
use berth_model::Caller;
use berth_scheduler::Scheduler;
use http::request::Parts;
use http::{HeaderMap, StatusCode, header};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::{API_KEY, ApiError};
use crate::admission::admit_token;

const MAX_JSON_BYTES: usize = 1 << 20;
const JSON_WAIT: Duration = Duration::from_secs(30);

/// Whoever the API key belongs to.
pub(super) struct Key(pub Caller);

impl<S: Sync> FromRequestParts<S> for Key
where
    Scheduler: FromRef<S>,
{
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        let key = credential(&parts.headers).ok_or_else(|| {
            ApiError::unauthorized("the X-API-Key header is missing; `berth env` prints a key")
        })?;
        let scheduler = Scheduler::from_ref(state);
        Ok(Self(admit_token(&scheduler, key, &parts.headers).await?))
    }
}

pub(super) fn credential(headers: &HeaderMap) -> Option<&str> {
    let key = headers.get(API_KEY).and_then(|key| key.to_str().ok());
    key.or_else(|| bearer(headers))
}

pub(super) fn bearer(headers: &HeaderMap) -> Option<&str> {
    let value = headers.get(header::AUTHORIZATION)?.to_str().ok()?;
    value.strip_prefix("Bearer ")
}

/// The one variable part of a route.
pub(super) struct Name(pub String);

impl<S: Send + Sync> FromRequestParts<S> for Name {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        match axum::extract::Path::from_request_parts(parts, state).await {
            Ok(path) => Ok(Self(path.0)),
            Err(rejection) => Err(ApiError::invalid(rejection.body_text())),
        }
    }
}

/// The two variable parts of a route.
pub(super) struct Names(pub String, pub String);

impl<S: Send + Sync> FromRequestParts<S> for Names {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        match axum::extract::Path::from_request_parts(parts, state).await {
            Ok(axum::extract::Path((first, second))) => Ok(Self(first, second)),
            Err(rejection) => Err(ApiError::invalid(rejection.body_text())),
        }
    }
}

pub(super) struct Query<T>(pub T);

impl<T: DeserializeOwned> Query<T> {
    pub fn of(uri: &http::Uri) -> Result<T, ApiError> {
        match axum::extract::Query::try_from_uri(uri) {
            Ok(query) => Ok(query.0),
            Err(rejection) => Err(ApiError::invalid(rejection.body_text())),
        }
    }
}

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        Self::of(&parts.uri).map(Self)
    }
}

/// A JSON body, whatever its `Content-Type` says. No body at all reads as `{}`.
pub(super) struct Payload<T>(pub T);

impl<S: Sync, T: DeserializeOwned> FromRequest<S> for Payload<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        let body = Limited::new(request.into_body(), MAX_JSON_BYTES).collect();
        let bytes = match timeout(JSON_WAIT, body).await {
            Ok(Ok(body)) => body.to_bytes(),
            Ok(Err(error)) if error.is::<LengthLimitError>() => {
                let message = format!("the body is over the limit of {MAX_JSON_BYTES} bytes");
                return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
            }
            Ok(Err(error)) => {
                return Err(ApiError::invalid(format!("cannot read the body: {error}")));
            }
            Err(_) => {
                let message = format!("the body did not arrive within {JSON_WAIT:?}");
                return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, message));
            }
        };
        berth_model::json::check_keys(&bytes)
            .map_err(|error| ApiError::invalid(error.to_string()))?;
        match axum::Json::from_bytes(if bytes.is_empty() { b"{}" } else { &bytes }) {
            Ok(json) => Ok(Self(json.0)),
            Err(rejection) => Err(ApiError::invalid(rejection.body_text())),
        }
    }
}
