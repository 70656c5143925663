//! Commands: run to their end in one call, or left in the background.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::extract::State;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use berth_model::limits::timeout_from_seconds;
use berth_proto::guest::Start;
use bytes::Bytes;
use http::StatusCode;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Page;
use super::extract::{Auth, Json, Path};
use super::sandboxes::SandboxPath;
use crate::public::command::{self, Event, Running, STATUS_GRACE};
use crate::public::views::{ExitStatus, Process};
use crate::public::{Api, ApiError, Result};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);
/// Of each of the two streams.
const MAX_OUTPUT_BYTES: usize = 1 << 20;
const SHELL: [&str; 3] = ["/bin/bash", "-l", "-c"];

pub(super) fn routes() -> OpenApiRouter<Api> {
    OpenApiRouter::new()
        .routes(routes!(exec))
        .routes(routes!(start_process, list_processes))
        .routes(routes!(signal_process))
}

/// Give either `command` or `argv`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Command {
    /// A script for `/bin/bash -l -c`.
    command: Option<String>,
    /// A program and its arguments. No shell reads them.
    argv: Option<Vec<String>>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    cwd: Option<String>,
    /// The account to run as.
    user: Option<String>,
    /// Kills it and its descendants after this long. The default is 300, or none in the background.
    #[schema(minimum = 1)]
    timeout_seconds: Option<i64>,
    /// Its whole input. Not for the background.
    stdin: Option<String>,
    /// Of `stdin`, `stdout` and `stderr`.
    #[serde(default)]
    encoding: Encoding,
}

#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    /// Output that is not UTF-8 gets replacement characters.
    #[default]
    Utf8,
    Base64,
}

impl Command {
    /// A `default_timeout` of zero is no limit.
    fn into_start(self, default_timeout: Duration) -> Result<Start> {
        let argv = match (self.command, self.argv) {
            (Some(script), None) => SHELL
                .map(String::from)
                .into_iter()
                .chain([script])
                .collect(),
            (None, Some(argv)) => argv,
            _ => return Err(ApiError::invalid("give either `command` or `argv`")),
        };
        let timeout = match self.timeout_seconds {
            None => default_timeout,
            Some(0) => return Err(ApiError::invalid("the timeout must be at least 1 second")),
            Some(seconds) => timeout_from_seconds(seconds)?,
        };
        Ok(Start {
            command: Some(command::command(
                argv,
                self.env,
                self.cwd.unwrap_or_default(),
            )?),
            stdin: self.stdin.is_some(),
            timeout_ms: command::timeout_ms(timeout)?,
            ..Start::default()
        })
    }

    fn input(&self) -> Result<Option<Bytes>> {
        let bytes = self.stdin.as_ref().map(|text| match self.encoding {
            Encoding::Utf8 => Ok(text.clone().into()),
            Encoding::Base64 => STANDARD.decode(text).map(Bytes::from),
        });
        let refusal = |error| ApiError::invalid(format!("`stdin` is not base64: {error}"));
        bytes.transpose().map_err(refusal)
    }
}

#[derive(Serialize, ToSchema)]
struct Output {
    #[serde(flatten)]
    status: ExitStatus,
    stdout: String,
    stderr: String,
    /// It wrote more than the first 1 MiB that is shown.
    stdout_truncated: bool,
    stderr_truncated: bool,
}

#[derive(Default)]
struct Captured {
    bytes: Vec<u8>,
    truncated: bool,
}

impl Captured {
    fn push(&mut self, bytes: &[u8]) {
        let room = MAX_OUTPUT_BYTES - self.bytes.len();
        self.truncated |= bytes.len() > room;
        self.bytes
            .extend_from_slice(&bytes[..bytes.len().min(room)]);
    }

    fn text(&self, encoding: Encoding) -> String {
        match encoding {
            Encoding::Utf8 => String::from_utf8_lossy(&self.bytes).into_owned(),
            Encoding::Base64 => STANDARD.encode(&self.bytes),
        }
    }
}

