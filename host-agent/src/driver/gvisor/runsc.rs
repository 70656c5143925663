//! The `runsc` program: finding one that is new enough, and the flags that every call shares.

use std::io;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::bundle::Bundle;
use crate::driver::{DriverError, IoContext, process};

const PROGRAM: &str = "runsc";
/// Older releases cannot restore a sandbox that has a network.
const OLDEST_RELEASE: u32 = 20_240_729;
const FIX: &str =
    "run infra/setup.sh, or on Debian 12: apt-get install -t bookworm-backports runsc";
const VERSION_LIMIT: Duration = Duration::from_secs(30);

const FLAGS: [&str; 6] = [
    "--platform=systrap",
    "--ignore-cgroups",
    // The guest agent mounts the overlay itself, so that it can export what changed.
    "--overlay2=none",
    // With direct file access the sentry would keep root's user ID.
    "--directfs=false",
    // Open connections would otherwise fail a checkpoint.
    "--net-disconnect-ok",
    // A crash report then holds one stack, not one for each of the guest's threads.
    "--traceback=single",
];

#[derive(Clone)]
pub struct Runsc {
    version: Arc<str>,
}

impl Runsc {
    pub async fn find() -> Result<Self, DriverError> {
        const ACTION: &str = "ask runsc for its version";
        let mut command = tokio::process::Command::new(PROGRAM);
        command.arg("--version").stdin(Stdio::null());
        let output = timeout(VERSION_LIMIT, command.kill_on_drop(true).output()).await;
        let output = match output.context(ACTION)? {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let cause = "gVisor (runsc) is not installed";
                return Err(DriverError::Unusable(format!("{cause}; {FIX}")));
            }
            output => output.context(ACTION)?,
        };
        let version = accept(&String::from_utf8_lossy(&output.stdout))?.into();
        Ok(Self { version })
    }

    pub fn version(&self) -> &str {
        &self.version
    }

    /// A call about one machine. The caller adds the verb, its flags and [`Bundle::name`].
    pub fn command(&self, bundle: &Bundle) -> Command {
        let mut command = Command::new(PROGRAM);
        command.env_clear();
        command.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.args(FLAGS).arg("--root").arg(bundle.runsc_state());
        command.arg("--panic-log").arg(bundle.crash_log());
        process::detach(&mut command);
        command
    }
}

/// Releases are named by their date: `release-20240729.0` upstream, `0.0~20240729.0` in Debian.
fn accept(answer: &str) -> Result<&str, DriverError> {
    let first_line = answer.lines().next().unwrap_or_default();
    let version = first_line.trim_start_matches("runsc version ").trim();
    let mut numbers = version.split(|character: char| !character.is_ascii_digit());
    let date = numbers.find(|number| number.len() == 8);
    match date.and_then(|date| date.parse::<u32>().ok()) {
        Some(date) if date >= OLDEST_RELEASE => Ok(version),
        _ => Err(DriverError::Unusable(format!(
            "runsc {version:?} is not release {OLDEST_RELEASE} or later; {FIX}"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ways_of_naming_a_release_are_understood() {
        for version in ["0.0~20240729.0", "release-20250106.0"] {
            let answer = format!("runsc version {version}\nspec: 1.0.2-dev\n");
            assert_eq!(accept(&answer).unwrap(), version);
        }
    }

    #[test]
    fn an_old_or_unnamed_release_is_refused_with_the_fix_on_one_line() {
        for answer in ["runsc version 0.0~20221219.0\n", "VERSION_MISSING", ""] {
            let error = accept(answer).unwrap_err().to_string();
            assert!(error.ends_with(FIX) && !error.contains('\n'), "{error}");
        }
    }
}
