//! E2B's process service: commands and terminals.

#![expect(refining_impl_trait, reason = "the generated trait hides plain types")]

use std::io;

use berth_proto::guest::frame::Body;
use berth_proto::guest::request::Call;
use berth_proto::guest::{self, OutputStream};
use bytes::Bytes;
use connectrpc::{
    ConnectError, InboundStream, RequestContext, Response, ServiceRequest, ServiceResult,
    ServiceStream,
};
use futures::{StreamExt, TryStreamExt};

use super::messages::process::stream_input_request::Step;
use super::messages::process::{
    Config, Empty, Ended, Event, EventResponse, Input, ListResponse, Listed, Output, Process,
    SelectRequest, Selector, SendInputRequest, SendSignalRequest, Signal, StartRequest, Started,
    StreamInputRequest, Terminal, UpdateRequest, event, input, output, selector,
};
use super::rpc;
use crate::guest::GuestError;

pub(super) struct ProcessService;

impl Process for ProcessService {
    async fn start(
        &self,
        context: RequestContext,
        request: ServiceRequest<'_, StartRequest>,
    ) -> ServiceResult<ServiceStream<EventResponse>> {
        let request = request.to_owned_message();
        let config = request.process.into_option().unwrap_or_default();
        // The call's deadline is the process's too. Rounding up keeps it from becoming "never".
        let lifetime = context.time_remaining().map(|left| left.as_millis() + 1);
        let start = guest::Start {
            command: Some(guest::Command {
                program: config.cmd,
                args: config.args,
                env: config.envs.into_iter().collect(),
                cwd: config.cwd.unwrap_or_default(),
            }),
            terminal: request.pty.as_option().map(terminal_size),
            tag: request.tag.unwrap_or_default(),
            stdin: request.stdin.unwrap_or(true),
            timeout_ms: lifetime.map_or(0, |ms| ms.try_into().unwrap_or(u64::MAX)),
        };
        follow(&context, Call::Start(start)).await
    }

    async fn connect(
        &self,
        context: RequestContext,
        request: ServiceRequest<'_, SelectRequest>,
    ) -> ServiceResult<ServiceStream<EventResponse>> {
        let process = Some(select(&request.to_owned_message().process)?);
        follow(&context, Call::Attach(guest::Attach { process })).await
    }

    async fn list(
        &self,
        context: RequestContext,
        _: ServiceRequest<'_, Empty>,
    ) -> ServiceResult<ListResponse> {
        let processes = rpc::guest(&context)?.processes().await?;
        let processes = processes.into_iter().map(listed).collect();
        Response::ok(ListResponse { processes })
    }

    async fn send_input(
        &self,
        context: RequestContext,
        request: ServiceRequest<'_, SendInputRequest>,
    ) -> ServiceResult<Empty> {
        let request = request.to_owned_message();
        let (process, data) = (
            select(&request.process)?,
            bytes(request.input.into_option()),
        );
        rpc::guest(&context)?.send_input(process, data).await?;
        Response::ok(Empty {})
    }

    async fn stream_input(
        &self,
        context: RequestContext,
        requests: InboundStream<StreamInputRequest>,
    ) -> ServiceResult<Empty> {
        let mut steps = requests.map_ok(|message| message.to_owned_message().step);
        let Some(Some(Step::Start(start))) = steps.try_next().await? else {
            return Err(ConnectError::invalid_argument(
                "the first message must be `start`",
            ));
        };
        let process = Some(select(&start.process)?);
        let data = steps.map(|step| match step.map_err(io::Error::other)? {
            Some(Step::Data(data)) => Ok(bytes(data.input.into_option())),
            Some(Step::Start(_)) => Err(io::Error::other("only the first message may be `start`")),
            Some(Step::Keepalive(_)) | None => Ok(Bytes::new()),
        });
        let call = Call::SendInput(guest::SendInput { process });
        rpc::guest(&context)?.send(call, data).await?.done().await?;
        Response::ok(Empty {})
    }

    async fn close_stdin(
        &self,
        context: RequestContext,
        request: ServiceRequest<'_, SelectRequest>,
    ) -> ServiceResult<Empty> {
        let process = Some(select(&request.to_owned_message().process)?);
        perform(&context, Call::CloseInput(guest::CloseInput { process })).await
    }

    async fn update(
        &self,
        context: RequestContext,
        request: ServiceRequest<'_, UpdateRequest>,
    ) -> ServiceResult<Empty> {
        let request = request.to_owned_message();
        let process = Some(select(&request.process)?);
        let size = request.pty.as_option().map(terminal_size);
        perform(&context, Call::Resize(guest::Resize { process, size })).await
    }

