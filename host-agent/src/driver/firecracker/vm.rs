//! A Firecracker process, from its start to its death.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use async_trait::async_trait;
use berth_model::Resources;
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use super::api::{Api, Operation};
use super::files;
use super::jail::{self, Jail, names};
use super::output::Output;
use crate::cgroup::Cgroup;
use crate::driver::process::Watched;
use crate::driver::{
    Death, DriverError, IoContext, Machine, MachineSpec, Priority, Usage, blocking,
};
use crate::slot::Slot;

const SOCKET_POLL: Duration = Duration::from_millis(1);
/// A dying process closes its socket a little before it is seen to end.
const EXIT_WAIT: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct Vm(Arc<Parts>);

struct Parts {
    resources: Resources,
    version: String,
    jail: Jail,
    slot: Slot,
    cgroup: Cgroup,
    process: Watched,
    api: Api,
    outputs: Outputs,
    /// Held across a checkpoint, so that no thaw parts the disk from the memory.
    pausing: Mutex<()>,
}

/// Opened before the process starts, so that its first words outlive it.
pub struct Outputs {
    console: Output,
    log: Output,
}

impl Outputs {
    pub fn follow(jail: &Jail, spec: &MachineSpec) -> Result<Self, DriverError> {
        let follow = |name, logged_as| {
            Output::follow(&jail.outside(name), logged_as).context("follow the VM's output")
        };
        Ok(Self {
            console: follow(jail::CONSOLE, None)?,
            log: follow(jail::LOG, Some(spec.id.clone()))?,
        })
    }
}

impl Vm {
    pub fn new(
        spec: &MachineSpec,
        jail: Jail,
        slot: Slot,
        cgroup: Cgroup,
        process: Watched,
        outputs: Outputs,
        patience: Duration,
    ) -> Result<Self, DriverError> {
        // Firecracker takes one request at a time, and a host agent that was killed may have left
        // it writing a snapshot.
        let patience = match jail.outside(names::NEW_MEMORY).exists() {
            true => patience + Operation::Snapshot(spec.resources).extra_time(),
            false => patience,
        };
        let version = fs::read_to_string(jail.outside(names::VERSION));
        Ok(Self(Arc::new(Parts {
            version: version.context("read the VM's version of Firecracker")?,
            resources: spec.resources,
            api: Api::in_folder(jail.folder(), patience)?,
            jail,
            slot,
            cgroup,
            process,
            outputs,
            pausing: Mutex::new(()),
        })))
    }

    /// Waits for a new process to listen, and has it boot or restore its guest.
    pub async fn start(&self, operation: Operation<'_>, pid: Pid) -> Result<(), DriverError> {
        let Parts { jail, api, .. } = &*self.0;
        let listening = async {
            while jail.expose_socket().is_err() || api.connect().await.is_err() {
                sleep(SOCKET_POLL).await;
            }
        };
        let outcome = tokio::select! {
            outcome = timeout(api.patience(), listening) => {
                outcome.map_err(|_| format!("no API socket after {:?}", api.patience()))
            }
            death = self.died() => Err(describe(&death)),
        };
        let action = "start Firecracker";
        outcome.map_err(|message| DriverError::Runtime { action, message })?;
        self.perform(operation).await?;
        jail.record_process(pid).context("record the VM's process")
    }

    /// What the guest and Firecracker printed last. The guest's part is its own report.
    pub fn last_words(&self) -> String {
        let Outputs { console, log } = &self.0.outputs;
        let words = [("Firecracker", log), ("guest console", console)]
            .map(|(speaker, output)| (speaker, output.last_words()))
            .into_iter()
            .filter(|(_, words)| !words.is_empty())
            .map(|(speaker, words)| format!("{speaker}: {words}"));
        words.collect::<Vec<_>>().join("; ")
    }

