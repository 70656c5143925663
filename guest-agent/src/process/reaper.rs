//! Collects every ended child of PID 1, orphans included, and tells whoever started it.

use std::collections::HashMap;
use std::convert::Infallible;
use std::process::ExitStatus;
use std::sync::Mutex;

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;
use tokio::io::Interest;
use tokio::sync::oneshot;

use crate::agent::lock;
use crate::failure::{Context, Result};
use crate::sys;

#[derive(Default)]
pub struct Reaper {
    waiting: Mutex<HashMap<Pid, oneshot::Sender<ExitStatus>>>,
}

impl Reaper {
    /// Must follow the child's start with no `await` between, or its end could be missed.
    pub fn expect(&self, child: Pid) -> impl Future<Output = ExitStatus> + use<> {
        let (sender, status) = oneshot::channel();
        lock(&self.waiting).insert(child, sender);
        async { status.await.unwrap_or_default() }
    }

    pub async fn run(&self) -> Result<Infallible> {
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        let signals = SignalFd::with_flags(&SigSet::from(Signal::SIGCHLD), flags);
        let signals = sys::register(signals.context("watch children")?, Interest::READABLE)
            .context("watch children")?;
        loop {
            let mut ready = signals.readable().await.context("watch children")?;
            ready.clear_ready();
            while let Ok(Some(_)) = signals.get_ref().read_signal() {}
            while let Some((child, status)) = sys::reap_one() {
                if let Some(sender) = lock(&self.waiting).remove(&child) {
                    let _ = sender.send(status);
                }
            }
        }
    }
}
