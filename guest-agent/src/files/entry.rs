//! Describes a file, and keeps its metadata in extended attributes.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use berth_proto::guest::{Entry, FileKind};
use xattr::FileExt;

use super::paths::normalize;
use crate::accounts::Accounts;
use crate::failure::{Failure, Result};

/// E2B's users read and set these attributes from inside the sandbox.
const METADATA_PREFIX: &str = "user.e2b.";
const MAX_METADATA_KEY_BYTES: usize = 255 - METADATA_PREFIX.len();
const MAX_METADATA_BYTES: usize = 4096;

pub fn describe(path: &Path, accounts: &Accounts) -> io::Result<Entry> {
    let own = fs::symlink_metadata(path)?;
    let (target, symlink_target) = if own.is_symlink() {
        let named = || {
            Ok(normalize(
                &path.with_file_name("").join(fs::read_link(path)?),
            ))
        };
        let resolved: io::Result<_> = fs::canonicalize(path).or_else(|_| named());
        (fs::metadata(path).ok(), Some(text(resolved?)))
    } else {
        (Some(own.clone()), None)
    };
    let kind = match &target {
        Some(target) if target.is_file() => FileKind::File,
        Some(target) if target.is_dir() => FileKind::Directory,
        _ => FileKind::Other,
    };
    let whole_seconds = own.mtime().saturating_mul(1_000_000_000);
    Ok(Entry {
        name: text(path.file_name().unwrap_or(path.as_os_str())),
        path: text(path),
        kind: kind.into(),
        size: own.len(),
        mode: target.map_or(0, |target| target.mode() & 0o777),
        permissions: permissions(own.mode()),
        owner: accounts.user_name(own.uid()),
        group: accounts.group_name(own.gid()),
        modified_unix_nanos: whole_seconds.saturating_add(own.mtime_nsec()),
        symlink_target,
        metadata: read_metadata(path),
    })
}

pub fn text(name: impl AsRef<OsStr>) -> String {
    name.as_ref().to_string_lossy().into_owned()
}

fn permissions(mode: u32) -> String {
    let mut shown = String::from(match mode & libc::S_IFMT {
        libc::S_IFDIR => 'd',
        libc::S_IFLNK => 'l',
        libc::S_IFIFO => 'p',
        libc::S_IFSOCK => 's',
        libc::S_IFCHR => 'c',
        libc::S_IFBLK => 'b',
        _ => '-',
    });
    for (shift, special, letter) in [(6, 0o4000, 's'), (3, 0o2000, 's'), (0, 0o1000, 't')] {
        let bits = mode >> shift;
        shown.push(if bits & 4 != 0 { 'r' } else { '-' });
        shown.push(if bits & 2 != 0 { 'w' } else { '-' });
        shown.push(match (mode & special != 0, bits & 1 != 0) {
            (true, true) => letter,
            (true, false) => letter.to_ascii_uppercase(),
            (false, true) => 'x',
            (false, false) => '-',
        });
    }
    shown
}

fn metadata_key(attribute: &OsStr) -> Option<&str> {
    attribute.to_str()?.strip_prefix(METADATA_PREFIX)
}

fn read_metadata(path: &Path) -> HashMap<String, String> {
    let attributes = xattr::list_deref(path).into_iter().flatten();
    let pairs = attributes.filter_map(|attribute| {
        let key = metadata_key(&attribute)?.to_owned();
        let value = xattr::get_deref(path, &attribute).ok()??;
        Some((key, String::from_utf8_lossy(&value).into_owned()))
    });
    pairs.collect()
}

pub fn check_metadata(metadata: &HashMap<String, String>) -> Result<()> {
    let is_key =
        |key: &String| (1..=MAX_METADATA_KEY_BYTES).contains(&key.len()) && !key.contains('\0');
    if !metadata.keys().all(is_key) {
        let message = format!("a metadata key has 1 to {MAX_METADATA_KEY_BYTES} bytes, none NUL");
        return Err(Failure::invalid(message));
    }
    let size: usize = metadata
        .iter()
        .map(|(key, value)| key.len() + value.len())
        .sum();
    if size > MAX_METADATA_BYTES {
        let message =
            format!("{size} bytes of metadata are over the limit of {MAX_METADATA_BYTES}");
        return Err(Failure::invalid(message));
    }
    Ok(())
}

pub fn replace_metadata(file: &File, metadata: &HashMap<String, String>) -> io::Result<()> {
    for attribute in file.list_xattr().into_iter().flatten() {
        if metadata_key(&attribute).is_some() {
            file.remove_xattr(attribute)?;
        }
    }
    for (key, value) in metadata {
        file.set_xattr(format!("{METADATA_PREFIX}{key}"), value.as_bytes())?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn permissions_read_as_in_ls() {
        assert_eq!(permissions(0o100_644), "-rw-r--r--");
        assert_eq!(permissions(0o041_777), "drwxrwxrwt");
        assert_eq!(permissions(0o106_744), "-rwsr-Sr--");
    }

    #[test]
    fn a_symlink_has_its_targets_kind_and_an_absolute_target() {
        let dir = tempfile::tempdir().unwrap();
        let at = |name| dir.path().canonicalize().unwrap().join(name);
        fs::write(at("file"), "x").unwrap();
        for (link, target, kind) in [
            ("a", "file", FileKind::File),
            ("b", "gone", FileKind::Other),
        ] {
            symlink(target, at(link)).unwrap();
            let entry = describe(&at(link), &Accounts::sample()).unwrap();
            assert_eq!(entry.kind(), kind);
            assert_eq!(entry.symlink_target, Some(text(at(target))));
        }
    }

    #[test]
    fn metadata_is_bounded() {
        let check = |key: &str, bytes| check_metadata(&[(key.into(), "v".repeat(bytes))].into());
        assert!(check("k", MAX_METADATA_BYTES - 1).is_ok());
        assert!(check("k", MAX_METADATA_BYTES).is_err());
        assert!(check("", 1).is_err());
    }
}
