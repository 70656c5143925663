//! What a create costs the control plane of a large fleet, against a tenth of that fleet.
//!
//! The cost is the CPU time of the replica, Postgres and Redis, beyond what they use for the same
//! hosts at rest. It includes all that a create sets off: reports, audit events and their chaining.

mod control_plane;
mod host;
mod load;
mod service;
mod simulation;

use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::time::{Instant, sleep};

use self::control_plane::PARTS;
use self::load::at_rate;
use self::simulation::{Created, SANDBOXES_PER_HOST, Simulation};
use crate::Options;
use crate::load::Latencies;
use crate::report::{Figure, Target};

const SHRINK: u32 = 10;
const TARGET: Target = Target::AtMost(1.3);
const ROUNDS: usize = 3;
const CALLS_PER_SECOND: u32 = 150;
/// With [`AFTERMATH`] these take five seconds, in which the slowest frequent upkeep runs once.
const CALLS_PER_ROUND: usize = 4 * CALLS_PER_SECOND as usize;
/// For the reports and the chaining that the last call sets off.
const AFTERMATH: Duration = Duration::from_secs(1);
const REST: Duration = Duration::from_secs(4);
const WARM_UPS_AT_ONCE: usize = 8;
/// The rates that are tried in turn, each for [`STEP_SECONDS`], until the p99 exceeds the limit.
const STEPS: [u32; 9] = [200, 300, 400, 500, 600, 800, 1000, 1500, 2000];
const STEP_SECONDS: u32 = 3;
const STEP_P99_MS: f64 = 250.0;

/// What was used over some stretches of time.
#[derive(Default)]
struct Use {
    seconds: f64,
    /// Of each of [`PARTS`].
    cpu_seconds: [f64; 3],
    reports: u64,
}

impl Use {
    async fn add<T>(
        &mut self,
        fleet: &Simulation,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let reports = || fleet.total(|host| host.reports);
        let (start, reports_before) = (Instant::now(), reports());
        let before = fleet.control_plane.cpu_seconds()?;
        let outcome = work.await?;
        sleep(AFTERMATH).await;
        let after = fleet.control_plane.cpu_seconds()?;
        for (part, total) in self.cpu_seconds.iter_mut().enumerate() {
            *total += after[part] - before[part];
        }
        self.seconds += start.elapsed().as_secs_f64();
        self.reports += reports() - reports_before;
        Ok(outcome)
    }

    fn cores(&self) -> f64 {
        self.cpu_seconds.iter().sum::<f64>() / self.seconds
    }

    /// For each of [`PARTS`].
    fn milliseconds_per_call(&self, at_rest: &Self) -> [f64; 3] {
        std::array::from_fn(|part| {
            let anyway = at_rest.cpu_seconds[part] / at_rest.seconds * self.seconds;
            (self.cpu_seconds[part] - anyway) * 1000.0 / (ROUNDS * CALLS_PER_ROUND) as f64
        })
    }
}

struct Costs {
    hosts: u32,
    at_rest: Use,
    creating: Use,
    killing: Use,
    creates: Latencies,
    replica_mib: f64,
}

pub async fn run(options: &Options) -> Result<Vec<Figure>> {
    // Each host takes three descriptors.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;

    let fleet = Simulation::start(&options.berth.path, options.hosts / SHRINK).await?;
    let small = Costs::measure(&fleet, options.hosts / SHRINK).await?;
    fleet.stop().await?;
    let fleet = Simulation::start(&options.berth.path, options.hosts).await?;
    let large = Costs::measure(&fleet, options.hosts).await?;
    let rate = highest_rate(&fleet).await?;
    fleet.stop().await?;

    let ratio = |name, cost: fn(&Costs) -> f64| Figure::new(name, cost(&large) / cost(&small), "x");
    let mut figures = Vec::from_iter([&small, &large].into_iter().flat_map(Costs::figures));
    figures.extend([
        ratio("CPU per create: ratio", Costs::create_ms).with_target(TARGET),
        ratio("CPU per host at rest: ratio", Costs::host_ms).with_target(TARGET),
        ratio("median create: ratio", |costs| costs.creates.median_ms()),
        Figure::new("creates a second (aim: 500)", rate.into(), "/s"),
    ]);
    Ok(figures)
}