    async fn send_signal(
        &self,
        context: RequestContext,
        request: ServiceRequest<'_, SendSignalRequest>,
    ) -> ServiceResult<Empty> {
        let request = request.to_owned_message();
        let signal = match request.signal.as_known() {
            Some(Signal::SIGNAL_SIGKILL | Signal::SIGNAL_SIGTERM) => request.signal.to_i32(),
            _ => {
                let message = "the signal must be SIGNAL_SIGKILL or SIGNAL_SIGTERM";
                return Err(ConnectError::invalid_argument(message));
            }
        };
        let process = Some(select(&request.process)?);
        perform(&context, Call::Signal(guest::Signal { process, signal })).await
    }
}

async fn perform(context: &RequestContext, call: Call) -> ServiceResult<Empty> {
    rpc::guest(context)?.done(call).await?;
    Response::ok(Empty {})
}

/// Streams a process's events until it ends. The process outlives the stream.
async fn follow(
    context: &RequestContext,
    call: Call,
) -> ServiceResult<ServiceStream<EventResponse>> {
    let owns_deadline = matches!(call, Call::Start(_));
    let mut answers = rpc::guest(context)?.ask(call).await?;
    let Body::Started(guest::Started { pid }) = answers.first().await? else {
        return Err(GuestError::Unexpected.into());
    };
    let translate = move |body| match body {
        Body::Output(output) => Ok(respond(data(output))),
        Body::Exit(exit) if exit.timed_out && owns_deadline => Err(
            ConnectError::deadline_exceeded("the command ran out of time and was killed"),
        ),
        Body::Exit(exit) => Ok(respond(ended(&exit))),
        _ => Err(GuestError::Unexpected.into()),
    };
    let (started, keepalive) = (respond(Started { pid }), respond(Empty {}));
    rpc::relay(context, answers, started, keepalive, translate)
}

fn respond(kind: impl Into<event::Kind>) -> EventResponse {
    let kind = Some(kind.into());
    let event = Event { kind }.into();
    EventResponse { event }
}

fn data(output: guest::Output) -> Output {
    let from = match output.stream() {
        OutputStream::Stdout => output::From::Stdout,
        OutputStream::Stderr => output::From::Stderr,
        OutputStream::Terminal => output::From::Pty,
    };
    let from = Some(from(output.data.into()));
    Output { from }
}

fn ended(exit: &guest::Exit) -> Ended {
    let status = match exit.signal {
        0 => format!("exit status {}", exit.code),
        9 => "signal: killed".to_owned(),
        15 => "signal: terminated".to_owned(),
        signal => format!("signal: {signal}"),
    };
    let error = if exit.out_of_memory {
        Some(format!("{status}: the sandbox ran out of memory"))
    } else if exit.timed_out {
        Some(format!("{status}: the command ran out of time"))
    } else {
        (exit.code != 0).then(|| status.clone())
    };
    Ended {
        exit_code: exit.code,
        exited: exit.signal == 0,
        status,
        error,
    }
}

fn listed(process: guest::Process) -> Listed {
    let command = process.command.unwrap_or_default();
    let unless_empty = |text: String| Some(text).filter(|text| !text.is_empty());
    let config = Config {
        cmd: command.program,
        args: command.args,
        envs: command.env.into_iter().collect(),
        cwd: unless_empty(command.cwd),
    };
    Listed {
        config: config.into(),
        pid: process.pid,
        tag: unless_empty(process.tag),
    }
}

fn select(process: &Selector) -> Result<guest::Selector, ConnectError> {
    let by = match &process.by {
        Some(selector::By::Pid(pid)) => guest::selector::By::Pid(*pid),
        Some(selector::By::Tag(tag)) => guest::selector::By::Tag(tag.clone()),
        None => {
            return Err(ConnectError::invalid_argument(
                "`process` needs a pid or a tag",
            ));
        }
    };
    Ok(guest::Selector { by: Some(by) })
}

fn terminal_size(terminal: &Terminal) -> guest::TerminalSize {
    let (cols, rows) = (terminal.size.cols, terminal.size.rows);
    guest::TerminalSize { cols, rows }
}

/// A process has either a terminal or a pipe, and the guest knows which.
fn bytes(input: Option<Input>) -> Bytes {
    match input.and_then(|input| input.to) {
        Some(input::To::Stdin(bytes) | input::To::Pty(bytes)) => bytes.into(),
        None => Bytes::new(),
    }
}
