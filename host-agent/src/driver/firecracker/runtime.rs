//! Finds Firecracker and its jailer, and refuses releases that are too old.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::process::Command;
use tokio::time::timeout;

use crate::driver::DriverError;

/// Earlier releases corrupt diff snapshots of guests over 3 GiB.
const OLDEST: Version = Version([1, 15, 0]);
const VERSION_WAIT: Duration = Duration::from_secs(10);
const HOW_TO_INSTALL: &str = "put `firecracker` and `jailer` from one official release, 1.15 or \
                              later, on PATH, or set host.firecracker.binary";

/// The jailer names a folder after the executable, so ours always has this name.
pub const EXECUTABLE: &str = "firecracker";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version([u32; 3]);

impl Version {
    /// Reads a first line such as `Firecracker v1.16.1` or `Jailer v1.17.0-dev`.
    fn parse(program: &str, output: &str) -> Option<Self> {
        let text = output.lines().next()?.strip_prefix(program)?;
        Self::from_numbers(text.strip_prefix(" v")?)
    }

    pub fn from_numbers(text: &str) -> Option<Self> {
        let mut numbers = text.split(['.', '-']).map(str::parse);
        let mut next = || numbers.next()?.ok();
        Some(Self([next()?, next()?, next()?]))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [major, minor, patch] = self.0;
        write!(formatter, "{major}.{minor}.{patch}")
    }
}

/// Why this host cannot run Firecracker, and what to do about it.
#[derive(Debug, thiserror::Error)]
#[error("{cause}; {fix}")]
pub struct Obstacle {
    pub cause: String,
    pub fix: &'static str,
}

impl From<Obstacle> for DriverError {
    fn from(obstacle: Obstacle) -> Self {
        Self::Unusable(obstacle.to_string())
    }
}

#[derive(Debug)]
pub struct Runtime {
    pub firecracker: PathBuf,
    pub jailer: PathBuf,
    pub version: Version,
}

impl Runtime {
    pub async fn find(binary: &Path) -> Result<Self, Obstacle> {
        Self::examine(binary).await.map_err(|cause| Obstacle {
            cause,
            fix: HOW_TO_INSTALL,
        })
    }

    async fn examine(binary: &Path) -> Result<Self, String> {
        let firecracker =
            find_program(binary).ok_or_else(|| format!("{} is not installed", binary.display()))?;
        let version = version_of("Firecracker", &firecracker).await?;
        if version < OLDEST {
            return Err(format!("Firecracker {version} is older than {OLDEST}"));
        }
        let jailer = jailer_beside(&firecracker);
        if !jailer.is_file() {
            return Err(format!("there is no jailer at {}", jailer.display()));
        }
        let jailer_version = version_of("Jailer", &jailer).await?;
        if jailer_version != version {
            return Err(format!(
                "the jailer is {jailer_version}, but Firecracker is {version}"
            ));
        }
        Ok(Self {
            firecracker,
            jailer,
            version,
        })
    }
}

/// Resolves a bare name on `PATH`, as a shell would.
pub fn find_program(program: &Path) -> Option<PathBuf> {
    if program.components().count() > 1 {
        return program.is_file().then(|| program.to_owned());
    }
    std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|folder| folder.join(program))
        .find(|path| path.is_file())
}

/// Releases come as `firecracker-v1.16.1-x86_64` and `jailer-v1.16.1-x86_64`.
fn jailer_beside(firecracker: &Path) -> PathBuf {
    let name = firecracker.file_name().and_then(|name| name.to_str());
    let suffix = name.and_then(|name| name.strip_prefix(EXECUTABLE));
    firecracker.with_file_name(format!("jailer{}", suffix.unwrap_or_default()))
}

async fn version_of(program: &str, path: &Path) -> Result<Version, String> {
    let run = Command::new(path)
        .arg("--version")
        .kill_on_drop(true)
        .output();
    let path = path.display();
    let output = timeout(VERSION_WAIT, run)
        .await
        .map_err(|_| format!("{path} --version did not end"))?
        .map_err(|error| format!("{path} cannot be run: {error}"))?;
    Version::parse(program, &String::from_utf8_lossy(&output.stdout))
        .ok_or_else(|| format!("{path} --version does not name a {program} release"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Written by a child, since a file that any thread here has open cannot be executed.
    async fn install(path: &Path, banner: &str) {
        let script = r#"printf '#!/bin/sh\necho %s\n' "$1" >"$0" && chmod +x "$0""#;
        let mut shell = Command::new("sh");
        let status = shell.args(["-c", script]).arg(path).arg(banner).status();
        assert!(status.await.unwrap().success());
    }

    #[tokio::test]
    async fn each_wrong_installation_is_refused_with_its_cause() {
        let cases = [
            (None, None, "is not installed"),
            (Some("hello"), None, "does not name a Firecracker release"),
            (Some("Firecracker v1.9.1"), None, "1.9.1 is older than 1.15"),
            (Some("Firecracker v1.15.0"), None, "there is no jailer at"),
            (
                Some("Firecracker v1.16.1"),
                Some("Jailer v1.15.0"),
                "the jailer is 1.15.0, but Firecracker is 1.16.1",
            ),
        ];
        for (firecracker, jailer, cause) in cases {
            let folder = tempfile::tempdir().unwrap();
            for (name, banner) in [("firecracker", firecracker), ("jailer", jailer)] {
                if let Some(banner) = banner {
                    install(&folder.path().join(name), banner).await;
                }
            }
            let found = Runtime::find(&folder.path().join("firecracker")).await;
            let message = found.unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
            assert!(message.contains("official release"), "{message}");
        }
    }

    #[tokio::test]
    async fn a_release_is_found_under_the_names_that_it_is_published_with() {
        let folder = tempfile::tempdir().unwrap();
        let firecracker = folder.path().join("firecracker-v1.16.1-x86_64");
        let jailer = folder.path().join("jailer-v1.16.1-x86_64");
        install(&firecracker, "Firecracker v1.16.1-dirty").await;
        install(&jailer, "Jailer v1.16.1").await;
        let runtime = Runtime::find(&firecracker).await.unwrap();
        assert_eq!(runtime.jailer, jailer);
        assert_eq!(runtime.version.to_string(), "1.16.1");
    }
}
