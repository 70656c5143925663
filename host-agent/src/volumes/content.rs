//! Reads and changes what a volume holds, as root, while guests change it too.
//!
//! Every path is resolved by cap-std beneath the volume's root, in one step that a symlink cannot
//! race. Whatever follows is done to the descriptor that it gave, or to one name in it.

use std::fs::{File, Permissions};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::Path;

use berth_proto::host::volume_open::Call;
use berth_proto::host::volume_output::Output;
use berth_proto::host::{FileAttributes, VolumeEntry, VolumeEntryKind};
use berth_proto::wire::CHUNK_BYTES;
use cap_std::fs::{Dir, Metadata, MetadataExt, OpenOptions, OpenOptionsExt};
use nix::fcntl::{AtFlags, OFlag, openat};
use nix::sys::stat::Mode;
use nix::unistd::{fchownat, linkat, symlinkat};

use super::calls::Peer;
use super::tree;
use crate::driver::ignore_missing;

/// The user and the group that commands run as in `base`.
pub const DEFAULT_OWNER: u32 = 1000;
const DEFAULT_FILE_MODE: u32 = 0o644;
const DEFAULT_DIR_MODE: u32 = 0o755;
pub const PERMISSION_BITS: u32 = 0o7777;

pub fn carry_out(root: &Dir, path: &str, call: Call, peer: &mut Peer) -> io::Result<()> {
    let inside = match path.trim_start_matches('/') {
        "" => Path::new("."),
        inside => Path::new(inside),
    };
    let entry = || describe(root, inside, Path::new(path)).map(Output::Entry);
    match call {
        Call::Stat(_) => {}
        Call::List(list) => {
            return tree::list(&root.open_dir(inside)?, Path::new(path), list.depth, peer);
        }
        Call::Read(_) => {
            let mut file = open_file(root, inside, 0)?;
            peer.send(entry()?)?;
            let mut chunks = BufWriter::with_capacity(CHUNK_BYTES, &*peer);
            io::copy(&mut file, &mut chunks)?;
            return chunks.flush();
        }
        Call::ReadArchive(_) => {
            let dir = root.open_dir(inside)?;
            peer.send(entry()?)?;
            return tree::pack(&dir, BufWriter::with_capacity(CHUNK_BYTES, &*peer));
        }
        Call::Write(write) => {
            let attributes = write.attributes.unwrap_or_default();
            write_file(root, inside, attributes, write.force, peer)?;
        }
        Call::MakeDir(make) => {
            let attributes = make.attributes.unwrap_or_default();
            match make.force {
                true => make_dirs(root, inside, attributes)?,
                false => make_dir(root, inside, attributes)?,
            }
        }
        Call::MakeSymlink(link) => make_symlink(root, inside, &link.target)?,
        Call::Update(attributes) => {
            let file = root.open(inside)?.into_std();
            apply(&file, attributes)?;
            file.sync_all()?;
        }
        Call::Remove(_) => {
            let (parent, name) = split(root, inside)?;
            tree::remove(&parent, name, 0)?;
            return sync(&parent);
        }
        Call::Format(_) | Call::Hold(_) | Call::Release(_) | Call::Destroy(_) => {
            return Err(ErrorKind::InvalidInput.into());
        }
    }
    peer.send(entry()?)
}

/// What is at `name` itself, be it a symlink.
pub fn describe(dir: &Dir, name: &Path, shown_as: &Path) -> io::Result<VolumeEntry> {
    let metadata = dir.symlink_metadata(name)?;
    let kind = match metadata.file_type() {
        kind if kind.is_file() => VolumeEntryKind::File,
        kind if kind.is_dir() => VolumeEntryKind::Directory,
        kind if kind.is_symlink() => VolumeEntryKind::Symlink,
        _ => VolumeEntryKind::Unknown,
    };
    let target = metadata.is_symlink().then(|| dir.read_link_contents(name));
    let nanos = |seconds: i64, nanos| seconds.saturating_mul(1_000_000_000).saturating_add(nanos);
    Ok(VolumeEntry {
        path: shown_as.display().to_string(),
        kind: kind.into(),
        size: metadata.len(),
        mode: metadata.mode() & PERMISSION_BITS,
        uid: metadata.uid(),
        gid: metadata.gid(),
        accessed_unix_nanos: nanos(metadata.atime(), metadata.atime_nsec()),
        modified_unix_nanos: nanos(metadata.mtime(), metadata.mtime_nsec()),
        changed_unix_nanos: nanos(metadata.ctime(), metadata.ctime_nsec()),
        symlink_target: target.transpose()?.map(|it| it.display().to_string()),
    })
}

/// Opens a regular file to read, and never waits on anything else.
pub fn open_file(dir: &Dir, path: &Path, flags: i32) -> io::Result<File> {
    let mut options = OpenOptions::new();
    options.read(true).custom_flags(flags | libc::O_NONBLOCK);
    let file = dir.open_with(path, &options)?.into_std();
    match file.metadata()?.is_file() {
        true => Ok(file),
        false => Err(invalid("it is not a regular file")),
    }
}

