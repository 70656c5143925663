//! The berth command: server roles and user commands.
//!
//! No runtime is started here, since some roles must confine themselves before they have threads.

mod commands;
mod output;
#[cfg(feature = "server")]
mod server;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::output::{ClosedPipe, Output};

/// Runs untrusted code in sandboxes on your own machines.
#[derive(Parser)]
#[command(name = "berth", version)]
struct Cli {
    /// Print JSON in place of text
    #[arg(long, global = true, display_order = 100)]
    json: bool,
    /// Act in this team [default: that of the key, or of the login]
    #[arg(long, global = true, env = "BERTH_TEAM", display_order = 101)]
    team: Option<String>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[cfg(feature = "server")]
    #[command(flatten)]
    Server(server::Command),
    #[command(flatten)]
    User(commands::Command),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let output = Output::new(cli.json);
    let outcome = match cli.command {
        #[cfg(feature = "server")]
        Command::Server(command) => server::run(command, output),
        Command::User(command) => commands::run(command, cli.team.as_deref(), output),
    };
    outcome.unwrap_or_else(|error| {
        if error.is::<ClosedPipe>() {
            return ExitCode::from(ClosedPipe::EXIT_STATUS);
        }
        output::report(&error);
        ExitCode::FAILURE
    })
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_command_line_is_consistent() {
        super::Cli::command().debug_assert();
    }
}
