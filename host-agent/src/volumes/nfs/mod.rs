//! The NFSv3 server through which a Firecracker guest reaches its volumes.
//!
//! Each sandbox has a child process of its own, which holds nothing but a listener in that
//! sandbox's namespace and a mount of each of its volumes. It keeps no state: a handle is the
//! filesystem's own, so it lasts through a restart, a resume and a move to another host.

mod access;
mod changes;
mod confine;
pub(crate) mod node;
mod queries;
pub(crate) mod rpc;

use std::io;
use std::net::TcpListener;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::sync::Arc;
use std::thread;

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use tokio::io::AsyncReadExt;
use tokio::process::Child;

use self::node::Exports;
use crate::driver::process;

/// The hidden command of `berth` that leads to [`run_child`].
const COMMAND: &str = "nfs-child";
/// The numbers of the mounts' descriptors, with spaces between them.
const MOUNTS_VARIABLE: &str = "BERTH_NFS_MOUNTS";
/// Linux needs one, and another while it mounts.
const MAX_CONNECTIONS: usize = 8;
/// In the guest, only root can bind a port below this, so other users cannot pose as the kernel.
const FIRST_OPEN_PORT: u16 = 1024;
const MAX_LAST_WORDS_BYTES: u64 = 1024;

type Failure = Box<dyn std::error::Error>;

/// Serves the volumes as `/0`, `/1` and so on. Dropping the child kills it.
#[expect(unsafe_code, reason = "only pre_exec runs between fork and exec")]
pub fn spawn(berth: &Path, listener: &TcpListener, mounts: Vec<OwnedFd>) -> io::Result<Child> {
    let numbers = mounts.iter().map(|mount| mount.as_raw_fd().to_string());
    let mut command = Command::new(berth);
    command.arg0("berth").arg(COMMAND).env_clear();
    command.env(MOUNTS_VARIABLE, Vec::from_iter(numbers).join(" "));
    command.stdin(OwnedFd::from(listener.try_clone()?));
    // With `/dev/null` open, its capabilities would reach the host's `/dev`.
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    process::detach(&mut command);
    let hand_over = move || {
        let keep = |mount| fcntl(mount, FcntlArg::F_SETFD(FdFlag::empty())).map(drop);
        Ok(mounts.iter().try_for_each(keep)?)
    };
    // SAFETY: the closure only makes system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(hand_over) };
    let mut command = tokio::process::Command::from(command);
    command.kill_on_drop(true).spawn()
}

/// Waits for the server to end, and gives what it said.
pub async fn last_words(mut child: Child) -> String {
    let mut words = Vec::new();
    if let Some(stderr) = child.stderr.take() {
        let mut stderr = stderr.take(MAX_LAST_WORDS_BYTES);
        let _ = stderr.read_to_end(&mut words).await;
    }
    String::from_utf8_lossy(&words).trim().to_owned()
}

/// The child's `main`. It must be called before the process has a second thread.
pub fn run_child() -> ExitCode {
    if let Err(error) = serve() {
        eprintln!("berth {COMMAND}: {error}");
    }
    ExitCode::FAILURE
}

fn serve() -> Result<(), Failure> {
    let mounts = confine::inherited_mounts()?;
    let exports = Arc::new(Exports::open(&mounts)?);
    let listener = TcpListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    confine::confine()?;
    loop {
        let (stream, peer) = listener.accept()?;
        // Each connection holds one reference.
        if peer.port() < FIRST_OPEN_PORT && Arc::strong_count(&exports) <= MAX_CONNECTIONS {
            let exports = exports.clone();
            thread::Builder::new().spawn(move || {
                stream.set_nodelay(true)?;
                rpc::converse(&exports, stream)
            })?;
        }
    }
}
