//! Create plus a first `import pandas` cell, against starting a kernel and running that cell in a
//! running sandbox. No pool is kept, so each create restores the template.

use std::time::Instant;

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use crate::e2b::{E2b, Sandbox};
use crate::load::Latencies;
use crate::report::{Figure, Target};
use crate::server::Server;
use crate::{Options, subject};

const TEMPLATE: &str = "code-interpreter-v1";
const CELL: &str = "import pandas; print(pandas.Series([40, 2]).sum())";
const TURNS: usize = 7;

pub async fn run(options: &Options) -> Result<Vec<Figure>> {
    subject::measure(options, super::NO_POOL, async |e2b, server| {
        if let Some(server) = server {
            build(server).await?;
        }
        let running = e2b.create_from(TEMPLATE, None).await?;
        // The baseline must not include reading pandas for the first time.
        in_new_kernel(e2b, &running).await?;
        let (mut created, mut started) = (Vec::new(), Vec::new());
        for _ in 0..TURNS {
            let start = Instant::now();
            let sandbox = e2b.create_from(TEMPLATE, None).await?;
            run_cell(e2b, &sandbox, &Value::Null).await?;
            created.push(start.elapsed());
            e2b.kill(&sandbox).await?;

            let start = Instant::now();
            in_new_kernel(e2b, &running).await?;
            started.push(start.elapsed());
        }
        let (created, started) = (Latencies::of(created)?, Latencies::of(started)?);
        let share = 100.0 * created.median_ms() / started.median_ms();
        Ok(vec![
            Figure::latency("a new kernel and `import pandas`", &started),
            Figure::latency("create and `import pandas`", &created),
            Figure::new("that, of the new kernel", share, "%").with_target(Target::Under(33.3)),
        ])
    })
    .await
}

async fn build(server: &Server) -> Result<()> {
    let id = server.client.build_built_in(TEMPLATE, false).await?.id;
    match server.client.follow_build(&id, |_| {}).await?.error {
        Some(error) => bail!("the build of {TEMPLATE} failed: {error}"),
        None => Ok(()),
    }
}

async fn in_new_kernel(e2b: &E2b, sandbox: &Sandbox) -> Result<()> {
    let new = json!({"language": "python"});
    let context = e2b.interpreter(sandbox, "/contexts", &new).await?;
    let context: Value = serde_json::from_str(&context)?;
    run_cell(e2b, sandbox, &context["id"]).await
}

async fn run_cell(e2b: &E2b, sandbox: &Sandbox, context: &Value) -> Result<()> {
    let cell = json!({"code": CELL, "context_id": context});
    let events = e2b.interpreter(sandbox, "/execute", &cell).await?;
    ensure!(events.contains(r#""42"#), "the cell answered {events}");
    Ok(())
}
