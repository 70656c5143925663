//! What each of the guest's users may do to a file, by Unix's rules.
//!
//! The guest's kernel says who is calling, so this keeps the guest's users apart and no more. That a
//! mount is read-only is the host kernel's to enforce.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use nfs3_types::rpc::{auth_flavor, auth_unix, opaque_auth};
use nfs3_types::xdr_codec::Unpack;
use nix::errno::Errno;

pub const READ: u32 = 4;
pub const WRITE: u32 = 2;
pub const EXECUTE: u32 = 1;
const NOBODY: u32 = 65_534;

pub struct User {
    pub uid: u32,
    pub gid: u32,
    groups: Vec<u32>,
}

impl User {
    pub fn of(credential: &opaque_auth) -> Self {
        let unix = auth_unix::unpack(&mut credential.body.as_ref()).ok();
        let (uid, gid, groups) = match unix {
            Some((unix, _)) if credential.flavor == auth_flavor::AUTH_UNIX => {
                (unix.uid, unix.gid, unix.gids)
            }
            _ => (NOBODY, NOBODY, Vec::new()),
        };
        Self { uid, gid, groups }
    }

    pub fn is_root(&self) -> bool {
        self.uid == 0
    }

    pub fn owns(&self, file: &Metadata) -> bool {
        self.is_root() || self.uid == file.uid()
    }

    pub fn is_in(&self, group: u32) -> bool {
        self.is_root() || self.gid == group || self.groups.contains(&group)
    }

    /// Which of `READ`, `WRITE` and `EXECUTE` the file's mode gives this user.
    pub fn rights(&self, file: &Metadata) -> u32 {
        let mode = file.mode();
        if self.is_root() {
            let can_run = file.is_dir() || mode & 0o111 != 0;
            READ | WRITE | if can_run { EXECUTE } else { 0 }
        } else if self.uid == file.uid() {
            mode >> 6 & 7
        } else if self.is_in(file.gid()) {
            mode >> 3 & 7
        } else {
            mode & 7
        }
    }

    pub fn require(&self, rights: u32, file: &Metadata) -> nix::Result<()> {
        allow(self.rights(file) & rights == rights, Errno::EACCES)
    }

    /// NFS has no open files, so an owner must be able to go on with one whose mode has changed.
    pub fn require_for_content(&self, any_of: u32, file: &Metadata) -> nix::Result<()> {
        let allowed = self.owns(file) || self.rights(file) & any_of != 0;
        allow(allowed, Errno::EACCES)
    }

    pub fn require_to_unlink(&self, dir: &Metadata, file: &Metadata) -> nix::Result<()> {
        self.require(WRITE | EXECUTE, dir)?;
        let is_sticky = dir.mode() & libc::S_ISVTX != 0;
        let allowed = !is_sticky || self.owns(dir) || self.owns(file);
        allow(allowed, Errno::EPERM)
    }
}

pub fn allow(allowed: bool, otherwise: Errno) -> nix::Result<()> {
    allowed.then_some(()).ok_or(otherwise)
}
