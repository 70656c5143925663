//! Starting and steering commands, and making sure that an abandoned one does not run on.

use std::collections::HashMap;
use std::time::Duration;

use berth_model::limits::{self, check_range, check_text};
use berth_proto::guest::frame::Body;
use berth_proto::guest::request::Call;
use berth_proto::guest::{self, OutputStream, Selector, Start, TerminalSize, selector};
use bytes::Bytes;
use tokio::time::{Instant, timeout_at};

use super::files::check_path;
use super::{ApiError, ErrorCode, Result, views};
use crate::guest::{Answers, Guest, GuestError, Input};

/// Linux starts no program that has a longer one.
const MAX_ARGUMENT_BYTES: usize = (128 << 10) - 1;
/// How long after its time limit a command's status may come. The guest keeps that limit, and
/// could keep the caller waiting for ever.
pub(crate) const STATUS_GRACE: Duration = Duration::from_secs(30);
const SIGKILL: i32 = 9;
const SIGNALS: std::ops::RangeInclusive<i32> = 1..=64;

pub(crate) fn command(
    argv: Vec<String>,
    env: impl IntoIterator<Item = (String, String)>,
    cwd: String,
) -> Result<guest::Command> {
    for argument in &argv {
        check_text("an argument", argument, MAX_ARGUMENT_BYTES)?;
    }
    let env = env.into_iter().collect();
    limits::check_variables(&env)?;
    let mut argv = argv.into_iter();
    let program = argv.next().filter(|program| !program.is_empty());
    Ok(guest::Command {
        program: program.ok_or_else(|| ApiError::invalid("argv must begin with a program"))?,
        args: argv.collect(),
        env: HashMap::from_iter(env),
        cwd: check_path(cwd)?,
    })
}

pub(crate) fn timeout_ms(timeout: Duration) -> Result<u64> {
    let milliseconds = limits::check_timeout(timeout)?.as_millis();
    Ok(milliseconds.try_into().unwrap_or(u64::MAX))
}

pub(crate) fn terminal_size(cols: u32, rows: u32) -> Result<TerminalSize> {
    let sizes = 1..=u32::from(u16::MAX);
    Ok(TerminalSize {
        cols: check_range("the terminal's width", cols, sizes.clone())?,
        rows: check_range("the terminal's height", rows, sizes)?,
    })
}

pub(crate) async fn processes(guest: &Guest) -> Result<Vec<views::Process>> {
    Ok(guest
        .processes()
        .await?
        .into_iter()
        .map(Into::into)
        .collect())
}

pub(crate) async fn signal(guest: &Guest, pid: u32, signal: i32) -> Result<()> {
    if !SIGNALS.contains(&signal) {
        let message = format!(
            "the signal is {signal}; it must be from 1 to {}",
            SIGNALS.end()
        );
        return Err(ApiError::invalid(message));
    }
    let process = selector(pid);
    Ok(guest
        .done(Call::Signal(guest::Signal { process, signal }))
        .await?)
}

pub(crate) async fn resize(guest: &Guest, pid: u32, size: TerminalSize) -> Result<()> {
    let (process, size) = (selector(pid), Some(size));
    Ok(guest
        .done(Call::Resize(guest::Resize { process, size }))
        .await?)
}

fn selector(pid: u32) -> Option<Selector> {
    let by = Some(selector::By::Pid(pid));
    Some(Selector { by })
}

pub(crate) enum Event {
    Stdout(Bytes),
    Stderr(Bytes),
    Exit(views::ExitStatus),
}

/// A command that has started. Dropping it before its exit kills it.
pub(crate) struct Running {
    pub pid: u32,
    answers: Answers,
    deadline: Option<Instant>,
    kill_through: Option<Guest>,
}

impl Running {
    pub async fn start(guest: Guest, start: Start) -> Result<(Self, Input)> {
        let limit = Duration::from_millis(start.timeout_ms);
        Self::open(guest, Call::Start(start), limit).await
    }

    /// Joins the command that has this tag. Dropping the result leaves it running.
    pub async fn attach(guest: Guest, tag: String) -> Result<(Self, Input)> {
        let by = Some(selector::By::Tag(tag));
        let process = Some(Selector { by });
        let call = Call::Attach(guest::Attach { process });
        Self::open(guest, call, Duration::ZERO).await
    }

    async fn open(guest: Guest, call: Call, limit: Duration) -> Result<(Self, Input)> {
        // A task of its own, so that a caller who hangs up before the process ID has come still
        // leaves a `Running` to be dropped.
        let starting = tokio::spawn(berth_telemetry::carry(async move {
            let is_ours = matches!(call, Call::Start(_));
            let (input, mut answers) = guest.open(call).await?;
            let Body::Started(started) = answers.first().await? else {
                return Err(GuestError::Unexpected);
            };
            let running = Self {
                pid: started.pid,
                answers,
                deadline: (!limit.is_zero()).then(|| Instant::now() + limit),
                kill_through: is_ours.then_some(guest),
            };
            Ok((running, input))
        }));
        Ok(starting.await.map_err(berth_scheduler::Error::internal)??)
    }

    /// Lets the command outlive this call.
    pub fn keep_running(&mut self) {
        self.kill_through = None;
    }

    /// May be cancelled without losing an event. Nothing follows `Exit`.
    pub async fn next(&mut self) -> Result<Event> {
        let answer = match self.deadline {
            // Counted from now if the caller has read slowly, which is not the guest's fault.
            Some(deadline) => {
                let give_up = deadline.max(Instant::now()) + STATUS_GRACE;
                timeout_at(give_up, self.answers.next())
                    .await
                    .map_err(|_| overdue())?
            }
            None => self.answers.next().await,
        };
        match answer? {
            Some(Body::Output(output)) if output.stream() == OutputStream::Stderr => {
                Ok(Event::Stderr(output.data))
            }
            Some(Body::Output(output)) => Ok(Event::Stdout(output.data)),
            Some(Body::Exit(exit)) => {
                // What it left in the background is meant to stay.
                self.keep_running();
                Ok(Event::Exit(exit.into()))
            }
            _ => Err(GuestError::Unexpected.into()),
        }
    }
}

pub(crate) fn overdue() -> ApiError {
    let message = "the sandbox did not end the command at its time limit";
    ApiError::new(ErrorCode::GuestFailed, message)
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(guest) = self.kill_through.take()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let pid = self.pid;
            // It fails if the command or its sandbox has gone, which is as good.
            runtime.spawn(async move { signal(&guest, pid, SIGKILL).await });
        }
    }
}
