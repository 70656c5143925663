//! Reports changes in a directory or a whole tree.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use berth_proto::guest::{FileChange, FileEvent, Ready, Watch, frame::Body};
use nix::errno::Errno;
use nix::sys::inotify::{
    AddWatchFlags as Flags, InitFlags, Inotify, InotifyEvent, WatchDescriptor,
};
use nix::sys::statfs::{self, statfs};
use tokio::net::unix::pipe::Receiver;

use super::entry::{describe, text};
use super::{Quoted, require_dir, sorted_children};
use crate::agent::Actor;
use crate::call::BlockingCall;
use crate::failure::{Context, Failure, Result};

const MAX_WATCHED_DIRECTORIES: usize = 65_536;
const CHANGES: [(Flags, FileChange); 6] = [
    (Flags::IN_CREATE, FileChange::Create),
    (Flags::IN_MOVED_TO, FileChange::Create),
    (Flags::IN_MODIFY, FileChange::Write),
    (Flags::IN_DELETE, FileChange::Remove),
    (Flags::IN_MOVED_FROM, FileChange::Rename),
    (Flags::IN_ATTRIB, FileChange::Chmod),
];

pub fn watch(actor: &Actor, request: Watch, call: &mut BlockingCall) -> Result<()> {
    let top = actor.paths.resolve(&request.path)?;
    require_dir(&top)?;
    if !request.allow_network_mounts && is_network_mount(&top) {
        let message = "is on a network mount, where changes made elsewhere go unseen";
        return Err(Failure::invalid(format!("{} {message}", Quoted(&top))));
    }
    let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK);
    let inotify = inotify.context("start a watch")?;
    let mut tree = Tree::new(&inotify, &top, request.recursive)?;
    call.block_on(async |call| {
        let waiting = inotify
            .as_fd()
            .try_clone_to_owned()
            .and_then(Receiver::from_owned_fd_unchecked);
        let waiting = waiting.context("start a watch")?;
        call.outgoing.send(Body::Ready(Ready {})).await?;
        loop {
            tokio::select! {
                ready = waiting.readable() => ready.context("wait for changes")?,
                failure = call.incoming.closed() => return Err(failure),
            };
            let events = match waiting.try_io(|| Ok(inotify.read_events()?)) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
                events => events.context("read changes")?,
            };
            for event in events {
                for (name, change) in tree.changes(&event)? {
                    let exists = !matches!(change, FileChange::Remove | FileChange::Rename);
                    let entry = (request.include_entry && exists)
                        .then(|| describe(&top.join(&name), &actor.accounts).ok())
                        .flatten();
                    let (name, change) = (text(name), change.into());
                    call.outgoing
                        .queue(Body::FileEvent(FileEvent {
                            name,
                            change,
                            entry,
                        }))
                        .await?;
                }
            }
            call.outgoing.flush().await?;
        }
    })
}

fn is_network_mount(path: &Path) -> bool {
    let remote = [
        statfs::NFS_SUPER_MAGIC,
        statfs::SMB_SUPER_MAGIC,
        statfs::FUSE_SUPER_MAGIC,
    ];
    statfs(path).is_ok_and(|mount| remote.contains(&mount.filesystem_type()))
}

/// The watched directories, by their names relative to the top.
struct Tree<'a> {
    inotify: &'a Inotify,
    top: &'a Path,
    recursive: bool,
    directories: HashMap<WatchDescriptor, PathBuf>,
}

impl<'a> Tree<'a> {
    fn new(inotify: &'a Inotify, top: &'a Path, recursive: bool) -> Result<Self> {
        let mut tree = Self {
            inotify,
            top,
            recursive,
            directories: HashMap::new(),
        };
        tree.add(Path::new(""), |_| {})?;
        Ok(tree)
    }

