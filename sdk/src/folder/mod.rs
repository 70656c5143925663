//! A folder on this machine: sending a copy of it without its credentials, and taking changes back.
//!
//! It needs the program `git`. No hook, filter or other configured program is ever run.

mod branch;
mod copy;
pub(crate) mod credentials;
mod git;
mod history;
mod listing;
mod merge;
mod pack;
mod repository;
#[cfg(test)]
mod tests;
mod transaction;
mod tree;

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::Serialize;

pub use self::copy::{Copied, CopyOptions, Withheld};
use self::git::Git;
use crate::{Changes, Error, Result, Sandbox, Selection};

/// Where a copy lies in its sandbox, as a [`NewSandbox::workdir`](crate::NewSandbox::workdir).
pub const COPY_DIRECTORY: &str = berth_proto::changes::COPY;

/// A folder on this machine, which need not be a repository.
#[derive(Clone, Debug)]
pub struct Folder {
    path: PathBuf,
    head: Option<String>,
}

/// Why one path keeps all changes from being applied.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Obstacle {
    /// From the top of the folder, as the sandbox named it.
    pub path: String,
    /// For people.
    pub reason: String,
}

impl Obstacle {
    fn new(path: &str, reason: impl Into<String>) -> Self {
        let (path, reason) = (path.to_owned(), reason.into());
        Self { path, reason }
    }
}

impl Folder {
    /// Notes which commit is checked out, and changes nothing.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let path = path.canonicalize().local(path.display())?;
        let is_in_git = path.ancestors().any(|folder| folder.ends_with(".git"));
        if is_in_git || tree::is_git_directory(&tree::open(&path)?) {
            let message = format!("{} is git's own; use the working tree", path.display());
            return Err(Error::Invalid(message));
        }
        let head = repository::head(&path)?;
        Ok(Self { path, head })
    }

    /// Absolute, and without symlinks.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The commit that is checked out, if this is the top of a repository that has one.
    pub fn head(&self) -> Option<&str> {
        self.head.as_deref()
    }

    /// Adds a `runs_later` to the files that this folder's git uses as hooks or as configuration,
    /// which the server cannot know.
    pub fn flag(&self, changes: &mut Changes) {
        let used = self.paths_that_git_uses();
        for file in changes.all_files() {
            let path = PathBuf::from(self.path.join(&file.path).to_string_lossy().to_lowercase());
            if used
                .iter()
                .any(|used| path.starts_with(used) || used.starts_with(&path))
            {
                file.runs_later = Some("it is one of your git's hooks or settings".into());
            }
        }
    }

    fn paths_that_git_uses(&self) -> Vec<PathBuf> {
        let git = Git::reading_settings(&self.path);
        let hooks = git.text(&["rev-parse", "--git-path", "hooks"]);
        let mut paths = Vec::from_iter(hooks.map(|hooks| self.path.join(hooks)));
        // Each hook may be a symlink into the folder.
        let listed = paths.iter().flat_map(fs::read_dir).flatten().flatten();
        paths.extend(Vec::from_iter(listed.map(|hook| hook.path())));
        let settings = git.text(&["config", "--list", "--show-origin", "--name-only", "-z"]);
        let settings = settings.unwrap_or_default();
        let files = settings
            .split('\0')
            .filter_map(|field| field.strip_prefix("file:"));
        paths.extend(files.map(|file| self.path.join(file)));
        // An include counts though its file is absent, or its condition is not met just now.
        let pattern = r"^include(if\..*)?\.path$";
        let includes = git.text(&[
            "config",
            "--show-origin",
            "-z",
            "--type=path",
            "--get-regexp",
            pattern,
        ]);
        let includes = includes.unwrap_or_default();
        let fields: Vec<&str> = includes.split('\0').collect();
        for pair in fields.chunks_exact(2) {
            if let Some(origin) = pair[0].strip_prefix("file:")
                && let Some((_, included)) = pair[1].split_once('\n')
            {
                let included = self.path.join(origin).with_file_name(included);
                let folder = included
                    .parent()
                    .and_then(|folder| folder.canonicalize().ok());
                paths.extend(
                    folder
                        .zip(included.file_name())
                        .map(|(folder, name)| folder.join(name)),
                );
            }
        }
        let real = paths
            .into_iter()
            .map(|path| path.canonicalize().unwrap_or(path));
        real.map(|path| path.to_string_lossy().to_lowercase().into())
            .collect()
    }
}

impl Sandbox {
    /// Merges the copy's changes into `folder`: all of them, or with [`Error::Conflict`] none.
    pub async fn apply(&self, folder: &Folder, selection: &Selection) -> Result<Changes> {
        let (top, mut selection) = (folder.path.clone(), selection.clone());
        selection.commits = false;
        let write = move |changes: &Changes| transaction::apply(&top, &changes.files);
        self.take_changes(&selection, None, write).await
    }

    /// Makes the copy's commits again in `folder`'s repository, as the new branch `name` on top of
    /// `base`, which was [`Folder::head`] when it was copied. The working tree stays as it is.
    pub async fn apply_as_branch(
        &self,
        folder: &Folder,
        selection: &Selection,
        name: &str,
        base: &str,
    ) -> Result<Changes> {
        let branch = branch::NewBranch::check(&folder.path, name, base)?;
        let mut selection = selection.clone();
        selection.commits = true;
        let write = move |changes: &Changes| branch.make(&changes.commits);
        self.take_changes(&selection, Some(name), write).await
    }
}

trait Local<T> {
    /// Names what failed on this machine.
    fn local(self, what: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Local<T> for Result<T, E> {
    fn local(self, what: impl Display) -> Result<T> {
        self.map_err(|error| Error::Local(format!("{what}: {}", error.into())))
    }
}

/// What a failure to use our own temporary files is called.
const SCRATCH: &str = "the temporary folder";
