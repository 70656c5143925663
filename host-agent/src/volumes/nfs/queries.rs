//! The procedures that change nothing.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::FileExt;

use nfs3_types::nfs3::*;
use nfs3_types::xdr_codec::{BoundedList, List, Pack};
use nix::errno::Errno;
use nix::fcntl::{OFlag, readlinkat};
use nix::sys::statvfs::{FsFlags, fstatvfs};

use super::access::{EXECUTE, READ, WRITE};
use super::node::{Fault, Node, Result, name};
use super::rpc::{MAX_DATA_BYTES, Session};

const PAGE_BYTES: u32 = 4096;
const LISTING_BYTES: usize = 32 << 10;
/// The status, attributes, verifier and end mark around a listing's entries.
const LISTING_OVERHEAD_BYTES: u32 = 128;
/// ext4's limits.
const MAX_FILE_BYTES: u64 = 16 << 40;
const MAX_LINKS: u32 = 65_000;
const MAX_NAME_BYTES: u32 = 255;

impl Session<'_> {
    pub fn getattr(&self, call: GETATTR3args) -> Result<GETATTR3resok> {
        let obj_attributes = self.exports.find(&call.object)?.attributes()?;
        Ok(GETATTR3resok { obj_attributes })
    }

    pub fn lookup(&self, call: LOOKUP3args) -> Result<LOOKUP3resok> {
        let dir = self.exports.find(&call.what.dir)?;
        self.user.require(EXECUTE, &dir.metadata)?;
        let found = dir.child(name(&call.what.name)?)?;
        Ok(LOOKUP3resok {
            object: found.handle()?,
            obj_attributes: found.after(),
            dir_attributes: dir.after(),
        })
    }

    pub fn access(&self, call: ACCESS3args) -> Result<ACCESS3resok> {
        let node = self.exports.find(&call.object)?;
        let mut rights = self.user.rights(&node.metadata);
        if fstatvfs(node.volume)?.flags().contains(FsFlags::ST_RDONLY) {
            rights &= !WRITE;
        }
        let meanings = [
            (READ, ACCESS3_READ),
            (WRITE, ACCESS3_MODIFY | ACCESS3_EXTEND | ACCESS3_DELETE),
            (EXECUTE, ACCESS3_LOOKUP | ACCESS3_EXECUTE),
        ];
        let granted = meanings.iter().filter(|(right, _)| rights & right != 0);
        Ok(ACCESS3resok {
            obj_attributes: node.after(),
            access: call.access & granted.map(|(_, access)| access).sum::<u32>(),
        })
    }

    pub fn readlink(&self, call: READLINK3args) -> Result<READLINK3resok<'static>> {
        let link = self.exports.find(&call.symlink)?;
        Ok(READLINK3resok {
            data: readlinkat(&link.place, "")?.into_vec().into(),
            symlink_attributes: link.after(),
        })
    }

    pub fn read(&self, call: READ3args) -> Result<READ3resok<'static>> {
        let node = self.exports.find(&call.file)?;
        (self.user).require_for_content(READ | EXECUTE, &node.metadata)?;
        let file = node.open(OFlag::O_RDONLY)?;
        let mut data = vec![0; call.count.min(MAX_DATA_BYTES) as usize];
        let length = file.read_at(&mut data, call.offset)?;
        data.truncate(length);
        Ok(READ3resok {
            file_attributes: node.after(),
            count: length.try_into().map_err(|_| Errno::EIO)?,
            eof: call.offset.saturating_add(length as u64) >= file.metadata()?.len(),
            data: data.into(),
        })
    }

    pub fn readdir(&self, call: READDIR3args) -> Result<READDIR3resok<'static>> {
        let dir = self.exports.find(&call.dir)?;
        let (entries, eof) = self.list(&dir, call.cookie, call.count, |entry| entry)?;
        Ok(READDIR3resok {
            dir_attributes: dir.after(),
            cookieverf: cookieverf3::default(),
            reply: dirlist3 { entries, eof },
        })
    }

    pub fn readdirplus(&self, call: READDIRPLUS3args) -> Result<READDIRPLUS3resok<'static>> {
        let dir = self.exports.find(&call.dir)?;
        let may_look = self.user.require(EXECUTE, &dir.metadata).is_ok();
        let describe = |entry: entry3<'static>| {
            let child = dir.child(OsStr::from_bytes(entry.name.as_ref()));
            let child = child.ok().filter(|_| may_look);
            let handle = child.as_ref().and_then(|child| child.handle().ok());
            entryplus3 {
                fileid: entry.fileid,
                name: entry.name,
                cookie: entry.cookie,
                name_attributes: child.map_or(Nfs3Option::None, |child| child.after()),
                name_handle: handle.map_or(Nfs3Option::None, Nfs3Option::Some),
            }
        };
        let (entries, eof) = self.list(&dir, call.cookie, call.maxcount, describe)?;
        Ok(READDIRPLUS3resok {
            dir_attributes: dir.after(),
            cookieverf: cookieverf3::default(),
            reply: dirlistplus3 { entries, eof },
        })
    }

    /// A cookie is ext4's own offset, which stays good while the directory changes.
    fn list<T: Pack>(
        &self,
        dir: &Node,
        cookie: u64,
        max_bytes: u32,
        describe: impl Fn(entry3<'static>) -> T,
    ) -> Result<(List<T>, bool)> {
        self.user.require(READ, &dir.metadata)?;
        let mut file = dir.open(OFlag::O_DIRECTORY)?;
        file.seek(SeekFrom::Start(cookie))?;
        let room = (max_bytes.min(MAX_DATA_BYTES)).saturating_sub(LISTING_OVERHEAD_BYTES);
        let mut entries = BoundedList::new(room as usize);
        loop {
            let batch = next_entries(&file)?;
            if batch.is_empty() {
                return Ok((entries.into_inner(), true));
            }
            if !(batch.into_iter()).all(|entry| entries.try_push(describe(entry)).is_ok()) {
                return match entries.into_inner() {
                    entries if entries.is_empty() => Err(Fault(nfsstat3::NFS3ERR_TOOSMALL)),
                    entries => Ok((entries, false)),
                };
            }
        }
    }

    pub fn fsstat(&self, call: FSSTAT3args) -> Result<FSSTAT3resok> {
        let node = self.exports.find(&call.fsroot)?;
        let disk = fstatvfs(node.volume)?;
        Ok(FSSTAT3resok {
            obj_attributes: node.after(),
            tbytes: disk.blocks() * disk.fragment_size(),
            fbytes: disk.blocks_free() * disk.fragment_size(),
            abytes: disk.blocks_available() * disk.fragment_size(),
            tfiles: disk.files(),
            ffiles: disk.files_free(),
            afiles: disk.files_free(),
            invarsec: 0,
        })
    }

    pub fn fsinfo(&self, call: FSINFO3args) -> Result<FSINFO3resok> {
        Ok(FSINFO3resok {
            obj_attributes: self.exports.find(&call.fsroot)?.after(),
            rtmax: MAX_DATA_BYTES,
            rtpref: MAX_DATA_BYTES,
            rtmult: PAGE_BYTES,
            wtmax: MAX_DATA_BYTES,
            wtpref: MAX_DATA_BYTES,
            wtmult: PAGE_BYTES,
            dtpref: MAX_DATA_BYTES / 4,
            maxfilesize: MAX_FILE_BYTES,
            time_delta: nfstime3 {
                seconds: 0,
                nseconds: 1,
            },
            properties: FSF3_LINK | FSF3_SYMLINK | FSF3_HOMOGENEOUS | FSF3_CANSETTIME,
        })
    }

    pub fn pathconf(&self, call: PATHCONF3args) -> Result<PATHCONF3resok> {
        Ok(PATHCONF3resok {
            obj_attributes: self.exports.find(&call.object)?.after(),
            linkmax: MAX_LINKS,
            name_max: MAX_NAME_BYTES,
            no_trunc: true,
            chown_restricted: true,
            case_insensitive: false,
            case_preserving: true,
        })
    }
}

