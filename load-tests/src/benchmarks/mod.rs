//! The list of benchmarks. To add one, write a module that returns figures and name it here.

mod create;
mod gateway;
mod transfer;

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
}

impl Benchmark {
    pub async fn run(self, options: &Options) -> Result<Vec<Figure>> {
        match self {
            Self::Create => create::run(options).await,
            Self::Transfer => transfer::run(options).await,
            Self::Gateway => gateway::run(options).await,
        }
    }

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}
