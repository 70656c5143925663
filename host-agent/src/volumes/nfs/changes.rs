//! The procedures that change a volume. On a read-only mount the host's kernel refuses each.

use std::ffi::OsStr;
use std::fs::Permissions;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};

use nfs3_types::nfs3::*;
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, openat, renameat};
use nix::sys::stat::{Mode, mkdirat};
use nix::sys::time::TimeSpec;
use nix::unistd::{UnlinkatFlags, fchownat, linkat, symlinkat, unlinkat};

use super::access::{EXECUTE, WRITE, allow};
use super::node::{Fault, Node, Result, name};
use super::rpc::Session;
use crate::volumes::content::PERMISSION_BITS;

impl Session<'_> {
    pub fn setattr(&self, call: SETATTR3args) -> Result<SETATTR3resok> {
        let node = self.exports.find(&call.object)?;
        if let Nfs3Option::Some(expected) = call.guard
            && expected != node.attributes()?.ctime
        {
            return Err(Fault(nfsstat3::NFS3ERR_NOT_SYNC));
        }
        self.check_attributes(&node, &call.new_attributes)?;
        set_attributes(&node, &call.new_attributes)?;
        node.sync()?;
        let obj_wcc = node.change();
        Ok(SETATTR3resok { obj_wcc })
    }

    fn check_attributes(&self, node: &Node, wanted: &sattr3) -> Result<()> {
        let (user, file) = (&self.user, &node.metadata);
        let chooses_time = matches!(wanted.atime, set_atime::SET_TO_CLIENT_TIME(_))
            || matches!(wanted.mtime, set_mtime::SET_TO_CLIENT_TIME(_));
        let gives_away = given(wanted.uid).is_some_and(|uid| uid != file.uid());
        let new_group = given(wanted.gid).filter(|gid| *gid != file.gid());
        let needs_owner = chooses_time || wanted.mode.is_some() || new_group.is_some();
        let allowed = (user.owns(file) || !needs_owner)
            && (user.is_root() || !gives_away)
            && new_group.is_none_or(|gid| user.is_in(gid));
        allow(allowed, Errno::EPERM)?;
        Ok(user.require_for_content(WRITE, file)?)
    }

    pub fn write(&self, call: WRITE3args) -> Result<WRITE3resok> {
        let node = self.exports.find(&call.file)?;
        self.user.require_for_content(WRITE, &node.metadata)?;
        let data = call.data.get(..call.count as usize).ok_or(Errno::EINVAL)?;
        let file = node.open(OFlag::O_WRONLY)?;
        file.write_all_at(data, call.offset)?;
        if call.stable != stable_how::UNSTABLE {
            file.sync_all()?;
        }
        Ok(WRITE3resok {
            file_wcc: node.change(),
            count: call.count,
            committed: call.stable,
            verf: self.exports.verifier,
        })
    }

    pub fn commit(&self, call: COMMIT3args) -> Result<COMMIT3resok> {
        let node = self.exports.find(&call.file)?;
        node.sync()?;
        Ok(COMMIT3resok {
            file_wcc: node.change(),
            verf: self.exports.verifier,
        })
    }

    pub fn create(&self, call: CREATE3args) -> Result<CREATE3resok> {
        let wanted = match &call.how {
            createhow3::UNCHECKED(wanted) | createhow3::GUARDED(wanted) => wanted.clone(),
            // Its real attributes follow in a call of their own.
            createhow3::EXCLUSIVE(verifier) => sattr3 {
                mtime: set_mtime::SET_TO_CLIENT_TIME(as_time(verifier)),
                ..sattr3::default()
            },
        };
        let made = self.make(&call.where_, &wanted, |dir, name| {
            let flags = OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_WRONLY;
            openat(&dir.place, name, flags, Mode::S_IRUSR | Mode::S_IWUSR).map(drop)
        });
        match made {
            Err(Fault(nfsstat3::NFS3ERR_EXIST)) => self.reopen(&call),
            made => made,
        }
    }

    /// Another sandbox made the file first, or this call is a repeat. It keeps its owner and mode.
    fn reopen(&self, call: &CREATE3args) -> Result<CREATE3resok> {
        let dir = self.exports.find(&call.where_.dir)?;
        let file = dir.child(name(&call.where_.name)?)?;
        allow(file.metadata.is_file(), Errno::EEXIST)?;
        match &call.how {
            createhow3::UNCHECKED(wanted) => {
                if let Some(size) = given(wanted.size) {
                    self.user.require(WRITE, &file.metadata)?;
                    file.open(OFlag::O_WRONLY)?.set_len(size)?;
                }
            }
            createhow3::EXCLUSIVE(verifier) if file.attributes()?.mtime == as_time(verifier) => {}
            _ => return Err(Errno::EEXIST.into()),
        }
        made(&dir, &file)
    }

    /// On the wire, its result and that of `symlink` are the same as that of `create`.
    pub fn mkdir(&self, call: MKDIR3args) -> Result<CREATE3resok> {
        self.make(&call.where_, &call.attributes, |dir, name| {
            mkdirat(&dir.place, name, Mode::S_IRWXU)
        })
    }

    pub fn symlink(&self, call: SYMLINK3args) -> Result<CREATE3resok> {
        let target = OsStr::from_bytes(call.symlink.symlink_data.as_ref());
        self.make(&call.where_, &sattr3::default(), |dir, name| {
            symlinkat(target, &dir.place, name)
        })
    }

    fn make(
        &self,
        place: &diropargs3,
        wanted: &sattr3,
        make: impl FnOnce(&Node, &OsStr) -> nix::Result<()>,
    ) -> Result<CREATE3resok> {
        let (dir, name) = (self.exports.find(&place.dir)?, name(&place.name)?);
        self.user.require(WRITE | EXECUTE, &dir.metadata)?;
        make(&dir, name)?;
        let node = dir.child(name)?;
        let passes_group_on = dir.metadata.mode() & libc::S_ISGID != 0;
        let inherited_bits = node.metadata.mode() & libc::S_ISGID;
        let mode = given(wanted.mode).map(|mode| mode | inherited_bits);
        let attributes = sattr3 {
            uid: Nfs3Option::Some(self.user.uid),
            gid: Nfs3Option::Some(match passes_group_on {
                true => dir.metadata.gid(),
                false => self.user.gid,
            }),
            mode: mode.map_or(Nfs3Option::None, Nfs3Option::Some),
            ..wanted.clone()
        };
        set_attributes(&node, &attributes)?;
        made(&dir, &node)
    }

    pub fn remove(&self, call: REMOVE3args) -> Result<wcc_data> {
        self.unlink(&call.object, UnlinkatFlags::NoRemoveDir)
    }

    pub fn rmdir(&self, call: RMDIR3args) -> Result<wcc_data> {
        self.unlink(&call.object, UnlinkatFlags::RemoveDir)
    }

    fn unlink(&self, place: &diropargs3, kind: UnlinkatFlags) -> Result<wcc_data> {
        let (dir, name) = (self.exports.find(&place.dir)?, name(&place.name)?);
        (self.user).require_to_unlink(&dir.metadata, &dir.child(name)?.metadata)?;
        unlinkat(&dir.place, name, kind)?;
        dir.sync()?;
        Ok(dir.change())
    }

    pub fn rename(&self, call: RENAME3args) -> Result<RENAME3resok> {
        let (from, old) = (self.exports.find(&call.from.dir)?, name(&call.from.name)?);
        let (to, new) = (self.exports.find(&call.to.dir)?, name(&call.to.name)?);
        (self.user).require_to_unlink(&from.metadata, &from.child(old)?.metadata)?;
        match to.child(new) {
            Ok(replaced) => (self.user).require_to_unlink(&to.metadata, &replaced.metadata)?,
            Err(_) => self.user.require(WRITE | EXECUTE, &to.metadata)?,
        }
        renameat(&from.place, old, &to.place, new)?;
        from.sync()?;
        to.sync()?;
        Ok(RENAME3resok {
            fromdir_wcc: from.change(),
            todir_wcc: to.change(),
        })
    }

    pub fn link(&self, call: LINK3args) -> Result<LINK3resok> {
        let file = self.exports.find(&call.file)?;
        let (dir, name) = (self.exports.find(&call.link.dir)?, name(&call.link.name)?);
        self.user.require(WRITE | EXECUTE, &dir.metadata)?;
        linkat(&file.place, "", &dir.place, name, AtFlags::AT_EMPTY_PATH)?;
        dir.sync()?;
        Ok(LINK3resok {
            file_attributes: file.after(),
            linkdir_wcc: dir.change(),
        })
    }
}

