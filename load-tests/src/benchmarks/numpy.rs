//! Create and first output with an empty pool, for a template in which Python has loaded numpy,
//! against the bare runtime booting the same image and loading it.
//!
//! The template's build fetches numpy from the machine's package index.

use std::time::Instant;

use anyhow::{Result, ensure};

use super::NO_POOL;
use super::bare_runtime::BareRuntime;
use super::create::Turn;
use super::rebuild::build;
use crate::Options;
use crate::load::{Latencies, Schedule};
use crate::probe::PROBES;
use crate::report::Figure;
use crate::server::Server;

const TEMPLATE: &str = "numpy";
const LOAD: &str =
    "import numpy, os, signal; open('/tmp/loaded', 'w'); os.write(1, b'loaded'); signal.pause()";

/// With pip's cache the step writes over 64 MiB. Its files are then merged into the root image,
/// which is all that the bare runtime gets.
fn dockerfile() -> String {
    format!(
        r#"FROM base
RUN pip install --only-binary :all: numpy==2.4.6
CMD exec python3 -c "{LOAD}"
HEALTHCHECK CMD test -e /tmp/loaded
"#
    )
}

pub async fn run(options: &Options) -> Result<Vec<Figure>> {
    let server = Server::start(&options.berth, NO_POOL).await?;
    build(&server.client, TEMPLATE, &dockerfile()).await?;
    let model = server.e2b.create_from(TEMPLATE, None).await?;
    // It fails unless the restored sandbox has the library in a living process.
    let is_loaded = "grep -q _multiarray_umath /proc/$(pgrep -x python3)/maps";
    server
        .e2b
        .run(&model, "/bin/sh", &["-c", is_loaded])
        .await?;
    let bare = BareRuntime::like(&server.machine_of(&model.id)?).await?;
    server.e2b.kill(&model).await?;
    bare.prepare(1).await?;

    let mut figures = Vec::new();
    for probe in &PROBES {
        let create = async |due| Turn::restored(&server, TEMPLATE, probe, due).await;
        let cold_start = async |due: Instant| {
            let machine = bare.boot().await?;
            let printed = machine.launch("python3", &["-c", LOAD]).await?;
            ensure!(printed == "loaded", "Python printed {printed:?}");
            let first_output = machine.run(probe).await?.first_output - due;
            bare.remove(machine).await?;
            bare.prepare(1).await?;
            Ok(first_output)
        };
        let schedule = Schedule::every(options.interval() * 3, options.few_samples().div_ceil(3));
        let (ours, theirs) =
            tokio::try_join!(schedule.run(create), schedule.shifted(0.3).run(cold_start))?;
        let (ours, theirs) = (Latencies::of(ours)?, Latencies::of(theirs)?);
        let ratio = ours.median_ms() / theirs.median_ms();
        figures.extend([
            Figure::latency(probe.name("the bare cold start and first output"), &theirs),
            Figure::latency(probe.name("create and first output"), &ours),
            Figure::new(probe.name("ratio"), ratio, "x").with_target_if(probe.at_most(0.5)),
        ]);
    }
    Ok(figures)
}
