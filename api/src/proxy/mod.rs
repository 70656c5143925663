//! The port proxy: HTTP and WebSockets from outside to a port in a sandbox.
//!
//! Each request gets a connection of its own through the host, which checks and records it.

mod headers;
mod tls;

use std::ops::RangeInclusive;

use axum::body::Body;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use berth_model::Ingress;
use berth_proto::wire::AGENT_PORT;
use berth_scheduler::{Scheduler, Tokens};
use http::{HeaderMap, Method, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::sync::CancellationToken;

pub(crate) use self::headers::masked_host;
use self::tls::GuestTls;
use crate::e2b::{ACCESS_TOKEN, ApiError, TRAFFIC_TOKEN, carries};
use crate::guard;
use crate::guest::Guest;
use crate::observe::Proxied;
use crate::target::Target;

/// For servers that do whatever they are asked and have no check of their own: the code
/// interpreter, and the desktop's editor, browser and screen.
const TOKEN_PORTS: RangeInclusive<u16> = 49990..=49999;

pub(crate) struct Proxy {
    scheduler: Scheduler,
    tls: GuestTls,
    shutdown: CancellationToken,
}

impl Proxy {
    pub fn new(scheduler: Scheduler, shutdown: CancellationToken) -> Result<Self, rustls::Error> {
        let tls = GuestTls::new()?;
        Ok(Self {
            scheduler,
            tls,
            shutdown,
        })
    }

    pub async fn handle(&self, target: Target, request: Request) -> Response {
        let forward = |request| async {
            let answer = self.forward(&target, request).await;
            answer.unwrap_or_else(|error| error.about(&target.sandbox).into_response())
        };
        let mut response = match target.own_origin {
            true => forward(request).await,
            false => guard::exchange(request, forward).await,
        };
        response.extensions_mut().insert(Proxied);
        response
    }

    async fn forward(&self, target: &Target, mut request: Request) -> Result<Response, ApiError> {
        let port = target.port;
        if request.method() == Method::CONNECT {
            let message = "the port proxy carries HTTP and WebSockets, not CONNECT";
            return Err(ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message));
        }
        let headers = request.headers();
        let welcome = |tokens: &_, ingress: &_| admit(tokens, ingress, port, headers).is_ok();
        let route = self.scheduler.route_or_wake(&target.sandbox, welcome).await;
        let route = route.map_err(ApiError::unreachable)?;
        let actor = admit(&route.tokens, &route.ingress, port, headers)?;
        let client_upgrade = request.extensions_mut().remove::<OnUpgrade>();
        let client_upgrade = client_upgrade.filter(|_| headers::wants_websocket(request.headers()));
        headers::prepare_request(&mut request, &route, target);

        let speaks_tls = route.ingress.https_ports.contains(&port);
        let connection = Guest::new(&self.scheduler, route, actor).dial(port).await?;
        let answer = if speaks_tls {
            let connection = self.tls.connect(connection).await;
            send(
                connection.map_err(|error| bad_answer(port, &error))?,
                request,
            )
            .await
        } else {
            send(connection, request).await
        };
        let mut response = answer.map_err(|error| bad_answer(port, &error))?;

        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let unasked = || {
                bad_answer(
                    port,
                    &std::io::Error::other("it switched protocols unasked"),
                )
            };
            let client = client_upgrade.ok_or_else(unasked)?;
            let tunnel = tunnel(client, hyper::upgrade::on(&mut response));
            tokio::spawn(self.shutdown.clone().run_until_cancelled_owned(tunnel));
        }
        headers::prepare_response(&mut response);
        // Trailers would pass the guard unseen.
        Ok(response.map(|body| Body::new(body.map_frame(headers::without_trailers))))
    }
}

/// Gives the actor for the audit trail.
fn admit(
    tokens: &Tokens,
    ingress: &Ingress,
    port: u16,
    headers: &HeaderMap,
) -> Result<&'static str, ApiError> {
    let forbid = |message| Err(ApiError::new(StatusCode::FORBIDDEN, message));
    if port == AGENT_PORT {
        forbid(format!("port {port} is reserved for the sandbox's agent"))
    } else if carries(headers, TRAFFIC_TOKEN, &tokens.traffic) {
        Ok("token:traffic")
    } else if carries(headers, ACCESS_TOKEN, &tokens.access) {
        Ok("token:access")
    } else if ingress.private_ports || TOKEN_PORTS.contains(&port) {
        forbid(format!(
            "port {port} needs the sandbox's E2B-Traffic-Access-Token header"
        ))
    } else {
        Ok("anonymous")
    }
}

async fn send(
    connection: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request,
) -> hyper::Result<Response<Incoming>> {
    let (mut sender, driver) =
        hyper::client::conn::http1::handshake(TokioIo::new(connection)).await?;
    // It ends, and hangs up on the guest, once the request or its response is dropped.
    tokio::spawn(driver.with_upgrades());
    sender.send_request(request).await
}

async fn tunnel(client: OnUpgrade, guest: OnUpgrade) {
    if let Ok((client, guest)) = tokio::try_join!(client, guest) {
        let (mut client, mut guest) = (TokioIo::new(client), TokioIo::new(guest));
        // Either side going away is how a tunnel ends.
        tokio::io::copy_bidirectional(&mut client, &mut guest)
            .await
            .ok();
    }
}

fn bad_answer(port: u16, error: &(dyn std::error::Error + 'static)) -> ApiError {
    let cause = std::iter::successors(Some(error), |error| error.source()).last();
    let message = format!(
        "port {port} gave no HTTP answer: {}",
        cause.unwrap_or(error)
    );
    ApiError::new(StatusCode::BAD_GATEWAY, message)
}
