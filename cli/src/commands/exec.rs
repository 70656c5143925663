//! `exec` and `shell`: a command in a sandbox, joined to our input, output and signals.

use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use berth_sdk::{Client, Command, Event, ExitStatus, Input, Process, ProcessInput, Sandbox};
use clap::Args;
use futures::stream::{self, Stream, StreamExt};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{JoinSet, spawn_blocking};
use tokio_util::io::ReaderStream;

use super::terminal::{self, RawMode};
use super::values::{parse_duration, parse_pair};
use crate::output::{self, ClosedPipe, Output};

/// These two are as `timeout`, `env` and `docker run` give them.
const TIMED_OUT: u8 = 124;
const NOT_RUN: u8 = 125;
const ENDED_BY_SIGNAL: i32 = 128;
/// Of each stream, with `--json`.
const MAX_CAPTURED_BYTES: usize = 16 << 20;
const INPUT_CHUNK_BYTES: usize = 64 << 10;

#[derive(Args)]
struct Place {
    /// Its ID or name
    sandbox: String,
    /// Run as this account, such as root
    #[arg(short, long)]
    user: Option<String>,
    /// Start in this directory
    #[arg(short = 'w', long, value_name = "DIR")]
    cwd: Option<String>,
    /// Set a variable
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_pair)]
    env: Vec<(String, String)>,
}

#[derive(Args)]
pub struct Exec {
    #[command(flatten)]
    place: Place,
    /// Kill the command after this long, such as 90s or 15m
    #[arg(long, value_name = "TIME", value_parser = parse_duration, allow_hyphen_values = true)]
    timeout: Option<Duration>,
    /// Give the command a terminal
    #[arg(short, long)]
    tty: bool,
    /// Leave our input unread; the command reads /dev/null
    #[arg(short, long, conflicts_with = "tty")]
    no_stdin: bool,
    /// Leave the command running in the background and print its process ID
    #[arg(short, long, conflicts_with = "tty")]
    detach: bool,
    /// The program and its arguments. No shell reads them
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    argv: Vec<String>,
}

#[derive(Args)]
pub struct Shell {
    #[command(flatten)]
    place: Place,
}

impl Shell {
    pub async fn run(self, client: &Client, output: Output) -> Result<ExitCode> {
        let exec = Exec {
            place: self.place,
            timeout: None,
            tty: io::stdin().is_terminal(),
            no_stdin: false,
            detach: false,
            argv: vec!["/bin/bash".into(), "-l".into()],
        };
        exec.run(client, output).await
    }
}

impl Exec {
    /// As `berth exec SANDBOX -- ARGV…`.
    pub(super) fn piped(sandbox: &Sandbox, argv: Vec<String>) -> Self {
        let place = Place {
            sandbox: sandbox.id().to_owned(),
            user: None,
            cwd: None,
            env: Vec::new(),
        };
        Self {
            place,
            timeout: None,
            tty: false,
            no_stdin: false,
            detach: false,
            argv,
        }
    }

    /// A failure of our own has a status apart from those that commands commonly give.
    pub async fn run(self, client: &Client, output: Output) -> Result<ExitCode> {
        match self.execute(client, output).await {
            Err(error) if !error.is::<ClosedPipe>() => {
                output::report(&error);
                Ok(NOT_RUN.into())
            }
            status => status.map(ExitCode::from),
        }
    }

    async fn execute(self, client: &Client, output: Output) -> Result<u8> {
        if self.tty && output.is_json() {
            bail!("a terminal's output cannot be JSON; leave out --json");
        }
        let sandbox = client.get(&self.place.sandbox).await?;
        if self.detach {
            let process = sandbox.start(self.command()).await?;
            output.item(&process, process.pid.to_string())?;
            return Ok(0);
        }
        // From here on no signal may end us before the terminal is restored.
        let signals = ending_signals()?;
        let mut process = sandbox.spawn(self.command(), self.input()).await?;
        let raw_mode = (self.tty && io::stdin().is_terminal()).then(RawMode::enter);
        let raw_mode = raw_mode.transpose()?;
        let mut feeders = JoinSet::new();
        if !self.no_stdin {
            feeders.spawn(feed_input(process.input()));
        }
        if self.tty {
            feeders.spawn(feed_size(process.input()));
        }
        // A shell on a terminal ignores most signals, so none is passed on to one.
        let passed_on = usize::from(!self.tty);
        let pid = process.pid();
        let status = tokio::select! {
            status = deliver(&mut process, output) => status?,
            signal = pass_signals(signals, passed_on, &sandbox, pid) => {
                return Ok(low_byte(ENDED_BY_SIGNAL + signal));
            }
        };
        drop(raw_mode);
        while let Some(fed) = feeders.try_join_next() {
            fed??;
        }
        Ok(conclude(status, &sandbox))
    }

