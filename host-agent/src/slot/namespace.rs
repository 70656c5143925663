//! Making, naming and visiting network namespaces. No thread stays in one after a call returns.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::path::Path;

use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, setns, unshare};

use crate::driver::ignore_missing;

/// Where `ip netns` looks for names.
pub const NAMES_DIR: &str = "/run/netns";
const CURRENT: &str = "/proc/thread-self/ns/net";

#[derive(Debug)]
pub struct Namespace(File);

impl Namespace {
    pub fn new() -> io::Result<Self> {
        let _home = Home::remember()?;
        unshare(CloneFlags::CLONE_NEWNET)?;
        Self::open(Path::new(CURRENT))
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        File::open(path).map(Self)
    }

    /// Sockets, devices and child processes that `work` makes belong to this namespace.
    pub fn within<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let _home = Home::remember()?;
        setns(&self.0, CloneFlags::CLONE_NEWNET)?;
        work()
    }

    /// Mounts the namespace on a new file in [`NAMES_DIR`], so that it outlives this process.
    pub fn publish(&self, path: &Path) -> io::Result<()> {
        share_names_dir()?;
        File::create_new(path)?;
        let source = format!("/proc/self/fd/{}", self.as_raw_fd());
        bind(Path::new(&source), path, MsFlags::empty()).inspect_err(|_| {
            let _ = fs::remove_file(path);
        })
    }
}

/// Undoes [`Namespace::publish`], however far that got.
pub fn withdraw(path: &Path) -> io::Result<()> {
    match umount2(path, MntFlags::MNT_DETACH) {
        Ok(()) | Err(Errno::EINVAL | Errno::ENOENT) => ignore_missing(fs::remove_file(path)),
        Err(error) => Err(error.into()),
    }
}

impl AsRawFd for Namespace {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl From<Namespace> for OwnedFd {
    fn from(namespace: Namespace) -> Self {
        namespace.0.into()
    }
}

/// Takes the thread back to the namespace that it was in.
struct Home(File);

impl Home {
    fn remember() -> io::Result<Self> {
        File::open(CURRENT).map(Self)
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        if let Err(error) = setns(&self.0, CloneFlags::CLONE_NEWNET) {
            // Going on would put other tenants' sockets into this guest's network.
            tracing::error!(%error, "cannot leave a sandbox's network namespace");
            std::process::abort();
        }
    }
}

/// Makes the folder a shared mount point, under the lock that `ip netns add` takes to do the same.
/// If `ip` did it later, it would cover our mounts, which could then never be removed.
fn share_names_dir() -> io::Result<()> {
    let folder = Path::new(NAMES_DIR);
    let share = || {
        let flags = MsFlags::MS_SHARED | MsFlags::MS_REC;
        mount(None::<&str>, folder, None::<&str>, flags, None::<&str>)
    };
    if share().is_ok() {
        return Ok(());
    }
    fs::create_dir_all(folder)?;
    let lock = File::open(folder)?;
    lock.lock()?;
    if share() == Err(Errno::EINVAL) {
        bind(folder, folder, MsFlags::MS_REC)?;
    }
    Ok(share()?)
}

fn bind(source: &Path, target: &Path, flags: MsFlags) -> io::Result<()> {
    let flags = flags | MsFlags::MS_BIND;
    Ok(mount(
        Some(source),
        target,
        None::<&str>,
        flags,
        None::<&str>,
    )?)
}
