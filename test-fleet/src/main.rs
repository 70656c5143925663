//! Starts a test fleet, prints the variables that point clients at it, and runs until it is stopped.

use std::path::PathBuf;

use anyhow::Result;
use berth_test_fleet::{Fleet, Options};
use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};

/// Runs two replicas and three hosts in network namespaces, and prints `export` lines (as root).
#[derive(Parser)]
struct Arguments {
    /// The program to run [default: the `berth` beside this one]
    #[arg(long, value_name = "PATH")]
    berth: Option<PathBuf>,
    /// The balancer's port on loopback [default: a free one]
    #[arg(long, default_value_t = 0, hide_default_value = true)]
    port: u16,
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let beside = std::env::current_exe()?.with_file_name("berth");
    let options = Options {
        port: arguments.port,
        ..Options::new(arguments.berth.unwrap_or(beside))
    };
    let fleet = Fleet::start(options).await?;
    for (name, value) in &fleet.variables {
        println!("export {name}={value}");
    }
    eprintln!(
        "The fleet is ready; its logs are in {}/*/log. Ctrl-C removes it.",
        fleet.folder().display()
    );
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        _ = tokio::signal::ctrl_c() => {}
        _ = terminate.recv() => {}
    }
    Ok(())
}
