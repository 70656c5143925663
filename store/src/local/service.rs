//! One server process: its lock, its log, and its start and end.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep, timeout};

use super::LocalError;
use super::confine::{Confinement, make_dir};

/// How long a server may take to end, ours or the one that a killed parent left.
const STOP_WAIT: Duration = Duration::from_secs(30);
/// Long enough for Postgres to replay its log after a crash.
const START_WAIT: Duration = Duration::from_secs(300);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// A server's folder, held so that no second server uses it.
pub struct Home {
    name: &'static str,
    lock: File,
    log: PathBuf,
}

impl Home {
    /// Returns once every process of an earlier server has gone.
    pub async fn claim(name: &'static str, dir: &Path) -> Result<Self, LocalError> {
        make_dir(dir, 0o700).map_err(LocalError::io("create", dir))?;
        let lock = File::create(dir.join("lock")).map_err(LocalError::io("write in", dir))?;
        let deadline = Instant::now() + STOP_WAIT;
        loop {
            match lock.try_lock() {
                Ok(()) => break,
                Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                    sleep(POLL_INTERVAL).await;
                }
                Err(TryLockError::WouldBlock) => {
                    let dir = dir.to_owned();
                    return Err(LocalError::InUse { name, dir });
                }
                Err(TryLockError::Error(error)) => return Err(LocalError::io("lock", dir)(error)),
            }
        }
        let log = dir.join("log");
        if log.exists() {
            fs::rename(&log, dir.join("log.previous")).map_err(LocalError::io("rename", &log))?;
        }
        Ok(Self { name, lock, log })
    }

    pub async fn spawn(
        &self,
        mut command: Command,
        confinement: Confinement,
        stop_signal: Signal,
    ) -> Result<Service, LocalError> {
        let program = PathBuf::from(command.get_program());
        confinement.apply(&mut command, stop_signal);
        let spawned = self.spawn_on_own_thread(command).await;
        let (pid, exit) = spawned.map_err(LocalError::io("start", &program))?;
        Ok(Service {
            name: self.name,
            log: self.log.clone(),
            pid,
            exit,
            stop_signal,
        })
    }

    /// The kernel ties a child's life to the thread that forked it, and a runtime's threads come
    /// and go.
    async fn spawn_on_own_thread(&self, mut command: Command) -> io::Result<(Pid, Exit)> {
        let log = File::options().create(true).append(true).open(&self.log)?;
        command
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .current_dir("/")
            // Ctrl-C must not reach it before those who use it have stopped.
            .process_group(0)
            // Every process of the server inherits this, so the lock lasts until the last has gone.
            .stdin(self.lock.try_clone()?)
            .stdout(log.try_clone()?)
            .stderr(log);
        let (report_pid, pid) = oneshot::channel();
        let (report_exit, exit) = watch::channel(None);
        std::thread::Builder::new().spawn(move || match command.spawn() {
            Ok(mut child) => {
                drop(command);
                if report_pid.send(Ok(child.id())).is_err() {
                    child.kill().ok();
                }
                report_exit.send_replace(child.wait().ok());
            }
            Err(error) => drop(report_pid.send(Err(error))),
        })?;
        let pid = pid.await.map_err(io::Error::other)??;
        Ok((Pid::from_raw(pid.cast_signed()), exit))
    }
}

type Exit = watch::Receiver<Option<ExitStatus>>;

/// A running process. Dropping it asks the process to stop.
pub struct Service {
    name: &'static str,
    log: PathBuf,
    pid: Pid,
    exit: Exit,
    stop_signal: Signal,
}

impl Service {
    pub async fn wait_until<Answer>(&self, answers: impl Fn() -> Answer) -> Result<(), LocalError>
    where
        Answer: Future<Output = bool>,
    {
        let ready = async {
            while !answers().await {
                sleep(POLL_INTERVAL).await;
            }
        };
        tokio::select! {
            outcome = timeout(START_WAIT, ready) => {
                outcome.map_err(|_| self.failure(format!("did not answer within {START_WAIT:?}")))
            }
            error = self.died() => Err(error),
        }
    }

    /// For a program that does one job and exits.
    pub async fn succeeded(self) -> Result<(), LocalError> {
        match self.ended().await {
            Some(status) if status.success() => Ok(()),
            _ => Err(self.died().await),
        }
    }

    pub async fn died(&self) -> LocalError {
        self.failure(match self.ended().await {
            Some(status) => format!("stopped ({status})"),
            None => "stopped".to_owned(),
        })
    }

    pub async fn stop(self) {
        self.signal(self.stop_signal);
        if timeout(STOP_WAIT, self.ended()).await.is_err() {
            tracing::warn!("{} ignored the request to stop; killing it", self.name);
            self.signal(Signal::SIGKILL);
        }
    }

    async fn ended(&self) -> Option<ExitStatus> {
        let mut exit = self.exit.clone();
        *exit.wait_for(Option::is_some).await.ok()?
    }

    fn signal(&self, signal: Signal) {
        if self.exit.borrow().is_none() {
            // It can only fail if the process has just ended, which is what we want.
            kill(self.pid, signal).ok();
        }
    }

    fn failure(&self, what: String) -> LocalError {
        let log = fs::read(&self.log).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let names_cause = |line: &&str| ["FATAL", "error"].iter().any(|word| line.contains(word));
        let last_words = log.lines().rfind(names_cause).or(log.lines().next_back());
        LocalError::Failed {
            name: self.name,
            what,
            last_words: last_words.unwrap_or("it gave no reason").to_owned(),
            log: self.log.clone(),
        }
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.signal(self.stop_signal);
    }
}
