//! Clones private files and shares read-only ones, as cheaply as the filesystem allows.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use crate::sparse;

const GROUP_READ: u32 = 0o040;
const WORLD_READ: u32 = 0o004;

pub fn create_private(path: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    options.read(true).write(true).create_new(true);
    options.mode(0o600).open(path)
}

/// Makes a new file with the same content: by reflink, else by a sparse copy.
pub fn clone(source: &Path, target: &Path) -> io::Result<()> {
    clone_into(&File::open(source)?, &create_private(target)?)
}

/// The same, into an empty file.
pub fn clone_into(source: &File, target: &File) -> io::Result<()> {
    match reflink(source, target) {
        true => Ok(()),
        false => sparse::copy(source, target),
    }
}

#[expect(unsafe_code, reason = "no safe wrapper for FICLONE")]
fn reflink(source: &File, target: &File) -> bool {
    // SAFETY: FICLONE takes a descriptor by value and touches no memory of ours.
    unsafe { libc::ioctl(target.as_raw_fd(), libc::FICLONE, source.as_raw_fd()) == 0 }
}

/// Puts read-only files into jails as hard links, so that VMs share their pages.
pub struct Sharing {
    /// Holds one copy of each file that lives on another filesystem than the jails.
    copies: Mutex<PathBuf>,
    /// The group that all VMs run in.
    group: u32,
}

impl Sharing {
    pub fn new(copies: PathBuf, group: u32) -> io::Result<Self> {
        fs::create_dir_all(&copies)?;
        remove_unused(&copies)?;
        let copies = Mutex::new(copies);
        Ok(Self { copies, group })
    }

    pub fn link(&self, source: &Path, target: &Path) -> io::Result<()> {
        let source = source.canonicalize()?;
        match fs::hard_link(&source, target) {
            Err(error) if error.kind() == ErrorKind::CrossesDevices => {
                self.link_copy(&source, target)?;
            }
            result => result?,
        }
        // A guest's memory must not become readable to the host's other users.
        let file = fs::metadata(target)?;
        let readable = file.gid() == self.group && file.mode() & GROUP_READ != 0;
        if !readable && file.mode() & WORLD_READ == 0 {
            fs::set_permissions(target, Permissions::from_mode(0o640))?;
            chown(target, None, Some(self.group))?;
        }
        Ok(())
    }

    fn link_copy(&self, source: &Path, target: &Path) -> io::Result<()> {
        let copies = self.copies.lock().unwrap_or_else(PoisonError::into_inner);
        let file = fs::metadata(source)?;
        let (device, inode) = (file.dev(), file.ino());
        let (seconds, nanos) = (file.mtime(), file.mtime_nsec());
        let copy = copies.join(format!("{device}-{inode}-{seconds}-{nanos}"));
        if !copy.exists() {
            remove_unused(&copies)?;
            let partial = copies.join("partial");
            clone(source, &partial)?;
            fs::rename(partial, &copy)?;
        }
        fs::hard_link(copy, target)
    }
}

fn remove_unused(copies: &Path) -> io::Result<()> {
    for entry in fs::read_dir(copies)? {
        let entry = entry?;
        if entry.metadata()?.nlink() == 1 {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_from_another_filesystem_is_copied_once_for_all_jails() {
        let elsewhere = tempfile::tempdir_in("/dev/shm").unwrap();
        let source = elsewhere.path().join("memory");
        fs::write(&source, "pages").unwrap();
        let folder = tempfile::tempdir().unwrap();
        let [copies, a, b] = ["copies", "a", "b"].map(|name| folder.path().join(name));
        let group = nix::unistd::getgid().as_raw();
        let sharing = Sharing::new(copies.clone(), group).unwrap();
        sharing.link(&source, &a).unwrap();
        sharing.link(&source, &b).unwrap();

        let file = fs::metadata(&a).unwrap();
        assert_eq!(file.ino(), fs::metadata(&b).unwrap().ino());
        assert_eq!(file.mode() & 0o777, 0o640);
        assert_eq!(fs::read(&b).unwrap(), b"pages");

        fs::remove_file(a).unwrap();
        fs::remove_file(b).unwrap();
        Sharing::new(copies.clone(), group).unwrap();
        assert_eq!(fs::read_dir(copies).unwrap().count(), 0);
    }
}
