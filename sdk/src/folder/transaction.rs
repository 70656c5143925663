//! Writes merged changes into the user's folder: all of them, or none.
//!
//! New files are written aside first. From then on there are only renames, each of which is undone
//! if a later one fails. No file is written in place, so a hard link leads nowhere either.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use berth_proto::changes::STAGING;
use nix::fcntl::{AT_FDCWD, AtFlags, renameat};
use nix::sys::stat::{self, fstatat, mkdirat};
use nix::unistd::{UnlinkatFlags, unlinkat};

use super::Local;
use super::merge::{self, Found, Step, Version, conflict};
use super::tree::{self, Way};
use crate::{Error, FileChange, Mode, Result};

const IN_THE_WAY: &str = "something else is in its place, or in that of its folder";

pub(super) fn apply(folder: &Path, changes: &[FileChange]) -> Result<()> {
    let mut transaction = Transaction::begin(folder)?;
    let steps = merge::plan(changes, |path| tree::find(&transaction.top, path));
    let outcome = steps.and_then(|steps| transaction.write(&steps));
    if let Err(cause) = &outcome
        && let Err(error) = transaction.undo()
    {
        let advice = recovery(&transaction.staging);
        return Err(Error::Local(format!(
            "{cause}; undoing it failed too ({error}): {advice}"
        )));
    }
    let removed = fs::remove_dir_all(&transaction.staging).local(transaction.staging.display());
    outcome.and(removed)
}

fn recovery(staging: &Path) -> String {
    let staging = staging.display();
    format!(
        "your files from before it are in {staging}/old; put back any there, then remove {staging}"
    )
}

enum Done {
    MovedOut(String),
    RemovedFolder(String, stat::Mode),
    MadeFolder(String),
    MovedIn(String),
}

struct Transaction {
    top: OwnedFd,
    /// Holds `new/NUMBER` and `old/PATH`. While it exists, no other apply begins.
    staging: PathBuf,
    done: Vec<Done>,
}

