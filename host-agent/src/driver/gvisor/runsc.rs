//! The `runsc` program: finding one that is new enough, and the flags that every call shares.
//!
//! A checkpoint restores only under the release that wrote it, so the cache keeps a copy of each.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, io};

use tokio::time::timeout;

use super::bundle::Bundle;
use crate::driver::{DriverError, IoContext, blocking, process};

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

/// Names the release in a machine's folder and in a checkpoint.
const VERSION_FILE: &str = "runsc-version";

/// One release, run from its copy in the cache.
#[derive(Clone)]
pub struct Runsc {
    copies: PathBuf,
    version: String,
}

impl Runsc {
    /// The program on `PATH` and its version, if that is new enough.
    pub async fn find() -> Result<(PathBuf, String), DriverError> {
        const ACTION: &str = "ask runsc for its version";
        let search_path = env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin".into());
        let mut places = env::split_paths(&search_path).map(|folder| folder.join(PROGRAM));
        let program = places.find(|program| program.is_file()).ok_or_else(|| {
            DriverError::Unusable(format!("gVisor (runsc) is not installed; {FIX}"))
        })?;
        let mut command = tokio::process::Command::new(&program);
        command.arg("--version").stdin(Stdio::null());
        let output = timeout(VERSION_LIMIT, command.kill_on_drop(true).output()).await;
        let output = output.context(ACTION)?.context(ACTION)?;
        let version = accept(&String::from_utf8_lossy(&output.stdout))?.to_owned();
        Ok((program, version))
    }

    /// The release on `PATH`, which is copied into the cache when it is first seen.
    pub async fn installed(cache_dir: &Path) -> Result<Self, DriverError> {
        let (program, version) = Self::find().await?;
        let copies = cache_dir.join("runsc");
        let runsc = Self { copies, version };
        let copy = runsc.program();
        let action = format!("copy {} to {}", program.display(), copy.display());
        blocking(move || keep(&program, &copy))
            .await
            .context(action)?;
        Ok(runsc)
    }

    pub fn version(&self) -> &str {
        &self.version
    }

    /// Another release, if this machine has ever run it.
    pub fn release(&self, version: &str) -> Option<Self> {
        let (copies, version) = (self.copies.clone(), version.to_owned());
        let other = Self { copies, version };
        (is_file_name(&other.version) && other.program().is_file()).then_some(other)
    }

    pub fn note_in(&self, folder: &Path) -> Result<(), DriverError> {
        let path = folder.join(VERSION_FILE);
        fs::write(&path, &self.version).context(format!("write {}", path.display()))
    }

    /// The release that [`Runsc::note_in`] named in this folder.
    pub fn noted_in(&self, folder: &Path) -> Result<Self, DriverError> {
        let path = folder.join(VERSION_FILE);
        let version = fs::read_to_string(&path).context(format!("read {}", path.display()))?;
        self.release(&version).ok_or_else(|| {
            let copies = self.copies.display();
            DriverError::Unusable(format!(
                "this needs runsc {version:?}, which {copies} lacks"
            ))
        })
    }

    fn program(&self) -> PathBuf {
        self.copies.join(&self.version).join(PROGRAM)
    }

    /// A call about one machine. The caller adds the verb, its flags and [`Bundle::name`].
    pub fn command(&self, bundle: &Bundle) -> Command {
        let mut command = Command::new(self.program());
        command.env_clear();
        command.args(FLAGS).arg("--root").arg(bundle.runsc_state());
        command.arg("--panic-log").arg(bundle.crash_log());
        process::detach(&mut command);
        command
    }
}

fn keep(program: &Path, copy: &Path) -> io::Result<()> {
    let Some(folder) = copy.parent().filter(|_| !copy.exists()) else {
        return Ok(());
    };
    fs::create_dir_all(folder)?;
    let partial = tempfile::NamedTempFile::new_in(folder)?.into_temp_path();
    fs::copy(program, &partial)?;
    // The sentry runs it again as `nobody`.
    fs::set_permissions(&partial, fs::Permissions::from_mode(0o755))?;
    fs::File::open(&partial)?.sync_all()?;
    Ok(partial.persist(copy)?)
}

fn is_file_name(version: &str) -> bool {
    version.starts_with(|first: char| first.is_ascii_alphanumeric()) && !version.contains('/')
}

/// Releases are named by their date: `release-20240729.0` upstream, `0.0~20240729.0` in Debian.
fn accept(answer: &str) -> Result<&str, DriverError> {
    let first_line = answer.lines().next().unwrap_or_default();
    let version = first_line.trim_start_matches("runsc version ").trim();
    let mut numbers = version.split(|character: char| !character.is_ascii_digit());
    let date = numbers.find(|number| number.len() == 8);
    match date.and_then(|date| date.parse::<u32>().ok()) {
        Some(date) if date >= OLDEST_RELEASE && is_file_name(version) => Ok(version),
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
    fn a_checkpoint_finds_its_release_after_an_upgrade() {
        let (cache, checkpoint) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let [old, new] = ["old", "new"].map(|version| Runsc {
            copies: cache.path().into(),
            version: version.into(),
        });
        old.note_in(checkpoint.path()).unwrap();
        let error = new.noted_in(checkpoint.path()).err().unwrap().to_string();
        assert!(error.contains("needs runsc \"old\""), "{error}");

        keep(Path::new("/bin/true"), &old.program()).unwrap();
        assert_eq!(new.noted_in(checkpoint.path()).unwrap().version(), "old");
        assert!(new.release("old/../old").is_none());
    }

    #[test]
    fn an_old_or_unnamed_release_is_refused_with_the_fix_on_one_line() {
        for answer in ["runsc version 0.0~20221219.0\n", "VERSION_MISSING", ""] {
            let error = accept(answer).unwrap_err().to_string();
            assert!(error.ends_with(FIX) && !error.contains('\n'), "{error}");
        }
    }
}
