//! The three-way merge of a sandbox's changes with the user's own. It only plans, and writes nothing.

use std::collections::{BTreeSet, HashSet};
use std::fs;

use berth_proto::changes::{file_refusal, link_refusal, path_refusal};

use super::git::Git;
use super::{Local, Obstacle, SCRATCH, credentials};
use crate::{Error, FileChange, Mode, Result};

const MAX_FOLDER_DEPTH: usize = 64;

/// What a path holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Version {
    pub mode: Mode,
    pub content: Vec<u8>,
}

/// What the user has at a path.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Found {
    Nothing,
    Version(Version),
    Folder,
    /// This leading part of the path is a symlink or a file.
    Behind(String),
    Untouchable(&'static str),
}

#[derive(Debug)]
pub(super) struct Step {
    pub path: String,
    pub before: Option<Version>,
    pub after: Option<Version>,
    /// The path whose permissions the new file keeps.
    pub origin: String,
}

/// Fails with every obstacle, if there is any.
pub(super) fn plan(
    changes: &[FileChange],
    find: impl Fn(&str) -> Result<Found>,
) -> Result<Vec<Step>> {
    let is_gone = |change: &&FileChange| change.mode.is_none() || change.old_path.is_some();
    let removed: BTreeSet<_> = changes.iter().filter(is_gone).map(source).collect();
    let mut planner = Planner {
        find,
        removed_in_any_case: removed.iter().map(|path| path.to_lowercase()).collect(),
        removed,
        touched: HashSet::new(),
        steps: Vec::new(),
    };
    let mut obstacles = Vec::new();
    for change in changes {
        match planner.add(change) {
            Err(Error::Conflict(found)) => obstacles.extend(found),
            added => added?,
        }
    }
    match obstacles.is_empty() {
        true => Ok(planner.steps),
        false => Err(Error::Conflict(obstacles)),
    }
}

pub(super) fn conflict<T>(path: &str, reason: impl Into<String>) -> Result<T> {
    Err(Error::Conflict(vec![Obstacle::new(path, reason)]))
}

fn source(change: &FileChange) -> &str {
    change.old_path.as_deref().unwrap_or(&change.path)
}

struct Planner<'a, F> {
    find: F,
    removed: BTreeSet<&'a str>,
    removed_in_any_case: HashSet<String>,
    touched: HashSet<&'a str>,
    steps: Vec<Step>,
}

impl<'a, F: Fn(&str) -> Result<Found>> Planner<'a, F> {
    fn add(&mut self, change: &'a FileChange) -> Result<()> {
        let (from, to) = (source(change), change.path.as_str());
        for path in change.old_path.iter().chain([&change.path]) {
            if let Some(why) = path_refusal(path) {
                return conflict(path, why);
            }
            if path.matches('/').count() > MAX_FOLDER_DEPTH {
                return conflict(
                    path,
                    format!("it lies over {MAX_FOLDER_DEPTH} folders deep"),
                );
            }
            if !self.touched.insert(path) {
                return conflict(path, "the sandbox changes it twice");
            }
        }
        let base = version(from, change.old_mode, &change.old_content)?;
        let theirs = version(to, change.mode, &change.content)?;
        let ours = self.current(from)?;
        if from == to {
            // Where case is ignored, the file that was found may be one that is about to go.
            let ours = ours.filter(|_| base.is_some() || !self.is_other_case_of_removed(to));
            let merged = merge(to, base.as_ref(), ours.as_ref(), theirs)?;
            return self.step(to, ours, merged, from);
        }

        let at_destination = self.current(to)?;
        // The user has made the same rename, or applied it before.
        if ours.is_none() && at_destination.is_some() {
            let merged = merge(to, base.as_ref(), at_destination.as_ref(), theirs)?;
            return self.step(to, at_destination, merged, to);
        }
        if at_destination.is_some() && !self.is_other_case_of_removed(to) {
            return conflict(
                to,
                "the sandbox renamed a file to it, and you have one there",
            );
        }
        if ours.is_none() {
            return conflict(from, "the sandbox renamed it, and you deleted it");
        }
        // Otherwise the sandbox could move what was withheld from it to a path that is not.
        if ours.as_ref().map(|ours| &ours.content) != base.as_ref().map(|base| &base.content) {
            return conflict(
                from,
                "the sandbox renamed it, and yours differs from its copy",
            );
        }
        let merged = merge(from, base.as_ref(), ours.as_ref(), theirs)?;
        self.step(from, ours, None, from)?;
        self.step(to, None, merged, from)
    }

