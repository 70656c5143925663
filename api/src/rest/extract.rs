//! Extractors whose refusals are our own JSON errors. Use these in place of axum's.

use axum::body::Body;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::response::{IntoResponse, Response};
use berth_model::Caller;
use bytes::Bytes;
use http::request::Parts;
use http_body::Body as _;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::public::{Api, ApiError, ErrorCode, Result};

const MAX_BODY_BYTES: usize = 2 << 20;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The caller, by a bearer token or the console's session. Put it first, so that a stranger learns
/// nothing from other refusals.
pub(crate) struct Auth(pub Caller);

impl FromRequestParts<Api> for Auth {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self> {
        super::tenancy::caller(api, parts).await.map(Self)
    }
}

pub(crate) struct Path<T>(pub T);

impl<T: DeserializeOwned + Send> FromRequestParts<Api> for Path<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self> {
        let path = axum::extract::Path::from_request_parts(parts, api).await;
        Ok(Self(
            path.map_err(|refusal| ApiError::invalid(refusal.body_text()))?
                .0,
        ))
    }
}

/// Give `T` `#[serde(deny_unknown_fields)]`.
pub(crate) struct Query<T>(pub T);

impl<T: DeserializeOwned> FromRequestParts<Api> for Query<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &Api) -> Result<Self> {
        let query = axum::extract::Query::try_from_uri(&parts.uri);
        Ok(Self(
            query.map_err(|refusal| malformed("query", &refusal))?.0,
        ))
    }
}

/// A JSON object, in or out. Give an incoming `T` `#[serde(deny_unknown_fields)]`.
///
/// The content type is not looked at and no body means `{}`, so that plain `curl -d` works. That is
/// safe since every change needs a token in a header, which no other site can make a browser send.
pub(crate) struct Json<T>(pub T);

impl<T: DeserializeOwned> FromRequest<Api> for Json<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &Api) -> Result<Self> {
        let body = gather(request.into_body()).await?;
        let text = match body
            .strip_prefix(BYTE_ORDER_MARK)
            .unwrap_or(&body)
            .trim_ascii_end()
        {
            [] => b"{}",
            text if text.trim_ascii_start().starts_with(b"{") => text,
            _ => return Err(ApiError::invalid("the body must be a JSON object")),
        };
        berth_model::json::check_keys(text).map_err(|error| malformed("body", &error))?;
        let json = axum::Json::from_bytes(text);
        Ok(Self(json.map_err(|refusal| malformed("body", &refusal))?.0))
    }
}

impl<T: Serialize> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        axum::Json(self.0).into_response()
    }
}

async fn gather(body: Body) -> Result<Bytes> {
    let too_large = || {
        let message = format!("the body is over the limit of {} MiB", MAX_BODY_BYTES >> 20);
        ApiError::new(ErrorCode::BodyTooLarge, message)
    };
    if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(too_large());
    }
    match Limited::new(body, MAX_BODY_BYTES).collect().await {
        Ok(collected) => Ok(collected.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => Err(too_large()),
        Err(error) => Err(ApiError::invalid(format!("cannot read the body: {error}"))),
    }
}

/// The source names the field and the fault; axum's own text adds only its inner workings.
fn malformed(part: &str, refusal: &dyn std::error::Error) -> ApiError {
    let cause = refusal.source().unwrap_or(refusal);
    ApiError::invalid(format!("malformed {part}: {cause}"))
}
