//! Reaches paths in the user's folder one name at a time, and never through a symlink.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::NixPath;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag, openat, readlinkat};
use nix::sys::stat::{self, fstatat};

use super::Local;
use super::merge::{Found, Version};
use crate::{Mode, Result};

/// No less than the most that a sandbox can send.
const MAX_READ_BYTES: u64 = 64 << 20;

/// Fails if the last name is a symlink.
pub(super) fn open(folder: &Path) -> Result<OwnedFd> {
    enter(AT_FDCWD, folder).local(folder.display())
}

fn enter(parent: impl AsFd, name: &(impl NixPath + ?Sized)) -> nix::Result<OwnedFd> {
    let flags = OFlag::O_RDONLY | OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    openat(parent, name, flags, stat::Mode::empty())
}

pub(super) fn exists(folder: &OwnedFd, name: &str) -> bool {
    fstatat(folder, name, AtFlags::AT_SYMLINK_NOFOLLOW).is_ok()
}

/// By what it holds, since a repository can keep its own files under any name.
pub(super) fn is_git_directory(folder: &OwnedFd) -> bool {
    exists(folder, "HEAD")
        && (exists(folder, "commondir") || (exists(folder, "objects") && exists(folder, "refs")))
}

pub(super) enum Way<'a> {
    /// The folder that the path lies in, and its last name.
    Open(OwnedFd, &'a str),
    /// This leading part of the path does not exist.
    Missing(&'a str),
    /// This leading part is a symlink or a file.
    Blocked(&'a str),
    IntoGit,
}

/// `path` has passed `path_refusal`.
pub(super) fn way<'a>(top: &OwnedFd, path: &'a str) -> Result<Way<'a>> {
    // Only planning looks for git's folders: an undo must reach whatever the apply has made.
    walk(top, path, |_| false)
}

fn walk<'a>(top: &OwnedFd, path: &'a str, is_closed: fn(&OwnedFd) -> bool) -> Result<Way<'a>> {
    let (mut folder, mut start) = (top.try_clone().local(path)?, 0);
    for (end, _) in path.match_indices('/') {
        folder = match enter(&folder, &path[start..end]) {
            Ok(inner) if is_closed(&inner) => return Ok(Way::IntoGit),
            Err(Errno::ENOENT) => return Ok(Way::Missing(&path[..end])),
            Err(Errno::ELOOP | Errno::ENOTDIR) => return Ok(Way::Blocked(&path[..end])),
            entered => entered.local(&path[..end])?,
        };
        start = end + 1;
    }
    Ok(Way::Open(folder, &path[start..]))
}

pub(super) fn find(top: &OwnedFd, path: &str) -> Result<Found> {
    match walk(top, path, is_git_directory)? {
        Way::Open(folder, name) => read(folder, Path::new(name)).local(path),
        Way::Missing(_) => Ok(Found::Nothing),
        Way::Blocked(part) => Ok(Found::Behind(part.to_owned())),
        Way::IntoGit => Ok(Found::Untouchable("it lies among a repository's own files")),
    }
}

pub(super) fn read(folder: impl AsFd, name: &Path) -> std::io::Result<Found> {
    let flags = OFlag::O_RDONLY | OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC;
    let mut file = match openat(&folder, name, flags, stat::Mode::empty()) {
        Err(Errno::ENOENT) => return Ok(Found::Nothing),
        Err(Errno::ELOOP) => {
            let (mode, content) = (Mode::Symlink, readlinkat(&folder, name)?.into_vec());
            return Ok(Found::Version(Version { mode, content }));
        }
        opened => File::from(opened?),
    };
    let found = file.metadata()?;
    if found.is_dir() {
        return Ok(Found::Folder);
    }
    if !found.is_file() || found.len() > MAX_READ_BYTES {
        return Ok(Found::Untouchable(
            "yours is too large to merge, or is not a file",
        ));
    }
    let mut content = Vec::new();
    file.read_to_end(&mut content)?;
    let mode = if found.mode() & 0o100 == 0 {
        Mode::File
    } else {
        Mode::Executable
    };
    Ok(Found::Version(Version { mode, content }))
}
