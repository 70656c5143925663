//! Berth's benchmarks. Each target is a ratio or a difference measured within one run, so that it
//! means the same on any machine.

mod benchmarks;
mod e2b;
mod load;
mod probe;
mod process_tree;
mod report;
mod server;
mod subject;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};

use crate::benchmarks::{Benchmark, soak};
use crate::report::Report;
use crate::server::Berth;
use crate::subject::Foreign;

/// Runs benchmarks, each against a `berth up` of its own, which needs root.
#[derive(Parser)]
struct Options {
    /// Which to run [default: all but interpreter and soak]
    benchmarks: Vec<Benchmark>,
    #[command(flatten)]
    berth: Berth,
    /// Where to write the figures
    #[arg(long, default_value = "bench.json")]
    json: PathBuf,
    /// How many times each latency is measured. Slow ones are measured a quarter as often
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    samples: u32,
    /// The time from one create to the next. Other schedules keep in proportion to it
    #[arg(long, default_value_t = 700, value_parser = clap::value_parser!(u32).range(1..))]
    interval_ms: u32,
    /// The size of each transfer and download
    #[arg(long, default_value_t = 1024, value_parser = clap::value_parser!(u32).range(1..))]
    transfer_mib: u32,
    /// The simulated hosts of the larger fleet
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(10..=5000))]
    hosts: u32,
    /// How many sandboxes the soak goes through
    #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u32).range(soak::MIN_LIFETIMES..))]
    lifetimes: u32,
    #[command(flatten)]
    foreign: Foreign,
}

impl Options {
    fn interval(&self) -> Duration {
        Duration::from_millis(self.interval_ms.into())
    }

    fn few_samples(&self) -> u32 {
        self.samples.div_ceil(4)
    }
}

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let options = Options::parse();
    let mut usual = Benchmark::value_variants().to_vec();
    usual.retain(|benchmark| !matches!(benchmark, Benchmark::Interpreter | Benchmark::Soak));
    let chosen = match options.benchmarks.as_slice() {
        [] => usual.as_slice(),
        chosen => chosen,
    };
    let mut report = Report::default();
    for benchmark in chosen {
        // Dropping a benchmark removes its installation.
        tokio::select! {
            outcome = benchmark.run(&options) => report.add(&benchmark.name(), outcome),
            _ = tokio::signal::ctrl_c() => anyhow::bail!("interrupted"),
        }
    }
    std::fs::write(&options.json, report.to_json(&options)?)
        .with_context(|| format!("cannot write {}", options.json.display()))?;
    println!(
        "{}; figures in {}",
        report.verdict(),
        options.json.display()
    );
    Ok(match report.passed() {
        true => ExitCode::SUCCESS,
        false => ExitCode::FAILURE,
    })
}
