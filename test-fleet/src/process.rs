//! Children that end with this process, however it ends.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use berth_host_agent::slot::Namespace;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::sync::watch;

/// Long enough for a host to build `base`.
const PATIENCE: Duration = Duration::from_secs(20 * 60);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub enum User {
    Root,
    Nobody,
}

/// A command for [`Process::spawn`].
pub fn command(program: impl AsRef<OsStr>, user: User) -> Command {
    let mut command = Command::new("setpriv");
    if let User::Nobody = user {
        command.args(["--reuid=65534", "--regid=65534", "--clear-groups"]);
    }
    command.arg("--pdeathsig=KILL").arg(program);
    command
}

/// Dropping it kills the process.
pub struct Process {
    pid: Pid,
    exit: watch::Receiver<Option<ExitStatus>>,
}

impl Process {
    /// The kernel ties a child's life to the thread that forked it, so each gets one of its own.
    pub fn spawn(
        mut command: Command,
        namespace: Option<Arc<Namespace>>,
        log: &Path,
    ) -> Result<Self> {
        let log = File::options().create(true).append(true).open(log)?;
        command
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .process_group(0);
        let (report_pid, pid) = std::sync::mpsc::channel();
        let (report_exit, exit) = watch::channel(None);
        std::thread::spawn(move || {
            let spawned = match namespace {
                Some(namespace) => namespace.within(|| command.spawn()),
                None => command.spawn(),
            };
            match spawned {
                Ok(mut child) => {
                    report_pid.send(Ok(child.id())).ok();
                    report_exit.send_replace(child.wait().ok());
                }
                Err(error) => drop(report_pid.send(Err(error))),
            }
        });
        let pid = Pid::from_raw(pid.recv()??.cast_signed());
        Ok(Self { pid, exit })
    }

    pub fn is_running(&self) -> bool {
        self.exit.borrow().is_none()
    }

    pub fn signal(&self, signal: Signal) {
        if self.is_running() {
            kill(self.pid, signal).ok();
        }
    }

    pub async fn ended(&mut self) -> Result<ExitStatus> {
        let status = *self.exit.wait_for(Option::is_some).await?;
        status.context("the process left no status")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(Signal::SIGKILL);
    }
}

/// Runs a command that must succeed, and gives its output.
pub fn run(command: &mut Command, namespace: &Namespace) -> Result<String> {
    let output = namespace.within(|| command.output());
    let output = output.with_context(|| format!("cannot run {command:?}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed: {complaint}");
    Ok(String::from_utf8(output.stdout)?)
}

pub async fn until(what: &str, mut done: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    while !done().await? {
        ensure!(Instant::now() < deadline, "gave up waiting for {what}");
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    Ok(())
}
