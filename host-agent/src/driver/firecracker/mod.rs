//! The Firecracker driver: one jailed process for each machine, with a user ID, cgroup and network
//! slot of its own.
//!
//! A VM has two disks, the shared root image and a private one above it. A restored VM maps its
//! snapshot's memory privately, so VMs from one snapshot share the pages that they have not written.

mod api;
mod config;
mod files;
mod jail;
mod jailed;
pub mod kernel;
pub(crate) mod kvm;
mod lineage;
mod output;
mod probe;
mod releases;
pub(crate) mod runtime;
mod spares;
mod tool;
mod users;
mod vm;
mod working_set;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use async_trait::async_trait;
use berth_model::Isolation;

use self::api::Operation;
pub use self::config::FirecrackerConfig;
use self::files::Sharing;
use self::jail::{Jail, names};
use self::jailed::{Jailed, Launch};
use self::kernel::BootFiles;
use self::releases::Releases;
use self::runtime::Runtime;
use self::spares::Spares;
pub use self::spares::remove_stale_spares;
use self::vm::Vm;
use super::process::Watched;
use super::{
    Driver, DriverContext, DriverError, IoContext, Machine, MachineId, MachineSpec, Priority,
    blocking,
};
use crate::cgroup::Cgroup;
use crate::slot::Slot;

pub struct FirecrackerDriver {
    context: DriverContext,
    config: FirecrackerConfig,
    releases: Releases,
    version: String,
    boot_files: BootFiles,
    sharing: Arc<Sharing>,
    spares: Spares,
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
            spares: Spares::default(),
        })
    }

    /// Boots, or restores if there is a checkpoint. A failure leaves nothing behind.
    async fn start(
        &self,
        spec: &MachineSpec,
        checkpoint: Option<&Path>,
        priority: Priority,
    ) -> Result<Vm, DriverError> {
        let version = match checkpoint.map(|folder| folder.join(names::VERSION)) {
            Some(path) => fs::read_to_string(&path).context(format!("read {}", path.display()))?,
            None => self.version.clone(),
        };
        let jail = Jail::new(&self.context.state_dir, &spec.id);
        let spare = self.take_spare(&spec.id, &version).await?;
        if spare.is_none() {
            // Apart from the rest, so that a repeated ID cannot remove the machine that has it.
            jail.reserve().context("make the VM's folder")?;
        }
        let assemble = async {
            let jailed = match spare {
                Some(spare) => spare,
                None => self.launch(jail, &version, priority).await?,
            };
            if let Err(error) = self.run_guest(&jailed, spec, checkpoint, priority).await {
                jailed.kill().await?;
                return Err(error);
            }
            Ok(Vm::new(jailed, spec.resources))
        };
        let started = assemble.await;
        if started.is_err() {
            self.remove_or_log(&spec.id).await;
        }
        started
    }

    async fn launch(
        &self,
        jail: Jail,
        version: &str,
        priority: Priority,
    ) -> Result<Jailed, DriverError> {
        let runtime = self.releases.find(version).ok_or_else(|| {
            DriverError::Unusable(format!(
                "this needs Firecracker {version:?}, which this host lacks"
            ))
        })?;
        let launch = Launch {
            installation: &self.context.installation,
            runtime,
            version,
            first_id: self.config.first_user_id.get(),
            patience: self.patience(),
        };
        Jailed::launch(jail, launch, priority).await
    }

    async fn run_guest(
        &self,
        jailed: &Jailed,
        spec: &MachineSpec,
        checkpoint: Option<&Path>,
        priority: Priority,
    ) -> Result<(), DriverError> {
        jailed.cap(spec.resources, priority)?;
        self.furnish(&jailed.jail, spec, checkpoint).await?;
        let operation = match checkpoint {
            Some(_) => Operation::Restore(&self.config),
            None => Operation::Boot(spec.resources, &self.config),
        };
        jailed.perform(operation).await?;
        let recorded = jailed.jail.record_process(jailed.pid);
        recorded.context("record the VM's process")
    }

    /// Puts into the jail all that Firecracker will open.
    async fn furnish(
        &self,
        jail: &Jail,
        spec: &MachineSpec,
        checkpoint: Option<&Path>,
    ) -> Result<(), DriverError> {
        let (root, disk) = (&spec.root_image, jail.outside(names::DISK));
        self.share(jail, names::ROOT_IMAGE, root).await?;
        if let Some(checkpoint) = checkpoint {
            for name in [names::MEMORY, names::STATE] {
                self.share(jail, name, &checkpoint.join(name)).await?;
            }
            let inherited = lineage::inherit(jail, checkpoint, self.config.diff_snapshots);
            inherited.context("keep the VM's memory for its snapshots")?;
            let (folder, memory) = (checkpoint.to_owned(), jail.inside(names::MEMORY));
            let saved = checkpoint.join(names::DISK);
            let action = format!("copy {}", saved.display());
            let (prefetched, cloned) = tokio::join!(
                blocking(move || working_set::prefetch(&folder, &memory)),
                blocking(move || files::clone(&saved, &disk)),
            );
            if let Err(error) = prefetched {
                tracing::warn!(%error, "cannot prefetch a VM's working set");
            }
            cloned.context(action)?;
        } else {
            let BootFiles { kernel, initramfs } = &self.boot_files;
            self.share(jail, names::KERNEL, kernel).await?;
            self.share(jail, names::INITRAMFS, initramfs).await?;
            format_disk(disk, spec.resources.disk_bytes()).await?;
        }
        jail.hand_over(names::DISK).context("give the VM its disk")
    }

    async fn share(&self, jail: &Jail, name: &str, source: &Path) -> Result<(), DriverError> {
        let action = format!("share {} with the VM", source.display());
        let (sharing, source, target) =
            (self.sharing.clone(), source.to_owned(), jail.inside(name));
        let linked = blocking(move || sharing.link(&source, &target)).await;
        linked.context(action)
    }

    async fn remove_or_log(&self, id: &MachineId) {
        if let Err(error) = self.remove(id).await {
            tracing::error!(machine = %id, %error, "cannot remove a VM that has no guest");
        }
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
    removed.context("remove the VM's jail")?;
    spares::forget(context, id)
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

    fn next_id(&self, priority: Priority) -> MachineId {
        // A pool's refill has time to make its own.
        let spare = (priority == Priority::Normal).then(|| self.spares.promise());
        spare.flatten().unwrap_or_else(MachineId::random)
    }

    async fn prepare_ahead(&self, starts: usize) -> Result<bool, DriverError> {
        if self.spares.count() >= starts {
            return Ok(false);
        }
        self.add_spare().await.map(|()| true)
    }

    async fn remove_spares(&self) {
        // Those that were promised before now belong to starts that are under way.
        while let Some(unused) = self.spares.promise() {
            self.remove_or_log(&unused).await;
        }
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
        let jail = Jail::new(&self.context.state_dir, &spec.id);
        // Firecracker takes one request at a time, and a host agent that was killed may have left
        // it writing a snapshot.
        let patience = match jail.outside(names::NEW_MEMORY).exists() {
            true => self.patience() + Operation::Snapshot(spec.resources).extra_time(),
            false => self.patience(),
        };
        let found = Jailed::find(jail, &self.context.installation, patience)?;
        Ok(found.map(|jailed| Arc::new(Vm::new(jailed, spec.resources)) as _))
    }

    async fn remove(&self, id: &MachineId) -> Result<(), DriverError> {
        if let Some(spare) = self.spares.take(id) {
            spare.kill().await?;
        }
        remove(&self.context, id).await
    }
}
