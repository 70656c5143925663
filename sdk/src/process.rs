//! Commands whose input and output are streamed while they run.

use berth_proto::public::exec_request::Message;
use berth_proto::public::sandboxes_client::SandboxesClient;
use berth_proto::public::{self, ExecAttach, ExecRequest, ExecResponse, ExecStart, exec_response};
use berth_proto::wire::CHUNK_BYTES;
use bytes::Bytes;
use futures::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::Streaming;

use crate::{Command, Error, ExitStatus, Result, Sandbox};

const QUEUED_MESSAGES: usize = 4;

/// What a spawned command reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    /// `/dev/null`.
    None,
    /// A pipe, fed through [`ProcessInput`].
    Pipe,
    /// A terminal, which also takes all of its output.
    Terminal(TerminalSize),
}

/// A terminal's size in characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TerminalSize {
    /// Its width.
    pub cols: u16,
    /// Its height.
    pub rows: u16,
}

impl From<TerminalSize> for public::TerminalSize {
    fn from(size: TerminalSize) -> Self {
        let (cols, rows) = (size.cols.into(), size.rows.into());
        Self { cols, rows }
    }
}

/// Something that a spawned command did.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// It wrote to its standard output or its terminal.
    Stdout(Bytes),
    /// It wrote to its standard error.
    Stderr(Bytes),
    /// It ended, and all its output has come.
    Exit(ExitStatus),
}

/// A running command. Dropping it before it has ended kills the command, unless that has a tag.
#[derive(Debug)]
pub struct Process {
    pid: u32,
    input: ProcessInput,
    responses: Streaming<ExecResponse>,
    exit: Option<ExitStatus>,
    /// A call stays open while its input does, and a clone of `input` may outlive us.
    _hang_up: DropGuard,
}

/// The way into a running command. Feed it from another task than the one that reads the output,
/// since a command whose output is not read stops reading.
#[derive(Clone, Debug)]
pub struct ProcessInput(mpsc::Sender<Message>);

impl Sandbox {
    /// Starts a command and streams its input and output. It has no time limit but its own.
    pub async fn spawn(&self, command: Command, input: Input) -> Result<Process> {
        let start = self.exec_start(command, input);
        self.join(Message::Start(start)).await
    }

    /// Like [`Self::spawn`], but the command outlives its [`Process`], and [`Self::attach`] finds
    /// it again by `tag`.
    pub async fn spawn_tagged(&self, command: Command, input: Input, tag: &str) -> Result<Process> {
        let start = ExecStart {
            keep_running: true,
            tag: tag.to_owned(),
            ..self.exec_start(command, input)
        };
        self.join(Message::Start(start)).await
    }

    /// Joins a running command, and leaves it running. What it wrote before is not repeated.
    pub async fn attach(&self, tag: &str) -> Result<Process> {
        let (sandbox, tag) = (self.id().to_owned(), tag.to_owned());
        self.join(Message::Attach(ExecAttach { sandbox, tag }))
            .await
    }

    fn exec_start(&self, command: Command, input: Input) -> ExecStart {
        let milliseconds = |timeout: std::time::Duration| timeout.as_millis().max(1);
        let timeout_ms = command.timeout.map_or(0, milliseconds);
        ExecStart {
            sandbox: self.id().to_owned(),
            argv: command.argv,
            env: command.env.into_iter().collect(),
            cwd: command.cwd.unwrap_or_default(),
            user: command
                .user
                .or_else(|| self.user.clone())
                .unwrap_or_default(),
            stdin: input == Input::Pipe,
            terminal: match input {
                Input::Terminal(size) => Some(size.into()),
                Input::None | Input::Pipe => None,
            },
            timeout_ms: timeout_ms.try_into().unwrap_or(u64::MAX),
            ..ExecStart::default()
        }
    }

    async fn join(&self, first: Message) -> Result<Process> {
        let (sender, receiver) = mpsc::channel(QUEUED_MESSAGES);
        let messages = stream::iter([first]).chain(ReceiverStream::new(receiver));
        let dropped = CancellationToken::new();
        let _hang_up = dropped.clone().drop_guard();
        let messages = messages.take_until(dropped.cancelled_owned());
        let requests = messages.map(Some).map(|message| ExecRequest { message });
        let mut service = SandboxesClient::new(self.client.channel().await?);
        let call = service.exec(self.client.grpc_request(requests)).await;
        let mut responses = call.map_err(Error::from_grpc)?.into_inner();
        match next_event(&mut responses).await? {
            exec_response::Event::Pid(pid) => Ok(Process {
                pid,
                input: ProcessInput(sender),
                responses,
                exit: None,
                _hang_up,
            }),
            _ => Err(Error::Unexpected("output before the command began".into())),
        }
    }
}

impl Process {
    /// Its process ID in the sandbox, for [`Sandbox::signal`].
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// A handle for its input.
    pub fn input(&self) -> ProcessInput {
        self.input.clone()
    }

    /// Waits for the next event. After [`Event::Exit`] it gives that again. Safe to cancel.
    pub async fn next(&mut self) -> Result<Event> {
        if let Some(status) = self.exit {
            return Ok(Event::Exit(status));
        }
        match next_event(&mut self.responses).await? {
            exec_response::Event::Stdout(bytes) => Ok(Event::Stdout(bytes)),
            exec_response::Event::Stderr(bytes) => Ok(Event::Stderr(bytes)),
            exec_response::Event::Exit(exit) => Ok(Event::Exit(*self.exit.insert(ExitStatus {
                exit_code: exit.exit_code,
                signal: exit.signal,
                timed_out: exit.timed_out,
                out_of_memory: exit.out_of_memory,
            }))),
            exec_response::Event::Pid(_) => Err(Error::Unexpected("a second process ID".into())),
        }
    }

    /// Waits for the command to end, and discards the rest of its output.
    pub async fn wait(&mut self) -> Result<ExitStatus> {
        loop {
            if let Event::Exit(status) = self.next().await? {
                return Ok(status);
            }
        }
    }
}

async fn next_event(responses: &mut Streaming<ExecResponse>) -> Result<exec_response::Event> {
    loop {
        match responses.message().await.map_err(Error::from_grpc)? {
            Some(ExecResponse { event: Some(event) }) => return Ok(event),
            // A newer server's kind of event.
            Some(ExecResponse { event: None }) => {}
            None => return Err(Error::Interrupted("the command's status never came".into())),
        }
    }
}

impl ProcessInput {
    /// Sends bytes to the command's input or terminal, waiting while it is behind.
    pub async fn write(&self, bytes: impl Into<Bytes>) -> Result<()> {
        let mut bytes = bytes.into();
        while !bytes.is_empty() {
            let chunk = bytes.split_to(bytes.len().min(CHUNK_BYTES));
            self.send(Message::Input(chunk)).await?;
        }
        Ok(())
    }

    /// Ends a pipe's input.
    pub async fn close(&self) -> Result<()> {
        self.send(Message::CloseInput(public::CloseInput {})).await
    }

    /// Changes the terminal's size.
    pub async fn resize(&self, size: TerminalSize) -> Result<()> {
        self.send(Message::Resize(size.into())).await
    }

    async fn send(&self, message: Message) -> Result<()> {
        let sent = self.0.send(message).await;
        sent.map_err(|_| Error::Interrupted("the command takes no more input".into()))
    }
}
