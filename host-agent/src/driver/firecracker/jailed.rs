//! A Firecracker process with its jail, network slot and cgroup, whether or not it has a guest yet.

use std::time::Duration;
use std::{fs, io};

use berth_model::Resources;
use nix::errno::Errno;
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use tokio::time::{sleep, timeout};

use super::api::{Api, Operation};
use super::jail::{self, Jail, names};
use super::output::Output;
use super::runtime::Runtime;
use crate::cgroup::{Cgroup, Limits};
use crate::driver::process::{Watched, detach};
use crate::driver::{Death, DriverError, IoContext, MachineId, Priority, blocking};
use crate::slot::{Slot, Wiring};

const SOCKET_POLL: Duration = Duration::from_millis(1);
/// A dying process closes its socket a little before it is seen to end.
const EXIT_WAIT: Duration = Duration::from_millis(200);
/// Beyond the guest's memory: Firecracker itself, KVM's tables, and disk writes on their way out.
const OVERHEAD_BYTES: u64 = 128 << 20;
/// Beyond one thread for each vCPU.
const EXTRA_THREADS: u32 = 16;
/// However small the VM, the jail must have room for a file of its device state.
const SMALLEST_FILE_LIMIT: u64 = 64 << 20;

/// What a process is started with. Nothing in it depends on the guest that it will run.
pub struct Launch<'a> {
    pub installation: &'a str,
    pub runtime: Runtime,
    /// The label of that release.
    pub version: &'a str,
    /// The first ID of VMs' users, which is also the group that they share.
    pub first_id: u32,
    pub patience: Duration,
}

pub struct Jailed {
    pub version: String,
    pub jail: Jail,
    pub slot: Slot,
    pub cgroup: Cgroup,
    pub pid: Pid,
    process: Watched,
    api: Api,
    outputs: Outputs,
}

struct Outputs {
    console: Output,
    log: Output,
}

impl Outputs {
    fn follow(jail: &Jail) -> Result<Self, DriverError> {
        let follow = |name, logged_as| {
            Output::follow(&jail.outside(name), logged_as).context("follow the VM's output")
        };
        Ok(Self {
            console: follow(jail::CONSOLE, None)?,
            log: follow(jail::LOG, Some(jail.id().clone()))?,
        })
    }
}

impl Jailed {
    /// Returns once the process listens. The jail is reserved, and the caller removes it after a
    /// failure.
    pub async fn launch(
        jail: Jail,
        launch: Launch<'_>,
        priority: Priority,
    ) -> Result<Self, DriverError> {
        let noted = fs::write(jail.outside(names::VERSION), launch.version);
        noted.context("note Firecracker's version")?;
        let owner = jail.create(launch.first_id).context("make the VM's jail")?;
        let slot = Slot::create(launch.installation, jail.id(), Wiring::Tap { owner }).await?;
        let cgroup = Cgroup::new(launch.installation, jail.id())?;
        cgroup.create_uncapped(priority)?;

        // Before the process starts, so that its first words outlive it.
        let outputs = Outputs::follow(&jail)?;
        let command = jail.command(&launch.runtime, launch.first_id, slot.path());
        let mut command = command.context("prepare the jailer")?;
        detach(&mut command);
        cgroup.join_on_exec(&mut command)?;
        let child = blocking(move || command.spawn()).await;
        let pid = Pid::from_raw(child.context("start the jailer")?.id().cast_signed());
        let jailed = Self {
            version: launch.version.to_owned(),
            process: Watched::open(pid).context("watch Firecracker")?,
            api: Api::in_folder(jail.folder(), launch.patience)?,
            jail,
            slot,
            cgroup,
            pid,
            outputs,
        };
        jailed.await_socket().await?;
        Ok(jailed)
    }

