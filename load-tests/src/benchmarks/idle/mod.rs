//! What 30 idle sandboxes cost in memory and CPU, against as many machines of the bare runtime.
//!
//! Every guest has run one login shell. A sandbox is charged its cgroup, and its share of what the
//! server's own processes have grown by. Under gVisor the bare machines have no guest agent.

mod processes;

use std::collections::HashSet;
use std::fs;
use std::time::{Duration, Instant};

use anyhow::Result;
use berth_host_agent::cgroup::Cgroup;
use berth_model::Isolation;
use tokio::time::sleep;

use super::MIB;
use super::bare_runtime::BareRuntime;
use crate::Options;
use crate::probe::LOGIN_SHELL;
use crate::process_tree::Process;
use crate::report::{Figure, Target};
use crate::server::{HostedMachine, Server};

const CONFIG: &str = "host.memory_mib = 65536";
const SANDBOXES: u32 = 30;
const SETTLE: Duration = Duration::from_secs(3);
/// A multiple of the periods of the server's frequent chores.
const WINDOW: Duration = Duration::from_secs(10);
const BARE_INIT: &str = "#!/bin/sh\n/bin/bash -l -c 'echo hi'\nexec sleep infinity\n";

/// What some processes hold, and the CPU time that they have had.
#[derive(Clone, Copy, Default)]
struct Reading {
    memory_mib: f64,
    cpu: Duration,
}

impl Reading {
    fn add(&mut self, memory_bytes: u64, cpu: Duration) {
        self.memory_mib += memory_bytes as f64 / MIB as f64;
        self.cpu += cpu;
    }

    fn percent_since(self, earlier: Self, window: Duration) -> f64 {
        100.0
            * self
                .cpu
                .saturating_sub(earlier.cpu)
                .div_duration_f64(window)
    }
}

#[derive(Default)]
struct Readings {
    sandboxes: Reading,
    pools: Reading,
    own: Reading,
}

pub async fn run(options: &Options) -> Result<Vec<Figure>> {
    let server = Server::start(&options.berth, CONFIG).await?;
    server.pools_are_full().await?;
    let empty = read(&server)?;
    for _ in 0..SANDBOXES {
        let sandbox = server.e2b.create(None).await?;
        server.e2b.probe(&sandbox, &LOGIN_SHELL).await?;
    }
    sleep(SETTLE).await;
    server.pools_are_full().await?;
    let (before, start) = (read(&server)?, Instant::now());
    sleep(WINDOW).await;
    let (after, window) = (read(&server)?, start.elapsed());
    let model = server.machines()?.swap_remove(0);
    drop(server);
    let (bare_mib, bare_percent) = bare_machines(&model).await?;

    let each = |total: f64| total / f64::from(SANDBOXES);
    let sandbox_mib = each(after.sandboxes.memory_mib);
    let growth_mib = each(after.own.memory_mib - empty.own.memory_mib);
    let more_mib = sandbox_mib + growth_mib - each(bare_mib);
    let sandbox_percent = after.sandboxes.percent_since(before.sandboxes, window);
    let own_percent = after.own.percent_since(before.own, window)
        + after.pools.percent_since(before.pools, window);
    Ok(vec![
        Figure::new("memory of a bare machine", each(bare_mib), "MiB"),
        Figure::new("memory of a sandbox", sandbox_mib, "MiB"),
        Figure::new(
            "growth of Berth's own processes for each",
            growth_mib,
            "MiB",
        ),
        Figure::new(
            "memory for each sandbox, above the bare runtime's",
            more_mib,
            "MiB",
        )
        .with_target(Target::AtMost(5.0)),
        Figure::new(
            "memory of Berth's own processes",
            after.own.memory_mib,
            "MiB",
        ),
        Figure::new("memory of the pool", after.pools.memory_mib, "MiB"),
        Figure::new("CPU of a bare machine", each(bare_percent), "% of a core"),
        Figure::new("CPU of a sandbox", each(sandbox_percent), "% of a core"),
        Figure::new(
            "CPU of Berth's own processes and the pool",
            own_percent,
            "% of a core",
        )
        .with_target(Target::Under(2.0)),
    ])
}

fn read(server: &Server) -> Result<Readings> {
    let (mut readings, mut guests) = (Readings::default(), HashSet::new());
    for machine in server.machines()? {
        let cgroup = Cgroup::new(&server.installation()?, &machine.spec.id)?;
        let reading = match machine.sandbox {
            Some(_) => &mut readings.sandboxes,
            None => &mut readings.pools,
        };
        reading.add(
            cgroup.memory_bytes()?,
            Duration::from_nanos(cgroup.cpu_nanos()?),
        );
        guests.extend(cgroup.processes()?);
    }
    for process in processes::family(Process(server.pid()), &guests) {
        let cpu = processes::cpu_time(process).unwrap_or_default();
        readings.own.add(processes::memory_bytes(process), cpu);
    }
    Ok(readings)
}

/// The MiB that they hold together, and the percentage of a core that they use.
async fn bare_machines(model: &HostedMachine) -> Result<(f64, f64)> {
    let init = tempfile::NamedTempFile::new()?;
    fs::write(&init, BARE_INIT)?;
    // A VM's first root holds nothing but the guest agent, which mounts the image.
    let has_agent = model.isolation == Isolation::Firecracker;
    let bare = match has_agent {
        true => BareRuntime::like(model).await?,
        false => BareRuntime::with_init(model, init.path().into()).await?,
    };
    let mut machines = Vec::new();
    for _ in 0..SANDBOXES {
        if has_agent {
            let machine = bare.boot().await?;
            machine.run(&LOGIN_SHELL).await?;
            machines.push(machine);
        } else {
            machines.push(bare.power_on().await?);
        }
    }
    let read = || {
        let mut reading = Reading::default();
        for machine in &machines {
            let usage = machine.machine.usage()?;
            anyhow::ensure!(usage.memory_bytes > 0, "a bare machine has died");
            reading.add(usage.memory_bytes, Duration::from_nanos(usage.cpu_nanos));
        }
        Ok(reading)
    };
    sleep(SETTLE).await;
    let (before, start) = (read()?, Instant::now());
    sleep(WINDOW).await;
    let after = read()?;
    Ok((
        after.memory_mib,
        after.percent_since(before, start.elapsed()),
    ))
}
