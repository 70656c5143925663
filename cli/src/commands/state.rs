//! `stop`, `start`, `fork` and `snapshot`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use berth_sdk::{Client, Keep};
use chrono::Utc;
use clap::{Args, Subcommand};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish};
use serde_json::json;

use super::values::{parse_duration, show_duration};
use crate::output::{self, Output};

const SPINNER_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct Subject {
    /// Its ID or name
    sandbox: String,
    /// Leave memory and processes behind, so that it boots from its files
    #[arg(long)]
    files_only: bool,
}

impl Subject {
    fn keep(&self) -> Keep {
        match self.files_only {
            true => Keep::FilesOnly,
            false => Keep::Everything,
        }
    }
}

#[derive(Args)]
pub struct Stop {
    #[command(flatten)]
    subject: Subject,
}

impl Stop {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let sandbox = client.get(&self.subject.sandbox).await?;
        let info = with_spinner("Pausing", sandbox.pause(self.subject.keep())).await?;
        output.item(&info, &info.id)
    }
}

#[derive(Args)]
pub struct Start {
    #[command(flatten)]
    subject: Subject,
    /// The least that it lives from now, such as 90s, 15m or 2h [default: 5m]
    #[arg(long, value_name = "TIME", value_parser = parse_duration, allow_hyphen_values = true)]
    timeout: Option<Duration>,
}

impl Start {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let sandbox = client.get(&self.subject.sandbox).await?;
        let resume = sandbox.resume(self.subject.keep(), self.timeout);
        let info = with_spinner("Resuming", resume).await?;
        output.item(&info, &info.id)
    }
}

#[derive(Args)]
pub struct Fork {
    /// Its ID or name
    sandbox: String,
    /// How many copies to start
    #[arg(short = 'n', long, value_name = "N", default_value_t = 1)]
    count: u32,
    /// How long each lives, such as 90s, 15m or 2h [default: 5m]
    #[arg(long, value_name = "TIME", value_parser = parse_duration, allow_hyphen_values = true)]
    timeout: Option<Duration>,
}

impl Fork {
    /// Prints those that started even if others did not, since they are running.
    pub async fn run(self, client: &Client, output: Output) -> Result<ExitCode> {
        let source = client.get(&self.sandbox).await?;
        let mut status = ExitCode::SUCCESS;
        let mut started = Vec::new();
        for outcome in with_spinner("Forking", source.fork(self.count, self.timeout)).await? {
            match outcome {
                Ok(fork) => started.push(fork.info().clone()),
                Err(error) => {
                    output::note(&format!("a fork did not start: {error}"));
                    status = ExitCode::FAILURE;
                }
            }
        }
        output.lines(&started, started.iter().map(|info| &info.id))?;
        Ok(status)
    }
}

#[derive(Subcommand)]
pub enum Snapshot {
    /// Take a snapshot of a sandbox and print its ID, which `create` takes as a template
    Create {
        #[command(flatten)]
        subject: Subject,
        /// NAME or NAME:TAG. One that is in use moves to the new snapshot
        #[arg(long)]
        name: Option<String>,
    },
    /// List snapshots
    Ls {
        /// Only those taken of the sandbox with this ID
        #[arg(long, value_name = "ID")]
        sandbox: Option<String>,
    },
    /// Remove a snapshot
    Rm {
        /// Its ID or name
        snapshot: String,
    },
}

impl Snapshot {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        match self {
            Self::Create { subject, name } => {
                let sandbox = client.get(&subject.sandbox).await?;
                let taking = sandbox.snapshot(name.as_deref(), subject.keep());
                let snapshot = with_spinner("Storing", taking).await?;
                output.item(&snapshot, &snapshot.id)
            }
            Self::Ls { sandbox } => {
                let snapshots = client.snapshots(sandbox.as_deref()).await?;
                let headings = ["ID", "SANDBOX", "HOLDS", "ADDED", "AGE"];
                output.table(&snapshots, headings, |snapshot| {
                    let holds = if snapshot.has_memory {
                        "memory"
                    } else {
                        "files"
                    };
                    [
                        snapshot.id.clone(),
                        snapshot.sandbox.clone().unwrap_or_default(),
                        holds.into(),
                        HumanBytes(snapshot.bytes_stored).to_string(),
                        show_duration(Utc::now() - snapshot.created_at),
                    ]
                })
            }
            Self::Rm { snapshot } => {
                client.remove_snapshot(&snapshot).await?;
                output.item(&json!({ "id": snapshot }), &snapshot)
            }
        }
    }
}

/// It shows on standard error, and only if that is a terminal.
async fn with_spinner<T>(activity: &'static str, work: impl Future<Output = T>) -> T {
    let spinner = ProgressBar::new_spinner().with_message(activity);
    let spinner = spinner.with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(SPINNER_INTERVAL);
    work.await
}
