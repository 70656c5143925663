//! The list of benchmarks. To add one, write a module that returns figures and name it here.

mod bare_runtime;
mod burst;
mod command;
mod copy;
mod create;
mod fleet;
mod gateway;
mod idle;
mod interpreter;
mod lists;
mod numpy;
mod pause;
mod rebuild;
mod restore;
pub mod soak;
mod transfer;

use std::time::Instant;

use anyhow::Result;
use clap::ValueEnum;

use crate::Options;
use crate::report::Figure;

const MIB: usize = 1 << 20;
/// Sandboxes share their pages, so their limits may add up to more than a small machine has.
const NO_POOL: &str = "scheduler.pool_target = 0\nhost.memory_mib = 65536";

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Benchmark {
    /// Create and first output from a warm pool, against that command in a running sandbox
    Create,
    /// The same with an empty pool, against the bare runtime's restore
    Restore,
    /// The same for a template with numpy loaded, against the bare runtime's cold start
    Numpy,
    /// 20 creates at once, against the bare runtime restoring 20
    Burst,
    /// A command through the API, against spawning it inside the guest
    Command,
    /// A file each way against plain TCP, and the server's memory meanwhile
    Transfer,
    /// The memory and CPU of 30 idle sandboxes, against the bare runtime's
    Idle,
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
    /// Create plus `import pandas`, against a new kernel. It runs only when named
    Interpreter,
    /// What is left behind by thousands of sandboxes. It runs only when named
    Soak,
}

impl Benchmark {
    pub async fn run(self, options: &Options) -> Result<Vec<Figure>> {
        if options.foreign.api_url.is_some() && !self.runs_on_any_server() {
            return Ok(vec![Figure::skipped("all of it")]);
        }
        match self {
            Self::Create => create::run(options).await,
            Self::Restore => restore::run(options).await,
            Self::Numpy => numpy::run(options).await,
            Self::Burst => burst::run(options).await,
            Self::Command => command::run(options).await,
            Self::Idle => idle::run(options).await,
            Self::Copy => copy::run(options).await,
            Self::Transfer => transfer::run(options).await,
            Self::Pause => pause::run(options).await,
            Self::Rebuild => rebuild::run(options).await,
            Self::Lists => lists::run(options).await,
            Self::Fleet => fleet::run(options).await,
            Self::Interpreter => interpreter::run(options).await,
            Self::Soak => soak::run(options).await,
            Self::Gateway => gateway::run(options).await,
        }
    }

    fn runs_on_any_server(self) -> bool {
        matches!(
            self,
            Self::Create | Self::Burst | Self::Command | Self::Transfer | Self::Interpreter
        )
    }

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

fn milliseconds(since: Instant) -> f64 {
    since.elapsed().as_secs_f64() * 1000.0
}
