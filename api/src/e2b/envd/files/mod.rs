//! `/files`: the contents of files, streamed in both directions.

pub(crate) mod download;
pub(crate) mod multipart;
mod upload;

use axum::extract::FromRequestParts;
use axum::middleware::map_response;
use axum::response::Response;
use axum::routing::{MethodRouter, get};
use http::request::Parts;
use http::{HeaderValue, Method, StatusCode, header};
use serde::Deserialize;

use super::signature::Signed;
use super::{Envd, SIGNATURE_ACTOR, TOKEN_ACTOR};
use crate::e2b::extract::Query;
use crate::e2b::{ACCESS_TOKEN, ApiError, carries};
use crate::guest::Guest;
use crate::target::Target;

pub(super) fn routes() -> MethodRouter<Envd> {
    get(download::download)
        .post(upload::upload)
        .options(StatusCode::NO_CONTENT)
        .layer(map_response(allow_any_page))
}

/// Signed URLs are made to be handed to browsers, and no cookie has a say here.
async fn allow_any_page(mut response: Response) -> Response {
    for name in [
        header::ACCESS_CONTROL_ALLOW_ORIGIN,
        header::ACCESS_CONTROL_ALLOW_HEADERS,
        header::ACCESS_CONTROL_EXPOSE_HEADERS,
    ] {
        let any = HeaderValue::from_static("*");
        response.headers_mut().insert(name, any);
    }
    response
}

#[derive(Deserialize)]
struct FileQuery {
    #[serde(default)]
    path: String,
    #[serde(default)]
    username: String,
    signature: Option<String>,
    signature_expiration: Option<i64>,
}

/// A request that the access token or a signature allows.
struct Transfer {
    guest: Guest,
    /// Empty if the request names none.
    path: String,
}

impl FromRequestParts<Envd> for Transfer {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, envd: &Envd) -> Result<Self, ApiError> {
        let query: FileQuery = Query::of(&parts.uri)?;
        let shows = |token: &str| carries(&parts.headers, ACCESS_TOKEN, token);
        let signed = query.signed(&parts.method);
        let signs = |token: &str| signed.as_ref().is_ok_and(|signed| signed.made_with(token));
        let named = match parts.extensions.get::<Target>() {
            Some(target) => Some(envd.route(target, |it| shows(it) || signs(it)).await?),
            None => None,
        };
        let (route, actor) = match named {
            Some(route) if shows(&route.tokens.access) => (route, TOKEN_ACTOR),
            Some(route) => (signed?.verify(route)?, SIGNATURE_ACTOR),
            None => {
                let route = envd.signatures.search(&envd.scheduler, &signed?).await?;
                (route, SIGNATURE_ACTOR)
            }
        };
        Ok(Self {
            guest: Guest::new(&envd.scheduler, route, actor).for_user(query.username),
            path: query.path,
        })
    }
}

impl FileQuery {
    fn signed(&self, method: &Method) -> Result<Signed, ApiError> {
        let signature = self.signature.as_deref().ok_or_else(|| {
            ApiError::unauthorized("files need the sandbox's X-Access-Token or a signed URL")
        })?;
        let operation = if method.is_safe() { "read" } else { "write" };
        let expiration = self.signature_expiration;
        Signed::parse(signature, &self.path, operation, &self.username, expiration)
    }
}
