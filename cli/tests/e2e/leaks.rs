//! Whatever a sandbox took on the host is given back.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use berth_sdk::{Command, Filter, NewSandbox};
use futures::{StreamExt, stream};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::statvfs::statvfs;

use crate::harness::{Berth, eventually};

const LIFETIMES: u64 = 200;
/// Connections to Postgres and threads' own descriptors come and go with load.
const DESCRIPTOR_SLACK: usize = 24;

/// What the installation holds apart from its server's descriptors, by kind and name.
fn holdings(server: &Berth) -> Vec<String> {
    let mark = format!("berth-{}", server.installation());
    let mut found = Vec::new();
    let mut note = |kind: &str, names: Vec<String>| {
        found.extend(names.iter().map(|name| format!("{kind} {name}")));
    };
    let marked =
        |names: Vec<String>| Vec::from_iter(names.into_iter().filter(|name| name.contains(&mark)));
    let read = |path: String| fs::read_to_string(path).unwrap_or_default();

    let processes = entries("/proc").into_iter();
    let processes = processes.filter(|process| read(format!("{process}/cgroup")).contains(&mark));
    note("process", processes.collect());
    note("child", children(server));
    note("namespace", marked(entries("/run/netns")));
    let mounts = read("/proc/self/mountinfo".into());
    note("mount", marked(mounts.lines().map(Into::into).collect()));
    let groups = entries("/sys/fs/cgroup").into_iter().flat_map(entries);
    let groups = groups.flat_map(|group| entries(&group).into_iter().chain([group]));
    note(
        "cgroup",
        marked(groups.filter(|group| Path::new(group).is_dir()).collect()),
    );
    note("record", entries(server.data_dir().join("host/machines")));
    found.sort();
    found
}

fn entries(dir: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries
        .map(|entry| entry.path().display().to_string())
        .collect()
}

/// Zombies included.
fn children(server: &Berth) -> Vec<String> {
    let threads = entries(format!("/proc/{}/task", server.pid())).into_iter();
    let lists = threads.filter_map(|thread| fs::read_to_string(format!("{thread}/children")).ok());
    let lists = lists.collect::<Vec<_>>().join(" ");
    lists.split_whitespace().map(Into::into).collect()
}

/// Of the server and of its children, among which is the gateway.
fn descriptors(server: &Berth) -> usize {
    let processes = children(server)
        .into_iter()
        .chain([server.pid().to_string()]);
    processes
        .map(|pid| entries(format!("/proc/{pid}/fd")).len())
        .sum()
}

#[tokio::test]
async fn creates_and_kills_leave_nothing_behind_even_when_cancelled() {
    let server = Berth::private("[scheduler]\npool_target = 0\n").await;
    let (baseline, descriptors_before) = (holdings(&server), descriptors(&server));
    let client = server.client();

    let witness = client.create(&NewSandbox::default()).await.unwrap();
    let held = holdings(&server);
    for kind in ["process", "namespace", "mount", "cgroup", "record"] {
        let is_new = |name: &String| name.starts_with(kind) && !baseline.contains(name);
        assert!(
            held.iter().any(is_new),
            "a running sandbox's {kind} is not seen"
        );
    }
    witness.kill().await.unwrap();

    let lifetime = async |number: u64| {
        let live = async {
            let sandbox = client.create(&NewSandbox::default()).await.unwrap();
            sandbox.exec(Command::new("true")).await.unwrap();
            sandbox.kill().await.unwrap();
        };
        match number % 4 {
            0 => drop(tokio::time::timeout(Duration::from_millis(number * 4), live).await),
            _ => live.await,
        }
    };
    stream::iter(0..LIFETIMES)
        .for_each_concurrent(4, lifetime)
        .await;

    eventually("the host to be as it was", async || {
        // Those whose creator was cancelled after it had its answer.
        for sandbox in client.list(&Filter::default()).await.unwrap() {
            sandbox.kill().await.ok();
        }
        let settled = descriptors(&server) <= descriptors_before + DESCRIPTOR_SLACK;
        (settled && holdings(&server) == baseline).then_some(())
    })
    .await;
}

#[tokio::test]
async fn the_sandbox_that_would_fill_the_hosts_disk_is_ended_and_its_neighbour_is_not() {
    let server = Berth::unstarted("");
    let disk = SmallDisk::mount(server.data_dir().join("host"));
    // Bound after the disk, so that its sandboxes are gone before the disk is.
    let mut server = server;
    let config = "[host]\ndisk_reserve_mib = 256\n[scheduler]\npool_target = 0\n";
    fs::write(server.config_file(), config).unwrap();
    server.start().await;
    assert!(disk.bytes() <= 512 << 20, "the disk is not capped");

    let create = async || {
        server
            .client()
            .create(&NewSandbox::default())
            .await
            .unwrap()
    };
    let (neighbour, filler) = (create().await, create().await);
    let fill = "for n in $(seq 60); do head -c 8M /dev/zero > $n; sleep 0.2; done; sleep 60";
    let error = filler.exec(Command::shell(fill)).await.unwrap_err();
    assert!(
        error.to_string().contains("disk was nearly full"),
        "{error}"
    );
    let output = neighbour.exec(Command::new("true")).await.unwrap();
    assert!(output.status.success());
}

struct SmallDisk(PathBuf);

impl SmallDisk {
    fn mount(dir: PathBuf) -> Self {
        fs::create_dir_all(&dir).unwrap();
        let (kind, options) = (Some("tmpfs"), Some("size=512m,mode=700"));
        mount(kind, &dir, kind, MsFlags::empty(), options).unwrap();
        Self(dir)
    }

    fn bytes(&self) -> u64 {
        let disk = statvfs(&self.0).unwrap();
        disk.blocks() * disk.fragment_size()
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        umount2(&self.0, MntFlags::MNT_DETACH).ok();
        // The harness could not remove its folder while this was mounted in it.
        fs::remove_dir_all(self.0.ancestors().nth(2).unwrap()).ok();
    }
}