    async fn perform(&self, operation: Operation<'_>) -> Result<(), DriverError> {
        let Err(mut error) = self.0.api.perform(operation).await else {
            return Ok(());
        };
        if let DriverError::Runtime { message, .. } = &mut error
            && let Ok(death) = timeout(EXIT_WAIT, self.died()).await
        {
            *message = format!("{message} ({})", describe(&death));
        }
        Err(error)
    }

    async fn write_checkpoint(&self, into: PathBuf) -> Result<(), DriverError> {
        let Parts { jail, .. } = &*self.0;
        let _pausing = self.0.pausing.lock().await;
        let lend = |name| jail.lend_file(name).context("make the snapshot's files");
        let (memory, state) = (lend(names::NEW_MEMORY)?, lend(names::NEW_STATE)?);

        let captured = self.capture(&into).await;
        let resumed = self.perform(Operation::Resume).await;
        let cleared = [names::NEW_MEMORY, names::NEW_STATE]
            .into_iter()
            .try_for_each(|name| jail.take_back(name));
        captured.and(resumed)?;
        cleared.context("remove the snapshot's files from the jail")?;

        // Copies, because the VM could still write to the files that it was lent.
        let version = self.0.version.clone();
        let keep = move || -> io::Result<()> {
            for (name, file) in [(names::MEMORY, memory), (names::STATE, state)] {
                files::copy_sparsely(&file, &files::create_private(&into.join(name))?)?;
            }
            fs::write(into.join(names::VERSION), version)
        };
        blocking(keep).await.context("keep the snapshot")
    }

    async fn capture(&self, into: &Path) -> Result<(), DriverError> {
        self.perform(Operation::Pause).await?;
        self.perform(Operation::Snapshot(self.0.resources)).await?;
        let (disk, copy) = (self.0.jail.outside(names::DISK), into.join(names::DISK));
        let cloned = blocking(move || files::clone(&disk, &copy)).await;
        cloned.context("copy the VM's disk")
    }
}

pub fn describe(death: &Death) -> String {
    match death {
        Death::OutOfMemory => "Firecracker ran out of memory".to_owned(),
        Death::Exited(words) if words.is_empty() => "Firecracker ended without a word".to_owned(),
        Death::Exited(words) => format!("the VM ended; {words}"),
    }
}

#[async_trait]
impl Machine for Vm {
    fn slot(&self) -> &Slot {
        &self.0.slot
    }

    fn runtime_version(&self) -> Option<&str> {
        Some(&self.0.version)
    }

    async fn checkpoint(&self, into: &Path) -> Result<(), DriverError> {
        // In a task of its own, so that a caller who gives up cannot leave the VM paused.
        let (vm, into) = (self.clone(), into.to_owned());
        let task = tokio::spawn(async move { vm.write_checkpoint(into).await });
        task.await.context("snapshot the VM")?
    }

    async fn freeze(&self) -> Result<(), DriverError> {
        let _pausing = self.0.pausing.lock().await;
        self.perform(Operation::Pause).await
    }

    async fn thaw(&self) -> Result<(), DriverError> {
        let _pausing = self.0.pausing.lock().await;
        self.perform(Operation::Resume).await
    }

    fn set_priority(&self, priority: Priority) -> Result<(), DriverError> {
        self.0.cgroup.set_priority(priority)
    }

    async fn kill(&self) -> Result<(), DriverError> {
        let signalled = self.0.process.signal(Signal::SIGKILL);
        signalled.context("kill Firecracker")?;
        self.0.cgroup.kill().await?;
        self.0.process.exited().await;
        Ok(())
    }

    fn usage(&self) -> Result<Usage, DriverError> {
        Ok(Usage {
            cpu_nanos: self.0.cgroup.cpu_nanos()?,
            memory_bytes: self.0.cgroup.memory_bytes()?,
            disk_bytes: self.0.jail.disk_bytes().context("measure the VM's disk")?,
        })
    }

    async fn died(&self) -> Death {
        self.0.process.exited().await;
        match self.0.cgroup.ran_out_of_memory() {
            true => Death::OutOfMemory,
            false => Death::Exited(self.last_words()),
        }
    }
}