    /// `target` has passed `link_refusal`, so it climbs only at its start.
    fn check_target(&self, path: &str, target: &str) -> Result<()> {
        let mut names: Vec<&str> = path.split('/').collect();
        names.pop();
        for name in target.split('/') {
            match name {
                "" | "." => {}
                ".." => names.truncate(names.len().saturating_sub(1)),
                _ => names.push(name),
            }
        }
        let target = names.join("/");
        if credentials::by_name(&target).is_some() {
            return conflict(path, "it is a symlink to credentials");
        }
        match (self.find)(&target)? {
            Found::Behind(_) => conflict(path, "it is a symlink that leads through another"),
            _ => Ok(()),
        }
    }

    fn is_other_case_of_removed(&self, path: &str) -> bool {
        self.removed_in_any_case.contains(&path.to_lowercase())
    }

    fn current(&self, path: &str) -> Result<Option<Version>> {
        let inside = format!("{path}/");
        let is_emptied = || {
            let next = self
                .removed
                .iter()
                .find(|removed| **removed >= inside.as_str());
            next.is_some_and(|removed| removed.starts_with(&inside))
        };
        match (self.find)(path)? {
            Found::Nothing => Ok(None),
            Found::Version(version) => Ok(Some(version)),
            Found::Folder if is_emptied() => Ok(None),
            Found::Folder => conflict(path, "you have a folder there"),
            Found::Behind(part) if self.removed.contains(part.as_str()) => Ok(None),
            Found::Behind(part) => conflict(path, format!("{part} is a symlink or a file")),
            Found::Untouchable(why) => conflict(path, why),
        }
    }

    fn step(
        &mut self,
        path: &str,
        before: Option<Version>,
        after: Option<Version>,
        origin: &str,
    ) -> Result<()> {
        if before == after {
            return Ok(());
        }
        let refusal = after.as_ref().and_then(|after| match after.mode {
            Mode::Symlink => link_refusal(path, &after.content),
            _ => file_refusal(path, &after.content),
        });
        if let Some(why) = refusal {
            return conflict(path, why);
        }
        if let Some(link) = after.as_ref().filter(|after| after.mode == Mode::Symlink) {
            self.check_target(path, &String::from_utf8_lossy(&link.content))?;
        }
        let (path, origin) = (path.to_owned(), origin.to_owned());
        self.steps.push(Step {
            path,
            before,
            after,
            origin,
        });
        Ok(())
    }
}

fn version(path: &str, mode: Option<Mode>, content: &Option<Vec<u8>>) -> Result<Option<Version>> {
    match (mode, content.clone()) {
        (None, _) => Ok(None),
        (Some(Mode::Submodule), _) | (_, None) => conflict(path, "the sandbox sent no content"),
        (Some(mode), Some(content)) => Ok(Some(Version { mode, content })),
    }
}

fn merge(
    path: &str,
    base: Option<&Version>,
    ours: Option<&Version>,
    theirs: Option<Version>,
) -> Result<Option<Version>> {
    if ours == base || ours == theirs.as_ref() {
        return Ok(theirs);
    }
    let (base, ours, theirs) = match (base, ours, theirs) {
        (Some(base), Some(ours), Some(theirs)) => (base, ours, theirs),
        (None, _, _) => return conflict(path, "the sandbox added it, and you have another"),
        (_, None, _) => return conflict(path, "the sandbox changed it, and you deleted it"),
        (_, _, None) => return conflict(path, "the sandbox deleted it, and you changed it"),
    };
    if [base, ours, &theirs]
        .iter()
        .any(|side| side.mode == Mode::Symlink)
    {
        return conflict(path, "you both changed it, and it is or was a symlink");
    }
    let content = if ours.content == base.content || ours.content == theirs.content {
        theirs.content
    } else if theirs.content == base.content {
        ours.content.clone()
    } else {
        merge_lines(path, [&ours.content, &base.content, &theirs.content])?
    };
    let mode = if ours.mode == base.mode {
        theirs.mode
    } else {
        ours.mode
    };
    Ok(Some(Version { mode, content }))
}

/// `git merge-file` knows nothing of attributes, so no merge driver can run.
fn merge_lines(path: &str, contents: [&[u8]; 3]) -> Result<Vec<u8>> {
    if contents.iter().any(|content| content.contains(&0)) {
        return conflict(path, "you both changed it, and it is binary");
    }
    let scratch = tempfile::tempdir().local(SCRATCH)?;
    let names = ["ours", "base", "theirs"];
    for (name, content) in names.iter().zip(contents) {
        fs::write(scratch.path().join(name), content).local(SCRATCH)?;
    }
    let mut merge = Git::ours(scratch.path()).command(&["merge-file", "--stdout"]);
    let merged = merge.args(names).output().local("cannot run git")?;
    match merged.status.code() {
        Some(0) => Ok(merged.stdout),
        // The number of conflicts.
        Some(1..=127) => conflict(path, "you both changed the same lines"),
        _ => Err(Error::Local(format!("git merge-file failed on {path}"))),
    }
}
