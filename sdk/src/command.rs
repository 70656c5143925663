//! Commands that are run to their end in one call, or left to run in the background.

use std::collections::BTreeMap;
use std::time::Duration;

use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::client::Page;
use crate::sandbox::whole_seconds;
use crate::{Result, Sandbox};

/// A program to run in a sandbox.
#[derive(Clone, Debug)]
pub struct Command {
    pub(crate) argv: Vec<String>,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) cwd: Option<String>,
    pub(crate) user: Option<String>,
    pub(crate) timeout: Option<Duration>,
}

impl Command {
    /// A program on the sandbox's `PATH`. No shell reads its arguments.
    pub fn new(program: impl Into<String>) -> Self {
        Self {
            argv: vec![program.into()],
            env: BTreeMap::new(),
            cwd: None,
            user: None,
            timeout: None,
        }
    }

    /// A script for `/bin/bash -l -c`.
    pub fn shell(script: impl Into<String>) -> Self {
        Self::new("/bin/bash").args(["-l", "-c"]).arg(script)
    }

    /// Adds an argument.
    pub fn arg(self, argument: impl Into<String>) -> Self {
        self.args([argument])
    }

    /// Adds arguments.
    pub fn args(mut self, arguments: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.argv.extend(arguments.into_iter().map(Into::into));
        self
    }

    /// Sets a variable, over the sandbox's own.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Starts in this directory.
    pub fn cwd(mut self, directory: impl Into<String>) -> Self {
        self.cwd = Some(directory.into());
        self
    }

    /// Runs as this account.
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.user = Some(user.into());
        self
    }

    /// Kills the command and its descendants after this long.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }
}

/// How a command ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExitStatus {
    /// As a shell gives it: 128 plus the signal's number, if a signal ended the command.
    pub exit_code: i32,
    /// The signal that ended it.
    pub signal: Option<i32>,
    /// It was killed at its time limit.
    pub timed_out: bool,
    /// It was killed because the sandbox ran out of memory.
    pub out_of_memory: bool,
}

impl ExitStatus {
    /// Whether it exited with 0.
    pub fn success(&self) -> bool {
        self.exit_code == 0
    }
}

/// What a finished command wrote, as text. [`Sandbox::spawn`] gives exact bytes, and all of them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Output {
    /// How it ended.
    #[serde(flatten)]
    pub status: ExitStatus,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
    /// It wrote more to standard output than one answer holds.
    pub stdout_truncated: bool,
    /// It wrote more to standard error than one answer holds.
    pub stderr_truncated: bool,
}

/// A command that was started through an API and still runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ProcessInfo {
    /// Its process ID in the sandbox.
    pub pid: u32,
    /// Its program and arguments.
    pub argv: Vec<String>,
}

impl Sandbox {
    /// Runs a command with no input to its end, for five minutes unless it has its own limit.
    ///
    /// A command that fails is no error: see [`Output::status`].
    pub async fn exec(&self, command: Command) -> Result<Output> {
        let call = self.call(Method::POST, &["exec"])?.without_deadline();
        call.json_body(&self.command_body(command)).json().await
    }

    /// Starts a command in the background. Its output is discarded.
    pub async fn start(&self, command: Command) -> Result<ProcessInfo> {
        let call = self.call(Method::POST, &["processes"])?;
        call.json_body(&self.command_body(command)).json().await
    }

    /// The commands that still run.
    pub async fn processes(&self) -> Result<Vec<ProcessInfo>> {
        let page: Page<_> = self.call(Method::GET, &["processes"])?.json().await?;
        Ok(page.items)
    }

    /// Sends a Linux signal to a command's process group; 9 reaches all its descendants.
    pub async fn signal(&self, pid: u32, signal: i32) -> Result<()> {
        let call = self.call(Method::POST, &["processes", &pid.to_string(), "signal"])?;
        call.json_body(&json!({ "signal": signal })).done().await
    }

    fn command_body(&self, command: Command) -> Value {
        json!({
            "argv": command.argv,
            "env": command.env,
            "cwd": command.cwd,
            "user": command.user.or_else(|| self.user.clone()),
            "timeout_seconds": command.timeout.map(whole_seconds),
        })
    }
}
