//! The Firecracker driver: one jailed process for each machine, with a user ID, cgroup and network
//! slot of its own.
//!
//! A VM has two disks, the shared root image and a private one above it. A restored VM maps its
//! snapshot's memory privately, so VMs from one snapshot share the pages that they have not written.

mod api;
mod config;
mod files;
mod jail;
pub mod kernel;
pub(crate) mod kvm;
mod output;
mod probe;
mod releases;
pub(crate) mod runtime;
mod tool;
mod users;
mod vm;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use async_trait::async_trait;
use berth_model::Isolation;
use nix::unistd::Pid;

use self::api::Operation;
pub use self::config::FirecrackerConfig;
use self::files::Sharing;
use self::jail::{Jail, names};
use self::kernel::BootFiles;
use self::releases::Releases;
use self::runtime::Runtime;
use self::vm::{Outputs, Vm};
use super::process::{Watched, detach};
use super::{
    Driver, DriverContext, DriverError, IoContext, Machine, MachineId, MachineSpec, Priority,
    blocking,
};
use crate::cgroup::{Cgroup, Limits};
use crate::slot::{Slot, Wiring};

/// Beyond the guest's memory: Firecracker itself, KVM's tables, and disk writes on their way out.
const OVERHEAD_BYTES: u64 = 128 << 20;
/// Beyond one thread for each vCPU.
const SPARE_THREADS: u32 = 16;

pub struct FirecrackerDriver {
    context: DriverContext,
    config: FirecrackerConfig,
    releases: Releases,
    version: String,
    boot_files: BootFiles,
    sharing: Arc<Sharing>,
}

impl FirecrackerDriver {
    /// Checks all that can be checked without a VM, and then fetches the kernel if need be.
    pub async fn new(
        context: DriverContext,
        config: FirecrackerConfig,
    ) -> Result<Self, DriverError> {
        let runtime = Runtime::find(&config.binary).await?;
        kvm::check()?;
        let boot_files = BootFiles::prepare(&context.cache_dir, &context.guest_agent).await?;
        let host = nix::sys::utsname::uname().context("read the kernel's version")?;
        let releases = Releases::new(&context.cache_dir, &host.release().to_string_lossy());
        let version = releases
            .keep(&runtime)
            .context("copy Firecracker into the cache")?;
        let sharing = Sharing::new(context.state_dir.join("copies"), config.first_user_id.get());
        Ok(Self {
            sharing: Arc::new(sharing.context("prepare the folder of shared files")?),
            context,
            config,
            releases,
            version,
            boot_files,
        })
    }

    /// Boots, or restores if there is a checkpoint. A failure leaves nothing behind.
    async fn start(
        &self,
        spec: &MachineSpec,
        checkpoint: Option<&Path>,
        priority: Priority,
    ) -> Result<Vm, DriverError> {
        // Apart from the rest, so that a repeated ID cannot remove the machine that has it.
        let jail = Jail::new(&self.context.state_dir, &spec.id);
        jail.reserve().context("make the VM's folder")?;
        let started = self.assemble(jail, spec, checkpoint, priority).await;
        if started.is_err()
            && let Err(error) = self.remove(&spec.id).await
        {
            tracing::error!(machine = %spec.id, %error, "cannot remove a VM that failed to start");
        }
        started
    }

    async fn assemble(
        &self,
        jail: Jail,
        spec: &MachineSpec,
        checkpoint: Option<&Path>,
        priority: Priority,
    ) -> Result<Vm, DriverError> {
        let (installation, resources) = (&self.context.installation, spec.resources);
        let runtime = self.runtime_for(&jail, checkpoint)?;
        // The first ID is also the group that all VMs share.
        let first_id = self.config.first_user_id.get();
        let owner = jail.create(first_id).context("make the VM's jail")?;
        let (slot, furnished) = tokio::join!(
            Slot::create(installation, &spec.id, Wiring::Tap { owner }),
            self.furnish(&jail, spec, checkpoint),
        );
        let (slot, ()) = (slot?, furnished?);

        let cgroup = Cgroup::new(installation, &spec.id)?;
        let limits = Limits {
            cpus: resources.cpus,
            memory_bytes: resources.memory_bytes() + OVERHEAD_BYTES,
            processes: resources.cpus.saturating_add(SPARE_THREADS),
        };
        cgroup.create(&limits, priority)?;

        let outputs = Outputs::follow(&jail, spec)?;
        let command = jail.command(&runtime, first_id, slot.path(), resources);
        let mut command = command.context("prepare the jailer")?;
        detach(&mut command);
        cgroup.join_on_exec(&mut command)?;
        let child = blocking(move || command.spawn()).await;
        let pid = Pid::from_raw(child.context("start the jailer")?.id().cast_signed());
        let process = Watched::open(pid).context("watch Firecracker")?;
        let vm = Vm::new(spec, jail, slot, cgroup, process, outputs, self.patience())?;

        let operation = match checkpoint {
            Some(_) => Operation::Restore(&self.config),
            None => Operation::Boot(resources, &self.config),
        };
        if let Err(error) = vm.start(operation, pid).await {
            vm.kill().await?;
            return Err(error);
        }
        Ok(vm)
    }

