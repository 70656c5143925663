//! Packing and unpacking, on plain directories. Overlays are tested in real sandboxes.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use nix::unistd::{getgid, getuid};
use tar::{Builder, EntryType, Header};
use tempfile::tempdir;

use super::records::Records;
use super::{Purpose, pack, unpack};
use crate::accounts::{Account, Accounts};

fn me() -> Account {
    let spec = format!("{}:{}", getuid(), getgid());
    Accounts::sample().find(&spec).unwrap()
}

fn packed(dir: &Path, purpose: Purpose) -> Vec<u8> {
    let mut tar = Vec::new();
    pack(dir, Path::new(""), purpose, &mut tar).unwrap();
    tar
}

/// Sets names byte for byte, since the library refuses to write the bad ones.
fn handmade(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    for (kind, name, target) in entries {
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(*kind);
        header.set_mode(0o4755);
        header.set_uid(getuid().as_raw().into());
        header.set_gid(getgid().as_raw().into());
        header.set_size(0);
        header.set_cksum();
        builder.append(&header, &[][..]).unwrap();
    }
    builder.into_inner().unwrap()
}

#[test]
fn a_tree_comes_back_as_it_was() {
    let (from, to) = (tempdir().unwrap(), tempdir().unwrap());
    let (from, to) = (from.path(), to.path());
    let long = "long ".repeat(40);
    fs::create_dir(from.join(&long)).unwrap();
    fs::write(from.join(&long).join("file"), "content").unwrap();
    fs::hard_link(from.join(&long).join("file"), from.join("twin")).unwrap();
    fs::set_permissions(from.join("twin"), Permissions::from_mode(0o4750)).unwrap();
    fs::write(from.join(".wh.twin"), "only a name").unwrap();
    symlink("a//./b", from.join("link")).unwrap();
    symlink(&long, from.join("long link")).unwrap();
    let sparse = File::create(from.join("sparse")).unwrap();
    sparse.set_len(1 << 20).unwrap();

    let tar = packed(from, Purpose::Changes);
    unpack(&tar[..], to, Purpose::Changes).unwrap();
    assert!(packed(to, Purpose::Changes) == tar);
    let twin = fs::metadata(to.join("twin")).unwrap();
    assert_eq!((twin.nlink(), twin.mode() & 0o7777), (2, 0o4750));
    assert_eq!(
        fs::read_link(to.join("link")).unwrap().as_os_str(),
        "a//./b"
    );
    assert_eq!(fs::metadata(to.join("sparse")).unwrap().blocks(), 0);
}

#[test]
fn any_bytes_survive_as_attributes() {
    let attributes = [
        ("user.plain", "a=b"),
        ("user.a=b", "x"),
        ("user.lines", "\n\0\n"),
    ];
    let records = Records {
        mtime: Some((-1, 5)),
        attributes: attributes
            .map(|(name, value)| (name.into(), value.into()))
            .into(),
        literal: true,
    };
    let mut decoded = Records::default();
    for (key, value) in records.encode() {
        assert!(!key.contains('=') && !value.contains(&b'\n'));
        decoded.decode(&key, &value);
    }
    assert_eq!(decoded, records);
}

#[test]
fn deletions_count_only_among_changes() {
    let tar = handmade(&[
        (EntryType::Regular, ".wh.gone", ""),
        (EntryType::Regular, "dir/.wh..wh..opq", ""),
    ]);
    let me = me();
    for (purpose, survives) in [(Purpose::Changes, false), (Purpose::Transfer(&me), true)] {
        let top = tempdir().unwrap();
        fs::create_dir_all(top.path().join("dir/old")).unwrap();
        fs::create_dir_all(top.path().join("gone/deep")).unwrap();
        unpack(&tar[..], top.path(), purpose).unwrap();
        assert_eq!(top.path().join("gone").exists(), survives);
        assert_eq!(top.path().join("dir/old").exists(), survives);
    }
}

#[test]
fn no_entry_reaches_outside_the_directory() {
    use EntryType::{Link, Regular, Symlink};
    let outer = tempdir().unwrap();
    let (top, kept) = (outer.path().join("top"), outer.path().join("kept"));
    fs::create_dir(&top).unwrap();
    fs::write(&kept, "kept").unwrap();
    for entries in [
        &[(Regular, "../kept", "")][..],
        &[(Regular, kept.to_str().unwrap(), "")],
        &[(Symlink, "up", ".."), (Regular, "up/kept", "")],
        &[(Link, "twin", "../kept")],
        &[(Symlink, "up", ".."), (Link, "twin", "up/kept")],
        &[(Regular, ".wh...", "")],
    ] {
        unpack(&handmade(entries)[..], &top, Purpose::Changes).unwrap_err();
    }
    let over_link = handmade(&[(Symlink, "link", "../kept"), (Regular, "link", "")]);
    unpack(&over_link[..], &top, Purpose::Changes).unwrap();
    assert_eq!(fs::read_to_string(&kept).unwrap(), "kept");
    assert_eq!(fs::metadata(&kept).unwrap().nlink(), 1);
}

#[test]
fn an_upload_brings_no_setuid_bit_and_no_device() {
    let (top, me) = (tempdir().unwrap(), me());
    let upload = |kind| {
        unpack(
            &handmade(&[(kind, "a", "")])[..],
            top.path(),
            Purpose::Transfer(&me),
        )
    };
    upload(EntryType::Regular).unwrap();
    assert_eq!(
        fs::metadata(top.path().join("a")).unwrap().mode() & 0o7777,
        0o755
    );
    upload(EntryType::Block).unwrap_err();
}

#[test]
fn a_cut_archive_is_an_error_and_leaves_no_half_file() {
    let (from, to, me) = (tempdir().unwrap(), tempdir().unwrap(), me());
    fs::write(from.path().join("file"), [1; 4000]).unwrap();
    let tar = packed(from.path(), Purpose::Transfer(&me));
    unpack(&tar[..2000], to.path(), Purpose::Transfer(&me)).unwrap_err();
    assert!(!to.path().join("file").exists());
}

#[test]
fn an_endless_name_is_refused() {
    use std::io::{Read, repeat};
    let mut header = Header::new_gnu();
    header.set_entry_type(EntryType::GNULongName);
    header.set_size(64 << 20);
    header.set_cksum();
    let tar = header.as_bytes().chain(repeat(b'a').take(64 << 20));
    let fault = unpack(tar, tempdir().unwrap().path(), Purpose::Copy).unwrap_err();
    assert_eq!(fault.cause.to_string(), "a header is too long");
}

#[test]
fn a_sparse_file_is_stored_without_its_holes() {
    const SIZE: u64 = (1 << 40) + 5;
    let (from, to) = (tempdir().unwrap(), tempdir().unwrap());
    // More parts than the first two headers can list, and one in the last, short block.
    let places = Vec::from_iter((0..40).map(|part| (part << 33) + 7).chain([SIZE - 4]));
    let file = File::create(from.path().join("huge")).unwrap();
    for place in &places {
        file.write_all_at(b"data", *place).unwrap();
    }

    let tar = packed(from.path(), Purpose::Changes);
    assert!(tar.len() < 3 << 20, "{} bytes", tar.len());
    unpack(&tar[..], to.path(), Purpose::Changes).unwrap();
    let copy = File::open(to.path().join("huge")).unwrap();
    assert_eq!(copy.metadata().unwrap().len(), SIZE);
    for place in places {
        let mut read = [1; 5];
        copy.read_exact_at(&mut read, place - 1).unwrap();
        assert_eq!(&read, b"\0data");
    }
}
