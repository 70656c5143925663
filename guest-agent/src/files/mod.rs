//! The calls on files. Each runs on a thread of its own, and may block.
//!
//! As in E2B they act as root and hand what they create to the user. Where policy denies root, the
//! thread has only the user's rights, so the kernel decides, links and races included.

mod entry;
mod paths;
mod transfer;
mod tree;
mod watch;

use std::fs;
use std::io;
use std::os::unix::fs::lchown;
use std::path::Path;

pub use self::paths::Paths;
pub use self::transfer::{read, write};
pub use self::tree::{list, make_dir, remove, remove_any, rename, sorted_children, stat};
pub use self::watch::watch;
use crate::accounts::Account;
use crate::agent::{Actor, Agent};
use crate::failure::{Context, Failure, Result};
use crate::sys;

/// Finds the call's user, and gives up for good the rights that this thread must not have.
pub fn act_as(agent: &Agent, user: &str) -> Result<Actor> {
    let actor = agent.actor(user)?;
    if actor.claim.root_denied {
        sys::restrict_thread_to(&actor.account).context("take on the user's rights")?;
    }
    Ok(actor)
}

/// Makes the directory and those above it that are missing, as the owner's.
pub fn make_dirs(path: &Path, owner: &Account) -> Result<()> {
    let missing: Vec<&Path> = path.ancestors().take_while(|dir| !dir.exists()).collect();
    for dir in missing.into_iter().rev() {
        match fs::create_dir(dir) {
            // Another call has just made it.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            made => made.and_then(|()| lchown(dir, Some(owner.uid), Some(owner.gid))),
        }
        .context(format_args!("make directory '{}'", dir.display()))?;
    }
    require_dir(path)
}

fn make_parents(path: &Path, owner: &Account) -> Result<()> {
    path.parent()
        .map_or(Ok(()), |parent| make_dirs(parent, owner))
}

pub fn require_dir(path: &Path) -> Result<()> {
    if !fs::metadata(path).context(Quoted(path))?.is_dir() {
        return Err(Failure::invalid(format!(
            "{} is not a directory",
            Quoted(path)
        )));
    }
    Ok(())
}

/// A path as messages show it.
pub struct Quoted<'a>(pub &'a Path);

impl std::fmt::Display for Quoted<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "path '{}'", self.0.display())
    }
}
