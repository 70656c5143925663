//! Create and first output with an empty pool, against the bare runtime's restore and that command.

use std::time::Instant;

use anyhow::Result;

use super::NO_POOL;
use super::bare_runtime::BareRuntime;
use super::create::Turn;
use crate::Options;
use crate::load::{Latencies, Schedule};
use crate::probe::PROBES;
use crate::report::Figure;
use crate::server::Server;

pub async fn run(options: &Options) -> Result<Vec<Figure>> {
    let server = Server::start(&options.berth, NO_POOL).await?;
    let model = server.e2b.create(None).await?;
    let bare = BareRuntime::like(&server.machine_of(&model.id)?).await?;
    server.e2b.kill(&model).await?;
    let seed = bare.seed().await?;
    bare.prepare(1).await?;

    let mut figures = Vec::new();
    for probe in &PROBES {
        let create = async |due| Turn::restored(&server, "base", probe, due).await;
        let restore = async |due: Instant| {
            let machine = bare.restore(&seed).await?;
            let first_output = machine.run(probe).await?.first_output - due;
            bare.remove(machine).await?;
            bare.prepare(1).await?;
            Ok(first_output)
        };
        let schedule = Schedule::every(options.interval().mul_f64(1.3), options.few_samples());
        let (ours, theirs) =
            tokio::try_join!(schedule.run(create), schedule.shifted(0.5).run(restore))?;
        let (ours, theirs) = (Latencies::of(ours)?, Latencies::of(theirs)?);
        let ratio = ours.median_ms() / theirs.median_ms();
        figures.extend([
            Figure::latency(probe.name("the bare restore and first output"), &theirs),
            Figure::latency(probe.name("create and first output"), &ours),
            Figure::new(probe.name("ratio"), ratio, "x").with_target_if(probe.at_most(1.25)),
        ]);
    }
    Ok(figures)
}