impl Costs {
    async fn measure(fleet: &Simulation, hosts: u32) -> Result<Self> {
        // The first start on a host also connects to it.
        let warm_ups = (2 * hosts as usize).max(CALLS_PER_ROUND);
        let creates = stream::iter(0..warm_ups).map(|number| fleet.create(number));
        let created: Vec<_> = creates.buffered(WARM_UPS_AT_ONCE).try_collect().await?;
        let kills = stream::iter(created).map(Created::kill);
        kills.buffered(WARM_UPS_AT_ONCE).try_collect::<()>().await?;
        sleep(AFTERMATH).await;

        let [mut at_rest, mut creating, mut killing] = <[Use; 3]>::default();
        let mut latencies = Vec::new();
        for _ in 0..ROUNDS {
            let rest = async {
                sleep(REST).await;
                Ok(())
            };
            at_rest.add(fleet, rest).await?;
            let calls = (0..CALLS_PER_ROUND).map(|number| fleet.create(number));
            let load = at_rate(CALLS_PER_SECOND, calls);
            let (created, waits) = creating.add(fleet, load).await?;
            latencies.extend(waits);
            let load = at_rate(CALLS_PER_SECOND, created.into_iter().map(Created::kill));
            killing.add(fleet, load).await?;
        }
        fleet.check(0).await?;
        Ok(Self {
            hosts,
            at_rest,
            creating,
            killing,
            creates: Latencies::of(latencies)?,
            replica_mib: fleet.control_plane.replica_heap_mib()?,
        })
    }

    fn create_ms(&self) -> f64 {
        let parts = self.creating.milliseconds_per_call(&self.at_rest);
        parts.iter().sum()
    }

    /// In each second.
    fn host_ms(&self) -> f64 {
        self.at_rest.cores() * 1000.0 / f64::from(self.hosts)
    }

    fn figures(&self) -> Vec<Figure> {
        let (hosts, mut figures) = (self.hosts, Vec::new());
        let mut add = |name: &str, value, unit| {
            figures.push(Figure::new(format!("{hosts} hosts: {name}"), value, unit));
        };
        add("sandboxes", (hosts * SANDBOXES_PER_HOST).into(), "");
        let reports = self.at_rest.reports as f64 / self.at_rest.seconds;
        add("reports at rest", reports, "/s");
        add("CPU at rest", self.at_rest.cores() * 100.0, "% of a core");
        add("memory of berth serve", self.replica_mib, "MiB");
        add("CPU per create", self.create_ms(), "ms");
        let parts = self.creating.milliseconds_per_call(&self.at_rest);
        for (part, milliseconds) in PARTS.into_iter().zip(parts) {
            add(&format!("CPU per create, in {part}"), milliseconds, "ms");
        }
        let parts = self.killing.milliseconds_per_call(&self.at_rest);
        add("CPU per kill", parts.iter().sum(), "ms");
        add("create, p99", self.creates.p99_ms(), "ms");
        let name = format!("{hosts} hosts: create, median");
        figures.push(Figure::latency(name, &self.creates));
        figures
    }
}

/// The last of [`STEPS`] that the control plane keeps up with, or 0.
async fn highest_rate(fleet: &Simulation) -> Result<u32> {
    let (mut highest, mut created) = (0, 0);
    for rate in STEPS {
        let calls = (0..(rate * STEP_SECONDS) as usize).map(|number| fleet.create(number));
        let (_, latencies) = at_rate(rate, calls).await?;
        created += latencies.len();
        if Latencies::of(latencies)?.p99_ms() > STEP_P99_MS {
            break;
        }
        highest = rate;
    }
    fleet.check(created).await?;
    Ok(highest)
}
