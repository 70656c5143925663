//! Starts a sentry, by booting or restoring, in the surroundings that `runsc` has to see.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, CpuSet, sched_getaffinity, sched_setaffinity, setns, unshare};
use nix::unistd::Pid;
use rand::seq::SliceRandom;
use tokio::time::timeout;

use super::bundle::Bundle;
use super::console::{self, Console};
use super::machine::find_sentry;
use super::runsc::Runsc;
use crate::cgroup::Cgroup;
use crate::driver::process::Watched;
use crate::driver::{Bind, DriverError, IoContext, blocking};
use crate::slot::Slot;
use crate::volumes::attach_mount;

/// A restore reads all of a machine's memory and disk.
const START_LIMIT: Duration = Duration::from_secs(300);
/// With one CPU the sentry's threads wait for each other, and `runsc` itself never gives fewer.
const FEWEST_CPUS: u32 = 2;
/// All that `runsc` says, after the machine's quoted name, when it cannot open a file again.
const MISSING_AT_RESTORE: &str = "\": no such file or directory";
const THIS_THREAD: Pid = Pid::from_raw(0);

#[derive(Clone, Copy)]
pub enum Origin<'a> {
    Boot { agent: &'a Path },
    Restore { checkpoint: &'a Path },
}

pub struct Launch<'a> {
    pub runsc: &'a Runsc,
    pub bundle: &'a Bundle,
    pub cgroup: &'a Cgroup,
    pub console: &'a Console,
    pub cpus: u32,
    pub binds: &'a [Bind],
}

impl Launch<'_> {
    pub async fn run(&self, origin: Origin<'_>, slot: &mut Slot) -> Result<Watched, DriverError> {
        let action = match origin {
            Origin::Boot { .. } => "boot the sandbox",
            Origin::Restore { .. } => "restore the sandbox",
        };
        let host_cpus = sched_getaffinity(THIS_THREAD).context(action)?;
        let shown_cpus = some_of(&host_cpus, self.cpus.max(FEWEST_CPUS)).context(action)?;
        let network = slot.take_guest_side().ok_or(io::ErrorKind::NotFound);

        let mut command = self.command(origin).context(action)?;
        self.cgroup.join_on_exec(&mut command)?;
        let network = network.context(action)?;
        surround(&mut command, self.bundle, self.binds, network, shown_cpus).context(action)?;
        // Spawning waits for the child to reach exec, which it does at the machine's priority.
        let child = blocking(|| tokio::process::Command::from(command).spawn()).await;
        let status = timeout(START_LIMIT, child.context(action)?.wait()).await;
        let status = status.context(action)?.context(action)?;

        match find_sentry(self.bundle, self.cgroup)? {
            Some((pid, sentry)) if status.success() => {
                self.die_as_one(pid)?;
                if shown_cpus != host_cpus {
                    self.spread_over(&host_cpus)?;
                }
                Ok(sentry)
            }
            _ => {
                let words = self.console.last_words(&self.bundle.crash_log());
                if !self.binds.is_empty() && words.ends_with(MISSING_AT_RESTORE) {
                    let message = "a file or a directory that it had open in a volume is gone; \
                                   put that back, or start it from its files alone";
                    return Err(DriverError::Obstructed(message.into()));
                }
                let message = match (self.cgroup.ran_out_of_memory(), words.is_empty()) {
                    (true, _) => "it ran out of memory".to_owned(),
                    (false, true) => format!("it ended without a word (runsc: {status})"),
                    (false, false) => words,
                };
                Err(DriverError::Runtime { action, message })
            }
        }
    }

    fn command(&self, origin: Origin<'_>) -> io::Result<Command> {
        let mut command = self.runsc.command(self.bundle);
        match origin {
            Origin::Boot { agent } => {
                command.arg("run");
                command.stdin(console::input(File::open(agent)?)?);
            }
            Origin::Restore { checkpoint } => {
                command.args(["restore", "--image-path"]).arg(checkpoint);
                command.stdin(console::input(io::empty())?);
            }
        }
        command.arg("--bundle").arg(self.bundle.folder());
        command.arg("--pid-file").arg(self.bundle.pid_file());
        command.args(["--detach", self.bundle.name()]);
        command.stdout(self.console.writer()?);
        command.stderr(self.console.writer()?);
        Ok(command)
    }

    /// Makes the sentry the kernel's victim when memory runs out, which ends the whole machine.
    /// gVisor does not survive the loss of a stub: the threads that were asleep in it hang for ever.
    fn die_as_one(&self, sentry: Pid) -> Result<(), DriverError> {
        let rank = |process, score| fs::write(format!("/proc/{process}/oom_score_adj"), score);
        for process in self.cgroup.processes()? {
            // Later stubs inherit this. It only widens the margin, so a refusal is harmless.
            let _ = rank(process, "-999");
        }
        rank(sentry, "1000").context("rank the sandbox for the out-of-memory killer")
    }

    /// Lets the machine use any CPU again: its cap is a share of time, not a set of cores.
    fn spread_over(&self, cpus: &CpuSet) -> Result<(), DriverError> {
        // Later passes catch threads that were born of one not yet reached.
        const PASSES: usize = 3;
        for _ in 0..PASSES {
            for thread in self.cgroup.threads()? {
                // It fails only for a thread that has ended.
                let _ = sched_setaffinity(thread, cpus);
            }
        }
        Ok(())
    }
}

