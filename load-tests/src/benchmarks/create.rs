//! Create plus a first command from a warm pool, against the same command in a running sandbox.
//!
//! The two are measured in turns, so that a change in the machine's load touches both. The refill
//! that a create sets off runs during its first command, as it does in use.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::milliseconds;
use crate::Options;
use crate::e2b::Sandbox;
use crate::report::{Figure, Target, median};
use crate::server::Server;

/// Lets the server finish clearing away the last sample's sandbox.
const SETTLE: Duration = Duration::from_millis(200);

struct Case {
    label: &'static str,
    program: &'static str,
    args: &'static [&'static str],
    stdout: &'static str,
    target: Option<Target>,
}

const CASES: [Case; 2] = [
    Case {
        label: "bash -l -c 'echo hi'",
        program: "/bin/bash",
        args: &["-l", "-c", "echo hi"],
        stdout: "hi\n",
        target: Some(Target::AtMost(2.0)),
    },
    Case {
        label: "/bin/true",
        program: "/bin/true",
        args: &[],
        stdout: "",
        target: None,
    },
];

pub async fn run(options: &Options) -> Result<Vec<Figure>> {
    let server = Server::start(&options.berth, "").await?;
    let running = server.e2b.create(None).await?;
    let mut figures = Vec::new();
    for case in &CASES {
        figures.extend(case.measure(&server, &running, options.samples).await?);
    }
    Ok(figures)
}

impl Case {
    async fn measure(
        &self,
        server: &Server,
        running: &Sandbox,
        samples: u32,
    ) -> Result<[Figure; 4]> {
        // The baseline must not include a first command's cost.
        self.run_in(server, running).await?;
        let (mut alone, mut create, mut together) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..samples {
            quiet(server).await?;
            let start = Instant::now();
            self.run_in(server, running).await?;
            alone.push(milliseconds(start));

            quiet(server).await?;
            let start = Instant::now();
            let fresh = server.e2b.create(None).await?;
            create.push(milliseconds(start));
            self.run_in(server, &fresh).await?;
            together.push(milliseconds(start));

            let source = server
                .client
                .get(&fresh.id)
                .await?
                .info()
                .started_from
                .clone();
            ensure!(
                source.as_deref() == Some("pool"),
                "a sandbox started from {source:?}"
            );
            server.e2b.kill(&fresh).await?;
        }
        let [alone, create, together] = [alone, create, together].map(|times| median(&times));
        let label = self.label;
        let ratio = Figure::new(format!("{label}: ratio"), together / alone, "x");
        Ok([
            Figure::new(format!("{label}: in a running sandbox"), alone, "ms"),
            Figure::new(format!("{label}: create alone"), create, "ms"),
            Figure::new(
                format!("{label}: create plus first command"),
                together,
                "ms",
            ),
            self.target.into_iter().fold(ratio, Figure::with_target),
        ])
    }

    async fn run_in(&self, server: &Server, sandbox: &Sandbox) -> Result<()> {
        let stdout = server.e2b.run(sandbox, self.program, self.args).await?;
        ensure!(stdout == self.stdout, "{} printed {stdout:?}", self.label);
        Ok(())
    }
}

/// In this order, because the count of ready sandboxes lags behind a create.
async fn quiet(server: &Server) -> Result<()> {
    tokio::time::sleep(SETTLE).await;
    server.pools_are_full().await
}