pub fn invalid(cause: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, cause.into())
}

/// The file gets its name only once all of it is on the disk.
fn write_file(
    root: &Dir,
    path: &Path,
    attributes: FileAttributes,
    force: bool,
    peer: &mut Peer,
) -> io::Result<()> {
    if let Some(parents) = path.parent().filter(|_| force) {
        let mode = None;
        make_dirs(root, parents, FileAttributes { mode, ..attributes })?;
    }
    let (parent, name) = split(root, path)?;
    let replaced = match parent.symlink_metadata(name) {
        Ok(found) if found.is_dir() => return Err(ErrorKind::IsADirectory.into()),
        Ok(_) if !force => return Err(ErrorKind::AlreadyExists.into()),
        Ok(found) => Some(found).filter(Metadata::is_file),
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        Err(error) => return Err(error),
    };
    let flags = OFlag::O_TMPFILE | OFlag::O_WRONLY | OFlag::O_CLOEXEC;
    let mut file = File::from(openat(&parent, ".", flags, Mode::empty())?);
    while let Some(data) = peer.receive()? {
        file.write_all(&data)?;
    }
    let kept = |field: fn(&Metadata) -> u32| replaced.as_ref().map(field);
    let attributes = FileAttributes {
        uid: attributes.uid.or(kept(Metadata::uid)),
        gid: attributes.gid.or(kept(Metadata::gid)),
        mode: attributes.mode.or(kept(Metadata::mode)),
    };
    apply(&file, or_defaults(attributes, DEFAULT_FILE_MODE))?;
    file.sync_all()?;
    let link = |name: &Path| Ok(linkat(&file, "", &parent, name, AtFlags::AT_EMPTY_PATH)?);
    match force {
        true => replace(&parent, name, link)?,
        false => link(name)?,
    }
    sync(&parent)
}

fn make_symlink(root: &Dir, path: &Path, target: &str) -> io::Result<()> {
    let (parent, name) = split(root, path)?;
    let (user, group) = (Some(DEFAULT_OWNER.into()), Some(DEFAULT_OWNER.into()));
    replace(&parent, name, |name| {
        symlinkat(target, &parent, name)?;
        let itself = AtFlags::AT_SYMLINK_NOFOLLOW;
        Ok(fchownat(&parent, name, user, group, itself)?)
    })?;
    sync(&parent)
}

/// Has `make` put something at `name`, so that the name is never without its old or new file.
fn replace(dir: &Dir, name: &Path, make: impl Fn(&Path) -> io::Result<()>) -> io::Result<()> {
    match make(name) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
        outcome => return outcome,
    }
    let passing = format!(".berth-{:016x}", rand::random::<u64>());
    let outcome = make(Path::new(&passing)).and_then(|()| dir.rename(&passing, dir, name));
    outcome.and(ignore_missing(dir.remove_file(&passing)))
}

fn make_dir(root: &Dir, path: &Path, attributes: FileAttributes) -> io::Result<()> {
    root.create_dir(path)?;
    let made = root.open(path)?.into_std();
    apply(&made, or_defaults(attributes, DEFAULT_DIR_MODE))?;
    made.sync_all()
}

fn make_dirs(root: &Dir, path: &Path, attributes: FileAttributes) -> io::Result<()> {
    let missing = |path: &&Path| !path.as_os_str().is_empty() && !root.is_dir(path);
    let missing: Vec<_> = path.ancestors().take_while(missing).collect();
    for path in missing.into_iter().rev() {
        match make_dir(root, path, attributes) {
            // Somebody else may have made it meanwhile.
            Err(_) if root.is_dir(path) => {}
            outcome => outcome?,
        }
    }
    Ok(())
}

fn or_defaults(attributes: FileAttributes, mode: u32) -> FileAttributes {
    FileAttributes {
        uid: attributes.uid.or(Some(DEFAULT_OWNER)),
        gid: attributes.gid.or(Some(DEFAULT_OWNER)),
        mode: attributes.mode.or(Some(mode)),
    }
}

/// The owner comes first, since changing it clears setuid bits.
fn apply(file: &File, attributes: FileAttributes) -> io::Result<()> {
    fchown(file, attributes.uid, attributes.gid)?;
    let permissions = attributes.mode.map(Permissions::from_mode);
    permissions.map_or(Ok(()), |permissions| file.set_permissions(permissions))
}

/// The directory that holds `path`, and the one name that it has there.
fn split<'a>(root: &Dir, path: &'a Path) -> io::Result<(Dir, &'a Path)> {
    let name = path.file_name();
    let name = name.ok_or_else(|| invalid("that is the volume's root"))?;
    let parent = path.parent().filter(|path| !path.as_os_str().is_empty());
    let parent = root.open_dir(parent.unwrap_or(Path::new(".")))?;
    Ok((parent, Path::new(name)))
}

fn sync(dir: &Dir) -> io::Result<()> {
    dir.open(".")?.sync_all()
}
