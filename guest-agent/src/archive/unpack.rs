//! Unpacks a tar into a directory, and nowhere else: no name may climb out or lead through a link.

use std::cell::Cell;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt, lchown, symlink};
use std::path::{Component, Path, PathBuf};

use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{Mode, SFlag, UtimensatFlags, makedev, mknod, utimensat};
use nix::sys::time::TimeSpec;
use tar::{Archive, Entry, EntryType};

use super::records::{OPAQUE_MARKER, Records, WHITEOUT_PREFIX};
use super::sparse::BLOCK_BYTES;
use super::{Fault, Purpose, mount_points};
use crate::files::{remove_any, sorted_children};

/// The names and records before one file, which the tar library holds in memory.
const MAX_HEADER_BYTES: u64 = 4 << 20;

pub fn unpack(from: impl Read, top: &Path, purpose: Purpose) -> Result<(), Fault> {
    let allowance = Cell::new(MAX_HEADER_BYTES);
    let mut archive = Archive::new(Rationed(from, &allowance));
    let mut unpacker = Unpacker {
        top,
        purpose,
        directories: Vec::new(),
    };
    for entry in archive.entries()? {
        let mut entry = entry?;
        let name = entry.path()?.into_owned();
        allowance.set(entry.size().saturating_add(MAX_HEADER_BYTES));
        unpacker.add(&name, &mut entry).map_err(Fault::at(&name))?;
        io::copy(&mut entry, &mut io::sink())?;
        allowance.set(MAX_HEADER_BYTES);
    }
    // Only the stream's own end shows that the sender did not fail after a whole entry.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    unpacker.finish()
}

struct Rationed<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(length as u64);
        self.1
            .set(left.ok_or_else(|| io::Error::other("a header is too long"))?);
        Ok(length)
    }
}

/// All that an entry says of a file, apart from its content.
struct Traits {
    kind: EntryType,
    owner: (u32, u32),
    mode: u32,
    records: Records,
}

struct Unpacker<'a> {
    top: &'a Path,
    purpose: Purpose<'a>,
    /// Their modes and times are set last, since filling a directory needs the one and moves the other.
    directories: Vec<(PathBuf, Traits)>,
}

