//! The calls on commands and terminals.
//!
//! A process belongs to its own task (`supervise`), never to a call, so it outlives every reader.

mod family;
mod fanout;
mod reaper;
mod spawn;
mod streams;
mod supervise;
mod table;

use std::sync::Arc;
use std::time::Duration;

use berth_proto::guest::{
    self, Attach, CloseInput, Resize, SendInput, Start, Started, frame::Body,
};
use nix::sys::signal::{Signal, killpg};
use tokio::time::timeout;

pub use self::family::{Family, Mark};
use self::fanout::Subscription;
pub use self::reaper::Reaper;
pub use self::spawn::{Launch, Workdir};
use self::table::Process;
pub use self::table::Table;
use crate::agent::{Agent, Platform};
use crate::call::{Call, Incoming, Outgoing};
use crate::failure::{Context, Failure, Result};

/// How long a kill waits to see the process gone, so that the caller's next command does not.
const KILL_WAIT: Duration = Duration::from_secs(5);

pub async fn start(agent: &Arc<Agent>, user: &str, request: Start, call: &mut Call) -> Result<()> {
    let end_closes_input = request.stdin && request.terminal.is_none();
    let (process, output) = supervise::start(agent, &agent.actor(user)?, request)?;
    let input = Input {
        process: &process,
        end_closes: end_closes_input,
    };
    converse(process.pid(), output, Some(input), call).await
}

pub async fn attach(agent: &Agent, request: Attach, call: &mut Call) -> Result<()> {
    let Ok(process) = agent.processes.running(&request.process) else {
        let (pid, output) = agent.processes.recently_ended(&request.process)?;
        return converse(pid, output.subscribe(), None, call).await;
    };
    let input = Input {
        process: &process,
        end_closes: false,
    };
    converse(process.pid(), process.output.subscribe(), Some(input), call).await
}

/// Where the host's data goes during a Start or an Attach.
struct Input<'a> {
    process: &'a Process,
    end_closes: bool,
}

async fn converse(
    pid: u32,
    output: Subscription,
    input: Option<Input<'_>>,
    call: &mut Call,
) -> Result<()> {
    call.outgoing.send(Body::Started(Started { pid })).await?;
    tokio::select! {
        outcome = forward_output(output, &mut call.outgoing) => outcome,
        failure = forward_input(input, &mut call.incoming) => Err(failure),
    }
}

async fn forward_output(output: Subscription, outgoing: &mut Outgoing) -> Result<()> {
    loop {
        for body in output.next_batch().await? {
            let is_last = matches!(body, Body::Exit(_));
            outgoing.queue(body).await?;
            if is_last {
                return Ok(());
            }
        }
        outgoing.flush().await?;
    }
}

/// Ends only when the host hangs up. As with a shell's pipe, input that the process no longer takes
/// is dropped, and its output still flows.
async fn forward_input(input: Option<Input<'_>>, incoming: &mut Incoming) -> Failure {
    if let Some(input) = input {
        loop {
            match incoming.data().await {
                Ok(Some(bytes)) => drop(input.process.write(&bytes).await),
                Ok(None) if input.end_closes => break input.process.close_input().await,
                Ok(None) | Err(_) => break,
            }
        }
    }
    incoming.closed().await
}

pub async fn list(agent: &Agent, call: &mut Call) -> Result<()> {
    for process in agent.processes.all_running() {
        let description = guest::Process {
            pid: process.pid(),
            tag: process.tag.clone(),
            command: Some(process.command.clone()),
        };
        call.outgoing.queue(Body::Process(description)).await?;
    }
    Ok(())
}

pub async fn send_input(agent: &Agent, request: SendInput, call: &mut Call) -> Result<()> {
    let process = agent.processes.running(&request.process)?;
    while let Some(bytes) = call.incoming.data().await? {
        process.write(&bytes).await?;
    }
    Ok(())
}

pub async fn close_input(agent: &Agent, request: CloseInput) -> Result<()> {
    let process = agent.processes.running(&request.process)?;
    if process.terminal.is_some() {
        return Err(Failure::invalid(
            "a terminal's input cannot be closed; send Ctrl-D (0x04)",
        ));
    }
    process.close_input().await;
    Ok(())
}

pub fn resize(agent: &Agent, request: Resize) -> Result<()> {
    let process = agent.processes.running(&request.process)?;
    let Some(terminal) = &process.terminal else {
        return Err(Failure::invalid(format!(
            "process {} has no terminal",
            process.pid()
        )));
    };
    terminal.resize(request.size.unwrap_or_default())?;
    if agent.platform == Platform::Gvisor {
        // Its terminals note the size but tell nobody.
        process.family.signal_session(Signal::SIGWINCH);
    }
    Ok(())
}

pub async fn signal(agent: &Agent, request: guest::Signal) -> Result<()> {
    let signal = Signal::try_from(request.signal)
        .map_err(|_| Failure::invalid(format!("{} is not a signal", request.signal)))?;
    let process = agent.processes.running(&request.process)?;
    if signal != Signal::SIGKILL {
        return killpg(process.family.leader, signal).context("signal the process");
    }
    process.family.kill();
    let _ = timeout(KILL_WAIT, process.ended()).await;
    Ok(())
}
