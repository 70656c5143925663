//! Whatever a sandbox took on the host is given back.

use std::fs;
use std::path::Path;
use std::time::Duration;

use berth_sdk::{Command, Filter, NewSandbox};
use futures::{StreamExt, stream};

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
    let marked = |names: Vec<String>| Vec::from_iter(names.into_iter().filter(|name| name.contains(&mark)));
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
    note("cgroup", marked(groups.filter(|group| Path::new(group).is_dir()).collect()));
    note("record", entries(server.data_dir().join("host/machines")));
    found.sort();
    found
}

fn entries(dir: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.map(|entry| entry.path().display().to_string()).collect()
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
    let processes = children(server).into_iter().chain([server.pid().to_string()]);
    processes.map(|pid| entries(format!("/proc/{pid}/fd")).len()).sum()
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
        assert!(held.iter().any(is_new), "a running sandbox's {kind} is not seen");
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
    stream::iter(0..LIFETIMES).for_each_concurrent(4, lifetime).await;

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
