//! `berth backup` and `berth restore`: the database, objects, volumes and keys, in one folder.
//!
//! A backup is of one instant, and may be taken while Berth runs.

mod folder;
mod keys;
mod load;
mod objects;
mod postgres;
mod save;
mod sparse;
mod volumes;

use std::path::PathBuf;

pub use self::load::{refuse_unfinished_restore, restore};
pub use self::save::back_up;
use super::Location;

const DATABASE: &str = "database.dump";

#[derive(clap::Args)]
pub struct BackupOptions {
    /// The folder to make
    folder: PathBuf,
    /// Neither wait nor fail for volumes that are in use, whose copies may need repair
    #[arg(long)]
    busy_volumes: bool,
    #[command(flatten)]
    location: Location,
}

#[derive(clap::Args)]
pub struct RestoreOptions {
    /// A folder that `berth backup` made
    folder: PathBuf,
    /// Only check that the backup is whole and that this version can restore it
    #[arg(long)]
    check: bool,
    /// Accept a backup of an installation that had lost objects or volumes
    #[arg(long)]
    incomplete: bool,
    #[command(flatten)]
    location: Location,
}
