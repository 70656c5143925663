//! The first page of each of the console's lists, with many rows and with a hundredth of them.
//!
//! Two installations run side by side and are asked in turn, so that a busy moment slows both.

use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::milliseconds;
use crate::Options;
use crate::report::{Figure, Target, median};
use crate::server::{Berth, Server};

const CONFIG: &str = "scheduler.pool_target = 0";
const SEED: &str = include_str!("lists.sql");
const SANDBOXES: u32 = 10_000;
const AUDIT_ROWS: u32 = 1_000_000;
const SHRINK: u32 = 100;
/// More than the five runs after which Postgres may settle on one plan for a statement.
const WARM_UP: u32 = 8;
/// As the console asks. The smaller installation can fill every page.
const SANDBOX_PAGE: &str = "sandboxes?limit=25";
const AUDIT_PAGE: &str = "audit?newest_first=true&limit=50";
/// Each list's name, page and filter. `lists.sql` makes the filters' values rare and old.
const LISTS: [(&str, &str, &str); 9] = [
    ("sandboxes", SANDBOX_PAGE, ""),
    ("ended sandboxes", SANDBOX_PAGE, "&state=ended"),
    ("approvals", "approvals?limit=25", ""),
    ("audit", AUDIT_PAGE, ""),
    ("a timeline", AUDIT_PAGE, "&sandbox=seeded-1"),
    ("audit by kind", AUDIT_PAGE, "&kind=secret.use"),
    ("audit by family", AUDIT_PAGE, "&kind=secret"),
    ("audit by actor", AUDIT_PAGE, "&actor=person:rare"),
    ("audit by outcome", AUDIT_PAGE, "&outcome=expired"),
];
/// These read every sandbox or every denial of the last day, so they have no target.
const SCANS: [(&str, &str); 2] = [
    ("a search that finds nothing", "sandboxes?search=absent"),
    ("the overview", "overview"),
];

pub async fn run(options: &Options) -> Result<Vec<Figure>> {
    let small = seeded(&options.berth, SHRINK).await?;
    let large = seeded(&options.berth, 1).await?;
    let mut figures = Vec::new();
    for (name, page, filter) in LISTS {
        let path = format!("{page}{filter}");
        for server in [&small, &large] {
            let answer: Value = serde_json::from_slice(&server.get(&path).await?)?;
            ensure!(answer["next_cursor"].is_string(), "{path} is not full");
        }
        let (few, many) = medians([&small, &large], &path, options.samples).await?;
        figures.push(Figure::new(name, many, "ms"));
        let ratio = Figure::new(format!("{name}: ratio"), many / few, "x");
        figures.push(ratio.with_target(Target::AtMost(2.0)));
    }
    for (name, path) in SCANS {
        let (few, many) = medians([&small, &large], path, options.samples).await?;
        figures.push(Figure::new(name, many, "ms"));
        figures.push(Figure::new(format!("{name}: ratio"), many / few, "x"));
    }
    Ok(figures)
}

async fn seeded(berth: &Berth, shrink: u32) -> Result<Server> {
    let server = Server::start(berth, CONFIG).await?;
    let script = server.data_dir().join("lists.sql");
    std::fs::write(&script, SEED)?;
    let output = Command::new("psql")
        .args(["--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1"])
        .arg(format!("--set=sandboxes={}", SANDBOXES / shrink))
        .arg(format!("--set=audit_rows={}", AUDIT_ROWS / shrink))
        .arg(format!(
            "--host=/run/berth/{}/postgres",
            server.installation()?
        ))
        .args(["--username=berth", "--dbname=postgres", "--file"])
        .arg(script)
        .output()
        .context("cannot run psql")?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "seeding failed: {complaint}");
    Ok(server)
}

async fn medians(servers: [&Server; 2], path: &str, samples: u32) -> Result<(f64, f64)> {
    let mut times = [Vec::new(), Vec::new()];
    for round in 0..WARM_UP + samples {
        for (server, times) in servers.iter().zip(&mut times) {
            let start = Instant::now();
            server.get(path).await?;
            if round >= WARM_UP {
                times.push(milliseconds(start));
            }
        }
    }
    Ok((median(&times[0]), median(&times[1])))
}
