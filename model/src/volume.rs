//! Volumes, where sandboxes mount them, and the paths inside them.

use std::ops::RangeInclusive;
use std::path::Path;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use crate::TeamId;
use crate::limits::{LimitError, MAX_NAME_BYTES, check_count, check_label, quoted, require};

pub const SIZE_MIB: RangeInclusive<u32> = 16..=1 << 20;
pub const DEFAULT_SIZE_MIB: u32 = 10 << 10;
pub const MAX_VOLUMES_PER_TEAM: u32 = 1000;
pub const MAX_MOUNTS: usize = 16;
pub const MAX_PATH_BYTES: usize = 4095;
/// How far below a directory a listing, a copy or a removal goes.
pub const MAX_DEPTH: u32 = 128;
/// The guest's kernel and agent keep filesystems of their own here.
const RESERVED_PATHS: [&str; 4] = ["/dev", "/proc", "/sys", "/run/berth"];

crate::uuid_id!(VolumeId, "volume");

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Volume {
    pub id: VolumeId,
    pub team: TeamId,
    pub name: String,
    pub size_mib: u32,
    pub created_at: DateTime<Utc>,
}

/// A mount as a caller asks for it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MountRequest {
    /// A name or an ID.
    pub volume: String,
    pub path: String,
    pub read_only: bool,
}

/// Stored as JSON with a sandbox, on its host and in its snapshots.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolumeMount {
    pub volume: VolumeId,
    pub name: String,
    pub path: String,
    pub read_only: bool,
}

pub fn check_name(name: &str) -> Result<(), LimitError> {
    let what = format!("the volume name {}", quoted(name));
    check_label(&what, name, MAX_NAME_BYTES)?;
    let allowed = |letter: char| letter.is_ascii_alphanumeric() || "_-".contains(letter);
    require(
        name.chars().all(allowed),
        &what,
        "must hold only ASCII letters, digits, '_' and '-'",
    )?;
    // Either is accepted wherever a volume is named, so they must never be confused.
    require(
        name.parse::<VolumeId>().is_err(),
        &what,
        "has the form of a volume ID (a UUID)",
    )
}

/// The path from the root, with no `.`, `..` or doubled slash in it.
pub fn plain_path(path: &str) -> Result<String, LimitError> {
    let what = format!("the path {}", quoted(path));
    check_label(&what, path, MAX_PATH_BYTES)?;
    let mut names = Vec::new();
    for name in path.split('/') {
        match name {
            "" | "." => {}
            ".." => require(names.pop().is_some(), &what, "leads above the root")?,
            name => names.push(name),
        }
    }
    Ok(format!("/{}", names.join("/")))
}

/// Gives each mount's plain path.
pub fn mount_paths(mounts: &[MountRequest]) -> Result<Vec<String>, LimitError> {
    check_count("the list of volume mounts", mounts.len(), MAX_MOUNTS)?;
    let overlap = |a: &str, b: &str| Path::new(a).starts_with(b) || Path::new(b).starts_with(a);
    let mut paths = Vec::<String>::new();
    for mount in mounts {
        let what = format!("the mount path {}", quoted(&mount.path));
        require(mount.path.starts_with('/'), &what, "must be absolute")?;
        let path = plain_path(&mount.path)?;
        require(
            !RESERVED_PATHS.iter().any(|taken| overlap(taken, &path)),
            &what,
            "must not be in or above /dev, /proc, /sys or /run/berth",
        )?;
        require(
            !paths.iter().any(|taken| overlap(taken, &path)),
            &what,
            "must not be at, in or above another mount",
        )?;
        paths.push(path);
    }
    Ok(paths)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mounted(paths: &[&str]) -> Result<Vec<String>, LimitError> {
        let request = |path: &&str| MountRequest {
            volume: "data".into(),
            path: (*path).into(),
            read_only: false,
        };
        mount_paths(&Vec::from_iter(paths.iter().map(request)))
    }

    #[test]
    fn a_path_is_made_plain_and_never_leads_above_the_root() {
        for (given, plain) in [("a", "/a"), ("//a/./b/../c/", "/a/c"), (".", "/")] {
            assert_eq!(plain_path(given).unwrap(), plain);
        }
        for path in ["", "..", "/a/../../b", "a\0", &"a".repeat(4096)] {
            assert!(plain_path(path).is_err(), "{path:?}");
        }
    }

    #[test]
    fn mounts_keep_clear_of_each_other_and_of_the_system() {
        let paths = mounted(&["/data/", "/data2", "/run/app"]).unwrap();
        assert_eq!(paths, ["/data", "/data2", "/run/app"]);
        for path in ["", "data", "/", "/run", "/proc/1", "/mnt/../dev"] {
            assert!(mounted(&[path]).is_err(), "{path:?}");
        }
        for paths in [["/a", "/a/"], ["/a", "/a/b"], ["/a/b", "/a"]] {
            assert!(mounted(&paths).is_err(), "{paths:?}");
        }
    }

    #[test]
    fn a_name_is_plain_and_unlike_an_id() {
        assert_eq!(check_name("My_data-2"), Ok(()));
        for name in ["", "a.b", "a/b", "a:b", &VolumeId::random().to_string()] {
            assert!(check_name(name).is_err(), "{name:?}");
        }
    }
}
