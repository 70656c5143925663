//! The test VM: `/dev/kvm` can open and still be unable to run a guest.

use std::path::Path;
use std::time::Duration;

use berth_model::Resources;

use super::FirecrackerDriver;
use super::jailed::describe;
use super::vm::Vm;
use crate::driver::{Driver, DriverError, Machine, MachineId, MachineSpec, Priority};
use crate::guest::{Guest, GuestKey};

const SIZE: Resources = Resources {
    cpus: 1,
    memory_mib: 256,
    disk_mib: 16,
};

impl FirecrackerDriver {
    /// Boots a VM until its agent answers, and removes it.
    pub async fn probe(&self, root_image: &Path) -> Result<(), DriverError> {
        let spec = MachineSpec {
            id: MachineId::probe(),
            binds: Vec::new(),
            root_image: root_image.to_owned(),
            resources: SIZE,
        };
        self.remove(&spec.id).await?;
        let outcome = match self.start(&spec, None, Priority::Normal).await {
            Ok(vm) => self.wait_for_agent(&vm).await,
            Err(error) => Err(error.to_string()),
        };
        self.remove(&spec.id).await?;
        outcome.map_err(|cause| DriverError::Unusable(format!("a test VM did not boot: {cause}")))
    }

    async fn wait_for_agent(&self, vm: &Vm) -> Result<(), String> {
        let guest = Guest {
            link: vm.slot(),
            key: GuestKey::default(),
            patience: Duration::from_secs(self.config.probe_timeout_seconds),
        };
        let error = tokio::select! {
            ready = guest.ready() => ready.err(),
            death = vm.died() => return Err(describe(&death)),
        };
        let Some(error) = error else { return Ok(()) };
        let words = Some(vm.last_words()).filter(|words| !words.is_empty());
        Err(format!(
            "{error} ({}); either KVM cannot run a stock kernel here, or \
             host.firecracker.probe_timeout_seconds is too short",
            words.as_deref().unwrap_or("it printed nothing"),
        ))
    }
}