    /// Finds the process of a VM that an earlier host agent started in full, if it still lives.
    pub fn find(
        jail: Jail,
        installation: &str,
        patience: Duration,
    ) -> Result<Option<Self>, DriverError> {
        let cgroup = Cgroup::new(installation, jail.id())?;
        let Some(pid) = jail.recorded_process() else {
            return Ok(None);
        };
        // Opened first, so that the cgroup vouches for this very process and not for its ID.
        let process = Watched::open(pid);
        if !cgroup.processes()?.contains(&pid) {
            return Ok(None);
        }
        let version = fs::read_to_string(jail.outside(names::VERSION));
        Ok(Some(Self {
            version: version.context("read the VM's version of Firecracker")?,
            process: process.context("watch Firecracker")?,
            slot: Slot::open(installation, jail.id())?,
            outputs: Outputs::follow(&jail)?,
            api: Api::in_folder(jail.folder(), patience)?,
            jail,
            cgroup,
            pid,
        }))
    }

    pub fn id(&self) -> &MachineId {
        self.jail.id()
    }

    pub async fn is_listening(&self) -> bool {
        self.jail.expose_socket().is_ok() && self.api.connect().await.is_ok()
    }

    /// Must come before any guest.
    pub fn cap(&self, resources: Resources, priority: Priority) -> Result<(), DriverError> {
        self.cgroup.cap(&Limits {
            cpus: resources.cpus,
            memory_bytes: resources.memory_bytes() + OVERHEAD_BYTES,
            processes: resources.cpus.saturating_add(EXTRA_THREADS),
        })?;
        self.cgroup.set_priority(priority)?;
        let largest_file = resources.memory_bytes().max(resources.disk_bytes());
        let capped = cap_file_size(self.pid, largest_file.max(SMALLEST_FILE_LIMIT));
        capped.context("cap the size of the VM's files")
    }

    pub async fn perform(&self, operation: Operation<'_>) -> Result<(), DriverError> {
        let Err(mut error) = self.api.perform(operation).await else {
            return Ok(());
        };
        if let DriverError::Runtime { message, .. } = &mut error
            && let Ok(death) = timeout(EXIT_WAIT, self.died()).await
        {
            *message = format!("{message} ({})", describe(&death));
        }
        Err(error)
    }

    /// What the guest and Firecracker printed last. The guest's part is its own report.
    pub fn last_words(&self) -> String {
        let Outputs { console, log } = &self.outputs;
        let words = [("Firecracker", log), ("guest console", console)]
            .map(|(speaker, output)| (speaker, output.last_words()))
            .into_iter()
            .filter(|(_, words)| !words.is_empty())
            .map(|(speaker, words)| format!("{speaker}: {words}"));
        words.collect::<Vec<_>>().join("; ")
    }

    pub async fn kill(&self) -> Result<(), DriverError> {
        let signalled = self.process.signal(Signal::SIGKILL);
        signalled.context("kill Firecracker")?;
        self.cgroup.kill().await?;
        self.process.exited().await;
        Ok(())
    }

    pub async fn died(&self) -> Death {
        self.process.exited().await;
        match self.cgroup.ran_out_of_memory() {
            true => Death::OutOfMemory,
            false => Death::Exited(self.last_words()),
        }
    }

    async fn await_socket(&self) -> Result<(), DriverError> {
        let listening = async {
            while !self.is_listening().await {
                sleep(SOCKET_POLL).await;
            }
        };
        let patience = self.api.patience();
        let outcome = tokio::select! {
            outcome = timeout(patience, listening) => {
                outcome.map_err(|_| format!("no API socket after {patience:?}"))
            }
            death = self.died() => Err(describe(&death)),
        };
        let action = "start Firecracker";
        outcome.map_err(|message| DriverError::Runtime { action, message })
    }
}

pub fn describe(death: &Death) -> String {
    match death {
        Death::OutOfMemory => "Firecracker ran out of memory".to_owned(),
        Death::Exited(words) if words.is_empty() => "Firecracker ended without a word".to_owned(),
        Death::Exited(words) => format!("the VM ended; {words}"),
    }
}

#[expect(unsafe_code, reason = "no safe wrapper for prlimit")]
fn cap_file_size(process: Pid, bytes: u64) -> io::Result<()> {
    let limit = libc::rlimit {
        rlim_cur: bytes,
        rlim_max: bytes,
    };
    let (pid, old) = (process.as_raw(), std::ptr::null_mut());
    // SAFETY: the call reads one `rlimit`, and takes null for the old one.
    Errno::result(unsafe { libc::prlimit(pid, libc::RLIMIT_FSIZE, &raw const limit, old) })?;
    Ok(())
}
