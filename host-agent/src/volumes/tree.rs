//! Lists, packs and removes trees that a guest made: to a bounded depth, and past no symlink.

use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;

use berth_model::volume::MAX_DEPTH;
use berth_proto::host::volume_output::Output;
use berth_proto::host::{VolumeEntry, VolumeEntryKind};
use cap_std::fs::Dir;
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use tar::{EntryType, Header};

use super::calls::Peer;
use super::content::{describe, invalid, open_file};
use crate::driver::ignore_missing;

/// Called with the directory, the name in it, the whole path and what is there.
type Visit<'a> = dyn FnMut(&Dir, &Path, &Path, VolumeEntry) -> io::Result<()> + 'a;

pub fn list(dir: &Dir, path: &Path, depth: u32, peer: &Peer) -> io::Result<()> {
    let mut visit = |_: &Dir, _: &Path, _: &Path, entry| peer.send(Output::Entry(entry));
    walk(dir, path, 1, depth, &mut visit)
}

pub fn pack(dir: &Dir, into: impl Write) -> io::Result<()> {
    let mut archive = tar::Builder::new(into);
    let mut visit = |dir: &Dir, name: &Path, path: &Path, entry: VolumeEntry| {
        let mut header = Header::new_gnu();
        header.set_mode(entry.mode);
        header.set_uid(entry.uid.into());
        header.set_gid(entry.gid.into());
        header.set_mtime(u64::try_from(entry.modified_unix_nanos / 1_000_000_000).unwrap_or(0));
        header.set_size(0);
        match entry.kind() {
            VolumeEntryKind::Directory => {
                header.set_entry_type(EntryType::Directory);
                archive.append_data(&mut header, path, io::empty())
            }
            VolumeEntryKind::Symlink => {
                header.set_entry_type(EntryType::Symlink);
                archive.append_link(&mut header, path, dir.read_link_contents(name)?)
            }
            VolumeEntryKind::File => {
                let file = open_file(dir, name, libc::O_NOFOLLOW)?;
                let mut content = (&file).take(file.metadata()?.len());
                header.set_size(content.limit());
                archive.append_data(&mut header, path, &mut content)?;
                match content.limit() {
                    0 => Ok(()),
                    _ => Err(io::Error::other("a file shrank while it was being read")),
                }
            }
            VolumeEntryKind::Unknown => Ok(()),
        }
    };
    walk(dir, Path::new(""), 1, u32::MAX, &mut visit)?;
    archive.into_inner()?.flush()
}

/// `depth` is how far `dir` lies below where the removal began.
pub fn remove(dir: &Dir, name: &Path, depth: u32) -> io::Result<()> {
    if !dir.symlink_metadata(name)?.is_dir() {
        return dir.remove_file(name);
    }
    let inner = descend(dir, name, depth)?;
    for entry in inner.entries()? {
        ignore_missing(remove(&inner, entry?.file_name().as_ref(), depth + 1))?;
    }
    dir.remove_dir(name)
}

/// Leaves out what a guest removes meanwhile.
fn walk(dir: &Dir, path: &Path, depth: u32, deepest: u32, visit: &mut Visit) -> io::Result<()> {
    for found in dir.entries()? {
        let name = found?.file_name();
        let (name, path) = (Path::new(&name), path.join(&name));
        ignore_missing(describe(dir, name, &path).and_then(|entry| {
            let goes_on = entry.kind() == VolumeEntryKind::Directory && depth < deepest;
            visit(dir, name, &path, entry)?;
            match goes_on {
                true => walk(
                    &descend(dir, name, depth)?,
                    &path,
                    depth + 1,
                    deepest,
                    visit,
                ),
                false => Ok(()),
            }
        }))?;
    }
    Ok(())
}

fn descend(dir: &Dir, name: &Path, depth: u32) -> io::Result<Dir> {
    if depth > MAX_DEPTH {
        return Err(invalid(format!(
            "it holds directories that are nested over {MAX_DEPTH} deep"
        )));
    }
    let flags = OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    match openat(dir, name, flags, Mode::empty()) {
        // It has just been replaced by something else.
        Err(nix::errno::Errno::ENOTDIR) => Err(ErrorKind::NotFound.into()),
        opened => Ok(Dir::from(opened?)),
    }
}
