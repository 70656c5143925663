//! Sending a copy of a folder: what to ask for, and what was left out.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::credentials::{self, Verdict};
use super::pack::pack;
use super::{Folder, Local};
use crate::{Error, Result, Sandbox};

/// How to copy a folder.
#[derive(Clone, Debug)]
pub struct CopyOptions {
    /// The new branch that the copy is on.
    pub branch: String,
    /// Only this many commits, and no other branch or tag.
    pub depth: Option<u32>,
    /// Files and folders to send as they are, though they look like credentials.
    pub trusted: Vec<PathBuf>,
}

impl Default for CopyOptions {
    fn default() -> Self {
        Self {
            branch: "berth/work".into(),
            depth: None,
            trusted: Vec::new(),
        }
    }
}

impl CopyOptions {
    pub(super) fn judge(&self, path: &Path, content: &[u8]) -> Verdict {
        let is_trusted =
            |trusted: &PathBuf| path.starts_with(trusted.strip_prefix(".").unwrap_or(trusted));
        if self.trusted.iter().any(is_trusted) {
            return Verdict::Send;
        }
        let path = path.to_string_lossy();
        match credentials::by_name(&path) {
            Some(why) => Verdict::Withhold(why),
            None => credentials::by_content(&path, content),
        }
    }
}

/// What a copy holds, and what it lacks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Copied {
    /// How many files were sent.
    pub files: u64,
    /// By path. Ignored files are not listed.
    pub withheld: Vec<Withheld>,
    /// Whether the copy's commits may have other IDs than the folder's.
    pub history_rewritten: bool,
}

/// Something that did not enter the sandbox.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Withheld {
    /// From the top of the folder.
    pub path: String,
    /// What it is, or what it holds.
    pub reason: String,
    /// The rest of the file was sent.
    pub redacted: bool,
    /// It was found in the history, and not in the working tree.
    pub only_in_history: bool,
}

impl Sandbox {
    /// Copies a folder to [`COPY_DIRECTORY`](crate::COPY_DIRECTORY), with its history, and without
    /// ignored files and credentials. A sandbox holds one copy.
    pub async fn copy_in(&self, folder: &Folder, options: &CopyOptions) -> Result<Copied> {
        let (reader, writer) = UnixStream::pair().local("a socket")?;
        reader.set_nonblocking(true).local("a socket")?;
        let reader = tokio::net::UnixStream::from_std(reader).local("a socket")?;
        let (folder, options) = (folder.clone(), options.clone());
        let packing = tokio::task::spawn_blocking(move || {
            let mut outlet = Outlet {
                socket: writer,
                was_cut: false,
            };
            (pack(&folder, &options, &mut outlet), outlet.was_cut)
        });
        let sent = self.upload_archive("~", reader).await;
        let packed = packing
            .await
            .map_err(|error| Error::Local(error.to_string()))?;
        // Whichever side fails first makes the other fail too.
        match (sent, packed) {
            (Err(error), (_, true)) => Err(error),
            (sent, (packed, _)) => packed.and_then(|copied| sent.map(|()| copied)),
        }
    }
}

/// Notes whether the upload stopped reading.
struct Outlet {
    socket: UnixStream,
    was_cut: bool,
}

impl Write for Outlet {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.socket.write(bytes);
        self.was_cut |= written.is_err();
        written
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
