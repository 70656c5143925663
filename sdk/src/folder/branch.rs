//! Makes a copy's commits again in the user's repository, as a new branch.
//!
//! No object of the sandbox's is imported. Each commit is merged path by path like any other
//! change, and then written by the user's own git.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;

use super::git::{self, Git};
use super::merge::{self, Found, Step, Version};
use super::{Local, repository};
use crate::{Commit, Error, Mode, Result};

pub(super) struct NewBranch {
    git: Git,
    reference: String,
    base: String,
}

enum Entry {
    /// Its mode and object in the base commit.
    Stored(String, String),
    Merged(Version),
}

impl NewBranch {
    pub fn check(folder: &Path, name: &str, base: &str) -> Result<Self> {
        let (git, reference) = (Git::inside(folder), format!("refs/heads/{name}"));
        let is_commit = || {
            git.text(&["cat-file", "-e", &format!("{base}^{{commit}}")])
                .is_ok()
        };
        let is_hash = matches!(base.len(), 40 | 64) && base.bytes().all(|b| b.is_ascii_hexdigit());
        let fault = if !repository::is_top(folder) || !is_hash || !is_commit() {
            format!(
                "{} lacks the commit {base} that was copied",
                folder.display()
            )
        } else if name.starts_with('-') || git.text(&["check-ref-format", &reference]).is_err() {
            format!("git takes no branch named {name:?}")
        } else if git.text(&["show-ref", "--verify", &reference]).is_ok() {
            format!("the branch {name} exists; delete it, or name another")
        } else {
            let base = base.to_owned();
            return Ok(Self {
                git,
                reference,
                base,
            });
        };
        Err(Error::Invalid(fault))
    }

    pub fn make(&self, commits: &[Commit]) -> Result<()> {
        let mut tree = self.base_tree()?;
        let committer = self.git.text(&["var", "GIT_COMMITTER_IDENT"]).ok();
        let mut stream = format!("reset {}\nfrom {}\n\n", self.reference, self.base).into_bytes();
        for commit in commits {
            let steps = merge::plan(&commit.files, |path| self.find(&tree, path))?;
            self.write(&mut stream, commit, committer.as_deref(), &steps)
                .local("a commit")?;
            for step in steps {
                match step.after {
                    Some(after) => tree.insert(step.path, Entry::Merged(after)),
                    None => tree.remove(&step.path),
                };
            }
        }
        // The branch appears only once all of this has been read.
        self.git.run(&["fast-import", "--quiet"], &stream).map(drop)
    }

    fn base_tree(&self) -> Result<BTreeMap<String, Entry>> {
        let listed = self.git.text(&["ls-tree", "-r", "-z", &self.base])?;
        let parse = |line: &str| {
            let (head, path) = line.split_once('\t')?;
            let (mode, object) = (head.split(' ').next()?, head.rsplit(' ').next()?);
            Some((path.to_owned(), Entry::Stored(mode.into(), object.into())))
        };
        Ok(listed.split('\0').filter_map(parse).collect())
    }

    fn find(&self, tree: &BTreeMap<String, Entry>, path: &str) -> Result<Found> {
        let mut parts = path.match_indices('/').map(|(end, _)| &path[..end]);
        if let Some(part) = parts.find(|part| tree.contains_key(*part)) {
            return Ok(Found::Behind(part.to_owned()));
        }
        let inside = format!("{path}/");
        let next = tree.range(inside.clone()..).next();
        Ok(match tree.get(path) {
            None if next.is_some_and(|(next, _)| next.starts_with(&inside)) => Found::Folder,
            None => Found::Nothing,
            Some(Entry::Merged(version)) => Found::Version(version.clone()),
            Some(Entry::Stored(mode, object)) => {
                let modes = [Mode::File, Mode::Executable, Mode::Symlink];
                let Some(mode) = modes.into_iter().find(|known| known.octal() == mode) else {
                    return Ok(Found::Untouchable("it is a submodule"));
                };
                let content = self.git.run(&["cat-file", "blob", object], &[])?;
                Found::Version(Version { mode, content })
            }
        })
    }

    fn write(
        &self,
        stream: &mut Vec<u8>,
        commit: &Commit,
        committer: Option<&str>,
        steps: &[Step],
    ) -> io::Result<()> {
        let (name, email) = (plain(&commit.author, "<>\n"), plain(&commit.email, "<>\n"));
        let author = format!("{name} <{email}> {} +0000", commit.time.timestamp().max(0));
        let committer = committer.unwrap_or(&author);
        writeln!(
            stream,
            "commit {}\nauthor {author}\ncommitter {committer}",
            self.reference
        )?;
        git::write_data(stream, plain(&commit.message, "").as_bytes())?;
        // First, since a removed file may give way to a folder of its name, and the reverse.
        for step in steps.iter().filter(|step| step.after.is_none()) {
            stream.extend([b"D ", &*git::quote(step.path.as_bytes()), b"\n"].concat());
        }
        for step in steps {
            if let Some(after) = &step.after {
                git::write_inline(stream, after.mode.octal(), step.path.as_bytes())?;
                git::write_data(stream, &after.content)?;
            }
        }
        writeln!(stream)
    }
}

/// `git log` would pass an escape on to the terminal.
fn plain(text: &str, unwanted: &str) -> String {
    let is_kept = |letter: &char| {
        !unwanted.contains(*letter) && (!letter.is_control() || matches!(letter, '\n' | '\t'))
    };
    text.chars().filter(is_kept).collect()
}
