//! Starts a test fleet, either for clients to use or for a chaos run.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use berth_test_fleet::chaos::{Chaos, Plan};
use berth_test_fleet::{Fleet, Options};
use clap::{Args, Parser, Subcommand};
use tokio::signal::unix::{SignalKind, signal};

/// Runs two replicas and three hosts in network namespaces, and prints `export` lines (as root).
#[derive(Parser)]
struct Arguments {
    /// The program to run [default: the `berth` beside this one]
    #[arg(long, value_name = "PATH", global = true)]
    berth: Option<PathBuf>,
    /// The balancer's port on loopback [default: a free one]
    #[arg(long, default_value_t = 0, hide_default_value = true)]
    port: u16,
    #[command(subcommand)]
    instead: Option<Instead>,
}

#[derive(Subcommand)]
enum Instead {
    /// Does mixed work while parts of the fleet fail, and checks that nothing was lost or leaked
    Chaos(ChaosArguments),
}

#[derive(Args)]
struct ChaosArguments {
    /// Decides the faults and the work [default: a random one]
    #[arg(long)]
    seed: Option<u64>,
    /// Rounds of two faults at once. Every five hold each kind of fault
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// A host that is silent for over 20 s loses its sandboxes
    #[arg(long, value_name = "SECONDS", default_value_t = 25)]
    longest_fault: u16,
}

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let arguments = Arguments::parse();
    let beside = std::env::current_exe()?.with_file_name("berth");
    let berth = arguments.berth.unwrap_or(beside);
    match arguments.instead {
        Some(Instead::Chaos(arguments)) => Ok(chaos(berth, arguments).await),
        None => offer(berth, arguments.port)
            .await
            .map(|()| ExitCode::SUCCESS),
    }
}

async fn offer(berth: PathBuf, port: u16) -> Result<()> {
    let options = Options {
        port,
        ..Options::new(berth)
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

async fn chaos(berth: PathBuf, arguments: ChaosArguments) -> ExitCode {
    let seed = (arguments.seed).unwrap_or_else(|| rand::random::<u32>().into());
    let plan = Plan {
        rounds: arguments.rounds.into(),
        longest_fault: Duration::from_secs(arguments.longest_fault.into()),
    };
    eprintln!("Starting the fleet for seed {seed}");
    let run = async {
        let mut chaos = Chaos::start(Chaos::options(berth), seed).await?;
        let report = async {
            chaos.run(plan).await?;
            chaos.check_all().await
        };
        let report = report.await;
        eprintln!("The logs are in {}", chaos.fleet.keep_logs()?.display());
        report
    };
    match run.await {
        Ok(report) => {
            println!("{report}");
            ExitCode::from(u8::from(!report.passed()))
        }
        Err(error) => {
            eprintln!("{error:#}");
            println!("chaos seed {seed}: FAILED before the checks were done");
            ExitCode::FAILURE
        }
    }
}
