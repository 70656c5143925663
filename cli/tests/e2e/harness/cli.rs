//! Runs the `berth` command.

use std::ffi::OsStr;
use std::process::{Output, Stdio};
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::{IMAGE_WAIT, PATIENCE, binary};

pub struct Cli {
    /// For whatever the methods below do not cover.
    pub command: Command,
    input: Vec<u8>,
    wait: Duration,
}

/// `berth ARGS…`, pointed at no installation.
pub fn berth(args: &[&str]) -> Cli {
    let mut command = Command::new(binary());
    command.args(args).kill_on_drop(true);
    command.env_remove("BERTH_URL").env_remove("BERTH_TOKEN");
    // Nor by the login or the team of whoever runs the tests.
    command
        .env("XDG_CONFIG_HOME", "/nonexistent")
        .env_remove("BERTH_TEAM");
    command.stdin(Stdio::piped());
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    Cli {
        command,
        input: Vec::new(),
        wait: PATIENCE,
    }
}

impl Cli {
    pub fn arg(mut self, arg: impl AsRef<OsStr>) -> Self {
        self.command.arg(arg);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn input(mut self, bytes: impl Into<Vec<u8>>) -> Self {
        self.input = bytes.into();
        self
    }

    /// For a command that starts an installation of its own, and so may have to build `base`.
    pub fn slow(mut self) -> Self {
        self.wait = IMAGE_WAIT;
        self
    }

    pub async fn output(mut self) -> Output {
        let mut child = self.command.spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        // A command may rightly end without reading its input.
        let feed = async move { stdin.write_all(&self.input).await.ok() };
        let run = async { tokio::join!(feed, child.wait_with_output()).1 };
        let output = tokio::time::timeout(self.wait, run).await;
        output.expect("the command did not end").unwrap()
    }

    /// Demands success, and returns the standard output.
    pub async fn ok(self) -> String {
        let output = self.output().await;
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// Demands failure, and returns the standard error.
    pub async fn fails(self) -> String {
        let output = self.output().await;
        assert!(!output.status.success(), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    }

    /// Adds `--json` at the end, and demands success.
    pub async fn json(self) -> serde_json::Value {
        serde_json::from_str(&self.arg("--json").ok().await).unwrap()
    }
}
