//! Signals as a stream, with no handler that a `vfork`ed child could run.

use std::io;
use std::os::fd::AsFd;

use nix::sys::signal::SigSet;
use nix::sys::signalfd::{SfdFlags, SignalFd};
use tokio::net::unix::pipe::Receiver;

use crate::ready;

pub struct Signals(Receiver);

impl Signals {
    pub fn catch(wanted: &SigSet) -> io::Result<Self> {
        wanted.thread_block()?;
        let file = SignalFd::with_flags(wanted, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        Receiver::from_owned_fd_unchecked(file.as_fd().try_clone_to_owned()?).map(Self)
    }

    /// Gives the next signal's number.
    pub async fn next(&mut self) -> io::Result<i32> {
        let mut record = [0; size_of::<libc::signalfd_siginfo>()];
        let read = || Ok(nix::unistd::read(&self.0, &mut record)?);
        ready::when_readable(&self.0, read).await?;
        let [a, b, c, d, ..] = record;
        Ok(i32::from_ne_bytes([a, b, c, d]))
    }
}
