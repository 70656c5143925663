//! A machine's cgroup, under cgroups v1 or v2: its caps, its usage and its processes.
//!
//! Each is a child of the root, so that it outlives the service that runs the host agent, and so
//! that a low priority also yields to the host agent itself.

mod hierarchy;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::time::{Instant, sleep};

use crate::driver::{DriverError, IoContext, MachineId, Priority, ignore_missing};
use hierarchy::Folders;
pub use hierarchy::Version;

const CPU_PERIOD_MICROS: u64 = 100_000;
/// How long the kernel may take to freeze or end a machine's processes.
const SETTLE_LIMIT: Duration = Duration::from_secs(60);
const SETTLE_POLL: Duration = Duration::from_millis(2);

static ROOT: LazyLock<Option<Folders>> =
    LazyLock::new(|| Folders::mounted(&fs::read_to_string("/proc/self/mounts").ok()?));

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub cpus: u32,
    /// Nothing is swapped out beyond it.
    pub memory_bytes: u64,
    /// Processes and threads on the host.
    pub processes: u32,
}

#[derive(Clone, Debug)]
pub struct Cgroup {
    folders: Folders,
}

fn root() -> Result<&'static Folders, DriverError> {
    ROOT.as_ref().ok_or_else(|| {
        let fix = "no writable cgroups with the cpu, memory, pids and freezer controllers; \
                       run: mount -t cgroup2 none /sys/fs/cgroup";
        DriverError::Unusable(fix.into())
    })
}

/// The version of cgroups that this machine has its controllers in.
pub fn version() -> Result<Version, DriverError> {
    Ok(root()?.version)
}

impl Cgroup {
    /// Names the cgroup, which need not exist.
    pub fn new(installation: &str, id: &MachineId) -> Result<Self, DriverError> {
        let folders = root()?.child(&id.host_name(installation));
        Ok(Self { folders })
    }

    pub fn create(&self, limits: &Limits, priority: Priority) -> Result<(), DriverError> {
        self.create_uncapped(priority)?;
        self.cap(limits)
    }

    /// For a runtime that starts before its guest's size is known.
    pub fn create_uncapped(&self, priority: Priority) -> Result<(), DriverError> {
        if let (Version::V2, Some(root)) = (self.folders.version, self.folders.cpu.parent()) {
            write(root, "cgroup.subtree_control", "+cpu +memory +pids")?;
        }
        for folder in self.folders.distinct() {
            fs::create_dir(folder).context(format!("make {}", folder.display()))?;
        }
        self.set_priority(priority)
    }

    /// Once only: v1 takes its two caps on memory in this order only while they are lowered.
    pub fn cap(&self, limits: &Limits) -> Result<(), DriverError> {
        let Folders {
            cpu, memory, pids, ..
        } = &self.folders;
        let quota = u64::from(limits.cpus) * CPU_PERIOD_MICROS;
        match self.folders.version {
            Version::V1 => {
                write(cpu, "cpu.cfs_period_us", CPU_PERIOD_MICROS)?;
                write(cpu, "cpu.cfs_quota_us", quota)?;
                write(memory, "memory.limit_in_bytes", limits.memory_bytes)?;
                write(memory, "memory.swappiness", 0)?;
                write_if_offered(memory, "memory.memsw.limit_in_bytes", limits.memory_bytes)?;
            }
            Version::V2 => {
                write(cpu, "cpu.max", format!("{quota} {CPU_PERIOD_MICROS}"))?;
                write(memory, "memory.max", limits.memory_bytes)?;
                write_if_offered(memory, "memory.swap.max", 0)?;
            }
        }
        write(pids, "pids.max", limits.processes)
    }

    /// The child enters the cgroup before it runs anything, so nothing has to be moved later.
    #[expect(unsafe_code, reason = "only pre_exec runs between fork and exec")]
    pub fn join_on_exec(&self, command: &mut Command) -> Result<(), DriverError> {
        // A thread that moves itself needs no RCU grace period, but only v1 can move a thread.
        let members = self.by_version("tasks", "cgroup.procs");
        let mut files = Vec::new();
        for folder in self.folders.distinct() {
            let file = File::options().write(true).open(folder.join(members));
            files.push(file.context(format!("join {}", folder.display()))?);
        }
        let join = move || files.iter().try_for_each(|mut file| file.write_all(b"0"));
        // SAFETY: the closure only calls write(2), and neither allocates nor locks.
        unsafe { command.pre_exec(join) };
        Ok(())
    }

    /// In the background a machine gets an eighth of the usual share: little, yet never nothing.
    pub fn set_priority(&self, priority: Priority) -> Result<(), DriverError> {
        let (file, normal) = self.by_version(("cpu.shares", 1024), ("cpu.weight", 100));
        let weight = match priority {
            Priority::Background => normal / 8,
            Priority::Normal => normal,
        };
        write(&self.folders.cpu, file, weight)
    }

    pub fn cpu_nanos(&self) -> Result<u64, DriverError> {
        let folder = &self.folders.cpu_accounting;
        match self.folders.version {
            Version::V1 => {
                let nanos = read(folder, "cpuacct.usage")?.trim().parse();
                nanos.map_err(io::Error::other).context("read CPU usage")
            }
            Version::V2 => Ok(sum(&read(folder, "cpu.stat")?, &["usage_usec"]) * 1000),
        }
    }

    /// Leaves out the page cache, which is shared between machines and given back on demand.
    pub fn memory_bytes(&self) -> Result<u64, DriverError> {
        let keys = self.by_version(["rss", "shmem"], ["anon", "shmem"]);
        Ok(sum(&read(&self.folders.memory, "memory.stat")?, &keys))
    }

