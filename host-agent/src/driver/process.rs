//! Runtime processes, which outlive the host agent and need not be its children.
#![expect(unsafe_code, reason = "no safe wrappers for pre_exec and pidfds")]

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::errno::Errno;
use nix::sys::signal::Signal;
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::{Pid, setsid};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Gives the child a session of its own, out of reach of Ctrl-C, and no descriptor but the three
/// standard ones. A pipe that we inherited would otherwise stay open for the machine's life.
pub fn detach(command: &mut Command) {
    let leave = || {
        setsid()?;
        let (first, flags) = (libc::STDERR_FILENO + 1, libc::CLOSE_RANGE_CLOEXEC);
        // SAFETY: the call takes no pointer, and closes nothing before exec.
        Errno::result(unsafe { libc::syscall(libc::SYS_close_range, first, u32::MAX, flags) })?;
        Ok(())
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(leave) };
}

/// A handle on one process, which never comes to mean another that reuses its ID.
#[derive(Debug)]
pub struct Watched(AsyncFd<OwnedFd>);

impl Watched {
    pub fn open(pid: Pid) -> io::Result<Self> {
        // SAFETY: the call takes no pointer.
        let fd = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid.as_raw(), 0) })?;
        let fd = RawFd::try_from(fd).map_err(io::Error::other)?;
        // SAFETY: the descriptor is new, and nothing else owns it.
        let fd = unsafe { OwnedFd::from_raw_fd(fd) };
        // SAFETY: an `OwnedFd` stays open, and the same, until it is dropped.
        let fd = unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?;
        Ok(Self(fd))
    }

    /// Succeeds if the process has ended already.
    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        let (fd, info) = (self.0.as_raw_fd(), std::ptr::null::<libc::siginfo_t>());
        // SAFETY: the call accepts a null `info`.
        let sent = unsafe { libc::syscall(libc::SYS_pidfd_send_signal, fd, signal, info, 0) };
        match Errno::result(sent) {
            Ok(_) | Err(Errno::ESRCH) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Waits for the process to end, and reaps it if it is our child. Safe to cancel and repeat.
    pub async fn exited(&self) {
        // This fails only while the runtime shuts down, which says nothing about the process.
        if self.0.readable().await.is_err() {
            std::future::pending::<()>().await;
        }
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG;
        let _ = waitid(Id::PIDFd(self.0.as_fd()), flags);
    }
}
