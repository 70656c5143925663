//! A command through the API until its exit, against a program in the same guest that spawns it,
//! reads its output and waits for it. The two take turns, a few commands at a time, at one pace.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::e2b::{E2b, Sandbox};
use crate::load::{Latencies, Schedule};
use crate::probe::{PROBES, Probe};
use crate::report::Figure;
use crate::{Options, subject};

const SPAWNER: &str = include_str!("command.py");
const ROUNDS: u32 = 5;
const COMMANDS_PER_CREATE_INTERVAL: u32 = 14;

pub async fn run(options: &Options) -> Result<Vec<Figure>> {
    let interval = options.interval() / COMMANDS_PER_CREATE_INTERVAL;
    let count = options.samples.div_ceil(ROUNDS);
    subject::measure(options, super::NO_POOL, async |e2b, _| {
        let sandbox = e2b.create(None).await?;
        let mut figures = Vec::new();
        for probe in &PROBES {
            e2b.probe(&sandbox, probe).await?;
            let call = async |due: Instant| Ok(e2b.probe(&sandbox, probe).await?.ended - due);
            let (mut outside, mut inside) = (Vec::new(), Vec::new());
            for _ in 0..ROUNDS {
                outside.extend(Schedule::every(interval, count).run(&call).await?);
                inside.extend(spawn_inside(e2b, &sandbox, probe, interval, count).await?);
            }
            let (outside, inside) = (Latencies::of(outside)?, Latencies::of(inside)?);
            let ratio = outside.median_ms() / inside.median_ms();
            figures.extend([
                Figure::latency(probe.name("spawned inside the guest"), &inside),
                Figure::latency(probe.name("through the API"), &outside),
                Figure::new(probe.name("ratio"), ratio, "x").with_target_if(probe.at_most(1.2)),
            ]);
        }
        Ok(figures)
    })
    .await
}

async fn spawn_inside(
    e2b: &E2b,
    sandbox: &Sandbox,
    probe: &Probe,
    interval: Duration,
    count: u32,
) -> Result<Vec<Duration>> {
    let (count, interval) = (count.to_string(), interval.as_secs_f64().to_string());
    let mut args = vec!["-c", SPAWNER, &count, &interval, probe.program];
    args.extend(probe.args);
    let printed = e2b.run(sandbox, "python3", &args).await?;
    let times = printed.split_whitespace();
    times
        .map(|micros| Ok(Duration::from_micros(micros.parse()?)))
        .collect()
}
