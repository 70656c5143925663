//! The console's files, and the headers that confine them.
//!
//! Its pages are under `/console/`, since E2B's routes have paths such as `/sandboxes`. The crate is
//! apart from `api` so that a change to a page does not compile that again.

use axum::Router;
use axum::extract::Path;
use axum::http::{StatusCode, header};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;

#[derive(rust_embed::Embed)]
#[folder = "$CONSOLE_FOLDER"]
struct Files;

/// What `vite.config.ts` puts in each `nonce` attribute.
const NONCE_PLACEHOLDER: &str = "BERTH_NONCE";
/// All but scripts. Inline styles are for xterm.js and `data:` images for noVNC; neither can load
/// anything from elsewhere.
const POLICY: &str = "default-src 'none'; connect-src 'self'; img-src 'self' data:; \
    font-src 'self'; style-src 'self' 'unsafe-inline'; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";
/// Each asset has a hash of its content in its name.
const FOR_EVER: &str = "public, max-age=31536000, immutable";

pub fn router() -> Router {
    Router::new()
        .route("/", get(page))
        .route("/sign-in", get(page))
        .route("/console", get(page))
        .route("/console/", get(page))
        .route("/console/{*view}", get(page))
        .route("/console/assets/{name}", get(asset))
}

async fn page() -> Response {
    let Some(file) = Files::get("index.html") else {
        return StatusCode::NOT_FOUND.into_response();
    };
    // A nonce and not `'self'`, since guests' files are served from this origin too.
    let nonce = format!("{:032x}", rand::random::<u128>());
    let policy = format!("{POLICY}; script-src 'nonce-{nonce}' 'strict-dynamic'");
    let headers = [
        ("content-security-policy", policy.as_str()),
        ("cache-control", "no-store"),
        ("cross-origin-opener-policy", "same-origin"),
        ("referrer-policy", "same-origin"),
        ("x-content-type-options", "nosniff"),
    ];
    let html = String::from_utf8_lossy(&file.data).replace(NONCE_PLACEHOLDER, &nonce);
    (headers, Html(html)).into_response()
}

async fn asset(Path(name): Path<String>) -> Response {
    let Some(file) = Files::get(&format!("assets/{name}")) else {
        return StatusCode::NOT_FOUND.into_response();
    };
    let headers = [
        (header::CONTENT_TYPE, file.metadata.mimetype()),
        (header::CACHE_CONTROL, FOR_EVER),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    (headers, file.data).into_response()
}
