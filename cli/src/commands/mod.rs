//! The user commands. They reach Berth through the SDK alone, so they build without the server.

mod approvals;
mod audit;
mod cp;
mod exec;
mod forward;
mod hosts;
mod input;
mod key;
mod login;
mod logs;
mod mcp;
mod policy;
mod pool;
mod quota;
mod sandboxes;
mod secret;
mod state;
mod team;
mod template;
mod terminal;
mod tui;
mod values;
mod volume;
mod webhook;
mod workplace;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Subcommand};

#[cfg(feature = "server")]
pub use self::audit::line as audit_line;
use crate::output::{self, Output};

#[derive(Subcommand)]
pub enum Command {
    /// Start a coding agent on a copy of this folder
    Run(workplace::Run),
    /// Go back to an agent's terminal
    Attach(workplace::Attach),
    /// Show what an agent changed in its copy
    Diff(workplace::Diff),
    /// Merge an agent's changes into this folder
    Apply(workplace::Apply),
    /// List the agents that `run` knows
    Agents(workplace::Agents),
    /// Watch sandboxes and denials, and decide waiting requests
    Tui,
    /// Create a sandbox and print its ID
    Create(sandboxes::Create),
    /// List sandboxes
    Ls(sandboxes::List),
    /// Run a command in a sandbox, passing its input, output and exit status on
    Exec(exec::Exec),
    /// Open a shell in a sandbox
    Shell(exec::Shell),
    /// Copy a file or a directory into or out of a sandbox
    Cp(cp::Copy),
    /// Show a sandbox's log
    Logs(logs::Logs),
    /// List the ports on which a sandbox listens
    Ports(sandboxes::Ports),
    /// Print an address at which this machine's browser reaches a port, until interrupted
    Forward(forward::Forward),
    /// Pause a sandbox, keeping its files, memory and processes
    Stop(state::Stop),
    /// Resume a paused sandbox
    Start(state::Start),
    /// Start copies of a running sandbox and print their IDs
    Fork(state::Fork),
    /// End sandboxes and discard their files
    Rm(sandboxes::Remove),
    /// Take, list or remove snapshots
    #[command(subcommand)]
    Snapshot(state::Snapshot),
    /// Keep files that outlive sandboxes, and that several can mount
    #[command(subcommand)]
    Volume(volume::Volume),
    /// Build, list and remove templates
    #[command(subcommand)]
    Template(template::Template),
    /// Show or size the pools of ready sandboxes
    #[command(subcommand)]
    Pool(pool::Pool),
    /// Show or change what the team may use
    #[command(subcommand)]
    Quota(quota::Quota),
    /// Show or export what the team has used
    Usage(quota::Usage),
    /// Have other systems told when sandboxes start, pause, resume and end
    #[command(subcommand)]
    Webhook(webhook::Webhook),
    /// List, drain, remove and add the hosts of a fleet
    #[command(subcommand)]
    Hosts(hosts::Hosts),
    /// Show, change or question the team's policy
    #[command(subcommand)]
    Policy(policy::Policy),
    /// Store credentials that sandboxes use and never see
    #[command(subcommand)]
    Secret(secret::Secret),
    /// Register MCP servers for sandboxes, or serve sandboxes to an MCP client
    #[command(subcommand)]
    Mcp(mcp::Mcp),
    /// Decide the requests that policy holds
    #[command(subcommand)]
    Approvals(approvals::Approvals),
    /// Read and verify the record of what happened
    #[command(subcommand)]
    Audit(audit::Audit),
    /// Make, list, choose or remove teams
    #[command(subcommand)]
    Team(team::Team),
    /// Give people roles in the team
    #[command(subcommand)]
    People(team::People),
    /// Choose who runs the installation
    #[command(subcommand)]
    Operator(team::Operator),
    /// Make, list or revoke programs' keys
    #[command(subcommand)]
    Key(key::Key),
    /// Sign in, and keep the token for later commands
    Login(login::Login),
    /// End the token that `berth login` kept
    Logout,
    /// Show who you are, and in which team
    Whoami,
    /// Print a link that signs in to the console, once
    Console(login::Console),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

pub fn run(command: Command, team: Option<&str>, output: Output) -> Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(dispatch(command, team, output));
    // A read of standard input may never return.
    runtime.shutdown_background();
    outcome
}

async fn dispatch(command: Command, team: Option<&str>, output: Output) -> Result<ExitCode> {
    let client = || login::connect(team);
    match command {
        Command::Run(run) => return run.run(&client()?, output).await,
        Command::Attach(attach) => return attach.run(&client()?, output).await,
        Command::Diff(diff) => diff.run(&client()?, output).await?,
        Command::Apply(apply) => return apply.run(&client()?, output).await,
        Command::Agents(agents) => agents.run(output)?,
        Command::Tui => tui::run(&client()?, output).await?,
        Command::Create(create) => create.run(&client()?, output).await?,
        Command::Ls(list) => list.run(&client()?, output).await?,
        Command::Exec(exec) => return exec.run(&client()?, output).await,
        Command::Shell(shell) => return shell.run(&client()?, output).await,
        Command::Cp(copy) => copy.run(&client()?, output).await?,
        Command::Logs(logs) => logs.run(&client()?, output).await?,
        Command::Ports(ports) => ports.run(&client()?, output).await?,
        Command::Forward(forward) => forward.run(&client()?, output).await?,
        Command::Stop(stop) => stop.run(&client()?, output).await?,
        Command::Start(start) => start.run(&client()?, output).await?,
        Command::Fork(fork) => return fork.run(&client()?, output).await,
        Command::Rm(remove) => return remove.run(&client()?, output).await,
        Command::Snapshot(snapshot) => snapshot.run(&client()?, output).await?,
        Command::Volume(volume) => volume.run(&client()?, output).await?,
        Command::Template(template) => template.run(&client()?, output).await?,
        Command::Pool(pool) => pool.run(&client()?, output).await?,
        Command::Quota(quota) => quota.run(&client()?, output).await?,
        Command::Usage(usage) => usage.run(&client()?, output).await?,
        Command::Webhook(webhook) => webhook.run(&client()?, output).await?,
        Command::Hosts(hosts) => hosts.run(&client()?, output).await?,
        Command::Policy(policy) => policy.run(client, output).await?,
        Command::Secret(secret) => secret.run(&client()?, output).await?,
        Command::Mcp(mcp) => mcp.run(&client()?, output).await?,
        Command::Approvals(approvals) => approvals.run(&client()?, output).await?,
        Command::Audit(audit) => audit.run(&client()?, output).await?,
        Command::Team(team) => team.run(client, output).await?,
        Command::People(people) => people.run(&client()?, output).await?,
        Command::Operator(operator) => operator.run(&client()?, output).await?,
        Command::Key(key) => key.run(&client()?, output).await?,
        Command::Login(login) => login.run(team, output).await?,
        Command::Logout => login::logout(output).await?,
        Command::Whoami => login::whoami(&client()?, output).await?,
        Command::Console(console) => console.run(&client()?, output).await?,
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
