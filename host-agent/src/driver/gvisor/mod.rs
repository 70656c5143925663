//! Runs machines under gVisor, for hosts without working KVM.
//!
//! A machine is one `runsc` sandbox process, the sentry, with its stubs. It runs as `nobody` and
//! all that it holds of the host's files are the image and its own disk. Only a machine with volumes
//! has a file server beside it, the gofer, which sees nothing but those.

mod bundle;
mod console;
mod launch;
mod machine;
mod runsc;

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use berth_model::{Isolation, Resources};

use super::{
    Driver, DriverContext, DriverError, IoContext, Machine, MachineId, MachineSpec, Priority,
    blocking,
};
use crate::cgroup::{Cgroup, Limits};
use crate::slot::{Slot, Spares};
use bundle::Bundle;
use console::Console;
use launch::{Launch, Origin};
use machine::GvisorMachine;
pub(crate) use runsc::Runsc;

/// What the sentry needs for itself, beyond the guest's memory.
const SENTRY_MEMORY_BYTES: u64 = 64 << 20;
const SENTRY_THREADS: u32 = 256;
/// Each process in the guest is a stub on the host, with threads of its own. The guest agent
/// enforces the real limit; this one stops a guest whose root has lifted that.
const HOST_THREADS_PER_PROCESS: u32 = 4;

pub struct GvisorDriver {
    context: DriverContext,
    runsc: Runsc,
    spares: Spares,
}

impl GvisorDriver {
    /// Fails with the fix if this host cannot run gVisor.
    pub async fn new(context: DriverContext) -> Result<Self, DriverError> {
        if !nix::unistd::geteuid().is_root() {
            let fix = "sandboxes need root; run the same command with sudo";
            return Err(DriverError::Unusable(fix.into()));
        }
        let runsc = Runsc::installed(&context.cache_dir).await?;
        let driver = Self {
            context,
            runsc,
            spares: Spares::default(),
        };
        let trial = MachineId::random();
        driver.cgroup(&trial)?;
        driver.bundle(&trial).check_socket_path()?;
        Ok(driver)
    }

    fn bundle(&self, id: &MachineId) -> Bundle {
        Bundle::new(&self.context, id)
    }

    fn cgroup(&self, id: &MachineId) -> Result<Cgroup, DriverError> {
        Cgroup::new(&self.context.installation, id)
    }

    async fn start(
        &self,
        spec: &MachineSpec,
        origin: Origin<'_>,
        priority: Priority,
    ) -> Result<Arc<dyn Machine>, DriverError> {
        // Claimed apart from the rest, so that a repeated ID cannot remove the machine that has it.
        self.bundle(&spec.id).claim()?;
        let started = self.assemble(spec, origin, priority).await;
        if started.is_err()
            && let Err(error) = self.remove(&spec.id).await
        {
            tracing::warn!(machine = %spec.id, %error, "cannot clear up after a failed start");
        }
        started
    }

    async fn assemble(
        &self,
        spec: &MachineSpec,
        origin: Origin<'_>,
        priority: Priority,
    ) -> Result<Arc<dyn Machine>, DriverError> {
        let (bundle, cgroup) = (self.bundle(&spec.id), self.cgroup(&spec.id)?);
        let runsc = match origin {
            Origin::Boot { .. } => self.runsc.clone(),
            Origin::Restore { checkpoint } => self.runsc.noted_in(checkpoint)?,
        };
        bundle.fill(spec)?;
        runsc.note_in(bundle.folder())?;
        cgroup.create(&limits(&spec.resources), priority)?;
        let installation = &self.context.installation;
        let mut slot = self.spares.take(installation, &spec.id).await?;
        let console = Console::new()?;
        let launch = Launch {
            runsc: &runsc,
            bundle: &bundle,
            cgroup: &cgroup,
            console: &console,
            cpus: spec.resources.cpus,
            binds: &spec.binds,
        };
        let sentry = launch.run(origin, &mut slot).await?;
        Ok(Arc::new(GvisorMachine {
            runsc,
            bundle,
            cgroup,
            slot,
            console,
            sentry,
        }))
    }
}

fn limits(resources: &Resources) -> Limits {
    Limits {
        cpus: resources.cpus,
        memory_bytes: resources.memory_bytes() + SENTRY_MEMORY_BYTES,
        processes: resources.max_processes() * HOST_THREADS_PER_PROCESS + SENTRY_THREADS,
    }
}

#[async_trait]
impl Driver for GvisorDriver {
    fn isolation(&self) -> Isolation {
        Isolation::Gvisor
    }

    fn runtime_version(&self) -> &str {
        self.runsc.version()
    }

    fn can_restore(&self, runtime_version: &str) -> bool {
        self.runsc.release(runtime_version).is_some()
    }

    async fn prepare_ahead(&self, starts: usize) -> Result<bool, DriverError> {
        self.spares.stock(starts).await
    }

    async fn boot(
        &self,
        spec: &MachineSpec,
        priority: Priority,
    ) -> Result<Arc<dyn Machine>, DriverError> {
        let agent = &self.context.guest_agent;
        self.start(spec, Origin::Boot { agent }, priority).await
    }

    async fn restore(
        &self,
        spec: &MachineSpec,
        checkpoint: &Path,
        priority: Priority,
    ) -> Result<Arc<dyn Machine>, DriverError> {
        self.start(spec, Origin::Restore { checkpoint }, priority)
            .await
    }

    async fn adopt(&self, spec: &MachineSpec) -> Result<Option<Arc<dyn Machine>>, DriverError> {
        let (bundle, cgroup) = (self.bundle(&spec.id), self.cgroup(&spec.id)?);
        let Some((pid, sentry)) = machine::find_sentry(&bundle, &cgroup)? else {
            return Ok(None);
        };
        Ok(Some(Arc::new(GvisorMachine {
            runsc: self.runsc.noted_in(bundle.folder())?,
            slot: Slot::open(&self.context.installation, &spec.id)?,
            console: Console::held_by(pid).map_or_else(Console::new, Ok)?,
            bundle,
            cgroup,
            sentry,
        })))
    }

    async fn remove(&self, id: &MachineId) -> Result<(), DriverError> {
        self.cgroup(id)?.remove().await?;
        let (installation, bundle) = (self.context.installation.clone(), self.bundle(id));
        let id = id.clone();
        // Unmounting and freeing a large disk both take a while.
        let rest = move || Ok(Slot::remove(&installation, &id).and_then(|()| bundle.remove()));
        blocking(rest).await.context("remove the sandbox")?
    }
}
