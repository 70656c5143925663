//! The real, confined NFS server over real volumes.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::path::Path;

use berth_host_agent::volumes::{Images, nfs};
use berth_model::HostId;
use berth_model::volume::VolumeId;
use nfs3_types::nfs3::{NFS_PROGRAM::*, nfsstat3::*, *};
use tempfile::TempDir;
use tokio::process::Child;

use super::nfs_client::{NfsClient, at, with_mode};
use crate::harness::binary;

/// Serves one volume as `/0`, the same one read-only as `/1`, and another as `/2`.
struct Rig {
    root: TempDir,
    images: Images,
    volumes: [VolumeId; 2],
    listener: TcpListener,
}

impl Rig {
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        let images = Images::new(HostId::random(), root.path().into(), 0);
        let volumes = [VolumeId::random(), VolumeId::random()];
        volumes
            .iter()
            .for_each(|id| images.format(*id, 16).unwrap());
        Self {
            listener: TcpListener::bind("127.0.0.1:0").unwrap(),
            root,
            images,
            volumes,
        }
    }

    fn serve(&self) -> (Child, NfsClient, nfs_fh3) {
        let [first, second] = self.volumes;
        let mounts = [(first, false), (first, true), (second, false)];
        let mounts = mounts.map(|(id, read_only)| self.images.mount(id, read_only).unwrap());
        let server = nfs::spawn(Path::new(&binary()), &self.listener, mounts.into()).unwrap();
        let mut client = self.connect();
        let root = client.mount("/0").unwrap();
        (server, client, root)
    }

    fn connect(&self) -> NfsClient {
        NfsClient::connect(self.listener.local_addr().unwrap())
    }
}

#[tokio::test]
async fn files_keep_their_owners_and_links_and_handles_last_through_a_restart() {
    let rig = Rig::new();
    let (mut server, mut client, root) = rig.serve();
    client.user = 1234;
    let dir = client.mkdir(&root, "dir").unwrap();
    let file = client.create(&dir, "file").unwrap();
    assert_eq!(client.create(&dir, "file").err(), Some(NFS3ERR_EXIST));
    let verifier = client.write(&file, 0, b"content").unwrap().verf;
    client.link(&file, at(&root, "link")).unwrap();
    client.rename(at(&root, "dir"), at(&root, "moved")).unwrap();
    let dated = sattr3 {
        mtime: set_mtime::SET_TO_CLIENT_TIME(nfstime3::default()),
        ..with_mode(0o640)
    };
    client.set(&file, dated).unwrap();
    client.create_once(&root, "lock", 1).unwrap();
    let names: BTreeSet<_> = (0..50).map(|number| format!("name {number}")).collect();
    for name in &names {
        client.symlink(&dir, name, "file").unwrap();
    }

    server.kill().await.unwrap();
    let (_server, mut client, _) = rig.serve();
    let found = client.stat(&file).unwrap();
    let found = (found.uid, found.mode, found.nlink, found.mtime.seconds);
    assert_eq!(found, (1234, 0o640, 2, 0));
    assert_eq!(client.read(&file).unwrap(), b"content");
    assert_ne!(client.write(&file, 7, b"!").unwrap().verf, verifier);
    client.create_once(&root, "lock", 1).unwrap();
    assert_eq!(
        client.create_once(&root, "lock", 2).err(),
        Some(NFS3ERR_EXIST)
    );
    let listed = client.list(&dir);
    assert_eq!(listed.len(), names.len() + [".", "..", "file"].len());
    let is_named = |entry: &&entryplus3| entry.name.as_ref() == b"name 7";
    let link = listed.iter().find(is_named).unwrap().name_handle.clone();
    let target = client.call::<READLINK3resok, READLINK3resfail>(NFSPROC3_READLINK, link.unwrap());
    assert_eq!(target.unwrap().data.as_ref(), b"file");

    client.user = 99;
    assert_eq!(client.read(&file), Err(NFS3ERR_ACCES));
    assert_eq!(client.remove(&dir, "file").err(), Some(NFS3ERR_ACCES));
    assert_eq!(
        client.set(&file, with_mode(0o666)).err(),
        Some(NFS3ERR_PERM)
    );
    client.user = 1234;
    client.remove(&dir, "file").unwrap();
    client.remove(&root, "link").unwrap();
    assert_eq!(client.stat(&file).err(), Some(NFS3ERR_STALE));
}