/// Empty at the directory's end.
#[expect(unsafe_code, reason = "no safe wrapper gives an entry's offset")]
fn next_entries(dir: &File) -> Result<Vec<entry3<'static>>> {
    let mut buffer = vec![0_u8; LISTING_BYTES];
    let (fd, into) = (dir.as_raw_fd(), buffer.as_mut_ptr());
    // SAFETY: `buffer` has that much room.
    let filled = unsafe { libc::syscall(libc::SYS_getdents64, fd, into, LISTING_BYTES) };
    buffer.truncate(Errno::result(filled)?.try_into().map_err(|_| Errno::EIO)?);
    let (mut rest, mut entries) = (buffer.as_slice(), Vec::new());
    while !rest.is_empty() {
        let (entry, length) = parse_entry(rest).ok_or(Errno::EIO)?;
        entries.push(entry);
        rest = rest.get(length..).ok_or(Errno::EIO)?;
    }
    Ok(entries)
}

/// The kernel's `linux_dirent64`, and its length.
fn parse_entry(bytes: &[u8]) -> Option<(entry3<'static>, usize)> {
    let (inode, rest) = bytes.split_first_chunk()?;
    let (next_offset, rest) = rest.split_first_chunk()?;
    let (length, rest) = rest.split_first_chunk()?;
    let (_kind, rest) = rest.split_first()?;
    let entry = entry3 {
        fileid: u64::from_ne_bytes(*inode),
        name: rest.split(|byte| *byte == 0).next()?.to_vec().into(),
        cookie: u64::from_ne_bytes(*next_offset),
    };
    Some((entry, u16::from_ne_bytes(*length).into()))
}