    /// Watches a directory and, if recursive, those below it. `found` is told all that they hold.
    fn add(&mut self, name: &Path, mut found: impl FnMut(PathBuf)) -> Result<()> {
        let wanted = CHANGES
            .iter()
            .fold(Flags::IN_ONLYDIR, |all, (flag, _)| all | *flag);
        let mut pending = vec![name.to_owned()];
        while let Some(name) = pending.pop() {
            let path = self.top.join(&name);
            let is_top = name.as_os_str().is_empty();
            match self.inotify.add_watch(&path, wanted) {
                Ok(watch) if self.directories.len() < MAX_WATCHED_DIRECTORIES => {
                    self.directories.insert(watch, name.clone());
                }
                Ok(_) | Err(Errno::ENOSPC) => {
                    return Err(Failure::exhausted(
                        "the tree has too many directories to watch",
                    ));
                }
                Err(errno) if is_top => return Err(errno).context(Quoted(&path)),
                // It has vanished, or is closed to the user.
                Err(_) => continue,
            }
            if !self.recursive {
                break;
            }
            for child in sorted_children(&path).unwrap_or_default() {
                let child_name = name.join(child.file_name().unwrap_or_default());
                if child
                    .symlink_metadata()
                    .is_ok_and(|metadata| metadata.is_dir())
                {
                    pending.push(child_name.clone());
                }
                found(child_name);
            }
        }
        Ok(())
    }

    fn changes(&mut self, event: &InotifyEvent) -> Result<Vec<(PathBuf, FileChange)>> {
        if event.mask.contains(Flags::IN_Q_OVERFLOW) {
            return Err(Failure::exhausted(
                "changes came faster than they were read; watch again",
            ));
        }
        if event.mask.contains(Flags::IN_IGNORED) {
            let gone = self.directories.remove(&event.wd);
            let was_top = gone.is_some_and(|name| name.as_os_str().is_empty());
            return Ok(Vec::from_iter(
                was_top.then(|| (".".into(), FileChange::Remove)),
            ));
        }
        let change = CHANGES.iter().find(|(flag, _)| event.mask.contains(*flag));
        let (Some(parent), Some(name), Some((_, change))) =
            (self.directories.get(&event.wd), &event.name, change)
        else {
            return Ok(Vec::new());
        };
        let name = parent.join(name);
        let mut changes = vec![(name.clone(), *change)];
        if self.recursive && event.mask.contains(Flags::IN_ISDIR) {
            match change {
                // What was made in it before the watch was in place raised no event.
                FileChange::Create => {
                    self.add(&name, |child| changes.push((child, FileChange::Create)))?;
                }
                FileChange::Rename => self.forget(&name),
                _ => {}
            }
        }
        Ok(changes)
    }

    fn forget(&mut self, moved: &Path) {
        for (watch, _) in self
            .directories
            .extract_if(|_, name| name.starts_with(moved))
        {
            let _ = self.inotify.rm_watch(watch);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn drain(tree: &mut Tree) -> Vec<String> {
        let events = tree.inotify.read_events().unwrap_or_default();
        let changes = events.iter().flat_map(|event| tree.changes(event).unwrap());
        changes
            .map(|(name, change)| format!("{change:?} {}", name.display()))
            .collect()
    }

    #[test]
    fn a_recursive_watch_follows_new_and_moved_directories() {
        let dir = tempfile::tempdir().unwrap();
        let at = |name| dir.path().join(name);
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK).unwrap();
        let mut tree = Tree::new(&inotify, dir.path(), true).unwrap();

        fs::create_dir_all(at("a/b")).unwrap();
        assert_eq!(drain(&mut tree), ["Create a", "Create a/b"]);
        fs::rename(at("a"), at("c")).unwrap();
        assert_eq!(drain(&mut tree), ["Rename a", "Create c", "Create c/b"]);
        fs::write(at("c/b/file"), "x").unwrap();
        assert_eq!(drain(&mut tree), ["Create c/b/file", "Write c/b/file"]);
    }
}
