//! The runtime's own checkpoint and restore, through its driver, with nothing stored or recorded.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use berth_host_agent::driver::firecracker::FirecrackerConfig;
use berth_host_agent::driver::{
    self, Driver, DriverContext, Machine, MachineId, MachineSpec, Priority,
};
use berth_host_agent::guest::{Guest, GuestKey};
use berth_host_agent::image::{self, Progress};
use berth_host_agent::{HostSettings, IsolationChoice, install_guest_agent};
use berth_model::{Isolation, Resources};
use berth_sdk::SandboxInfo;
use tempfile::TempDir;

use super::milliseconds;

const READY_WAIT: Duration = Duration::from_secs(60);

/// The milliseconds of each cycle, for an idle `base` machine of the same kind and size as `like`.
pub async fn cycles(like: &SandboxInfo, rounds: usize) -> Result<Vec<f64>> {
    let state = TempDir::with_prefix_in("berth-bench-", "/var/tmp")?;
    let run = TempDir::with_prefix_in("berth-bench-", "/run")?;
    let cache_dir = HostSettings::default().cache_dir;
    let root_image = image::base(&cache_dir, Progress::Silent).await?.path;
    let context = DriverContext {
        installation: MachineId::random().as_str()[..8].to_owned(),
        state_dir: state.path().into(),
        run_dir: run.path().into(),
        guest_agent: install_guest_agent(&cache_dir)?,
        cache_dir,
    };
    let choice = match like.isolation.parse()? {
        Isolation::Gvisor => IsolationChoice::Gvisor,
        Isolation::Firecracker => IsolationChoice::Firecracker,
    };
    let config = FirecrackerConfig::default();
    let (driver, _) = driver::select(choice, context, config, &root_image).await?;
    let mut spec = MachineSpec {
        id: MachineId::random(),
        binds: Vec::new(),
        root_image,
        resources: Resources {
            cpus: like.cpus,
            memory_mib: like.memory_mib,
            disk_mib: like.disk_mib,
        },
    };
    let times = measure(&*driver, &mut spec, &state, rounds).await;
    driver.remove(&spec.id).await?;
    times
}

/// Keeps `spec` naming the one machine that exists.
async fn measure(
    driver: &dyn Driver,
    spec: &mut MachineSpec,
    state: &TempDir,
    rounds: usize,
) -> Result<Vec<f64>> {
    let mut machine = answering(driver.boot(spec, Priority::Normal).await?).await?;
    let mut times = Vec::new();
    for _ in 0..rounds {
        let folder = TempDir::new_in(state)?;
        let start = Instant::now();
        machine.checkpoint(folder.path()).await?;
        let checkpoint = milliseconds(start);
        driver.remove(&spec.id).await?;
        spec.id = MachineId::random();
        let start = Instant::now();
        machine = answering(
            driver
                .restore(spec, folder.path(), Priority::Normal)
                .await?,
        )
        .await?;
        times.push(checkpoint + milliseconds(start));
    }
    Ok(times)
}

async fn answering(machine: Arc<dyn Machine>) -> Result<Arc<dyn Machine>> {
    let guest = Guest {
        link: machine.slot(),
        key: GuestKey::default(),
        patience: READY_WAIT,
    };
    guest.ready().await?;
    Ok(machine)
}
