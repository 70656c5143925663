//! Inspects and rearranges directories.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use berth_proto::guest::{ErrorCode, ListDir, MakeDir, Move, Remove, Stat, frame::Body};

use super::entry::describe;
use super::{Quoted, make_dirs, make_parents, require_dir};
use crate::agent::Actor;
use crate::archive;
use crate::call::BlockingCall;
use crate::failure::{Context, Failure, Result};

pub fn send_entry(actor: &Actor, path: &Path, call: &mut BlockingCall) -> Result<()> {
    let entry = describe(path, &actor.accounts).map_err(|error| match error.kind() {
        // Whoever asks whether `file/name` exists is told no.
        ErrorKind::NotADirectory => io::Error::from_raw_os_error(libc::ENOENT),
        _ => error,
    });
    call.queue(Body::Entry(entry.context(Quoted(path))?))
}

pub fn stat(actor: &Actor, request: Stat, call: &mut BlockingCall) -> Result<()> {
    send_entry(actor, &actor.paths.resolve(&request.path)?, call)
}

/// Lists by name, each directory's content right after it. Links below the top are not entered.
pub fn list(actor: &Actor, request: ListDir, call: &mut BlockingCall) -> Result<()> {
    let top = actor.paths.resolve(&request.path)?;
    require_dir(&top)?;
    let mut levels = vec![sorted_children(&top).context(Quoted(&top))?.into_iter()];
    while let Some(level) = levels.last_mut() {
        let Some(path) = level.next() else {
            levels.pop();
            continue;
        };
        // What has vanished meanwhile, or is closed to the user, is left out.
        let Ok(entry) = describe(&path, &actor.accounts) else {
            continue;
        };
        if levels.len() < request.depth as usize && entry.symlink_target.is_none() {
            levels.extend(sorted_children(&path).map(Vec::into_iter));
        }
        call.queue(Body::Entry(entry))?;
    }
    Ok(())
}

pub fn sorted_children(dir: &Path) -> io::Result<Vec<PathBuf>> {
    let children = fs::read_dir(dir)?.map(|entry| Ok(entry?.path()));
    let mut children = children.collect::<io::Result<Vec<_>>>()?;
    children.sort_unstable();
    Ok(children)
}

pub fn make_dir(actor: &Actor, request: MakeDir, call: &mut BlockingCall) -> Result<()> {
    let path = actor.paths.resolve(&request.path)?;
    if path.is_dir() {
        let message = format!("directory '{}' already exists", path.display());
        return Err(Failure::new(ErrorCode::AlreadyExists, message));
    }
    make_dirs(&path, &actor.account)?;
    send_entry(actor, &path, call)
}

pub fn rename(actor: &Actor, request: Move, call: &mut BlockingCall) -> Result<()> {
    let source = actor.paths.resolve_named(&request.source)?;
    let destination = actor.paths.resolve_named(&request.destination)?;
    fs::symlink_metadata(&source).context(Quoted(&source))?;
    make_parents(&destination, &actor.account)?;
    let action = format!("move '{}' to '{}'", source.display(), destination.display());
    match fs::rename(&source, &destination) {
        // Besides mounts, an overlay says this of the directories that come from the image.
        Err(error) if error.kind() == ErrorKind::CrossesDevices => {
            move_by_copy(actor, &source, &destination).context(action)?;
        }
        moved => moved.context(action)?,
    }
    send_entry(actor, &destination, call)
}

/// The source goes only once a whole copy is in place.
fn move_by_copy(actor: &Actor, source: &Path, destination: &Path) -> io::Result<()> {
    if destination.starts_with(source) {
        return Err(io::Error::from_raw_os_error(libc::EINVAL));
    }
    let draft = destination.with_file_name(format!(".berth-move-{}", nix::unistd::gettid()));
    let copied =
        archive::copy(actor, source, &draft).and_then(|()| fs::rename(&draft, destination));
    if copied.is_err() {
        let _ = remove_any(&draft);
    }
    copied.and_then(|()| remove_any(source))
}

pub fn remove(actor: &Actor, request: Remove) -> Result<()> {
    let path = actor.paths.resolve_named(&request.path)?;
    remove_any(&path).context(format_args!("remove {}", Quoted(&path)))
}

/// Removes a file, a link or a whole tree. A missing path is no error.
pub fn remove_any(path: &Path) -> io::Result<()> {
    let removed = fs::symlink_metadata(path).and_then(|metadata| match metadata.is_dir() {
        true => fs::remove_dir_all(path),
        false => fs::remove_file(path),
    });
    match removed {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(())
        }
        removed => removed,
    }
}
