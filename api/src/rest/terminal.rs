//! A login shell on a terminal, over a WebSocket. The shell ends with the connection.

use std::time::Duration;

use axum::extract::State;
use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use axum::response::Response;
use berth_proto::guest::Start;
use bytes::Bytes;
use futures::stream::{SplitSink, SplitStream};
use futures::{SinkExt, StreamExt};
use serde::{Deserialize, Serialize};
use tokio::time::{interval, timeout};
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::extract::{Auth, Path, Query};
use super::sandboxes::SandboxPath;
use crate::guest::{Guest, Input};
use crate::public::command::{self, Event, Running};
use crate::public::views::ExitStatus;
use crate::public::{Api, ApiError, ErrorCode, Result};

const SHELL: [&str; 2] = ["/bin/bash", "-l"];
const TERMINAL_TYPE: &str = "xterm-256color";
const DEFAULT_COLS: u32 = 80;
const DEFAULT_ROWS: u32 = 24;
pub(super) const MAX_MESSAGE_BYTES: usize = 1 << 20;
pub(super) const PING_EVERY: Duration = Duration::from_secs(20);
/// A client that answers no ping for this long has gone.
pub(super) const SILENCE_WAIT: Duration = Duration::from_secs(90);
pub(super) const FAREWELL_WAIT: Duration = Duration::from_secs(10);

type Sender = SplitSink<WebSocket, Message>;

pub(super) fn routes() -> OpenApiRouter<Api> {
    OpenApiRouter::new().routes(routes!(open_terminal))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct TerminalQuery {
    /// The default is 80.
    cols: Option<u32>,
    /// The default is 24.
    rows: Option<u32>,
    /// The account to run as.
    #[serde(default)]
    user: String,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
enum Instruction {
    Resize { cols: u32, rows: u32 },
}

/// The last message.
#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Farewell {
    Exit(ExitStatus),
    Error(ApiError),
}

/// Open a login shell on a terminal, over a WebSocket
///
/// Binary messages are the terminal's input and output. The client may also send the text
/// `{"type": "resize", "cols": 80, "rows": 24}`. The server's last message is text: the `type`
/// `exit` with an exit status, or `error` with an error. If the client hangs up, the shell and all
/// that it started are killed.
#[utoipa::path(
    get, path = "/sandboxes/{sandbox}/terminal", params(SandboxPath, TerminalQuery),
    responses((status = SWITCHING_PROTOCOLS, description = "The WebSocket is open"))
)]
async fn open_terminal(
    State(api): State<Api>,
    Auth(caller): Auth,
    Path(path): Path<SandboxPath>,
    Query(query): Query<TerminalQuery>,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Result<Response> {
    let (cols, rows) = (query.cols, query.rows);
    let size = command::terminal_size(cols.unwrap_or(DEFAULT_COLS), rows.unwrap_or(DEFAULT_ROWS))?;
    let env = [("TERM".to_owned(), TERMINAL_TYPE.to_owned())];
    let shell = command::command(SHELL.map(String::from).into(), env, String::new())?;
    let start = Start {
        command: Some(shell),
        terminal: Some(size),
        ..Start::default()
    };
    let guest = api.enter(&caller, &path.sandbox, &query.user).await?;
    let upgrade = upgrade
        .map_err(|refusal| ApiError::invalid(format!("a terminal needs a WebSocket: {refusal}")))?;
    let upgrade = upgrade
        .max_message_size(MAX_MESSAGE_BYTES)
        .max_frame_size(MAX_MESSAGE_BYTES);
    // The shell starts after the upgrade, since a browser cannot read why one was refused.
    Ok(upgrade.on_upgrade(async move |socket| {
        let (mut sender, receiver) = socket.split();
        let outcome = tokio::select! {
            outcome = converse(guest, start, &mut sender, receiver) => outcome,
            () = api.scheduler.withdrawn(&caller) => Err(crate::admission::refusal()),
        };
        let farewell = outcome.map_or_else(Farewell::Error, Farewell::Exit);
        timeout(FAREWELL_WAIT, say(sender, &farewell)).await.ok();
    }))
}

async fn converse(
    guest: Guest,
    start: Start,
    sender: &mut Sender,
    receiver: SplitStream<WebSocket>,
) -> Result<ExitStatus> {
    let (running, input) = Running::start(guest.clone(), start).await?;
    let pid = running.pid;
    tokio::select! {
        outcome = pass_output(running, sender) => outcome,
        Err(error) = pass_input(&guest, pid, input, receiver) => Err(error),
    }
}

async fn pass_output(mut running: Running, sender: &mut Sender) -> Result<ExitStatus> {
    let mut pings = interval(PING_EVERY);
    loop {
        let message = tokio::select! {
            _ = pings.tick() => Message::Ping(Bytes::new()),
            event = running.next() => match event? {
                Event::Stdout(bytes) | Event::Stderr(bytes) => Message::Binary(bytes),
                Event::Exit(status) => return Ok(status),
            },
        };
        let sent = timeout(SILENCE_WAIT, sender.send(message)).await;
        sent.map_err(|_| hung_up())?.map_err(|_| hung_up())?;
    }
}

/// Gives `Ok` once the shell takes no more input. Its output then says why.
async fn pass_input(
    guest: &Guest,
    pid: u32,
    input: Input,
    mut receiver: SplitStream<WebSocket>,
) -> Result<()> {
    loop {
        let message = timeout(SILENCE_WAIT, receiver.next()).await;
        let message = message.ok().flatten().ok_or_else(hung_up)?;
        match message.map_err(malformed)? {
            Message::Binary(bytes) => {
                if input.data(bytes).await.is_err() {
                    return Ok(());
                }
            }
            Message::Text(text) => {
                let Instruction::Resize { cols, rows } =
                    serde_json::from_str(&text).map_err(malformed)?;
                match command::resize(guest, pid, command::terminal_size(cols, rows)?).await {
                    Err(error) if error.code == ErrorCode::NotFound => return Ok(()),
                    resized => resized?,
                }
            }
            Message::Close(_) => return Err(hung_up()),
            Message::Ping(_) | Message::Pong(_) => {}
        }
    }
}

async fn say(mut sender: Sender, farewell: &Farewell) {
    if let Ok(text) = serde_json::to_string(farewell) {
        sender.send(Message::text(text)).await.ok();
    }
    sender.close().await.ok();
}

fn hung_up() -> ApiError {
    ApiError::new(ErrorCode::Unavailable, "the client has gone silent")
}

fn malformed(cause: impl std::fmt::Display) -> ApiError {
    ApiError::invalid(format!("malformed message: {cause}"))
}