/// Up to `count` of the CPUs, at random so that machines which start together do not share them.
fn some_of(cpus: &CpuSet, count: u32) -> nix::Result<CpuSet> {
    let numbers = (0..CpuSet::count()).filter(|cpu| cpus.is_set(*cpu) == Ok(true));
    let mut numbers: Vec<_> = numbers.collect();
    numbers.shuffle(&mut rand::rng());
    let mut chosen = CpuSet::new();
    for cpu in numbers.into_iter().take(count as usize) {
        chosen.set(cpu)?;
    }
    Ok(chosen)
}

#[expect(unsafe_code, reason = "only pre_exec runs between fork and exec")]
fn surround(
    command: &mut Command,
    bundle: &Bundle,
    binds: &[Bind],
    network: OwnedFd,
    cpus: CpuSet,
) -> io::Result<()> {
    const NONE: Option<&std::ffi::CStr> = None;
    let meminfo = CString::new(bundle.meminfo().into_os_string().into_vec())?;
    let empty = CString::new(bundle.empty().into_os_string().into_vec())?;
    let mut volumes = Vec::new();
    for (index, bind) in binds.iter().enumerate() {
        let target = CString::new(bundle.volume(index).into_os_string().into_vec())?;
        volumes.push((bind.root.clone(), target));
    }
    let enter = move || {
        // The sentry counts the CPUs that it starts on, and the guest sizes its thread pools by that.
        sched_setaffinity(THIS_THREAD, &cpus)?;
        setns(&network, CloneFlags::CLONE_NEWNET)?;
        unshare(CloneFlags::CLONE_NEWNS)?;
        mount(
            NONE,
            c"/",
            NONE,
            MsFlags::MS_REC | MsFlags::MS_PRIVATE,
            NONE,
        )?;
        for (root, target) in &volumes {
            attach_mount(root, target)?;
        }

        let fresh = |kind, target| mount(Some(kind), target, Some(kind), MsFlags::empty(), NONE);
        // The sentry may mount its own /proc only while one with nothing covered is in sight.
        fresh(c"proc", &*empty)?;
        // `runsc` takes a file in here as proof of the host's own network, which it refuses to
        // use. New kernels show that file in every namespace.
        fresh(c"tmpfs", c"/proc/sys/net/core")?;
        mount(
            Some(&*meminfo),
            c"/proc/meminfo",
            NONE,
            MsFlags::MS_BIND,
            NONE,
        )?;
        Ok(())
    };
    // SAFETY: the closure only makes system calls on what was prepared above, and never allocates.
    unsafe { command.pre_exec(enter) };
    Ok(())
}
