//! The list of benchmarks. To add one, write a module that returns figures and name it here.

mod bare_runtime;
mod copy;
mod create;
mod fleet;
mod gateway;
mod lists;
mod pause;
mod rebuild;
pub mod soak;
mod transfer;

use std::time::Instant;

use anyhow::Result;
use clap::ValueEnum;

use crate::Options;
use crate::report::Figure;

const MIB: usize = 1 << 20;

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Benchmark {
    /// Create plus a first command, against that command in a running sandbox
    Create,
    /// The server's memory during a large upload and download
    Transfer,
    /// A download through the gateway, against plain TCP
    Gateway,
    /// What a pause stores, its time against the bare runtime's, and the cost of forks
    Pause,
    /// A template's rebuild with nothing changed, against its first build
    Rebuild,
    /// Copying a repository of 20,000 files in, against a tar pipe
    Copy,
    /// The first page of each list with many rows, against a hundredth of them
    Lists,
    /// The control plane's cost per create with many simulated hosts, against a tenth of them
    Fleet,
    /// What is left behind by thousands of sandboxes. It runs only when named
    Soak,
}

impl Benchmark {
    pub async fn run(self, options: &Options) -> Result<Vec<Figure>> {
        match self {
            Self::Create => create::run(options).await,
            Self::Copy => copy::run(options).await,
            Self::Transfer => transfer::run(options).await,
            Self::Pause => pause::run(options).await,
            Self::Rebuild => rebuild::run(options).await,
            Self::Lists => lists::run(options).await,
            Self::Fleet => fleet::run(options).await,
            Self::Soak => soak::run(options).await,
            Self::Gateway => gateway::run(options).await,
        }
    }

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

fn milliseconds(since: Instant) -> f64 {
    since.elapsed().as_secs_f64() * 1000.0
}