    /// Finds the release that a VM needs, and notes it for the VM's own checkpoints.
    fn runtime_for(&self, jail: &Jail, checkpoint: Option<&Path>) -> Result<Runtime, DriverError> {
        let label = match checkpoint.map(|folder| folder.join(names::VERSION)) {
            Some(path) => fs::read_to_string(&path).context(format!("read {}", path.display()))?,
            None => self.version.clone(),
        };
        let runtime = self.releases.find(&label).ok_or_else(|| {
            DriverError::Unusable(format!(
                "this needs Firecracker {label:?}, which this host lacks"
            ))
        })?;
        fs::write(jail.outside(names::VERSION), label).context("note Firecracker's version")?;
        Ok(runtime)
    }

    /// Puts into the jail all that Firecracker will open.
    async fn furnish(
        &self,
        jail: &Jail,
        spec: &MachineSpec,
        checkpoint: Option<&Path>,
    ) -> Result<(), DriverError> {
        let mut shared = vec![(names::ROOT_IMAGE, spec.root_image.clone())];
        let disk = jail.outside(names::DISK);
        if let Some(checkpoint) = checkpoint {
            shared.extend([names::MEMORY, names::STATE].map(|name| (name, checkpoint.join(name))));
            let saved = checkpoint.join(names::DISK);
            let action = format!("copy {}", saved.display());
            let cloned = blocking(move || files::clone(&saved, &disk)).await;
            cloned.context(action)?;
        } else {
            shared.push((names::KERNEL, self.boot_files.kernel.clone()));
            shared.push((names::INITRAMFS, self.boot_files.initramfs.clone()));
            format_disk(disk, spec.resources.disk_bytes()).await?;
        }
        jail.hand_over(names::DISK)
            .context("give the VM its disk")?;
        for (name, source) in shared {
            let action = format!("share {} with the VM", source.display());
            let (sharing, target) = (self.sharing.clone(), jail.inside(name));
            let linked = blocking(move || sharing.link(&source, &target)).await;
            linked.context(action)?;
        }
        Ok(())
    }

    fn patience(&self) -> Duration {
        Duration::from_secs(self.config.api_timeout_seconds)
    }
}

async fn format_disk(path: PathBuf, bytes: u64) -> Result<(), DriverError> {
    let made = files::create_private(&path).and_then(|file| file.set_len(bytes));
    made.context("make the VM's disk")?;
    // A new sparse file reads as zeros, so the journal needs no wiping.
    let mut command = tokio::process::Command::new("mke2fs");
    command.args(["-q", "-F", "-t", "ext4", "-b", "4096", "-m", "0"]);
    command.args(["-E", "lazy_journal_init=1"]).arg(path);
    tool::run("format the VM's disk", &mut command)
        .await
        .map(drop)
}

/// Kills a VM and removes all of it. It needs neither Firecracker nor KVM.
pub async fn remove(context: &DriverContext, id: &MachineId) -> Result<(), DriverError> {
    let jail = Jail::new(&context.state_dir, id);
    let cgroup = Cgroup::new(&context.installation, id)?;
    let processes = cgroup.processes()?.into_iter().map(Watched::open);
    let processes: Vec<_> = processes.filter_map(io::Result::ok).collect();
    cgroup.remove().await?;
    for process in processes {
        process.exited().await;
    }
    Slot::remove(&context.installation, id)?;
    let removed = blocking(move || jail.remove()).await;
    removed.context("remove the VM's jail")
}

#[async_trait]
impl Driver for FirecrackerDriver {
    fn isolation(&self) -> Isolation {
        Isolation::Firecracker
    }

    fn runtime_version(&self) -> &str {
        &self.version
    }

    fn can_restore(&self, runtime_version: &str) -> bool {
        self.releases.find(runtime_version).is_some()
    }

    async fn boot(
        &self,
        spec: &MachineSpec,
        priority: Priority,
    ) -> Result<Arc<dyn Machine>, DriverError> {
        Ok(Arc::new(self.start(spec, None, priority).await?))
    }

    async fn restore(
        &self,
        spec: &MachineSpec,
        checkpoint: &Path,
        priority: Priority,
    ) -> Result<Arc<dyn Machine>, DriverError> {
        Ok(Arc::new(
            self.start(spec, Some(checkpoint), priority).await?,
        ))
    }

    async fn adopt(&self, spec: &MachineSpec) -> Result<Option<Arc<dyn Machine>>, DriverError> {
        let installation = &self.context.installation;
        let jail = Jail::new(&self.context.state_dir, &spec.id);
        let cgroup = Cgroup::new(installation, &spec.id)?;
        let Some(pid) = jail.recorded_process() else {
            return Ok(None);
        };
        // Opened first, so that the cgroup vouches for this very process and not for its ID.
        let process = Watched::open(pid);
        if !cgroup.processes()?.contains(&pid) {
            return Ok(None);
        }
        let process = process.context("watch Firecracker")?;
        let slot = Slot::open(installation, &spec.id)?;
        let outputs = Outputs::follow(&jail, spec)?;
        let vm = Vm::new(spec, jail, slot, cgroup, process, outputs, self.patience())?;
        Ok(Some(Arc::new(vm)))
    }

    async fn remove(&self, id: &MachineId) -> Result<(), DriverError> {
        remove(&self.context, id).await
    }
}
