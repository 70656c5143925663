//! Moves a file's content to and from the host.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;

use berth_proto::guest::{ReadFile, WriteFile, frame::Body};
use berth_proto::wire::CHUNK_BYTES;
use bytes::BytesMut;

use super::entry::{check_metadata, replace_metadata};
use super::tree::send_entry;
use super::{Quoted, make_parents};
use crate::agent::Actor;
use crate::call::BlockingCall;
use crate::failure::{Context, Failure, Result};

pub fn read(actor: &Actor, request: ReadFile, call: &mut BlockingCall) -> Result<()> {
    let path = actor.paths.resolve(&request.path)?;
    let mut file = open_regular(&path, File::options().read(true))?;
    let metadata = file.metadata().context(Quoted(&path))?;
    if request.offset > 0 {
        file.seek(SeekFrom::Start(request.offset))
            .context(Quoted(&path))?;
    }
    // The content is that of a link's target, so the size must be too.
    let mut entry = super::entry::describe(&path, &actor.accounts).context(Quoted(&path))?;
    entry.size = metadata.len();
    call.queue(Body::Entry(entry))?;
    // The host announces that size, so a file that grows meanwhile is cut off at it.
    let available = match metadata.len() {
        0 => u64::MAX,
        size => size.saturating_sub(request.offset),
    };
    let mut content = file.take(available.min(request.length.unwrap_or(u64::MAX)));
    // One buffer serves every chunk: a fresh page costs a guest more than copying it does.
    let mut buffer = BytesMut::new();
    loop {
        let left = usize::try_from(content.limit()).unwrap_or(usize::MAX);
        buffer.resize(left.min(CHUNK_BYTES), 0);
        match content.read(&mut buffer).context(Quoted(&path))? {
            0 => return Ok(()),
            length => call.queue(Body::Data(buffer.split_to(length).freeze()))?,
        }
    }
}

/// Writes in place, as E2B does, so that links, open descriptors and watchers keep to the file.
pub fn write(actor: &Actor, request: WriteFile, call: &mut BlockingCall) -> Result<()> {
    let path = actor.paths.resolve(&request.path)?;
    check_metadata(&request.metadata)?;
    // An upload that is cut before its first byte leaves the old content.
    let mut next = call.data()?;
    make_parents(&path, &actor.account)?;
    let is_new = !path.exists();
    let mut options = File::options();
    options.write(true).create(true).truncate(!is_new);
    let mut file = open_regular(&path, options.mode(request.mode.unwrap_or(0o666) & 0o777))?;
    let mut fill = || {
        if is_new {
            let owner = &actor.account;
            fchown(&file, Some(owner.uid), Some(owner.gid)).context(Quoted(&path))?;
        }
        while let Some(bytes) = next.take() {
            file.write_all(&bytes)
                .context(format_args!("write {}", Quoted(&path)))?;
            // Only then can the next chunk be read into the same pages.
            drop(bytes);
            next = call.data()?;
        }
        if let Some(mode) = request.mode {
            let permissions = Permissions::from_mode(mode & 0o7777);
            file.set_permissions(permissions).context(Quoted(&path))?;
        }
        replace_metadata(&file, &request.metadata).context("store the file's metadata")
    };
    if let Err(failure) = fill() {
        // Half a file would pass for a whole one, and keep a full disk full.
        if is_new {
            let _ = fs::canonicalize(&path).and_then(fs::remove_file);
        }
        return Err(failure);
    }
    send_entry(actor, &path, call)
}

/// A pipe or a device could keep the thread waiting for ever.
fn open_regular(path: &Path, options: &mut OpenOptions) -> Result<File> {
    let options = options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY);
    let file = options.open(path).context(Quoted(path))?;
    let kind = file.metadata().context(Quoted(path))?.file_type();
    if kind.is_file() {
        return Ok(file);
    }
    let what = if kind.is_dir() {
        "a directory"
    } else {
        "not a regular file"
    };
    Err(Failure::invalid(format!("{} is {what}", Quoted(path))))
}
