//! `Exec`: a command's input, terminal and signals one way, and its output the other.

use std::time::Duration;

use berth_model::Caller;
use berth_proto::guest::Start;
use berth_proto::public::exec_request::Message;
use berth_proto::public::{ExecAttach, ExecRequest, ExecResponse, ExecStart, exec_response};
use futures::Stream;
use tokio_util::task::AbortOnDropHandle;
use tonic::Streaming;

use super::{FIRST_MESSAGE_WAIT, message_within, unreadable};
use crate::guest::{Guest, Input};
use crate::public::command::{self, Event, Running};
use crate::public::{Api, ApiError, ErrorCode, Result};

pub(super) async fn run(
    api: &Api,
    caller: &Caller,
    mut requests: Streaming<ExecRequest>,
) -> Result<impl Stream<Item = Result<ExecResponse>> + use<>> {
    let first = message_within(FIRST_MESSAGE_WAIT, &mut requests).await?;
    let (mut running, feeder) = match first.and_then(|request| request.message) {
        Some(Message::Start(request)) => start(api, caller, request).await?,
        Some(Message::Attach(request)) => attach(api, caller, request).await?,
        _ => {
            return Err(ApiError::invalid(
                "the first message must be `start` or `attach`",
            ));
        }
    };
    // A task of its own, so that a caller who is slow to read can still send a signal.
    let mut feeding = AbortOnDropHandle::new(tokio::spawn(feeder.run(requests)));
    Ok(async_stream::try_stream! {
        yield response(exec_response::Event::Pid(running.pid));
        let mut is_feeding = true;
        loop {
            let event = tokio::select! {
                event = running.next() => event,
                fed = &mut feeding, if is_feeding => match fed {
                    Ok(Err(error)) => Err(error),
                    _ => {
                        is_feeding = false;
                        continue;
                    }
                },
            };
            match event? {
                Event::Stdout(bytes) => yield response(exec_response::Event::Stdout(bytes)),
                Event::Stderr(bytes) => yield response(exec_response::Event::Stderr(bytes)),
                Event::Exit(status) => {
                    yield response(exec_response::Event::Exit(status.into()));
                    break;
                }
            }
        }
    })
}

async fn start(api: &Api, caller: &Caller, request: ExecStart) -> Result<(Running, Feeder)> {
    let guest = api.enter(caller, &request.sandbox, &request.user).await?;
    let keep_running = request.keep_running;
    let start = translate(request)?;
    let takes_input = start.stdin || start.terminal.is_some();
    let (mut running, input) = Running::start(guest.clone(), start).await?;
    if keep_running {
        running.keep_running();
    }
    let (pid, input) = (running.pid, takes_input.then_some(input));
    Ok((running, Feeder { guest, pid, input }))
}

async fn attach(api: &Api, caller: &Caller, request: ExecAttach) -> Result<(Running, Feeder)> {
    let guest = api.enter(caller, &request.sandbox, "").await?;
    let (running, input) = Running::attach(guest.clone(), request.tag).await?;
    let (pid, input) = (running.pid, Some(input));
    Ok((running, Feeder { guest, pid, input }))
}

fn translate(request: ExecStart) -> Result<Start> {
    let terminal = request
        .terminal
        .map(|size| command::terminal_size(size.cols, size.rows));
    Ok(Start {
        command: Some(command::command(request.argv, request.env, request.cwd)?),
        terminal: terminal.transpose()?,
        stdin: request.stdin,
        timeout_ms: command::timeout_ms(Duration::from_millis(request.timeout_ms))?,
        tag: request.tag,
    })
}

fn response(event: exec_response::Event) -> ExecResponse {
    ExecResponse { event: Some(event) }
}

struct Feeder {
    guest: Guest,
    pid: u32,
    /// `None` if the command has no input, or once that is closed.
    input: Option<Input>,
}

impl Feeder {
    async fn run(mut self, mut requests: Streaming<ExecRequest>) -> Result<()> {
        while let Some(request) = requests.message().await.map_err(unreadable)? {
            match self.apply(request).await {
                // The command has just ended, and its status is on the way.
                Err(error) if error.code == ErrorCode::NotFound => {}
                applied => applied?,
            }
        }
        self.close_input().await;
        Ok(())
    }

    async fn apply(&mut self, request: ExecRequest) -> Result<()> {
        match request.message {
            Some(Message::Input(bytes)) => {
                let refusal = || ApiError::invalid("the command's input is closed, or it has none");
                // If the call is over, its answers say why.
                self.input
                    .as_ref()
                    .ok_or_else(refusal)?
                    .data(bytes)
                    .await
                    .ok();
            }
            Some(Message::CloseInput(_)) => self.close_input().await,
            Some(Message::Resize(size)) => {
                let size = command::terminal_size(size.cols, size.rows)?;
                command::resize(&self.guest, self.pid, size).await?;
            }
            Some(Message::Signal(signal)) => command::signal(&self.guest, self.pid, signal).await?,
            Some(Message::Start(_)) => return Err(ApiError::invalid("`start` came twice")),
            Some(Message::Attach(_)) => return Err(ApiError::invalid("`attach` must come first")),
            None => {
                return Err(ApiError::invalid(
                    "a message is empty or of an unknown kind",
                ));
            }
        }
        Ok(())
    }

    async fn close_input(&mut self) {
        if let Some(input) = self.input.take() {
            input.end().await.ok();
        }
    }
}