    /// Whether the kernel has killed any of its processes for want of memory.
    pub fn ran_out_of_memory(&self) -> bool {
        let file = self.by_version("memory.oom_control", "memory.events");
        read(&self.folders.memory, file).is_ok_and(|events| sum(&events, &["oom_kill"]) > 0)
    }

    /// Whether it has been refused a process or a thread.
    pub fn ran_out_of_processes(&self) -> bool {
        read(&self.folders.pids, "pids.events").is_ok_and(|events| sum(&events, &["max"]) > 0)
    }

    /// Empty if the cgroup does not exist.
    pub fn processes(&self) -> Result<Vec<Pid>, DriverError> {
        self.members("cgroup.procs")
    }

    pub fn threads(&self) -> Result<Vec<Pid>, DriverError> {
        self.members(self.by_version("tasks", "cgroup.threads"))
    }

    pub fn signal(&self, signal: Signal) -> Result<(), DriverError> {
        for process in self.processes()? {
            match kill(process, signal) {
                Ok(()) | Err(Errno::ESRCH) => {}
                Err(error) => return Err(error).context(format!("send {signal} to {process}")),
            }
        }
        Ok(())
    }

    /// Stops every process, in a way that none of them can notice. Repeatable.
    pub async fn freeze(&self) -> Result<(), DriverError> {
        let folder = &self.folders.freezer;
        settle("freeze the sandbox", || match self.folders.version {
            Version::V1 => {
                write(folder, "freezer.state", "FROZEN")?;
                Ok(read(folder, "freezer.state")?.trim() == "FROZEN")
            }
            Version::V2 => {
                write(folder, "cgroup.freeze", 1)?;
                Ok(sum(&read(folder, "cgroup.events")?, &["frozen"]) == 1)
            }
        })
        .await
    }

    /// Repeatable.
    pub fn thaw(&self) -> Result<(), DriverError> {
        let (file, value) = self.by_version(("freezer.state", "THAWED"), ("cgroup.freeze", "0"));
        write_if_offered(&self.folders.freezer, file, value)
    }

    /// Sends SIGKILL to every process, frozen or not, and does not wait for their ends.
    pub fn start_kill(&self) -> Result<(), DriverError> {
        self.signal(Signal::SIGKILL)?;
        // Under v1 a frozen process does not even die.
        self.thaw()
    }

    /// Returns once no process is left.
    pub async fn kill(&self) -> Result<(), DriverError> {
        settle("end the sandbox's processes", || {
            self.start_kill()?;
            Ok(self.processes()?.is_empty())
        })
        .await
    }

    /// Kills what is in it first. Repeatable.
    pub async fn remove(&self) -> Result<(), DriverError> {
        settle("remove the sandbox's cgroup", || {
            self.start_kill()?;
            for folder in self.folders.distinct() {
                match ignore_missing(fs::remove_dir(folder)) {
                    Err(error) if error.kind() == io::ErrorKind::ResourceBusy => return Ok(false),
                    result => result.context(format!("remove {}", folder.display()))?,
                }
            }
            Ok(true)
        })
        .await
    }

    fn members(&self, file: &str) -> Result<Vec<Pid>, DriverError> {
        let list = match read(&self.folders.pids, file) {
            Err(DriverError::Io { source, .. }) if is_gone(&source) => return Ok(Vec::new()),
            list => list?,
        };
        // A process outside our PID namespace is listed as 0, which to kill(2) means our own group.
        let ids = list.lines().filter_map(|line| line.parse().ok());
        Ok(ids.filter(|id| *id > 0).map(Pid::from_raw).collect())
    }

    fn by_version<T>(&self, v1: T, v2: T) -> T {
        match self.folders.version {
            Version::V1 => v1,
            Version::V2 => v2,
        }
    }
}

async fn settle(
    action: &'static str,
    mut step: impl FnMut() -> Result<bool, DriverError>,
) -> Result<(), DriverError> {
    let began = Instant::now();
    while !step()? {
        if began.elapsed() > SETTLE_LIMIT {
            let message = format!("not done after {} s", SETTLE_LIMIT.as_secs());
            return Err(DriverError::Runtime { action, message });
        }
        sleep(SETTLE_POLL.max(began.elapsed() / 10)).await;
    }
    Ok(())
}

fn read(folder: &Path, file: &str) -> Result<String, DriverError> {
    let path = folder.join(file);
    fs::read_to_string(&path).context(format!("read {}", path.display()))
}

fn write(folder: &Path, file: &str, value: impl ToString) -> Result<(), DriverError> {
    let (path, value) = (folder.join(file), value.to_string());
    let file = File::options().write(true).open(&path);
    file.and_then(|mut file| file.write_all(value.as_bytes()))
        .context(format!("write {value} to {}", path.display()))
}

fn write_if_offered(folder: &Path, file: &str, value: impl ToString) -> Result<(), DriverError> {
    match write(folder, file, value) {
        Err(DriverError::Io { source, .. }) if is_gone(&source) => Ok(()),
        result => result,
    }
}

/// ENODEV comes from a file whose cgroup was removed after it was opened.
fn is_gone(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV))
}

/// Adds up the named rows of a table of keys and numbers.
fn sum(table: &str, keys: &[&str]) -> u64 {
    let rows = table.lines().filter_map(|row| row.split_once(' '));
    rows.filter(|(key, _)| keys.contains(key))
        .filter_map(|(_, value)| value.parse::<u64>().ok())
        .sum()
}
