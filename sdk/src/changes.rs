//! What changed in a sandbox's copy of a folder. All of it is as hostile as the sandbox: escape it
//! before it reaches a terminal or a page.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use chrono::{DateTime, Utc};
use reqwest::Method;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::json;

use crate::{Error, Result, Sandbox};

/// Which changes. The default is all files, but for what was applied before.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Selection {
    /// Only these files and folders, from the top of the copy.
    pub paths: Vec<String>,
    /// Not these.
    pub exclude: Vec<String>,
    /// The commits made in the copy, in place of its files as they are now.
    pub commits: bool,
    /// Also what was applied before.
    pub all: bool,
    /// An apply fails unless the changes are still those that had this [`Changes::id`].
    pub id: Option<String>,
}

/// The changes that a [`Selection`] chose.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Changes {
    /// Differs whenever a path, a mode, a content or a commit does.
    pub id: String,
    /// Empty if commits were asked for.
    pub files: Vec<FileChange>,
    /// Oldest first, if they were asked for.
    pub commits: Vec<Commit>,
}

/// A commit made in the copy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Commit {
    /// Its author's name.
    pub author: String,
    /// Its author's address.
    pub email: String,
    /// When it was written.
    pub time: DateTime<Utc>,
    /// Its whole message.
    pub message: String,
    /// What it changed since the commit before it.
    pub files: Vec<FileChange>,
}

/// What kind of thing a path holds, as git tells them apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    /// A file.
    #[serde(rename = "100644")]
    File,
    /// A file that its owner may execute.
    #[serde(rename = "100755")]
    Executable,
    /// A symlink, whose content is its target.
    #[serde(rename = "120000")]
    Symlink,
    /// A submodule's commit, which cannot be applied.
    #[serde(rename = "160000")]
    Submodule,
}

impl Mode {
    /// As git writes it.
    pub fn octal(self) -> &'static str {
        match self {
            Self::File => "100644",
            Self::Executable => "100755",
            Self::Symlink => "120000",
            Self::Submodule => "160000",
        }
    }
}

/// The change to one file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FileChange {
    /// From the top of the copy.
    pub path: String,
    /// Where a renamed file was.
    pub old_path: Option<String>,
    /// `added`, `modified`, `deleted` or `renamed`.
    pub status: String,
    /// `None` if it was added.
    pub old_mode: Option<Mode>,
    /// `None` if it was deleted.
    pub mode: Option<Mode>,
    /// Of its new content.
    pub size: u64,
    /// Whether either side is not text.
    pub binary: bool,
    /// Lines added.
    pub additions: u64,
    /// Lines removed.
    pub deletions: u64,
    /// Unified hunks, unless it is binary or large.
    pub patch: Option<String>,
    /// Why it may run on your machine without being asked to.
    pub runs_later: Option<String>,
    /// Why it cannot be applied.
    pub refusal: Option<String>,
    #[serde(default, skip_serializing, deserialize_with = "base64")]
    pub(crate) old_content: Option<Vec<u8>>,
    #[serde(default, skip_serializing, deserialize_with = "base64")]
    pub(crate) content: Option<Vec<u8>>,
}

fn base64<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Vec<u8>>, D::Error> {
    let bytes = STANDARD.decode(String::deserialize(from)?);
    bytes.map(Some).map_err(serde::de::Error::custom)
}

impl Changes {
    /// Whether there is neither a file nor a commit.
    pub fn is_empty(&self) -> bool {
        self.files.is_empty() && self.commits.is_empty()
    }

    /// Its own files, and those of its commits.
    pub fn all_files(&mut self) -> impl Iterator<Item = &mut FileChange> {
        let committed = self.commits.iter_mut().flat_map(|commit| &mut commit.files);
        self.files.iter_mut().chain(committed)
    }
}

impl Sandbox {
    /// The changes to the copy that [`Self::copy_in`] made, for review.
    pub async fn changes(&self, selection: &Selection) -> Result<Changes> {
        let paths = selection.paths.iter().map(|path| ("path", path));
        let excluded = selection.exclude.iter().map(|path| ("exclude", path));
        let call = self.call(Method::GET, &["changes"])?;
        call.query(&Vec::from_iter(paths.chain(excluded)))
            .query(&[("commits", selection.commits), ("all", selection.all)])
            .json()
            .await
    }

    /// Has `write` apply the changes, on a thread that may block, and reports what came of it.
    pub(crate) async fn take_changes(
        &self,
        selection: &Selection,
        branch: Option<&str>,
        write: impl FnOnce(&Changes) -> Result<()> + Send + 'static,
    ) -> Result<Changes> {
        let call = self.call(Method::POST, &["changes", "apply"])?;
        let changes: Changes = call.json_body(selection).json().await?;
        if changes.is_empty() {
            return Ok(changes);
        }
        let writing = tokio::task::spawn_blocking(move || (write(&changes), changes));
        let (written, changes) = writing
            .await
            .map_err(|error| Error::Local(error.to_string()))?;
        let outcome = match written {
            Ok(()) => "applied",
            Err(Error::Conflict(_)) => "conflict",
            Err(_) => "failed",
        };
        let report = json!({ "id": changes.id, "outcome": outcome, "branch": branch });
        let call = self.call(Method::POST, &["changes", "outcome"])?;
        // The trail has the paths already, and a failure here must not hide what became of the folder.
        call.json_body(&report).done().await.ok();
        written.map(|()| changes)
    }
}
