//! The one interface through which the host agent runs sandboxes.
//!
//! A driver owns all that a machine needs on the host: its processes, cgroup, network slot and
//! disks. Machines outlive the host agent, so dropping one leaves it running.

pub mod firecracker;
pub mod gvisor;
pub mod process;
mod select;

use std::fmt;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use berth_model::{Isolation, Resources};
use serde::{Deserialize, Serialize};

pub use self::select::{remove_machines, select};

/// What every driver needs to know about the installation that it serves.
#[derive(Clone, Debug)]
pub struct DriverContext {
    /// Eight characters of `[a-z0-9]`, in the name of every namespace, cgroup and socket.
    pub installation: String,
    /// The driver's own folder, on disk.
    pub state_dir: PathBuf,
    /// A short path for sockets, whose names end at 108 bytes.
    pub run_dir: PathBuf,
    /// Shared between the installations of this machine.
    pub cache_dir: PathBuf,
    /// The static guest agent, as an executable file that never changes.
    pub guest_agent: PathBuf,
}

/// Names a machine on this host. A pooled machine has one before it is anybody's sandbox.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MachineId(String);

impl MachineId {
    pub fn random() -> Self {
        Self(hex::encode(rand::random::<[u8; 6]>()))
    }

    /// The test VM's. It is fixed, so that one left by a crash is found again.
    pub fn probe() -> Self {
        Self("0".repeat(12))
    }

    pub fn parse(text: &str) -> Option<Self> {
        let valid = text.len() == 12 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        valid.then(|| Self(text.to_owned()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The name of the machine's namespace and cgroup, which the whole host shares.
    pub fn host_name(&self, installation: &str) -> String {
        format!("berth-{installation}-{self}")
    }
}

impl fmt::Display for MachineId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MachineSpec {
    pub id: MachineId,
    /// An EROFS image, shared and never written.
    pub root_image: PathBuf,
    pub resources: Resources,
    /// Only gVisor takes any. A checkpoint restores only with the same volumes, in the same order.
    #[serde(skip)]
    pub binds: Vec<Bind>,
}

/// A volume that a machine has from its start.
#[derive(Clone, Debug)]
pub struct Bind {
    /// A mount that is attached to no path yet. It serves one start.
    pub root: Arc<OwnedFd>,
    pub read_only: bool,
}

/// How a machine competes for the host's CPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    /// Nobody is waiting for it, as when a pool refills.
    Background,
    Normal,
}

/// Measured on the host, so the guest cannot falsify it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub cpu_nanos: u64,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Death {
    OutOfMemory,
    /// With the runtime's last words, if it had any.
    Exited(String),
}

#[derive(Debug, thiserror::Error)]
pub enum DriverError {
    /// This host cannot run the driver. The text says how to fix that.
    #[error("{0}")]
    Unusable(String),
    /// The runtime refused or failed, in its own words.
    #[error("{action}: {message}")]
    Runtime {
        action: &'static str,
        message: String,
    },
    /// What the guest has done stands in the way, and trying again will not change that.
    #[error("{0}")]
    Obstructed(String),
    #[error("{action}: {source}")]
    Io { action: String, source: io::Error },
}

/// Says what was being done when a system call failed.
pub trait IoContext<T> {
    fn context(self, action: impl Into<String>) -> Result<T, DriverError>;
}

impl<T, E: Into<io::Error>> IoContext<T> for Result<T, E> {
    fn context(self, action: impl Into<String>) -> Result<T, DriverError> {
        self.map_err(|source| DriverError::Io {
            action: action.into(),
            source: source.into(),
        })
    }
}

/// Makes a removal repeatable.
pub(crate) fn ignore_missing(removal: io::Result<()>) -> io::Result<()> {
    match removal {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

/// Runs slow system calls off the runtime's threads.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

#[async_trait]
pub trait Driver: Send + Sync {
    fn isolation(&self) -> Isolation;

    /// A checkpoint restores only under the version that wrote it.
    fn runtime_version(&self) -> &str;

    /// Whether this host still has the runtime that wrote a checkpoint.
    fn can_restore(&self, runtime_version: &str) -> bool {
        runtime_version == self.runtime_version()
    }

    /// Makes one more of what a start needs, unless there is enough for `starts`. Gives whether it
    /// made anything.
    async fn prepare_ahead(&self, _starts: usize) -> Result<bool, DriverError> {
        Ok(false)
    }

    /// The ID for a machine that is about to be started, or else removed. It may be that of a
    /// spare, of which some parts exist already.
    fn next_id(&self, _priority: Priority) -> MachineId {
        MachineId::random()
    }

    /// Removes what was made ahead and would outlive this process.
    async fn remove_spares(&self) {}

    /// Starts a machine with an empty writable disk. Its agent may not be listening yet.
    /// A failed start leaves nothing behind.
    async fn boot(
        &self,
        spec: &MachineSpec,
        priority: Priority,
    ) -> Result<Arc<dyn Machine>, DriverError>;

    /// Starts a machine from a folder that [`Machine::checkpoint`] filled for the same image and
    /// resources. The folder is only read, serves any number of machines, and may be deleted, but
    /// not changed, once this returns.
    async fn restore(
        &self,
        spec: &MachineSpec,
        checkpoint: &Path,
        priority: Priority,
    ) -> Result<Arc<dyn Machine>, DriverError>;

    /// Takes over a machine that an earlier host agent started, frozen or not, if it still lives.
    async fn adopt(&self, spec: &MachineSpec) -> Result<Option<Arc<dyn Machine>>, DriverError>;

    /// Kills the machine and removes all of it, however little of it was made. Repeatable.
    async fn remove(&self, id: &MachineId) -> Result<(), DriverError>;
}

#[async_trait]
pub trait Machine: Send + Sync {
    /// The namespace on the host's side of the guest's only link.
    fn slot(&self) -> &crate::slot::Slot;

    /// The version that writes this machine's checkpoints. `None` means the driver's own.
    fn runtime_version(&self) -> Option<&str> {
        None
    }

    /// Writes memory and writable disk into an empty folder, as plain files. The machine runs on
    /// afterwards, whether or not this succeeds. A file `NAME.base` is an earlier version of `NAME`,
    /// of which only the differences are then stored.
    async fn checkpoint(&self, into: &Path) -> Result<(), DriverError>;

    /// Stops the machine from using any CPU. Repeatable.
    async fn freeze(&self) -> Result<(), DriverError>;

    /// Repeatable, and quick: it is on the path of every create.
    async fn thaw(&self) -> Result<(), DriverError>;

    fn set_priority(&self, priority: Priority) -> Result<(), DriverError>;

    /// Returns once nothing in the guest can run, frozen or not. [`Driver::remove`] clears up.
    async fn kill(&self) -> Result<(), DriverError>;

    fn usage(&self) -> Result<Usage, DriverError>;

    /// Waits for the machine to die. Safe to cancel and to call again.
    async fn died(&self) -> Death;
}