/// Kept as the new file's time, so that a create which is sent again knows its own file.
fn as_time(verifier: &createverf3) -> nfstime3 {
    let [a, b, c, d, rest @ ..] = verifier.0;
    nfstime3 {
        seconds: u32::from_be_bytes([a, b, c, d]),
        nseconds: u32::from_be_bytes(rest) % 1_000_000_000,
    }
}

fn made(dir: &Node, node: &Node) -> Result<CREATE3resok> {
    node.sync()?;
    dir.sync()?;
    Ok(CREATE3resok {
        obj: Nfs3Option::Some(node.handle()?),
        obj_attributes: node.after(),
        dir_wcc: dir.change(),
    })
}

/// In an order in which no step undoes an earlier one.
fn set_attributes(node: &Node, wanted: &sattr3) -> Result<()> {
    if let Some(size) = given(wanted.size) {
        node.open(OFlag::O_WRONLY)?.set_len(size)?;
    }
    let (uid, gid) = (given(wanted.uid), given(wanted.gid));
    if uid.or(gid).is_some() {
        let (uid, gid) = (uid.map(Into::into), gid.map(Into::into));
        fchownat(&node.place, "", uid, gid, AtFlags::AT_EMPTY_PATH)?;
    }
    if let Some(mode) = given(wanted.mode).filter(|_| !node.metadata.is_symlink()) {
        let permissions = Permissions::from_mode(mode & PERMISSION_BITS);
        node.open(OFlag::O_RDONLY)?.set_permissions(permissions)?;
    }
    let exactly = |time: nfstime3| TimeSpec::new(time.seconds.into(), time.nseconds.into());
    let accessed = match wanted.atime {
        set_atime::DONT_CHANGE => TimeSpec::UTIME_OMIT,
        set_atime::SET_TO_SERVER_TIME => TimeSpec::UTIME_NOW,
        set_atime::SET_TO_CLIENT_TIME(time) => exactly(time),
    };
    let modified = match wanted.mtime {
        set_mtime::DONT_CHANGE => TimeSpec::UTIME_OMIT,
        set_mtime::SET_TO_SERVER_TIME => TimeSpec::UTIME_NOW,
        set_mtime::SET_TO_CLIENT_TIME(time) => exactly(time),
    };
    node.set_times(accessed, modified)
}

fn given<T>(field: Nfs3Option<T>) -> Option<T>
where
    T: nfs3_types::xdr_codec::Pack + nfs3_types::xdr_codec::Unpack,
{
    match field {
        Nfs3Option::Some(value) => Some(value),
        Nfs3Option::None => None,
    }
}
