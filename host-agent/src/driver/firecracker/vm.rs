//! A Firecracker process that has a guest, and its snapshots.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use async_trait::async_trait;
use berth_model::Resources;
use tokio::sync::Mutex;

use super::api::Operation;
use super::jail::names;
use super::jailed::Jailed;
use super::working_set::Untouched;
use super::{files, lineage};
use crate::driver::{Death, DriverError, IoContext, Machine, Priority, Usage, blocking};
use crate::slot::Slot;
use crate::sparse;

#[derive(Clone)]
pub struct Vm(Arc<Parts>);

struct Parts {
    jailed: Jailed,
    resources: Resources,
    /// Held across a checkpoint, so that no thaw parts the disk from the memory.
    pausing: Mutex<()>,
}

impl Vm {
    pub fn new(jailed: Jailed, resources: Resources) -> Self {
        Self(Arc::new(Parts {
            jailed,
            resources,
            pausing: Mutex::new(()),
        }))
    }

    pub fn last_words(&self) -> String {
        self.0.jailed.last_words()
    }

    async fn write_checkpoint(&self, into: PathBuf) -> Result<(), DriverError> {
        let Parts {
            jailed, resources, ..
        } = &*self.0;
        let jail = jailed.jail.clone();
        let _pausing = self.0.pausing.lock().await;
        let (pid, memory_bytes) = (jailed.pid, resources.memory_bytes());
        let untouched = blocking(move || Untouched::read(pid, memory_bytes)).await;
        let untouched = untouched.unwrap_or_else(|error| {
            tracing::warn!(%error, "cannot tell which of its memory a VM has used");
            Untouched::default()
        });
        let lend = |name| jail.lend_file(name).context("make the snapshot's files");
        let (memory, state) = (lend(names::NEW_MEMORY)?, lend(names::NEW_STATE)?);

        let captured = self.capture(&memory, &into).await;
        let resumed = jailed.perform(Operation::Resume).await;
        let cleared = [names::NEW_MEMORY, names::NEW_STATE]
            .into_iter()
            .try_for_each(|name| jail.take_back(name));
        let is_diff = captured?;
        resumed?;
        cleared.context("remove the snapshot's files from the jail")?;

        // Copies, because the VM could still write to the files that it was lent.
        let version = jailed.version.clone();
        let keep = move || -> io::Result<()> {
            let create = |name| files::create_private(&into.join(name));
            match is_diff {
                true => files::clone_into(&memory, &create(names::MEMORY)?)?,
                // A reflink would keep all the zeros that Firecracker has written.
                false => sparse::copy(&memory, &create(names::MEMORY)?)?,
            }
            sparse::copy(&state, &create(names::STATE)?)?;
            fs::write(into.join(names::VERSION), version)?;
            untouched.write_the_rest(&into)?;
            lineage::pass_on(&jail, &into);
            Ok(())
        };
        blocking(keep).await.context("keep the snapshot")
    }

    /// Leaves the VM paused. Gives whether Firecracker had to write only the dirty pages.
    async fn capture(&self, memory: &File, into: &Path) -> Result<bool, DriverError> {
        let Parts {
            jailed, resources, ..
        } = &*self.0;
        let action = "copy the VM's previous snapshot";
        let previous = lineage::take_previous(&jailed.jail).context(action)?;
        let is_diff = previous.is_some();
        if let Some(previous) = previous {
            let memory = memory.try_clone().context(action)?;
            let cloned = blocking(move || files::clone_into(&previous, &memory)).await;
            cloned.context(action)?;
        }
        let snapshot = match is_diff {
            true => Operation::DiffSnapshot(*resources),
            false => Operation::Snapshot(*resources),
        };
        jailed.perform(Operation::Pause).await?;
        jailed.perform(snapshot).await?;
        let (disk, copy) = (jailed.jail.outside(names::DISK), into.join(names::DISK));
        let cloned = blocking(move || files::clone(&disk, &copy)).await;
        cloned.context("copy the VM's disk")?;
        Ok(is_diff)
    }
}

#[async_trait]
impl Machine for Vm {
    fn slot(&self) -> &Slot {
        &self.0.jailed.slot
    }

    fn runtime_version(&self) -> Option<&str> {
        Some(&self.0.jailed.version)
    }

    async fn checkpoint(&self, into: &Path) -> Result<(), DriverError> {
        // In a task of its own, so that a caller who gives up cannot leave the VM paused.
        let (vm, into) = (self.clone(), into.to_owned());
        let task = tokio::spawn(async move { vm.write_checkpoint(into).await });
        task.await.context("snapshot the VM")?
    }

    async fn freeze(&self) -> Result<(), DriverError> {
        let _pausing = self.0.pausing.lock().await;
        self.0.jailed.perform(Operation::Pause).await
    }

    async fn thaw(&self) -> Result<(), DriverError> {
        let _pausing = self.0.pausing.lock().await;
        self.0.jailed.perform(Operation::Resume).await
    }

    fn set_priority(&self, priority: Priority) -> Result<(), DriverError> {
        self.0.jailed.cgroup.set_priority(priority)
    }

    async fn kill(&self) -> Result<(), DriverError> {
        self.0.jailed.kill().await
    }

    fn usage(&self) -> Result<Usage, DriverError> {
        let Jailed { jail, cgroup, .. } = &self.0.jailed;
        Ok(Usage {
            cpu_nanos: cgroup.cpu_nanos()?,
            memory_bytes: cgroup.memory_bytes()?,
            disk_bytes: jail.disk_bytes().context("measure the VM's disk")?,
        })
    }

    async fn died(&self) -> Death {
        self.0.jailed.died().await
    }
}
