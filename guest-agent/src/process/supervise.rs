//! One command from its start to its exit: its output, its time limit and the cause of its end.

use std::collections::HashMap;
use std::future::pending;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::pin::pin;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use berth_proto::guest::{Command, Exit, Output, OutputStream, Start};
use tokio::time::{sleep, timeout};

use super::family::Mark;
use super::fanout::{Fanout, Subscription};
use super::spawn::{Launch, Workdir};
use super::streams::{Outlet, Source, Streams};
use super::table::Process;
use crate::agent::{Actor, Agent, Platform};
use crate::failure::{Context, Result};
use crate::usage::out_of_memory_kills;

/// How long `exit` waits for children that still hold the output, such as the `tee` of `> >(tee)`.
const STRAGGLER_WAIT: Duration = Duration::from_millis(100);
/// The most that a pipe can hold, and so all that an ended process can have left unread.
const MAX_LEFTOVER_BYTES: usize = 1 << 20;

/// The subscription is made before any output is read, so the caller misses none.
pub fn start(
    agent: &Arc<Agent>,
    actor: &Actor,
    request: Start,
) -> Result<(Arc<Process>, Subscription)> {
    agent.processes.check_room(&request.tag)?;
    let command = request.command.unwrap_or_default();
    let streams = match request.terminal {
        Some(_) => Streams::terminal(&actor.account).context("open a terminal")?,
        None => Streams::pipes(&actor.account, request.stdin).context("make pipes")?,
    };
    let terminal = streams.terminal;
    if let (Some(terminal), Some(size)) = (&terminal, request.terminal) {
        terminal.resize(size)?;
    }
    let earlier_oom_kills = match agent.platform {
        Platform::Firecracker => out_of_memory_kills(),
        Platform::Gvisor => None,
    };
    let words = [&command.program].into_iter().chain(&command.args);
    let launch = Launch {
        argv: &words.map(|word| word.clone().into()).collect::<Vec<_>>(),
        env: &environment(agent, actor, &command, terminal.is_some()),
        workdir: Workdir::Path(&workdir(actor, &command.cwd)?),
        account: &actor.account,
        claim: &actor.claim,
        stdio: streams.child.each_ref().map(AsFd::as_fd),
        takes_terminal: terminal.is_some(),
        mark: Mark::fresh(),
    };
    let family = launch.spawn()?;
    let status = agent.reaper.expect(family.leader);
    let sources = Sources::watch(streams.outputs).inspect_err(|_| family.kill())?;

    let [device, ..] = streams.child;
    let process = Arc::new(Process {
        family,
        tag: request.tag,
        command,
        terminal,
        input: streams.input.into(),
        output: Arc::default(),
        has_ended: Default::default(),
    });
    agent.processes.insert(process.clone());
    let supervisor = Supervisor {
        agent: agent.clone(),
        process: process.clone(),
        sources,
        terminal_device: request.terminal.map(|_| device),
        time_limit: (request.timeout_ms > 0).then(|| Duration::from_millis(request.timeout_ms)),
        earlier_oom_kills,
    };
    let subscription = process.output.subscribe();
    tokio::spawn(supervisor.run(status));
    Ok((process, subscription))
}

