//! Gives every request an ID, a span, a count and a log line.
//!
//! A request is known by the pattern of its route. Its path, query and headers may hold secrets, and
//! are never looked at here.

use std::time::Instant;

use axum::Router;
use axum::body::Body;
use axum::extract::{MatchedPath, Request};
use axum::middleware::{self, Next};
use axum::response::Response;
use berth_telemetry::metrics::{Counter, Timings};
use berth_telemetry::{REQUEST_ID, REQUEST_LOG, RequestId, Span};
use http::{Method, StatusCode};
use tonic::Code;

static REQUESTS: Counter<3> = Counter::new(
    "requests",
    "Requests that were answered",
    ["method", "route", "status"],
);
static DURATIONS: Timings<1> = Timings::new(
    "request_duration_seconds",
    "From a request to the start of its answer",
    ["route"],
);

/// Marks an answer of the port proxy, whose status is mostly a guest's doing.
#[derive(Clone)]
pub(crate) struct Proxied;

/// Lets [`request`] learn which route of `router` answered.
pub(crate) fn name_routes(router: Router) -> Router {
    router.layer(middleware::from_fn(async |request: Request, next: Next| {
        let route = request.extensions().get::<MatchedPath>().cloned();
        let mut response = next.run(request).await;
        if let Some(route) = route {
            response.extensions_mut().insert(route);
        }
        response
    }))
}

pub(crate) async fn request<Answer: Future<Output = Response>>(
    request: Request,
    handle: impl FnOnce(Request) -> Answer,
) -> Response {
    let (id, start) = (RequestId::random(), Instant::now());
    let span = Span::serve(request.headers(), id);
    let method = method_name(request.method());
    let mut response = span.over(handle(request)).await;

    let (route, status, took) = (route(&response), status(&response), start.elapsed());
    span.rename(format_args!("{method} {route}"));
    span.set("http.request.method", method);
    span.set("http.route", route);
    span.set_number("http.response.status_code", status.as_u16().into());
    if status.is_server_error() {
        span.fail(status);
    }
    // A guest may answer with any of 900 statuses, and would use up the series.
    let class;
    let counted_status = if response.extensions().get::<Proxied>().is_some() {
        class = format!("{}xx", status.as_u16() / 100);
        &class
    } else {
        status.as_str()
    };
    REQUESTS.add([method, route, counted_status], 1);
    DURATIONS.observe([route], took);
    let (status, seconds) = (status.as_u16(), took.as_secs_f64());
    span.within(|| tracing::info!(target: REQUEST_LOG, method, route, status, seconds, "request"));

    // An application in a sandbox may have request IDs of its own.
    let header = response.headers_mut().entry(REQUEST_ID);
    header.or_insert_with(|| id.to_header());
    response.map(|body| Body::new(span.until_end_of(body)))
}

fn route(response: &Response) -> &str {
    match response.extensions().get::<MatchedPath>() {
        Some(route) => route.as_str(),
        None if response.extensions().get::<Proxied>().is_some() => "port",
        None => "other",
    }
}

/// A client may make up any method.
fn method_name(method: &Method) -> &'static str {
    let known = ["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS"];
    let name = known.into_iter().find(|&name| name == method.as_str());
    name.unwrap_or("OTHER")
}

/// gRPC refuses with a 200 and a header, which counts as the nearest HTTP status.
fn status(response: &Response) -> StatusCode {
    let code = response.headers().get("grpc-status");
    match code.map(|code| Code::from_bytes(code.as_bytes())) {
        None | Some(Code::Ok) => response.status(),
        Some(Code::Unauthenticated) => StatusCode::UNAUTHORIZED,
        Some(Code::PermissionDenied) => StatusCode::FORBIDDEN,
        Some(Code::NotFound | Code::Unimplemented) => StatusCode::NOT_FOUND,
        Some(Code::ResourceExhausted) => StatusCode::TOO_MANY_REQUESTS,
        Some(Code::Unavailable) => StatusCode::SERVICE_UNAVAILABLE,
        Some(Code::Internal | Code::Unknown | Code::DataLoss) => StatusCode::INTERNAL_SERVER_ERROR,
        Some(_) => StatusCode::BAD_REQUEST,
    }
}
