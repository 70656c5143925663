//! Twenty creates at the same instant with an empty pool, against the bare runtime restoring twenty.
//! Each is followed by a command, and a burst lasts until the last of those has printed.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::{join_all, try_join_all};
use tempfile::TempDir;

use super::NO_POOL;
use super::bare_runtime::BareRuntime;
use crate::e2b::E2b;
use crate::load::Latencies;
use crate::probe::LOGIN_SHELL;
use crate::report::{Figure, Target, median};
use crate::{Options, subject};

const SIZE: usize = 20;
const ROUNDS: usize = 3;
/// For the kernel to free the last burst's namespaces and cgroups.
const SETTLE: Duration = Duration::from_millis(1500);

/// When each member of each burst printed.
#[derive(Default)]
struct Bursts(Vec<Vec<Duration>>);

impl Bursts {
    fn length_ms(&self) -> f64 {
        let ends = self.0.iter().filter_map(|burst| burst.iter().max());
        let ends: Vec<_> = ends.map(|end| end.as_secs_f64() * 1000.0).collect();
        median(&ends)
    }

    fn figures(&self, what: &str) -> Result<[Figure; 2]> {
        let each = Latencies::of(self.0.concat())?;
        Ok([
            Figure::latency(format!("{SIZE} {what}: each one's first output"), &each),
            Figure::new(
                format!("{SIZE} {what}: the last one's"),
                self.length_ms(),
                "ms",
            ),
        ])
    }
}

pub async fn run(options: &Options) -> Result<Vec<Figure>> {
    subject::measure(options, NO_POOL, async |e2b, server| {
        let mut bare = None;
        if let Some(server) = server {
            let model = e2b.create(None).await?;
            let runtime = BareRuntime::like(&server.machine_of(&model.id)?).await?;
            e2b.kill(&model).await?;
            bare = Some((runtime.seed().await?, runtime));
        }
        let (mut ours, mut theirs) = (Bursts::default(), Bursts::default());
        for _ in 0..ROUNDS {
            ours.0.push(create_all(e2b).await?);
            if let Some((server, (seed, runtime))) = server.zip(bare.as_ref()) {
                server.machines_are_gone().await?;
                theirs.0.push(restore_all(runtime, seed).await?);
            }
        }

        let errors = (SIZE * ROUNDS - ours.0.concat().len()) as f64;
        let mut figures = Vec::from(ours.figures("creates")?);
        figures.push(Figure::new("errors", errors, "creates").with_target(Target::AtMost(0.0)));
        if bare.is_none() {
            figures.push(Figure::skipped("ratio to the bare runtime"));
            return Ok(figures);
        }
        let ratio = ours.length_ms() / theirs.length_ms();
        figures.extend(theirs.figures("bare restores")?);
        figures.push(Figure::new("ratio", ratio, "x").with_target(Target::AtMost(1.25)));
        Ok(figures)
    })
    .await
}

/// Leaves out those that failed.
async fn create_all(e2b: &E2b) -> Result<Vec<Duration>> {
    tokio::time::sleep(SETTLE).await;
    let due = Instant::now();
    let outcomes = join_all((0..SIZE).map(|_| async {
        let sandbox = e2b.create(None).await?;
        anyhow::Ok(e2b.probe(&sandbox, &LOGIN_SHELL).await?.first_output - due)
    }));
    let outcomes = outcomes.await.into_iter();
    let succeeded = outcomes.filter_map(|outcome| {
        let failed = |error: &anyhow::Error| eprintln!("in a burst: {error:#}");
        outcome.inspect_err(failed).ok()
    });
    let times = succeeded.collect();
    e2b.kill_all().await?;
    Ok(times)
}

async fn restore_all(bare: &BareRuntime, seed: &TempDir) -> Result<Vec<Duration>> {
    bare.prepare(SIZE).await?;
    tokio::time::sleep(SETTLE).await;
    let due = Instant::now();
    let restored = try_join_all((0..SIZE).map(|_| async {
        let machine = bare.restore(seed).await?;
        anyhow::Ok((machine.run(&LOGIN_SHELL).await?.first_output - due, machine))
    }));
    let (times, machines): (Vec<_>, Vec<_>) = restored.await?.into_iter().unzip();
    try_join_all(machines.into_iter().map(|machine| bare.remove(machine))).await?;
    Ok(times)
}
