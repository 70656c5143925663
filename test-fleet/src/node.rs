//! One machine of the fleet, and the `berth` process on it.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;

use crate::network::Machine;
use crate::process::{Process, User, command, run};

pub struct Node {
    pub name: String,
    pub machine: Machine,
    /// Holds its `config.toml` and its log.
    pub data_dir: PathBuf,
    pub(crate) berth: PathBuf,
    pub(crate) role: &'static str,
    pub(crate) user: User,
    pub(crate) process: Option<Process>,
}

impl Node {
    /// Does not wait until it is ready; [`crate::Fleet::settle`] does.
    pub fn start(&mut self, flags: &[&str]) -> Result<()> {
        ensure!(!self.is_running(), "{} is already running", self.name);
        let mut command = self.command(self.role);
        command.args(flags);
        let namespace = Some(self.machine.namespace.clone());
        self.process = Some(Process::spawn(
            command,
            namespace,
            &self.data_dir.join("log"),
        )?);
        Ok(())
    }

    pub fn signal(&self, signal: Signal) {
        if let Some(process) = &self.process {
            process.signal(signal);
        }
    }

    pub async fn stop(&mut self, signal: Signal) -> Result<ExitStatus> {
        self.signal(signal);
        self.ended().await
    }

    pub async fn ended(&mut self) -> Result<ExitStatus> {
        self.process
            .take()
            .context("it was not started")?
            .ended()
            .await
    }

    pub fn is_running(&self) -> bool {
        self.process.as_ref().is_some_and(Process::is_running)
    }

    /// All that it has printed, over every start.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.data_dir.join("log")).unwrap_or_default())
            .into_owned()
    }

    /// Runs another `berth` command on this machine, which must succeed.
    pub fn run(&self, subcommand: &str) -> Result<String> {
        run(&mut self.command(subcommand), &self.machine.namespace)
    }

    fn command(&self, subcommand: &str) -> Command {
        let mut command = command(&self.berth, self.user);
        // No setting, credential or proxy of the caller's belongs in here.
        let kept = std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "BERTH_LOG");
        command.env_clear().envs(kept).current_dir("/");
        command
            .arg(subcommand)
            .arg("--data-dir")
            .arg(&self.data_dir);
        command
    }
}