/// Run a command and wait for its output and status
///
/// A command that fails is still a 200. If the caller hangs up, the command is killed.
#[utoipa::path(
    post, path = "/sandboxes/{sandbox}/exec", params(SandboxPath), request_body = Command,
    responses((status = OK, body = Output, description = "The command has ended"))
)]
async fn exec(
    State(api): State<Api>,
    Auth(caller): Auth,
    Path(path): Path<SandboxPath>,
    Json(request): Json<Command>,
) -> Result<Json<Output>> {
    let (stdin, encoding) = (request.input()?, request.encoding);
    let user = request.user.clone().unwrap_or_default();
    let start = request.into_start(DEFAULT_TIMEOUT)?;
    let patience = Duration::from_millis(start.timeout_ms) + STATUS_GRACE;
    let guest = api.enter(&caller, &path.sandbox, &user).await?;
    let (running, input) = Running::start(guest, start).await?;
    let _feeding = stdin.map(|bytes| {
        AbortOnDropHandle::new(tokio::spawn(async move {
            input.data(bytes).await?;
            input.end().await
        }))
    });
    let output = timeout(patience, capture(running, encoding)).await;
    output.map_err(|_| command::overdue())?.map(Json)
}

async fn capture(mut running: Running, encoding: Encoding) -> Result<Output> {
    let (mut stdout, mut stderr) = (Captured::default(), Captured::default());
    let status = loop {
        match running.next().await? {
            Event::Stdout(bytes) => stdout.push(&bytes),
            Event::Stderr(bytes) => stderr.push(&bytes),
            Event::Exit(status) => break status,
        }
    };
    Ok(Output {
        status,
        stdout: stdout.text(encoding),
        stderr: stderr.text(encoding),
        stdout_truncated: stdout.truncated,
        stderr_truncated: stderr.truncated,
    })
}

/// Start a command in the background
///
/// Its output is discarded.
#[utoipa::path(
    post, path = "/sandboxes/{sandbox}/processes", params(SandboxPath), request_body = Command,
    responses((status = CREATED, body = Process, description = "The command has started"))
)]
async fn start_process(
    State(api): State<Api>,
    Auth(caller): Auth,
    Path(path): Path<SandboxPath>,
    Json(request): Json<Command>,
) -> Result<(StatusCode, Json<Process>)> {
    if request.stdin.is_some() {
        return Err(ApiError::invalid("a background command takes no `stdin`"));
    }
    let user = request.user.clone().unwrap_or_default();
    let start = request.into_start(Duration::ZERO)?;
    let command = start.command.clone().unwrap_or_default();
    let guest = api.enter(&caller, &path.sandbox, &user).await?;
    let (mut running, _) = Running::start(guest, start).await?;
    running.keep_running();
    Ok((
        StatusCode::CREATED,
        Json(Process::new(running.pid, command)),
    ))
}

/// List the commands that still run
#[utoipa::path(
    get, path = "/sandboxes/{sandbox}/processes", params(SandboxPath),
    responses((status = OK, body = Page<Process>, description = "All of them"))
)]
async fn list_processes(
    State(api): State<Api>,
    Auth(caller): Auth,
    Path(path): Path<SandboxPath>,
) -> Result<Json<Page<Process>>> {
    let guest = api.enter(&caller, &path.sandbox, "").await?;
    Ok(Json(Page::whole(command::processes(&guest).await?)))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct ProcessPath {
    /// The sandbox's ID or name.
    sandbox: String,
    pid: u32,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Signal {
    /// A Linux signal number. 9 reaches every descendant; the others reach the process group.
    #[schema(minimum = 1, maximum = 64)]
    signal: i32,
}

/// Send a signal to a command
#[utoipa::path(
    post, path = "/sandboxes/{sandbox}/processes/{pid}/signal", params(ProcessPath),
    request_body = Signal,
    responses((status = NO_CONTENT, description = "The signal was sent"))
)]
async fn signal_process(
    State(api): State<Api>,
    Auth(caller): Auth,
    Path(path): Path<ProcessPath>,
    Json(request): Json<Signal>,
) -> Result<StatusCode> {
    let guest = api.enter(&caller, &path.sandbox, "").await?;
    command::signal(&guest, path.pid, request.signal).await?;
    Ok(StatusCode::NO_CONTENT)
}
