//! The DNS answers that each guest was given, on disk.
//!
//! A guest may keep an answer for ever, and outlives both the child and the host agent. Without
//! these files, its next connection to that address would belong to no name.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use berth_model::SandboxId;

use super::GatewayError;
use crate::channel::Answered;

/// Holds a file for each sandbox, with a line `ADDRESS NAME` for each answer.
const FOLDER: &str = "answers-v1";
/// More than the child's own limit can fill.
const MAX_FILE_BYTES: u64 = 4 << 20;

pub struct AnswerFiles {
    folder: PathBuf,
}

impl AnswerFiles {
    pub fn open(state_dir: &Path) -> Result<Self, GatewayError> {
        let folder = state_dir.join(FOLDER);
        match DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&folder)
        {
            Ok(()) => Ok(Self { folder }),
            Err(error) => Err(GatewayError::StateDir(folder, error)),
        }
    }

    pub fn read(&self, sandbox: &SandboxId) -> Vec<Answered> {
        let text = fs::read_to_string(self.path(sandbox)).unwrap_or_default();
        let answer = |line: &str| {
            // A line without its end was cut short by a crash.
            let (address, name) = line.strip_suffix('\n')?.split_once(' ')?;
            Some((address.parse().ok()?, name.parse().ok()?))
        };
        text.split_inclusive('\n').filter_map(answer).collect()
    }

    pub fn append(&self, sandbox: &SandboxId, answers: &[Answered]) -> io::Result<()> {
        let line = |(address, name): &Answered| format!("{address} {name}\n");
        let lines: String = answers.iter().map(line).collect();
        let mut file = OpenOptions::new()
            .append(true)
            .create(true)
            .open(self.path(sandbox))?;
        if file.metadata()?.len() + lines.len() as u64 > MAX_FILE_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        file.write_all(lines.as_bytes())
    }

    pub fn remove(&self, sandbox: &SandboxId) {
        // Most sandboxes have no file, and the sweep tries again for the others.
        let _ = fs::remove_file(self.path(sandbox));
    }

    /// Removes the files of sandboxes that ended while no gateway ran.
    pub fn sweep(&self, is_attached: impl Fn(&SandboxId) -> bool) {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        entries
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .filter(|sandbox| !is_attached(sandbox))
            .for_each(|sandbox| self.remove(&sandbox));
    }

    fn path(&self, sandbox: &SandboxId) -> PathBuf {
        self.folder.join(sandbox.as_str())
    }
}
