//! What root in a sandbox cannot do to a volume, or through one.

use std::fs;

use berth_sdk::{Command, FileAttributes};
use nix::mount::{MntFlags, MsFlags, umount2};
use tempfile::TempDir;

use super::{mount, mounting, new_volume, refused, run, sandbox_with};
use crate::harness::{Berth, eventually};

#[tokio::test]
async fn root_neither_writes_to_a_read_only_mount_nor_passes_the_cap() {
    let server = Berth::shared().await;
    let fixed = new_volume(server, "fixed").await;
    let capped = new_volume(server, "capped").await;
    fixed.write("file", "as it was").await.unwrap();
    let new = mounting([
        mount(&fixed, "/fixed", true),
        mount(&capped, "/data", false),
    ]);
    let sandbox = server.client().create(&new).await.unwrap();

    let origin = "/run/berth/private/boot/.berth/volumes/0";
    for path in ["/fixed", origin] {
        let remount =
            format!("sudo mount -o remount,rw {path}; sudo mount -o remount,bind,rw {path}");
        for change in ["touch new", "rm file", "chmod 0 file", "truncate -s0 file"] {
            let script = format!("{remount}; sudo sh -c 'cd {path} && {change}'");
            let complaint = refused(&sandbox, &script).await;
            assert!(complaint.contains("Read-only"), "{complaint}");
        }
    }
    assert_eq!(run(&sandbox, "cat /fixed/*").await, "as it was");

    for fill in [
        "fallocate -l 64M /data/big",
        "dd if=/dev/zero of=/data/big bs=1M count=64",
    ] {
        let complaint = refused(&sandbox, &format!("sudo {fill}")).await;
        assert!(complaint.contains("No space left"), "{complaint}");
    }
    let error = capped.write("more", vec![1; 4 << 20]).await.unwrap_err();
    assert_eq!(error.code(), Some("disk_full"), "{error}");
    assert!(capped.stat("more").await.unwrap_err().is_not_found());
    run(&sandbox, "sudo rm /data/big").await;
    capped.write("more", vec![1; 4 << 20]).await.unwrap();
    sandbox.kill().await.unwrap();
}

#[tokio::test]
async fn a_guests_symlink_never_leads_the_host_outside() {
    const SWAP: &str = r#"
import ctypes, sys
swap = ctypes.CDLL(None).renameat2
for _ in range(1_000_000):
    if swap(-100, b"/data/swapped", -100, b"/data/absolute", 2):
        for old, new in (("swapped", "aside"), ("absolute", "swapped"), ("aside", "absolute")):
            swap(-100, b"/data/" + old.encode(), -100, b"/data/" + new.encode(), 0)
"#;
    let outside = tempfile::tempdir().unwrap();
    let canary = outside.path().join("canary");
    fs::write(&canary, "outside").unwrap();
    let mode = canary.metadata().unwrap().permissions();
    let server = Berth::shared().await;
    let volume = new_volume(server, "linked").await;
    volume.write("swapped/canary", "inside").await.unwrap();
    let sandbox = sandbox_with(server, &volume).await;
    let target = outside.path().display();
    let links = format!(
        "cd /data; ln -s {target} absolute; ln -s ../../../../../..{target} relative; \
         ln -s {target}/canary direct; ln -s swapped near"
    );
    run(&sandbox, &links).await;
    let open_to_all = FileAttributes {
        mode: Some(0o777),
        ..FileAttributes::default()
    };

    assert_eq!(volume.read("near/canary").await.unwrap(), "inside");
    for link in ["absolute", "relative"] {
        let file = format!("{link}/canary");
        for error in [
            volume.read(&file).await.unwrap_err(),
            volume.stat(&file).await.unwrap_err(),
            volume.remove(&file).await.unwrap_err(),
            volume.update(&file, open_to_all).await.unwrap_err(),
            volume.list_directory(link, 1).await.unwrap_err(),
        ] {
            assert_eq!(error.code(), Some("permission_denied"), "{error}");
        }
        volume.write(&file, "changed").await.unwrap_err();
    }
    volume.read("direct").await.unwrap_err();
    volume.update("direct", open_to_all).await.unwrap_err();
    // This replaces the link itself.
    volume.write("direct", "changed").await.unwrap();

    let swapping = Command::new("python3").args(["-c", SWAP]);
    sandbox.start(swapping).await.unwrap();
    let (mut inside, mut stopped) = (0, 0);
    for _ in 0..2000 {
        match volume.read("swapped/canary").await {
            Ok(content) => {
                assert_eq!(content, "inside");
                inside += 1;
            }
            Err(error) => stopped += usize::from(error.code() == Some("permission_denied")),
        }
        let _ = volume.update("swapped/canary", open_to_all).await;
        if inside >= 20 && stopped >= 20 {
            break;
        }
    }
    assert!(inside > 0 && stopped > 0, "the race never ran");
    sandbox.kill().await.unwrap();
    for name in ["swapped", "absolute", "aside", "relative"] {
        let _ = volume.remove(name).await;
    }
    assert_eq!(fs::read_to_string(&canary).unwrap(), "outside");
    assert_eq!(canary.metadata().unwrap().permissions(), mode);
    assert_eq!(outside.path().read_dir().unwrap().count(), 1);
}

#[tokio::test]
async fn a_volume_that_fills_the_disk_ends_its_writer_and_nobody_else() {
    /// A small disk for the volumes.
    struct Disk(TempDir);
    impl Drop for Disk {
        fn drop(&mut self) {
            umount2(self.0.path(), MntFlags::MNT_DETACH).ok();
        }
    }
    let (disk, kind) = (Disk(tempfile::tempdir().unwrap()), Some("tmpfs"));
    let root = disk.0.path();
    nix::mount::mount(kind, root, kind, MsFlags::empty(), Some("size=160m")).unwrap();
    let config = format!("[host]\ndisk_reserve_mib = 64\nvolume_dir = {root:?}");
    let server = Berth::private(&config).await;
    let client = server.client();
    let greedy = client.create_volume("greedy", Some(1024)).await.unwrap();
    let modest = new_volume(&server, "modest").await;
    let writer = sandbox_with(&server, &greedy).await;
    let bystander = sandbox_with(&server, &modest).await;

    let fill = "for n in {1..60}; do dd if=/dev/zero of=/data/$n bs=2M count=1 conv=fsync; sleep 0.1; done";
    let error = writer.exec(Command::shell(fill)).await.unwrap_err();
    assert!(error.to_string().contains("went on growing"), "{error}");
    run(&bystander, "echo fine > /data/file && sync").await;
    for error in [
        modest.write("more", "text").await.unwrap_err(),
        client.create_volume("another", None).await.unwrap_err(),
    ] {
        assert_eq!(error.code(), Some("disk_full"), "{error}");
    }
    eventually("the delete", async || greedy.delete().await.ok()).await;
    eventually("room", async || modest.write("more", "text").await.ok()).await;
}
