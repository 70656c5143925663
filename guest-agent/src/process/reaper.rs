//! Collects every ended child of PID 1, orphans included, and tells whoever started it.

use std::collections::HashMap;
use std::convert::Infallible;
use std::process::ExitStatus;
use std::sync::Mutex;

use nix::sys::signal::Signal;
use nix::unistd::Pid;
use tokio::sync::oneshot;

use crate::agent::lock;
use crate::failure::{Context, Result};
use crate::signals::Signals;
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
        let mut signals = Signals::catch(&Signal::SIGCHLD.into()).context("watch children")?;
        loop {
            signals.next().await.context("watch children")?;
            while let Some((child, status)) = sys::reap_one() {
                if let Some(sender) = lock(&self.waiting).remove(&child) {
                    let _ = sender.send(status);
                }
            }
        }
    }
}