impl Unpacker<'_> {
    fn add(&mut self, name: &Path, entry: &mut Entry<impl Read>) -> io::Result<()> {
        let name = confined(name)?;
        let kind = entry.header().entry_type();
        if kind.is_pax_global_extensions() || name.as_os_str().is_empty() {
            return Ok(());
        }
        let traits = self.traits(entry)?;
        let path = self.reach(&name)?;
        if self.purpose.is_changes() && !traits.records.literal && self.delete(&name)? {
            return Ok(());
        }
        let is_dir = fs::symlink_metadata(&path).is_ok_and(|present| present.is_dir());
        match (kind.is_dir(), is_dir) {
            (true, true) => {}
            // A user's upload replaces files, but never a whole directory with a file.
            (false, true) if !self.purpose.is_changes() => {
                return Err(io::Error::from_raw_os_error(libc::EISDIR));
            }
            _ => {
                remove_any(&path)?;
                self.create(&path, entry)?;
            }
        }
        match kind {
            // The owner of a directory that was there is no upload's to change.
            EntryType::Directory if is_dir && !self.purpose.is_faithful() => {}
            EntryType::Directory => self.directories.push((name, traits)),
            EntryType::Link => {}
            _ => traits.apply(&path)?,
        }
        Ok(())
    }

    fn traits(&self, entry: &mut Entry<impl Read>) -> io::Result<Traits> {
        let mut records = Records::default();
        for record in entry.pax_extensions()?.into_iter().flatten().flatten() {
            records.decode(record.key().unwrap_or_default(), record.value_bytes());
        }
        let header = entry.header();
        let seconds = header.mtime().unwrap_or(0).try_into().unwrap_or(0);
        records.mtime.get_or_insert((seconds, 0));
        let id = |id: u64| u32::try_from(id).map_err(io::Error::other);
        let (owner, mode) = match self.purpose {
            Purpose::Transfer(user) => {
                records.attributes.clear();
                ((user.uid, user.gid), header.mode()? & 0o777)
            }
            _ => (
                (id(header.uid()?)?, id(header.gid()?)?),
                header.mode()? & 0o7777,
            ),
        };
        Ok(Traits {
            kind: header.entry_type(),
            owner,
            mode,
            records,
        })
    }

    /// Gives the name's path, once all above it is known to be real directories.
    fn reach(&self, name: &Path) -> io::Result<PathBuf> {
        let mut dir = self.top.to_owned();
        for component in name.parent().into_iter().flatten() {
            dir.push(component);
            match fs::symlink_metadata(&dir) {
                Ok(present) if present.is_dir() => {}
                Ok(_) => return Err(io::Error::other("its path leads through a link or a file")),
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    fs::create_dir(&dir)?;
                    if let Purpose::Transfer(user) = self.purpose {
                        lchown(&dir, Some(user.uid), Some(user.gid))?;
                    }
                }
                Err(error) => return Err(error),
            }
        }
        Ok(self.top.join(name))
    }

    /// Carries out the deletion that the name stands for, if it stands for one.
    fn delete(&self, name: &Path) -> io::Result<bool> {
        let last = name.file_name().unwrap_or_default();
        let doomed = if last == OPAQUE_MARKER {
            sorted_children(&self.top.join(name.with_file_name("")))?
        } else if let Some(deleted) = last.as_bytes().strip_prefix(WHITEOUT_PREFIX.as_bytes()) {
            if matches!(deleted, b"" | b"." | b"..") {
                return Err(io::Error::other("it deletes no file"));
            }
            vec![
                self.top
                    .join(name.with_file_name(OsStr::from_bytes(deleted))),
            ]
        } else {
            return Ok(false);
        };
        for path in doomed {
            if !mount_points().any(|point| self.top.join(point).starts_with(&path)) {
                remove_any(&path)?;
            }
        }
        Ok(true)
    }

    fn create(&self, path: &Path, entry: &mut Entry<impl Read>) -> io::Result<()> {
        let header = entry.header();
        let target = || {
            entry
                .link_name()?
                .ok_or_else(|| io::Error::other("it links to nothing"))
        };
        let node = |kind| -> io::Result<()> {
            let number = |part: io::Result<Option<u32>>| part.ok().flatten().unwrap_or(0).into();
            let device = makedev(number(header.device_major()), number(header.device_minor()));
            Ok(mknod(path, kind, Mode::empty(), device)?)
        };
        match header.entry_type() {
            EntryType::Directory => fs::create_dir(path),
            EntryType::Symlink => symlink(target()?, path),
            EntryType::Link => fs::hard_link(self.reach(&confined(&target()?)?)?, path),
            EntryType::Fifo => node(SFlag::S_IFIFO),
            EntryType::Char if self.purpose.is_faithful() => node(SFlag::S_IFCHR),
            EntryType::Block if self.purpose.is_faithful() => node(SFlag::S_IFBLK),
            // The library seeks over the holes, where reading would make every zero.
            EntryType::GNUSparse if self.purpose.is_faithful() => entry.unpack(path).map(drop),
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let size = entry.size();
                write_file(path, entry, size).inspect_err(|_| drop(fs::remove_file(path)))
            }
            other => Err(io::Error::other(format!(
                "entries of type {other:?} are not accepted"
            ))),
        }
    }

    fn finish(self) -> Result<(), Fault> {
        for (name, traits) in self.directories.iter().rev() {
            let apply = || {
                let path = self.reach(name)?;
                // A later entry may have replaced it.
                if !fs::symlink_metadata(&path)?.is_dir() {
                    return Ok(());
                }
                traits.apply(&path)
            };
            apply().map_err(Fault::at(name))?;
        }
        Ok(())
    }
}

impl Traits {
    /// In this order, since a change of owner clears setuid bits and capabilities.
    fn apply(&self, path: &Path) -> io::Result<()> {
        lchown(path, Some(self.owner.0), Some(self.owner.1))?;
        for (name, value) in &self.records.attributes {
            match xattr::set(path, name, value) {
                // The files may come from a kernel that knows more kinds of attribute.
                Err(error) if error.raw_os_error() == Some(libc::ENOTSUP) => {}
                set => set?,
            }
        }
        if !self.kind.is_symlink() {
            fs::set_permissions(path, Permissions::from_mode(self.mode))?;
        }
        let (seconds, nanos) = self.records.mtime.unwrap_or_default();
        let time = TimeSpec::new(seconds, nanos);
        Ok(utimensat(
            AT_FDCWD,
            path,
            &time,
            &time,
            UtimensatFlags::NoFollowSymlink,
        )?)
    }
}

fn confined(name: &Path) -> io::Result<PathBuf> {
    let mut confined = PathBuf::new();
    for component in name.components() {
        match component {
            Component::Normal(part) => confined.push(part),
            Component::CurDir => {}
            _ => return Err(io::Error::other("its path leaves the directory")),
        }
    }
    Ok(confined)
}

/// Leaves holes for blocks of zeroes, so that a sparse file fits the disk that it came from.
fn write_file(path: &Path, mut content: impl Read, size: u64) -> io::Result<()> {
    let file = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)?;
    let (mut block, mut offset) = (Vec::with_capacity(BLOCK_BYTES), 0);
    while (&mut content)
        .take(BLOCK_BYTES as u64)
        .read_to_end(&mut block)?
        > 0
    {
        if block.iter().any(|byte| *byte != 0) {
            file.write_all_at(&block, offset)?;
        }
        offset += block.len() as u64;
        block.clear();
    }
    if offset < size {
        return Err(io::Error::other("the archive ends inside it"));
    }
    file.set_len(offset)
}
