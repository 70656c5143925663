//! Thousands of lifetimes of real sandboxes, after which Berth must hold no more than it did.
//!
//! Holdings are measured between rounds, when no sandbox is left. A leak raises their floor, while
//! work that is still being cleared away raises only some measurements. So the lowest of the last
//! fifth is compared with the lowest of the second fifth; the first warms up.

mod holdings;
mod lifetime;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use berth_sdk::Filter;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::sleep;

use self::holdings::{Holdings, Kind};
use super::gateway::sites::Sites;
use crate::Options;
use crate::report::{Figure, Target};
use crate::server::Server;

const PARTS: usize = 5;
const ROUND: u32 = lifetime::CYCLE / 2;
/// One round for each of the [`PARTS`].
pub const MIN_LIFETIMES: i64 = 5 * ROUND as i64;
const AT_ONCE: usize = 2;
const SETTLE_TIME: Duration = Duration::from_millis(250);
const EMPTY_WAIT: Duration = Duration::from_secs(120);
/// With 5,000 lifetimes, this is 1 KiB for each that lies between the two floors.
const MEMORY_SLACK_MIB: f64 = 3.0;
/// Pools of connections, pipes and threads follow the load.
const POOL_SLACK: f64 = 8.0;

pub async fn run(options: &Options) -> Result<Vec<Figure>> {
    let sites = Sites::serve(1)?;
    let config = format!("scheduler.pool_target = 1\n{}", sites.config());
    let server = Server::start(&options.berth, &config).await?;
    let mut measurements = Vec::new();
    for first in (0..options.lifetimes).step_by(ROUND as usize) {
        let end = options.lifetimes.min(first + ROUND);
        let lives = stream::iter(first..end).map(async |number| {
            let lived = lifetime::live(&server, number).await;
            lived.with_context(|| format!("lifetime {number}"))
        });
        lives.buffer_unordered(AT_ONCE).try_collect::<()>().await?;
        none_is_left(&server).await?;
        server.pools_are_full().await?;
        let held = holdings::measure(&server)?;
        eprintln!("after {end} lifetimes: {}", describe(&held));
        measurements.push(held);
        sleep(SETTLE_TIME).await;
    }
    Ok(figures(&measurements))
}

async fn none_is_left(server: &Server) -> Result<()> {
    let deadline = Instant::now() + EMPTY_WAIT;
    while !server.client.list(&Filter::default()).await?.is_empty() {
        ensure!(Instant::now() < deadline, "a sandbox did not end");
        sleep(SETTLE_TIME).await;
    }
    Ok(())
}

fn describe(held: &Holdings) -> String {
    let each = held.iter().map(|((kind, name), value)| match kind {
        Kind::MemoryMib => format!("{name} {value:.1} MiB"),
        _ => format!("{name} {value}"),
    });
    each.collect::<Vec<_>>().join(", ")
}

fn figures(measurements: &[Holdings]) -> Vec<Figure> {
    let fifth = measurements.len() / PARTS;
    let (early, late) = (
        &measurements[fifth..2 * fifth],
        &measurements[measurements.len() - fifth..],
    );
    let mut figures = Vec::new();
    for key @ (kind, name) in early.iter().take(1).flat_map(Holdings::keys) {
        let floor = |part: &[Holdings]| part.iter().map(|held| held[key]).fold(f64::NAN, f64::min);
        let (unit, slack) = match kind {
            Kind::MemoryMib => ("MiB", MEMORY_SLACK_MIB),
            Kind::Descriptors | Kind::Threads => ("", POOL_SLACK),
            Kind::Count => ("", 0.0),
        };
        let growth = Figure::new(format!("{name}: growth"), floor(late) - floor(early), unit);
        figures.push(Figure::new(name, floor(late), unit));
        figures.push(growth.with_target(Target::AtMost(slack)));
    }
    figures
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::Report;

    fn passes(mounts: [u8; 10]) -> bool {
        let held = |count: u8| Holdings::from([((Kind::Count, "mounts".into()), count.into())]);
        let mut report = Report::default();
        report.add("soak", Ok(figures(&mounts.map(held))));
        report.passed()
    }

    #[test]
    fn a_leak_fails_and_a_warm_up_or_a_late_removal_does_not() {
        assert!(!passes([2, 2, 2, 2, 2, 2, 3, 3, 3, 3]));
        assert!(passes([0, 1, 2, 2, 2, 5, 2, 2, 2, 4]));
    }
}
