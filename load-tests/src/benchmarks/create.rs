//! Create and first output from a warm pool, against the same command in a running sandbox.
//!
//! Each create sets off a refill and is followed by a kill. The baseline runs late in each interval,
//! when those should be over, and also beforehand with no creates at all. The lower one counts, so
//! that a slow refill cannot pad it.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::e2b::{E2b, Sandbox};
use crate::load::{Latencies, Schedule};
use crate::probe::{PROBES, Probe};
use crate::report::Figure;
use crate::server::Server;
use crate::{Options, subject};

const BASELINE_SHIFT: f64 = 0.85;
const UNDISTURBED_PER_INTERVAL: u32 = 7;

/// One create and its first command, timed from when the create was due.
pub struct Turn {
    pub created: Duration,
    pub first_output: Duration,
    /// Unknown for another's server.
    pub started_from: Option<String>,
}

impl Turn {
    /// Kills the sandbox afterwards.
    pub async fn take(
        (e2b, server): (&E2b, Option<&Server>),
        template: &str,
        probe: &Probe,
        due: Instant,
    ) -> Result<Self> {
        let sandbox = e2b.create_from(template, None).await?;
        let created = due.elapsed();
        let first_output = e2b.probe(&sandbox, probe).await?.first_output - due;
        let started_from = match server {
            Some(server) => Some(server.started_from(&sandbox.id).await?),
            None => None,
        };
        e2b.kill(&sandbox).await?;
        Ok(Self {
            created,
            first_output,
            started_from,
        })
    }

    /// The time to the first output of a sandbox that must have been restored on demand.
    pub async fn restored(
        server: &Server,
        template: &str,
        probe: &Probe,
        due: Instant,
    ) -> Result<Duration> {
        let turn = Self::take((&server.e2b, Some(server)), template, probe, due).await?;
        let source = turn.started_from.unwrap_or_default();
        ensure!(source == "restore", "a sandbox started from {source:?}");
        Ok(turn.first_output)
    }
}

pub async fn run(options: &Options) -> Result<Vec<Figure>> {
    subject::measure(options, "", async |e2b, server| {
        let running = e2b.create(None).await?;
        let mut figures = Vec::new();
        for probe in &PROBES {
            figures.extend(compare(options, (e2b, server), &running, probe).await?);
        }
        Ok(figures)
    })
    .await
}

async fn compare(
    options: &Options,
    (e2b, server): (&E2b, Option<&Server>),
    running: &Sandbox,
    probe: &Probe,
) -> Result<Vec<Figure>> {
    // The baseline must not include a first command's cost.
    e2b.probe(running, probe).await?;
    if let Some(server) = server {
        server.pools_are_full().await?;
    }
    let count = match probe.has_targets {
        true => options.samples,
        false => options.few_samples(),
    };
    let create = async |due| Turn::take((e2b, server), &e2b.template, probe, due).await;
    let command = async |due: Instant| Ok(e2b.probe(running, probe).await?.first_output - due);
    let undisturbed = Schedule::every(options.interval() / UNDISTURBED_PER_INTERVAL, count);
    let undisturbed = Latencies::of(undisturbed.run(&command).await?)?;
    let schedule = Schedule::every(options.interval(), count);
    let (turns, between) = tokio::try_join!(
        schedule.run(create),
        schedule.shifted(BASELINE_SHIFT).run(command),
    )?;

    let between = Latencies::of(between)?;
    let median_ms = between.median_ms().min(undisturbed.median_ms());
    let p99_ms = between.p99_ms().min(undisturbed.p99_ms());
    let created = Latencies::of(turns.iter().map(|turn| turn.created))?;
    let both = Latencies::of(turns.iter().map(|turn| turn.first_output))?;
    let ratio = |name, value, bound| {
        Figure::new(probe.name(name), value, "x").with_target_if(probe.at_most(bound))
    };
    let mut figures = vec![
        Figure::latency(probe.name("in a running sandbox"), &undisturbed),
        Figure::latency(probe.name("the same, between creates"), &between),
        Figure::latency(probe.name("the create alone"), &created),
        Figure::latency(probe.name("create and first output"), &both),
        ratio("ratio of medians", both.median_ms() / median_ms, 1.5),
        ratio("ratio of p99s", both.p99_ms() / p99_ms, 3.0),
    ];
    if server.is_some() {
        let missed = |turn: &&Turn| turn.started_from.as_deref() != Some("pool");
        let misses = turns.iter().filter(missed).count() as f64;
        figures.push(Figure::new(
            probe.name("found the pool empty"),
            misses,
            "creates",
        ));
    }
    Ok(figures)
}
