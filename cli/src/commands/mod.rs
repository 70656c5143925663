//! The user commands. They reach Berth through the SDK alone, so they build without the server.

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Subcommand};

use crate::output::{self, Output};

#[derive(Subcommand)]
pub enum Command {
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

pub fn run(command: Command, _output: Output) -> Result<ExitCode> {
    match command {
        Command::Completions { shell } => completions(shell)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn completions(shell: clap_complete::Shell) -> Result<()> {
    // Into memory first, because the generator panics on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut crate::Cli::command(), "berth", &mut script);
    output::write_bytes(&script)
}