impl Transaction {
    fn begin(folder: &Path) -> Result<Self> {
        let (top, staging) = (tree::open(folder)?, folder.join(STAGING));
        match DirBuilder::new().mode(0o700).create(&staging) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                let advice = recovery(&staging);
                let message = format!("another apply is under way. If one was killed, {advice}");
                return Err(Error::Local(message));
            }
            made => made.local(staging.display())?,
        }
        Ok(Self {
            top,
            staging,
            done: Vec::new(),
        })
    }

    fn write(&mut self, steps: &[Step]) -> Result<()> {
        let new = self.staging.join("new");
        fs::create_dir(&new).local(new.display())?;
        let staged = |number: usize| new.join(number.to_string());
        let arrivals = || {
            let numbered = steps.iter().enumerate();
            numbered.filter_map(|(number, step)| Some((staged(number), step, step.after.as_ref()?)))
        };
        for (staged, step, after) in arrivals() {
            stage(&staged, after).local(&step.path)?;
        }
        for step in steps {
            if let Some(before) = &step.before {
                self.move_out(&step.path, before)?;
            }
        }
        for step in steps.iter().filter(|step| step.after.is_none()) {
            self.remove_emptied_folders(&step.path)?;
        }
        for (staged, step, after) in arrivals() {
            if step.before.is_some() || step.origin != step.path {
                keep_permissions(&self.old(&step.origin), &staged, after.mode).local(&step.path)?;
            }
            self.move_in(&staged, &step.path)?;
        }
        Ok(())
    }

    fn old(&self, path: &str) -> PathBuf {
        self.staging.join("old").join(path)
    }

    fn reach<'a>(&self, path: &'a str) -> Result<(OwnedFd, &'a str)> {
        match tree::way(&self.top, path)? {
            Way::Open(folder, name) => Ok((folder, name)),
            _ => conflict(path, IN_THE_WAY),
        }
    }

    fn move_out(&mut self, path: &str, before: &Version) -> Result<()> {
        let ((folder, name), kept) = (self.reach(path)?, self.old(path));
        kept.parent()
            .map_or(Ok(()), fs::create_dir_all)
            .local(path)?;
        renameat(folder, name, AT_FDCWD, &kept).local(path)?;
        self.done.push(Done::MovedOut(path.to_owned()));
        match tree::read(AT_FDCWD, &kept).local(path)? {
            Found::Version(moved) if moved == *before => Ok(()),
            _ => conflict(path, "it changed during the apply"),
        }
    }

    fn remove_emptied_folders(&mut self, mut path: &str) -> Result<()> {
        while let Some((parent, _)) = path.rsplit_once('/')
            && let Way::Open(folder, name) = tree::way(&self.top, parent)?
            && let Ok(found) = fstatat(&folder, name, AtFlags::AT_SYMLINK_NOFOLLOW)
            && unlinkat(&folder, name, UnlinkatFlags::RemoveDir).is_ok()
        {
            let mode = stat::Mode::from_bits_truncate(found.st_mode);
            self.done.push(Done::RemovedFolder(parent.to_owned(), mode));
            path = parent;
        }
        Ok(())
    }

    fn move_in(&mut self, staged: &Path, path: &str) -> Result<()> {
        while let Way::Missing(part) = tree::way(&self.top, path)? {
            let (folder, name) = self.reach(part)?;
            mkdirat(folder, name, stat::Mode::from_bits_truncate(0o777)).local(part)?;
            self.done.push(Done::MadeFolder(part.to_owned()));
        }
        let (folder, name) = self.reach(path)?;
        // Such as a name that differs from another only in case, where case is ignored.
        if tree::exists(&folder, name) {
            return conflict(path, IN_THE_WAY);
        }
        renameat(AT_FDCWD, staged, folder, name).local(path)?;
        self.done.push(Done::MovedIn(path.to_owned()));
        Ok(())
    }

    /// Goes on past a failure, so that as many files as possible are put back.
    fn undo(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        while let Some(done) = self.done.pop() {
            outcome = outcome.and(self.undo_step(&done));
        }
        outcome
    }

    fn undo_step(&self, done: &Done) -> Result<()> {
        let (Done::MovedOut(path)
        | Done::RemovedFolder(path, _)
        | Done::MadeFolder(path)
        | Done::MovedIn(path)) = done;
        let (folder, name) = self.reach(path)?;
        let undone = match done {
            Done::MovedOut(_) => renameat(AT_FDCWD, &self.old(path), folder, name),
            Done::RemovedFolder(_, mode) => mkdirat(folder, name, *mode),
            Done::MadeFolder(_) => unlinkat(folder, name, UnlinkatFlags::RemoveDir),
            Done::MovedIn(_) => unlinkat(folder, name, UnlinkatFlags::NoRemoveDir),
        };
        undone.local(path)
    }
}

/// The user's umask applies.
fn stage(path: &Path, version: &Version) -> io::Result<()> {
    let permissions = match version.mode {
        Mode::Symlink => return symlink(OsStr::from_bytes(&version.content), path),
        Mode::Executable => 0o777,
        _ => 0o666,
    };
    let mut file = File::options()
        .write(true)
        .create_new(true)
        .mode(permissions)
        .open(path)?;
    file.write_all(&version.content)
}

/// A file that only its owner could read stays so.
fn keep_permissions(old: &Path, staged: &Path, mode: Mode) -> io::Result<()> {
    let old = fs::symlink_metadata(old)?;
    let kept = old.mode() & 0o777;
    let permissions = match mode {
        _ if !old.is_file() => return Ok(()),
        Mode::Executable if kept & 0o100 != 0 => kept,
        Mode::Executable => kept | (kept & 0o444) >> 2,
        Mode::File => kept & 0o666,
        _ => return Ok(()),
    };
    fs::set_permissions(staged, Permissions::from_mode(permissions))
}
