//! The earlier images of its memory that a restored VM keeps, outside its jail, for its snapshots.
//!
//! The *base* is what a snapshot is stored as a difference from. The *previous* image is what
//! Firecracker's record of dirty pages refers to: it exists only while that holds, so that after
//! any failure or crash the next snapshot is a full one. Both are hard links that only save work,
//! and one that cannot be made is done without.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use super::jail::{Jail, names};

const PREVIOUS: &str = "previous-memory";
/// The setting may have changed by the time that the VM is adopted.
const TRACKS_DIRTY_PAGES: &str = "tracks-dirty-pages";

pub fn inherit(jail: &Jail, checkpoint: &Path, tracks_dirty_pages: bool) -> io::Result<()> {
    let (memory, base) = (checkpoint.join(names::MEMORY), checkpoint.join(names::BASE));
    let base = if base.exists() { &base } else { &memory };
    link(base, &jail.outside(names::BASE));
    if tracks_dirty_pages {
        fs::write(jail.outside(TRACKS_DIRTY_PAGES), "")?;
        link(&memory, &jail.outside(PREVIOUS));
    }
    Ok(())
}

/// Gives the image to which the dirty pages can be added, once.
pub fn take_previous(jail: &Jail) -> io::Result<Option<File>> {
    let path = jail.outside(PREVIOUS);
    match File::open(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        opened => fs::remove_file(path).and(opened.map(Some)),
    }
}

/// For a checkpoint that is complete otherwise.
pub fn pass_on(jail: &Jail, checkpoint: &Path) {
    let base = jail.outside(names::BASE);
    if base.exists() {
        link(&base, &checkpoint.join(names::BASE));
    }
    if jail.outside(TRACKS_DIRTY_PAGES).exists() {
        link(&checkpoint.join(names::MEMORY), &jail.outside(PREVIOUS));
    }
}

fn link(source: &Path, target: &Path) {
    if let Err(error) = fs::hard_link(source, target) {
        tracing::warn!(%error, "cannot link {}, so snapshots cost more", source.display());
    }
}
