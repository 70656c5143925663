//! A TCP connection to a port in a sandbox, over a WebSocket.
//!
//! The guest's bytes travel only inside messages, so no browser takes them for a page of ours.

use std::num::NonZeroU16;
use std::time::Duration;

use axum::extract::State;
use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use axum::response::Response;
use bytes::Bytes;
use futures::stream::{SplitSink, SplitStream};
use futures::{SinkExt, StreamExt};
use serde::Deserialize;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::time::{interval, timeout};
use tokio_util::io::ReaderStream;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::extract::{Auth, Path};
use super::terminal::{FAREWELL_WAIT, MAX_MESSAGE_BYTES, PING_EVERY, SILENCE_WAIT};
use crate::public::{Api, ApiError, Result};

const READ_BYTES: usize = 64 << 10;
/// For a server in the guest that has stopped reading.
const GUEST_WAIT: Duration = Duration::from_secs(300);

pub(super) fn routes() -> OpenApiRouter<Api> {
    OpenApiRouter::new().routes(routes!(open_tunnel))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct PortPath {
    /// Its ID or name.
    sandbox: String,
    /// A TCP port in the sandbox.
    #[param(value_type = u16, minimum = 1, maximum = 65535)]
    port: NonZeroU16,
}

/// Connect to a port in a sandbox, over a WebSocket
///
/// Binary messages carry the connection's bytes in both directions. When either side closes, or
/// the client sends text, the whole connection ends.
#[utoipa::path(
    get, path = "/sandboxes/{sandbox}/ports/{port}/tunnel", params(PortPath),
    responses((status = SWITCHING_PROTOCOLS, description = "The WebSocket is open"))
)]
async fn open_tunnel(
    State(api): State<Api>,
    Auth(caller): Auth,
    Path(path): Path<PortPath>,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Result<Response> {
    let guest = api.enter(&caller, &path.sandbox, "").await?;
    let upgrade = upgrade
        .map_err(|refusal| ApiError::invalid(format!("a tunnel needs a WebSocket: {refusal}")))?
        .max_message_size(MAX_MESSAGE_BYTES)
        .max_frame_size(MAX_MESSAGE_BYTES);
    let (from_guest, to_guest) = tokio::io::split(guest.dial(path.port.get()).await?);
    Ok(upgrade.on_upgrade(async move |socket| {
        let (mut sender, receiver) = socket.split();
        tokio::select! {
            () = pass_to_client(from_guest, &mut sender) => {}
            () = pass_to_guest(receiver, to_guest) => {}
            () = api.scheduler.withdrawn(&caller) => {}
        }
        timeout(FAREWELL_WAIT, sender.close()).await.ok();
    }))
}

async fn pass_to_client(guest: impl AsyncRead + Unpin, sender: &mut SplitSink<WebSocket, Message>) {
    let mut chunks = ReaderStream::with_capacity(guest, READ_BYTES);
    let mut pings = interval(PING_EVERY);
    loop {
        let message = tokio::select! {
            _ = pings.tick() => Message::Ping(Bytes::new()),
            chunk = chunks.next() => match chunk {
                Some(Ok(bytes)) => Message::Binary(bytes),
                _ => return,
            },
        };
        let Ok(Ok(())) = timeout(SILENCE_WAIT, sender.send(message)).await else {
            return;
        };
    }
}

async fn pass_to_guest(mut receiver: SplitStream<WebSocket>, mut guest: impl AsyncWrite + Unpin) {
    while let Ok(Some(Ok(message))) = timeout(SILENCE_WAIT, receiver.next()).await {
        match message {
            Message::Binary(bytes) => {
                let Ok(Ok(())) = timeout(GUEST_WAIT, guest.write_all(&bytes)).await else {
                    return;
                };
            }
            Message::Text(_) | Message::Close(_) => return,
            Message::Ping(_) | Message::Pong(_) => {}
        }
    }
}