fn environment(
    agent: &Agent,
    actor: &Actor,
    command: &Command,
    has_terminal: bool,
) -> HashMap<Vec<u8>, Vec<u8>> {
    let mut env = agent.environment(actor);
    if has_terminal {
        env.entry("TERM".into())
            .or_insert_with(|| "xterm-256color".into());
    }
    let layers = env.into_iter().chain(command.env.clone());
    layers
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

fn workdir(actor: &Actor, cwd: &str) -> Result<PathBuf> {
    let path = actor.paths.resolve(cwd)?;
    // System accounts have no home, and a user may delete the default; commands must still run.
    if cwd.is_empty() && !path.is_dir() {
        return Ok("/".into());
    }
    Ok(path)
}

struct Supervisor {
    agent: Arc<Agent>,
    process: Arc<Process>,
    sources: Sources,
    /// Held while the process runs, so that a moment in which it has closed its terminal does not
    /// read as the end of its output.
    terminal_device: Option<OwnedFd>,
    time_limit: Option<Duration>,
    earlier_oom_kills: Option<u64>,
}

impl Supervisor {
    async fn run(mut self, status: impl Future<Output = ExitStatus>) {
        let output = self.process.output.clone();
        let exit = self.until_exit(status).await;
        self.agent.processes.retire(&self.process);
        drop((self.process, self.terminal_device));

        let _ = timeout(STRAGGLER_WAIT, self.sources.forward(&output)).await;
        self.sources.forward_leftovers(&output);
        output.finish(exit);
        // Children that live on would die of SIGPIPE if their output were closed.
        while self.sources.next().await.is_some() {
            tokio::task::yield_now().await;
        }
    }

    async fn until_exit(&mut self, status: impl Future<Output = ExitStatus>) -> Exit {
        let mut status = pin!(status);
        let mut expiry = pin!(sleep_or_never(self.time_limit));
        let mut timed_out = false;
        let status = loop {
            tokio::select! {
                biased;
                status = &mut status => break status,
                () = &mut expiry, if !timed_out => {
                    timed_out = true;
                    self.process.family.kill();
                }
                () = self.sources.forward(&self.process.output), if self.sources.any_open() => {}
            }
        };
        // A shell reports the kill of its child as 128 plus the signal.
        let was_killed =
            status.signal() == Some(libc::SIGKILL) || status.code() == Some(128 + libc::SIGKILL);
        let memory_ran_out = |earlier| out_of_memory_kills() > Some(earlier);
        Exit {
            code: status.code().unwrap_or(-1),
            signal: status.signal().unwrap_or(0),
            timed_out,
            out_of_memory: was_killed
                && !timed_out
                && self.earlier_oom_kills.is_some_and(memory_ran_out),
        }
    }
}

async fn sleep_or_never(duration: Option<Duration>) {
    match duration {
        Some(duration) => sleep(duration).await,
        None => pending().await,
    }
}

/// The outputs of a process that are still open.
struct Sources([Option<Source>; 2]);

impl Sources {
    fn watch(outputs: [Option<(OutputStream, OwnedFd)>; 2]) -> Result<Self> {
        let watch = |(stream, fd)| Outlet::new(fd).map(|outlet| (stream, outlet));
        let [first, second] =
            outputs.map(|output| output.map(watch).transpose().context("watch the output"));
        Ok(Self([first?, second?]))
    }

    fn any_open(&self) -> bool {
        self.0.iter().any(Option::is_some)
    }

    /// Ends when all are closed. It may be cancelled without losing bytes.
    async fn forward(&mut self, output: &Fanout) {
        while self.any_open() {
            output.room().await;
            if let Some(piece) = self.next().await {
                output.publish(&piece);
                // A process that never pauses must not keep its readers or other calls waiting.
                tokio::task::yield_now().await;
            }
        }
    }

    /// Takes what is waiting without regard to slow readers, since there is a bound to it.
    fn forward_leftovers(&self, output: &Fanout) {
        for (stream, endpoint) in self.0.iter().flatten() {
            let (stream, mut taken) = ((*stream).into(), 0);
            while taken < MAX_LEFTOVER_BYTES
                && let Ok(data) = endpoint.read_now()
                && !data.is_empty()
            {
                taken += data.len();
                output.publish(&Output { stream, data });
            }
        }
    }

    async fn next(&mut self) -> Option<Output> {
        while self.any_open() {
            let (index, piece) = tokio::select! {
                piece = read(&self.0[0]) => (0, piece),
                piece = read(&self.0[1]) => (1, piece),
            };
            if piece.is_some() {
                return piece;
            }
            self.0[index] = None;
        }
        None
    }
}

async fn read(source: &Option<Source>) -> Option<Output> {
    let Some((stream, endpoint)) = source else {
        return pending().await;
    };
    let (stream, data) = ((*stream).into(), endpoint.read().await?);
    Some(Output { stream, data })
}
