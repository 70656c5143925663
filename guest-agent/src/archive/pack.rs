//! Writes a tree as a tar. Links are stored, never followed; sockets are left out.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use tar::{Builder, EntryType, Header};

use super::records::{OPAQUE_MARKER, Records, WHITEOUT_PREFIX};
use super::{Fault, Purpose, mount_points, sparse};
use crate::files::sorted_children;

const OVERLAY_ATTRIBUTES: &[u8] = b"trusted.overlay.";
const OPAQUE_ATTRIBUTE: &str = "trusted.overlay.opaque";

/// Stores `top` under `name`. With an empty name, it stores what the directory holds.
pub fn pack(top: &Path, name: &Path, purpose: Purpose, into: impl Write) -> Result<(), Fault> {
    let mut packer = Packer {
        builder: Builder::new(into),
        purpose,
        first_names: HashMap::new(),
    };
    let mut pending = vec![(top.to_owned(), name.to_owned())];
    while let Some((path, name)) = pending.pop() {
        let children = match packer.add(&path, &name) {
            // Commands go on running, and may delete a file between its listing and its turn.
            Err(error) if error.kind() == ErrorKind::NotFound && path != top => continue,
            children => children.map_err(Fault::at(&name))?,
        };
        pending.extend(children.into_iter().rev().map(|child| {
            let name = name.join(child.file_name().unwrap_or_default());
            (child, name)
        }));
    }
    Ok(packer.builder.finish()?)
}

struct Packer<'a, W: Write> {
    builder: Builder<W>,
    purpose: Purpose<'a>,
    /// Of the files with several names, by device and inode.
    first_names: HashMap<(u64, u64), PathBuf>,
}

impl<W: Write> Packer<'_, W> {
    /// Gives a directory's children. All that can find the file gone happens before any write.
    fn add(&mut self, path: &Path, name: &Path) -> io::Result<Vec<PathBuf>> {
        if name.as_os_str().is_empty() {
            return sorted_children(path);
        }
        let is_changes = self.purpose.is_changes();
        if is_changes && mount_points().any(|point| point == name) {
            return Ok(Vec::new());
        }
        let metadata = fs::symlink_metadata(path)?;
        let kind = metadata.file_type();
        if kind.is_dir() {
            let children = sorted_children(path)?;
            let mut header = self.begin(path, &metadata, EntryType::Directory)?;
            self.builder.append_data(&mut header, name, io::empty())?;
            if is_changes && xattr::get(path, OPAQUE_ATTRIBUTE).ok().flatten() == Some(b"y".into())
            {
                self.add_marker(&name.join(OPAQUE_MARKER))?;
            }
            return Ok(children);
        }
        if is_changes && kind.is_char_device() && metadata.rdev() == 0 {
            let mut marker = OsString::from(WHITEOUT_PREFIX);
            marker.push(name.file_name().unwrap_or_default());
            self.add_marker(&name.with_file_name(marker))?;
        } else if kind.is_symlink() {
            let target = fs::read_link(path)?;
            self.add_link(path, name, &metadata, EntryType::Symlink, &target)?;
        } else if kind.is_file() {
            self.add_file(path, name, &metadata)?;
        } else {
            self.add_special(path, name, &metadata)?;
        }
        Ok(Vec::new())
    }

    fn add_file(&mut self, path: &Path, name: &Path, metadata: &Metadata) -> io::Result<()> {
        let mut options = File::options();
        let mut file = options
            .read(true)
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
            .open(path)?;
        if metadata.nlink() > 1 {
            match self.first_names.entry((metadata.dev(), metadata.ino())) {
                Entry::Occupied(first) => {
                    let first = first.get().clone();
                    return self.add_link(path, name, metadata, EntryType::Link, &first);
                }
                Entry::Vacant(slot) => drop(slot.insert(name.into())),
            }
        }
        let mut header = self.begin(path, metadata, EntryType::Regular)?;
        let size = metadata.len();
        if self.purpose.is_faithful()
            && let Some(extents) = sparse::extents(&file, size, || self.builder.get_mut().flush())?
        {
            return sparse::append(&mut self.builder, header, name, &file, size, &extents);
        }
        // The search for holes may have moved its position.
        file.rewind()?;
        header.set_size(size);
        // The header's size must hold even if the file shrinks or grows meanwhile.
        let content = file.chain(io::repeat(0)).take(size);
        self.builder.append_data(&mut header, name, content)
    }

    fn add_link(
        &mut self,
        path: &Path,
        name: &Path,
        metadata: &Metadata,
        kind: EntryType,
        target: &Path,
    ) -> io::Result<()> {
        let mut header = self.begin(path, metadata, kind)?;
        // `append_link` would tidy a short target, such as `a//b`; a long one it stores as it is.
        match header.set_link_name_literal(target.as_os_str().as_bytes()) {
            Ok(()) => self.builder.append_data(&mut header, name, io::empty()),
            Err(_) => self.builder.append_link(&mut header, name, target),
        }
    }

    fn add_special(&mut self, path: &Path, name: &Path, metadata: &Metadata) -> io::Result<()> {
        let kind = match metadata.mode() & libc::S_IFMT {
            libc::S_IFIFO => EntryType::Fifo,
            libc::S_IFCHR if self.purpose.is_faithful() => EntryType::Char,
            libc::S_IFBLK if self.purpose.is_faithful() => EntryType::Block,
            _ => return Ok(()),
        };
        let mut header = self.begin(path, metadata, kind)?;
        header.set_device_major(libc::major(metadata.rdev()))?;
        header.set_device_minor(libc::minor(metadata.rdev()))?;
        self.builder.append_data(&mut header, name, io::empty())
    }

    fn add_marker(&mut self, name: &Path) -> io::Result<()> {
        self.builder
            .append_data(&mut blank_header(EntryType::Regular), name, io::empty())
    }

    /// Writes the records that go before a file's header, and gives that header.
    fn begin(&mut self, path: &Path, metadata: &Metadata, kind: EntryType) -> io::Result<Header> {
        if self.purpose.is_faithful() {
            let name = path.file_name().map_or(&[][..], OsStr::as_bytes);
            let records = Records {
                mtime: Some((metadata.mtime(), metadata.mtime_nsec())),
                attributes: attributes(path),
                literal: name.starts_with(WHITEOUT_PREFIX.as_bytes()),
            };
            let records = records.encode();
            let records = records
                .iter()
                .map(|(key, value)| (key.as_str(), value.as_slice()));
            self.builder.append_pax_extensions(records)?;
        }
        let mut header = blank_header(kind);
        header.set_mode(metadata.mode() & 0o7777);
        header.set_uid(metadata.uid().into());
        header.set_gid(metadata.gid().into());
        header.set_mtime(metadata.mtime().try_into().unwrap_or(0));
        Ok(header)
    }
}

fn blank_header(kind: EntryType) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(0);
    header.set_mode(0);
    header.set_uid(0);
    header.set_gid(0);
    header
}

fn attributes(path: &Path) -> Vec<(OsString, Vec<u8>)> {
    let names = xattr::list(path).into_iter().flatten();
    names
        .filter(|name| !name.as_bytes().starts_with(OVERLAY_ATTRIBUTES))
        .filter_map(|name| Some((name.clone(), xattr::get(path, name).ok()??)))
        .collect()
}
