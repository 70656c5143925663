//! Volumes and their content, without any sandbox.

use std::fs;
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};

use berth_sdk::FileAttributes;
use bytes::Bytes;
use tokio_util::io::StreamReader;

use super::{mount, mounting, new_volume};
use crate::harness::Berth;

#[tokio::test]
async fn the_command_copies_a_tree_in_and_out_and_mounts_it() {
    let server = Berth::shared().await;
    let scratch = tempfile::tempdir().unwrap();
    let [tree, back] = ["tree", "back"].map(|name| scratch.path().join(name));
    fs::create_dir_all(tree.join("deep/empty")).unwrap();
    let large: Vec<_> = (0..=255).cycle().take(3 << 20).collect();
    fs::write(tree.join("deep/ä b%20#?"), &large).unwrap();
    fs::write(tree.join("run"), "#!/bin/sh\necho ran").unwrap();
    fs::set_permissions(tree.join("run"), fs::Permissions::from_mode(0o755)).unwrap();
    symlink("../run", tree.join("deep/link")).unwrap();

    let create = server.cli(&["volume", "create", "copied", "--size", "32M"]);
    let created = create.json().await;
    assert_eq!(created["size_mib"], 32);
    let listed = server.cli(&["volume", "ls"]).json().await;
    assert!(listed.as_array().unwrap().contains(&created));
    let copy = server.cli(&["volume", "cp"]).arg(&tree).arg("copied:");
    assert_eq!(copy.json().await["path"], "/tree");
    let listing = server.cli(&["volume", "ls", "copied:tree/deep"]).ok().await;
    assert!(listing.contains("link -> ../run"), "{listing}");

    let copy = server.cli(&["volume", "cp", "copied:tree"]).arg(&back);
    copy.ok().await;
    assert!(fs::read(back.join("deep/ä b%20#?")).unwrap() == large);
    assert!(back.join("deep/empty").is_dir() && back.join("deep/link").is_symlink());

    let create = server.cli(&["create", "--volume", "copied:/mnt/in:ro"]);
    let sandbox = create.ok().await;
    let ran = server.cli(&["exec", sandbox.trim(), "--", "/mnt/in/tree/deep/link"]);
    assert_eq!(ran.ok().await, "ran\n");
    let refusal = server.cli(&["volume", "rm", "copied"]).fails().await;
    assert!(refusal.contains(sandbox.trim()), "{refusal}");
    server.cli(&["rm", sandbox.trim()]).ok().await;
    server.cli(&["volume", "rm", "copied:tree"]).ok().await;
    let left = server.cli(&["volume", "ls", "copied"]).json().await;
    assert_eq!(left, serde_json::json!([]));
    server.cli(&["volume", "rm", "copied"]).ok().await;
}

#[tokio::test]
async fn an_upload_that_is_cut_leaves_the_old_file() {
    let volume = new_volume(Berth::shared().await, "cut").await;
    let private = FileAttributes {
        uid: Some(7),
        gid: None,
        mode: Some(0o600),
    };
    volume.upload("file", &b"old"[..], private).await.unwrap();
    let chunks = [
        Ok(Bytes::from(vec![1; 8 << 20])),
        Err(io::Error::other("cut")),
    ];
    let cut = StreamReader::new(futures::stream::iter(chunks));
    volume.upload("file", cut, private).await.unwrap_err();
    assert_eq!(volume.read("file").await.unwrap(), "old");

    let new = volume.write("file", "new").await.unwrap();
    assert_eq!((new.uid, new.gid, new.mode), (7, 1000, 0o600));
    assert_eq!(volume.list_directory("/", 9).await.unwrap(), [new]);
}

#[tokio::test]
async fn bad_requests_name_their_cause() {
    let server = Berth::shared().await;
    let (client, volume) = (server.client(), new_volume(server, "strict").await);
    let deep = "d/".repeat(140);
    let plain = FileAttributes::default();
    volume.make_directory(&deep, plain).await.unwrap();
    let make = async |name, size| client.create_volume(name, size).await.unwrap_err();
    let mount_at = async |path| {
        let new = mounting([mount(&volume, path, false)]);
        client.create(&new).await.unwrap_err()
    };
    for (error, cause) in [
        (make("strict", None).await, "already exists"),
        (make("a/b", None).await, "only ASCII letters"),
        (make("tiny", Some(1)).await, "from 16 to"),
        (mount_at("data").await, "must be absolute"),
        (mount_at("/proc/x").await, "/proc"),
        (mount_at("/etc/passwd").await, "/etc/passwd"),
        (
            mount_at("/var/run/berth").await,
            "something else is mounted",
        ),
        (volume.read("../x").await.unwrap_err(), "above the root"),
        (volume.read("absent").await.unwrap_err(), "was not found"),
        (volume.read("d").await.unwrap_err(), "not a regular file"),
        (volume.write("d", "").await.unwrap_err(), "is a directory"),
        (volume.remove("/").await.unwrap_err(), "the volume's root"),
        (volume.remove("d").await.unwrap_err(), "over 128 deep"),
    ] {
        assert!(error.to_string().contains(cause), "{cause}: {error}");
    }
    volume.delete().await.unwrap();
}
