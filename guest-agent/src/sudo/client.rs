//! The `sudo` that commands run: it has no rights of its own, and stands in for the real process.

use std::env;
use std::ffi::OsString;
use std::io::{self, IoSlice, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};

use berth_proto::wire::{self, Reader};
use nix::fcntl::{OFlag, open};
use nix::sys::signal::{SigSet, Signal, raise};
use nix::sys::socket::{ControlMessage, MsgFlags, UnixCredentials, sendmsg};
use nix::sys::stat;
use nix::unistd::getuid;
use tokio::net::UnixStream;
use tokio::net::unix::OwnedWriteHalf;

use super::arguments::{Arguments, Mode, USAGE};
use super::{Order, Outcome, Relay};
use crate::accounts::Accounts;
use crate::failure::{Context, Failure, Result};
use crate::init::SUDO_SOCKET;
use crate::signals::Signals;
use crate::sys;

const RELAYED: [Signal; 9] = [
    Signal::SIGALRM,
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGTSTP,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGWINCH,
];

pub fn run(args: Vec<OsString>) -> ExitCode {
    match sudo(args) {
        Ok(status) => imitate(status),
        Err(failure) => {
            let _ = writeln!(io::stderr(), "sudo: {failure}");
            ExitCode::FAILURE
        }
    }
}

fn sudo(args: Vec<OsString>) -> Result<ExitStatus> {
    let arguments = Arguments::parse(args.into_iter().map(OsString::into_vec).collect())?;
    let notice = match arguments.mode {
        Mode::Help => Some(USAGE),
        Mode::Version => Some(concat!("Berth sudo ", env!("CARGO_PKG_VERSION"))),
        _ => None,
    };
    if let Some(notice) = notice {
        writeln!(io::stdout(), "{notice}").context("write")?;
        return Ok(ExitStatus::default());
    }
    let accounts = Accounts::load();
    let caller = accounts.find(&getuid().to_string())?;
    let target = accounts.find(&arguments.target(&caller))?;
    let env = env::vars_os().map(|(name, value)| (name.into_vec(), value.into_vec()));
    let order = arguments.order(&caller, &target, &env.collect::<Vec<_>>());
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .build();
    runtime.context("start")?.block_on(place(&order))
}

async fn place(order: &Order) -> Result<ExitStatus> {
    let signals = catch_signals().context("catch signals")?;
    let (reader, mut writer) = connect()
        .await
        .context("reach the sandbox's agent")?
        .into_split();
    // If the agent has refused and closed already, its reason is still there to read.
    match wire::write(&mut writer, order).await {
        Ok(()) | Err(wire::WireError::Io(_)) => {}
        Err(error) => return Err(error.into()),
    }
    let mut reader = Reader::new(reader);
    let outcome = tokio::select! {
        outcome = reader.read::<Outcome>() => outcome.ok().flatten(),
        Err(failure) = relay_signals(signals, &mut writer) => return Err(failure),
    };
    match outcome.ok_or_else(|| Failure::denied("the sandbox's agent gave no answer"))? {
        Outcome {
            refusal: Some(reason),
            ..
        } => Err(Failure::denied(reason)),
        Outcome { status, .. } => Ok(ExitStatus::from_raw(status)),
    }
}

/// A signal that the caller ignores, as under `nohup`, stays ignored.
fn catch_signals() -> io::Result<Signals> {
    let caught: SigSet = RELAYED
        .into_iter()
        .filter(|signal| !sys::is_ignored(*signal))
        .collect();
    Signals::catch(&caught)
}

async fn connect() -> io::Result<UnixStream> {
    let here = |path| {
        open(
            path,
            OFlag::O_PATH | OFlag::O_DIRECTORY,
            stat::Mode::empty(),
        )
    };
    let directory: OwnedFd = here(".").or_else(|_| here("/"))?;
    let socket = std::os::unix::net::UnixStream::connect(SUDO_SOCKET)?;
    let attached = [
        ControlMessage::ScmRights(&[0, 1, 2, directory.as_raw_fd()]),
        ControlMessage::ScmCredentials(&UnixCredentials::new()),
    ];
    let byte = [IoSlice::new(&[0])];
    sendmsg::<()>(
        socket.as_raw_fd(),
        &byte,
        &attached,
        MsgFlags::empty(),
        None,
    )?;
    socket.set_nonblocking(true)?;
    UnixStream::from_std(socket)
}

async fn relay_signals(mut signals: Signals, agent: &mut OwnedWriteHalf) -> Result<()> {
    // A relay fails only once the command has ended, and then its outcome is on the way.
    let mut relay = async |signal| drop(wire::write(agent, &Relay { signal }).await);
    loop {
        match signals.next().await.context("wait for signals")? {
            // The command's group has no terminal, and such a group ignores SIGTSTP.
            libc::SIGTSTP => {
                relay(libc::SIGSTOP).await;
                raise(Signal::SIGSTOP).context("stop")?;
                relay(libc::SIGCONT).await;
            }
            signal => relay(signal).await,
        }
    }
}

/// Ends as the command did: a shell stops a loop only for a child that died of SIGINT.
fn imitate(status: ExitStatus) -> ExitCode {
    if let Some(signal) = status
        .signal()
        .and_then(|signal| Signal::try_from(signal).ok())
    {
        sys::reset_signal_actions();
        let _ = SigSet::from(signal).thread_unblock();
        let _ = raise(signal);
    }
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    code.and_then(|code| u8::try_from(code).ok())
        .map_or(ExitCode::FAILURE, ExitCode::from)
}
