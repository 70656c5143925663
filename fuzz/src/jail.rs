//! Keeps a parser that writes files, and that the fuzzer tries to lead astray, off this machine's.

use std::os::fd::AsFd;
use std::{panic, thread};

use nix::sched::{CloneFlags, unshare};
use nix::unistd::{chroot, fchdir};

/// Runs `work` on a thread whose `/` is `root`.
pub fn within<T: Send>(root: impl AsFd + Send, work: impl FnOnce() -> T + Send) -> T {
    let jailed = move || {
        unshare(CloneFlags::CLONE_FS).expect("give the thread a root of its own");
        fchdir(root).expect("enter the new root");
        chroot(".").expect("this target needs root");
        work()
    };
    let outcome = thread::scope(|scope| scope.spawn(jailed).join());
    outcome.unwrap_or_else(|cause| panic::resume_unwind(cause))
}