    fn command(&self) -> Command {
        let mut argv = self.argv.iter().cloned();
        let mut command = Command::new(argv.next().unwrap_or_default()).args(argv);
        if self.tty {
            let kind = std::env::var("TERM").unwrap_or_else(|_| "xterm-256color".into());
            command = command.env("TERM", kind);
        }
        for (name, value) in &self.place.env {
            command = command.env(name, value);
        }
        if let Some(user) = &self.place.user {
            command = command.user(user);
        }
        if let Some(cwd) = &self.place.cwd {
            command = command.cwd(cwd);
        }
        match self.timeout {
            Some(timeout) => command.timeout(timeout),
            None => command,
        }
    }

    fn input(&self) -> Input {
        match (self.tty, self.no_stdin) {
            (true, _) => Input::Terminal(terminal::size()),
            (false, true) => Input::None,
            (false, false) => Input::Pipe,
        }
    }
}

/// A command that has stopped taking input is no failure: its status says what happened.
async fn feed_input(input: ProcessInput) -> Result<()> {
    let mut chunks = ReaderStream::with_capacity(tokio::io::stdin(), INPUT_CHUNK_BYTES);
    let outcome = loop {
        match chunks.next().await {
            Some(Ok(chunk)) => {
                if input.write(chunk).await.is_err() {
                    return Ok(());
                }
            }
            Some(Err(error)) => break Err(anyhow::anyhow!("cannot read the input: {error}")),
            None => break Ok(()),
        }
    };
    let _ = input.close().await;
    outcome
}

pub(super) async fn feed_size(input: ProcessInput) -> Result<()> {
    let mut changes = signal(SignalKind::window_change())?;
    // The first round covers a change while the command was starting.
    while input.resize(terminal::size()).await.is_ok() && changes.recv().await.is_some() {}
    Ok(())
}

pub(super) fn ending_signals() -> io::Result<impl Stream<Item = i32> + Unpin> {
    let kinds = [
        SignalKind::interrupt(),
        SignalKind::terminate(),
        SignalKind::hangup(),
        SignalKind::quit(),
    ];
    let mut streams = Vec::new();
    for kind in kinds {
        let mut arrivals = signal(kind)?;
        let numbers = stream::poll_fn(move |context| arrivals.poll_recv(context));
        streams.push(numbers.map(move |()| kind.as_raw_value()));
    }
    Ok(stream::select_all(streams))
}

/// Passes on the first `count` signals and returns the next, for which we hang up.
async fn pass_signals(
    mut signals: impl Stream<Item = i32> + Unpin,
    count: usize,
    sandbox: &Sandbox,
    pid: u32,
) -> i32 {
    let mut sent = JoinSet::new();
    while let Some(signal) = signals.next().await {
        if sent.len() == count {
            return signal;
        }
        let sandbox = sandbox.clone();
        sent.spawn(async move { sandbox.signal(pid, signal).await });
    }
    std::future::pending().await
}

pub(super) async fn deliver(process: &mut Process, output: Output) -> Result<ExitStatus> {
    if output.is_json() {
        let captured = capture(process).await?;
        output.item(&captured, "")?;
        return Ok(captured.status);
    }
    loop {
        // On another thread, so that a slow reader holds up neither input nor signals.
        let written = match process.next().await? {
            Event::Stdout(bytes) => spawn_blocking(move || output::write_bytes(&bytes)),
            Event::Stderr(bytes) => spawn_blocking(move || output::write_to(io::stderr(), &bytes)),
            Event::Exit(status) => return Ok(status),
        };
        written.await??;
    }
}

async fn capture(process: &mut Process) -> Result<berth_sdk::Output> {
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    let status = loop {
        let (kept, bytes) = match process.next().await? {
            Event::Stdout(bytes) => (&mut stdout, bytes),
            Event::Stderr(bytes) => (&mut stderr, bytes),
            Event::Exit(status) => break status,
        };
        if kept.len() <= MAX_CAPTURED_BYTES {
            kept.extend_from_slice(&bytes);
        }
    };
    let text = |kept: &[u8]| {
        String::from_utf8_lossy(&kept[..kept.len().min(MAX_CAPTURED_BYTES)]).into_owned()
    };
    Ok(berth_sdk::Output {
        status,
        stdout: text(&stdout),
        stderr: text(&stderr),
        stdout_truncated: stdout.len() > MAX_CAPTURED_BYTES,
        stderr_truncated: stderr.len() > MAX_CAPTURED_BYTES,
    })
}

pub(super) fn conclude(status: ExitStatus, sandbox: &Sandbox) -> u8 {
    if status.timed_out {
        output::note("the command was killed at its time limit; raise --timeout");
        return TIMED_OUT;
    }
    if status.out_of_memory {
        let limit = sandbox.info().memory_mib;
        output::note(&format!(
            "the sandbox ran out of its {limit} MiB of memory; create one with more --memory"
        ));
    }
    low_byte(status.exit_code)
}

/// The sandbox picks the number, and no failure may wrap around to success.
fn low_byte(code: i32) -> u8 {
    u8::try_from(code).unwrap_or(u8::MAX)
}
