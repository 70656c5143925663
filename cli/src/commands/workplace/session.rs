//! An agent's terminal, which outlives ours: starting it, joining it and leaving it.

use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use berth_sdk::{Client, Command, Input, Process, ProcessInput, Sandbox, TerminalSize};
use clap::Args;
use futures::{Stream, StreamExt};
use tokio_util::io::ReaderStream;

use super::name_of;
use crate::commands::exec::{conclude, deliver, ending_signals, feed_size};
use crate::commands::terminal::{self, RawMode};
use crate::output::{self, Output};

const TAG: &str = "berth-agent";
/// Ctrl-], also as terminals send it once a program has asked for kitty's or xterm's extended keys.
const DETACH_KEYS: [&[u8]; 3] = [b"\x1d", b"\x1b[93;5u", b"\x1b[27;5;93~"];
/// Turns off what a program may have left on: the other screen, mouse and focus reports, bracketed
/// paste, extended keys and colours. It shows the cursor, and leaves it where it is.
const PLAIN_TERMINAL: &[u8] = b"\x1b[?1047l\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1004l\x1b[?1006l\
    \x1b[?2004l\x1b[<99u\x1b[>4;0m\x1b[?1l\x1b[0m\x1b[?25h\r\n";
/// Long enough for a program to see the first of two sizes.
const REDRAW_WAIT: Duration = Duration::from_millis(150);

#[derive(Args)]
pub struct Attach {
    /// Its ID or name
    sandbox: String,
}

impl Attach {
    pub async fn run(self, client: &Client, output: Output) -> Result<ExitCode> {
        ensure!(
            !output.is_json(),
            "a terminal's output cannot be JSON; leave out --json"
        );
        let sandbox = client.get(&self.sandbox).await?;
        let (signals, name) = (ending_signals()?, name_of(&sandbox));
        match sandbox.attach(TAG).await {
            Err(error) if error.code() == Some("not_found") => {
                bail!("no agent runs in {name}; `berth shell {name}` opens a shell there")
            }
            process => join(&sandbox, process?, signals, true).await,
        }
    }
}

pub async fn start(sandbox: &Sandbox, argv: &[String]) -> Result<Process> {
    let mut argv = argv.iter();
    let mut command = Command::new(argv.next().cloned().unwrap_or_default()).args(argv);
    // The guest's own default is right for a terminal that is attached later.
    let is_known = |kind: &String| io::stdout().is_terminal() && kind.ends_with("-256color");
    if let Some(kind) = std::env::var("TERM").ok().filter(is_known) {
        command = command.env("TERM", kind);
    }
    if let Ok(colours) = std::env::var("COLORTERM") {
        command = command.env("COLORTERM", colours);
    }
    let input = Input::Terminal(terminal::size());
    Ok(sandbox
        .spawn_tagged(command.env("LANG", "C.UTF-8"), input, TAG)
        .await?)
}

/// Ends with the agent's status, or with success if the user leaves it running.
pub async fn join(
    sandbox: &Sandbox,
    mut process: Process,
    mut signals: impl Stream<Item = i32> + Unpin,
    redraw: bool,
) -> Result<ExitCode> {
    let name = name_of(sandbox);
    output::note(&format!("attached to {name}; Ctrl-] detaches"));
    let raw_mode = io::stdin().is_terminal().then(RawMode::enter).transpose()?;
    let (keys, sizes) = (process.input(), process.input());
    let ended = tokio::select! {
        status = deliver(&mut process, Output::new(false)) => status.map(Some),
        () = feed_keys(keys) => Ok(None),
        error = follow_size(sizes, redraw) => Err(error),
        _ = signals.next() => Ok(None),
    };
    if io::stdout().is_terminal() {
        output::write_bytes(PLAIN_TERMINAL).ok();
    }
    drop(raw_mode);
    match ended? {
        Some(status) => {
            say_what_next(sandbox);
            Ok(conclude(status, sandbox).into())
        }
        None => {
            output::note(&format!("detached; `berth attach {name}` goes back"));
            Ok(ExitCode::SUCCESS)
        }
    }
}

pub fn say_what_next(sandbox: &Sandbox) {
    let name = name_of(sandbox);
    output::note(&format!(
        "next: `berth diff {name}`, `berth apply {name}`, `berth rm {name}`"
    ));
}

/// Returns when the user detaches. After the end of the input, only the agent or a signal ends us.
async fn feed_keys(input: ProcessInput) {
    let mut chunks = ReaderStream::new(tokio::io::stdin());
    while let Some(Ok(chunk)) = chunks.next().await {
        let is_key_at = |&at: &usize| DETACH_KEYS.iter().any(|key| chunk[at..].starts_with(key));
        let key = (0..chunk.len()).find(is_key_at);
        // If the agent has ended, its status says so.
        input
            .write(chunk.slice(..key.unwrap_or(chunk.len())))
            .await
            .ok();
        if key.is_some() {
            return;
        }
    }
    std::future::pending().await
}

/// Nothing keeps the screen, but a program draws it again when its size changes.
async fn follow_size(input: ProcessInput, redraw: bool) -> anyhow::Error {
    if redraw {
        let size = terminal::size();
        let cols = size.cols.saturating_sub(1).max(1);
        input.resize(TerminalSize { cols, ..size }).await.ok();
        tokio::time::sleep(REDRAW_WAIT).await;
    }
    match feed_size(input).await {
        Ok(()) => std::future::pending().await,
        Err(error) => error,
    }
}
