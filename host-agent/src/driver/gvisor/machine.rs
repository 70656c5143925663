//! A running gVisor machine. It lives exactly as long as its sentry, which is PID 1 of a namespace
//! that holds all of its other processes.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use async_trait::async_trait;
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use tokio::time::timeout;

use super::bundle::Bundle;
use super::console::Console;
use super::runsc::Runsc;
use crate::cgroup::Cgroup;
use crate::driver::process::Watched;
use crate::driver::{Death, DriverError, IoContext, Machine, Priority, Usage, blocking};
use crate::slot::Slot;

const CHECKPOINT_LIMIT: Duration = Duration::from_secs(600);

pub struct GvisorMachine {
    pub runsc: Runsc,
    pub bundle: Bundle,
    pub cgroup: Cgroup,
    pub slot: Slot,
    pub console: Console,
    pub sentry: Watched,
}

/// The machine's sentry, if it is alive.
pub fn find_sentry(
    bundle: &Bundle,
    cgroup: &Cgroup,
) -> Result<Option<(Pid, Watched)>, DriverError> {
    let Some(pid) = bundle.sentry_pid() else {
        return Ok(None);
    };
    // Opened first, so that the cgroup vouches for this very process and not just for its ID.
    let sentry = Watched::open(pid);
    if !cgroup.processes()?.contains(&pid) {
        return Ok(None);
    }
    Ok(Some((pid, sentry.context("watch the sandbox")?)))
}

/// The quoted path, if this is how `runsc` refuses to save a file that has no name any more.
fn deleted_open_file(complaint: &str) -> Option<&str> {
    let (_, rest) = complaint.split_once("gofer.dentry(")?;
    let (name, _) = rest.split_once(").beforeSave: deleted")?;
    Some(name)
}

#[async_trait]
impl Machine for GvisorMachine {
    fn slot(&self) -> &Slot {
        &self.slot
    }

    fn runtime_version(&self) -> Option<&str> {
        Some(self.runsc.version())
    }

    async fn checkpoint(&self, into: &Path) -> Result<(), DriverError> {
        const ACTION: &str = "checkpoint the sandbox";
        // The sentry writes the checkpoint itself.
        self.cgroup.thaw()?;
        let output = Console::new()?;
        let mut command = tokio::process::Command::from(self.runsc.command(&self.bundle));
        command.args(["checkpoint", "--leave-running", "--compression=none"]);
        command
            .arg("--image-path")
            .arg(into)
            .arg(self.bundle.name());
        command.stdin(Stdio::null()).stdout(Stdio::null());
        command.stderr(output.writer().context(ACTION)?);
        let child = blocking(move || command.kill_on_drop(true).spawn()).await;
        let status = timeout(CHECKPOINT_LIMIT, child.context(ACTION)?.wait()).await;
        if status.context(ACTION)?.context(ACTION)?.success() {
            return self.runsc.note_in(into);
        }
        if let Some(name) = deleted_open_file(&output.first_line()) {
            return Err(DriverError::Obstructed(format!(
                "{name} in a volume was deleted but is still open, and gVisor cannot save that; \
                 close it, or keep only the sandbox's files"
            )));
        }
        Err(DriverError::Runtime {
            action: ACTION,
            message: output.last_words(&self.bundle.crash_log()),
        })
    }

    /// Not SIGSTOP: the sentry uses that signal to start its stubs, and our SIGCONT could undo it.
    async fn freeze(&self) -> Result<(), DriverError> {
        self.cgroup.freeze().await
    }

    async fn thaw(&self) -> Result<(), DriverError> {
        self.cgroup.thaw()
    }

    fn set_priority(&self, priority: Priority) -> Result<(), DriverError> {
        self.cgroup.set_priority(priority)
    }

    /// A process with SIGKILL pending runs no more code, and only the sentry starts new ones, so
    /// there is no need to wait while the kernel frees their memory.
    async fn kill(&self) -> Result<(), DriverError> {
        let signalled = self.sentry.signal(Signal::SIGKILL);
        signalled.context("kill the sandbox")?;
        self.cgroup.start_kill()
    }

    fn usage(&self) -> Result<Usage, DriverError> {
        Ok(Usage {
            cpu_nanos: self.cgroup.cpu_nanos()?,
            memory_bytes: self.cgroup.memory_bytes()?,
            disk_bytes: self.bundle.disk_bytes()?,
        })
    }

    async fn died(&self) -> Death {
        self.sentry.exited().await;
        if self.cgroup.ran_out_of_memory() {
            Death::OutOfMemory
        } else if self.cgroup.ran_out_of_processes() {
            Death::Exited("it started too many processes".into())
        } else {
            Death::Exited(self.console.last_words(&self.bundle.crash_log()))
        }
    }
}