#[tokio::test]
async fn root_gets_neither_past_the_cap_nor_past_read_only_nor_out_of_its_volumes() {
    let rig = Rig::new();
    let (_server, mut client, root) = rig.serve();
    let file = client.create(&root, "file").unwrap();

    let fixed_root = client.mount("/1").unwrap();
    let fixed = client.lookup(&fixed_root, "file").unwrap();
    for refusal in [
        client.write(&fixed, 0, b"x").err(),
        client.set(&fixed, with_mode(0)).err(),
        client.create(&fixed_root, "new").err(),
        client.remove(&fixed_root, "file").err(),
    ] {
        assert_eq!(refusal, Some(NFS3ERR_ROFS));
    }
    let other_root = client.mount("/2").unwrap();
    let across = client.link(&file, at(&other_root, "link"));
    assert_eq!(across.err(), Some(NFS3ERR_XDEV));

    let outside = rig.root.path().to_str().unwrap();
    let link = client.symlink(&root, "link", outside).unwrap();
    assert_eq!(client.create(&link, "new").err(), Some(NFS3ERR_NOTDIR));
    assert_eq!(client.read(&link), Err(NFS3ERR_INVAL));
    assert_eq!(client.create(&root, "link/new").err(), Some(NFS3ERR_ACCES));
    assert_eq!(client.lookup(&root, "..").unwrap().data, root.data);
    assert!(client.mount("/3").is_none() && client.mount(outside).is_none());
    let mut forged = root.data.to_vec();
    forged[0] = 3;
    let forged = nfs_fh3 {
        data: forged.into(),
    };
    assert_eq!(client.stat(&forged).err(), Some(NFS3ERR_BADHANDLE));

    let block = vec![1; 256 << 10];
    let full = (0..128).find_map(|index| client.write(&file, index << 18, &block).err());
    assert_eq!(full, Some(NFS3ERR_NOSPC));
    let disk = client.call::<FSSTAT3resok, FSSTAT3resfail>(NFSPROC3_FSSTAT, root);
    assert!(disk.unwrap().tbytes <= 16 << 20);
}

#[tokio::test]
async fn the_server_is_confined_and_hangs_up_on_strangers_and_endless_records() {
    let rig = Rig::new();
    let (server, mut client, root) = rig.serve();
    let process = format!("/proc/{}", server.id().unwrap());
    let status = fs::read_to_string(format!("{process}/status")).unwrap();
    for line in [
        "Uid:\t65529\t65529",
        "CapEff:\t000000000000001f",
        "NoNewPrivs:\t1",
        "Seccomp:\t2",
    ] {
        assert!(status.contains(line), "{line}: {status}");
    }
    assert_eq!(fs::read_dir(format!("{process}/root")).unwrap().count(), 0);

    for descriptor in fs::read_dir(format!("{process}/fd")).unwrap() {
        let target = descriptor.unwrap().path().read_link().unwrap();
        assert!(
            target.is_relative() || target == Path::new("/"),
            "{target:?}"
        );
    }
    let from_any_port = TcpStream::connect(rig.listener.local_addr().unwrap());
    assert!(NfsClient::over(from_any_port.unwrap()).is_hung_up());
    let mut greedy = rig.connect();
    greedy.stream.write_all(&[0xff; 4]).unwrap();
    assert!(greedy.is_hung_up());
    client.stat(&root).unwrap();
}
