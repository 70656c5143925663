//! The commands that run an installation on this machine.

#[cfg(target_env = "gnu")]
mod allocator;
mod backup;
mod config;
mod control_plane;
mod database;
mod doctor;
mod down;
mod env;
mod fleet_settings;
mod host;
mod ingress;
mod installation;
mod lock;
mod master_key;
mod process;
pub mod self_test;
mod serve;
mod up;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};

use self::installation::DataDir;
use crate::output::Output;

const DEFAULT_DATA_DIR: &str = "/var/lib/berth";
/// For the installation in the default folder alone, so that it never reaches another.
const PACKAGED_CONFIG: &str = "/etc/berth/config.toml";

#[derive(Subcommand)]
pub enum Command {
    /// Run Berth on this machine, in the foreground (as root)
    Up(up::Options),
    /// Run one replica of a fleet's API and scheduler
    Serve(serve::Options),
    /// Run sandboxes on this machine for a fleet (as root)
    Host(host::Options),
    /// Bring a fleet's database up to date, and make its master key if it is new
    Migrate(Location),
    /// Print a new token for a fleet's first administrator, and a key for its first team
    Bootstrap(Location),
    /// End an installation's sandboxes and processes, and keep its data (as root)
    Down(Location),
    /// Print the variables that point SDKs and this command at an installation
    Env(DataDirOption),
    /// Check what this machine can run, and say how to fix what it cannot
    Doctor(Location),
    /// Build the base template and fetch the guest kernel ahead of `berth up` (as root)
    Prepare(Location),
    /// Copy an installation's database, objects, volumes and keys into a new folder
    Backup(backup::BackupOptions),
    /// Fill an empty installation from a backup
    Restore(backup::RestoreOptions),
    /// Make a new master key, which the next start of `berth up` encrypts everything under (as root)
    RotateKey(DataDirOption),
    /// The confined half of the gateway, which the host agent starts
    #[command(hide = true)]
    GatewayChild,
    /// The confined server of one sandbox's volumes, which the host agent starts
    #[command(hide = true)]
    NfsChild,
    /// The confined process that unpacks a container image, which the host agent starts
    #[command(hide = true)]
    UnpackImage { user_id: u32, max_bytes: u64 },
}

#[derive(Args)]
pub struct DataDirOption {
    /// Where the installation keeps its data
    #[arg(long, env = "BERTH_DATA_DIR", default_value = DEFAULT_DATA_DIR, value_name = "DIR")]
    data_dir: PathBuf,
}

impl DataDirOption {
    fn resolve(&self) -> Result<DataDir> {
        DataDir::new(&self.data_dir)
    }
}

#[derive(Args)]
pub struct Location {
    #[command(flatten)]
    data_dir: DataDirOption,
    /// The configuration file [default: config.toml in the data folder, or else in /etc/berth]
    #[arg(long, env = "BERTH_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Location {
    fn load(&self) -> Result<(DataDir, config::Config)> {
        let dir = self.data_dir.resolve()?;
        let packaged = (dir.path() == Path::new(DEFAULT_DATA_DIR)).then(|| PACKAGED_CONFIG.into());
        let mut usual = [dir.join("config.toml")].into_iter().chain(packaged);
        let file = self.config.clone();
        let file = file.or_else(|| usual.find(|path| path.exists()));
        Ok((dir, config::Config::load(file.as_deref())?))
    }
}

pub fn run(command: Command, output: Output) -> Result<ExitCode> {
    match command {
        Command::Up(options) => {
            require_root("up")?;
            block_on(up::run(options))
        }
        Command::Serve(options) => block_on(serve::run(options)),
        Command::Host(options) => {
            require_root("host")?;
            block_on(host::run(options))
        }
        Command::Migrate(location) => as_anyone(serve::migrate(location)),
        Command::Bootstrap(location) => as_anyone(serve::bootstrap(location, output)),
        Command::Down(location) => as_root("down", down::run(location)),
        Command::Env(data_dir) => env::print(&data_dir.resolve()?, output),
        Command::Doctor(location) => doctor::examine(&location, output),
        Command::Prepare(location) => as_root("prepare", doctor::prepare(location, output)),
        Command::Backup(options) => block_on(backup::back_up(options, output)),
        Command::Restore(options) => block_on(backup::restore(options, output)),
        Command::RotateKey(data_dir) => master_key::rotate(&data_dir.resolve()?),
        Command::GatewayChild => return Ok(berth_gateway::run_child()),
        Command::NfsChild => return Ok(berth_host_agent::volumes::nfs::run_child()),
        Command::UnpackImage { user_id, max_bytes } => {
            return Ok(berth_host_agent::run_unpacker(user_id, max_bytes));
        }
    }?;
    Ok(ExitCode::SUCCESS)
}

/// For a command that does one thing and ends. A role starts its own logs, as configured.
fn as_root(command: &str, work: impl Future<Output = Result<()>>) -> Result<()> {
    require_root(command)?;
    as_anyone(work)
}

fn as_anyone(work: impl Future<Output = Result<()>>) -> Result<()> {
    berth_telemetry::log_as_text();
    block_on(work)
}

fn require_root(command: &str) -> Result<()> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "sandboxes need namespaces and cgroups that only root can manage; run `sudo berth {command}`"
    );
    Ok(())
}

fn block_on(work: impl Future<Output = Result<()>>) -> Result<()> {
    #[cfg(target_env = "gnu")]
    allocator::return_large_buffers();
    let runtime = tokio::runtime::Runtime::new().context("cannot start threads")?;
    let outcome = runtime.block_on(work);
    // An interrupted image build may still hold a thread, and is repeated at the next start.
    runtime.shutdown_background();
    outcome
}

/// Tells the operator. A server does not stop because nobody reads its output any more.
fn say(text: impl AsRef<str>) {
    writeln!(io::stdout(), "{}", text.as_ref()).ok();
}
