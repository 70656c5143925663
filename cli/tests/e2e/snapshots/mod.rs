//! Pausing, resuming and forking real sandboxes.

mod faults;
mod s3;

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use berth_sdk::{Command, Keep, NewSandbox, Sandbox};

use crate::harness::{self, Berth, eventually};

/// Counts in its memory alone, and tells the count when asked.
const COUNTER: &str = r#"
import socket
server = socket.create_server(("127.0.0.1", 7000))
for count in range(1, 1000):
    with server.accept()[0] as client:
        client.sendall(b"%d" % count)
"#;

const CHANGE_FILES: &str =
    "echo kept > kept && sudo rm /usr/bin/tac && sudo rm -r /usr/share/git-core";
const CHECK_FILES: &str = "grep kept kept && ! test -e /usr/bin/tac -o -e /usr/share/git-core";

async fn run(sandbox: &Sandbox, script: &str) -> String {
    harness::run(sandbox, script).await.trim().to_owned()
}

async fn create(server: &Berth) -> Sandbox {
    let new = NewSandbox {
        timeout_seconds: Some(3600),
        ..NewSandbox::default()
    };
    server.client().create(&new).await.unwrap()
}

/// Runs a Python program that answers on port 7000, and gives its first answer.
async fn serve(sandbox: &Sandbox, program: &str) -> String {
    let server = Command::new("python3").args(["-c", program]);
    sandbox.start(server).await.unwrap();
    run(sandbox, "until ss -ltn | grep -q :7000; do sleep 0.1; done").await;
    ask(sandbox).await
}

async fn ask(sandbox: &Sandbox) -> String {
    run(sandbox, "cat < /dev/tcp/127.0.0.1/7000").await
}

async fn pause_and_resume(sandbox: &Sandbox, keep: Keep) {
    sandbox.pause(keep).await.unwrap();
    sandbox.resume(Keep::Everything, None).await.unwrap();
}

async fn fork_one(sandbox: &Sandbox) -> Sandbox {
    sandbox.fork(1, None).await.unwrap().remove(0).unwrap()
}

#[tokio::test]
async fn every_file_line_and_process_lasts_through_five_pauses() {
    let sandbox = create(Berth::shared().await).await;
    assert_eq!(serve(&sandbox, COUNTER).await, "1");
    for round in 1..=5 {
        run(&sandbox, &format!("echo {round} | tee file{round} >> log")).await;
        pause_and_resume(&sandbox, Keep::Everything).await;
    }
    let read = run(&sandbox, "cat file? log | xargs").await;
    assert_eq!(read, "1 2 3 4 5 1 2 3 4 5");
    assert_eq!(ask(&sandbox).await, "2");
    sandbox.kill().await.unwrap();
}

#[tokio::test]
async fn after_a_resume_the_clock_is_right_and_a_kill_still_finds_descendants() {
    let sandbox = create(Berth::shared().await).await;
    let family = Command::shell("sleep 300 & setsid sleep 301 & wait");
    let parent = sandbox.start(family).await.unwrap();
    let sleepers = async || run(&sandbox, "pgrep -cx sleep || true").await;
    eventually("both sleeps", async || {
        (sleepers().await == "2").then_some(())
    })
    .await;

    sandbox.pause(Keep::Everything).await.unwrap();
    let refusal = sandbox.exec(Command::new("true")).await.unwrap_err();
    assert!(refusal.to_string().contains("is paused"), "{refusal}");
    tokio::time::sleep(Duration::from_secs(4)).await;
    let now = || {
        SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap()
            .as_secs()
    };
    let before = now();
    sandbox.resume(Keep::Everything, None).await.unwrap();
    let guest_time: u64 = run(&sandbox, "date +%s").await.parse().unwrap();
    assert!((before - 1..=now() + 1).contains(&guest_time));

    sandbox.signal(parent.pid, 9).await.unwrap();
    eventually("no sleep", async || (sleepers().await == "0").then_some(())).await;
    sandbox.kill().await.unwrap();
}

#[tokio::test]
async fn snapshots_during_heavy_output_restore_to_guests_that_answer() {
    let sandbox = create(Berth::shared().await).await;
    for round in 0..20 {
        let flood = Command::shell("touch flooding; yes");
        let fork = async {
            run(&sandbox, "until rm flooding; do sleep 0.05; done").await;
            let fork = fork_one(&sandbox).await;
            run(&sandbox, "pkill -x yes || true").await;
            fork
        };
        let (_, fork) = tokio::join!(sandbox.exec(flood), fork);
        assert_eq!(
            run(&fork, &format!("echo {round}")).await,
            round.to_string()
        );
        fork.kill().await.unwrap();
    }
    sandbox.kill().await.unwrap();
}

#[tokio::test]
async fn a_large_buffer_keeps_its_hash_through_five_snapshots_under_disk_load() {
    const HASHER: &str = r#"
import hashlib, os, socket
buffer = bytearray()
for _ in range(256):
    buffer += os.urandom(1 << 20)
server = socket.create_server(("127.0.0.1", 7000))
while True:
    with server.accept()[0] as client:
        client.sendall(hashlib.sha256(buffer).hexdigest().encode())
"#;
    let large = NewSandbox {
        memory_mib: Some(1024),
        timeout_seconds: Some(3600),
        ..NewSandbox::default()
    };
    let sandbox = Berth::shared().await.client().create(&large).await.unwrap();
    let hash = serve(&sandbox, HASHER).await;
    assert_eq!(hash.len(), 64);
    let load = "while true; do head -c 4M /dev/urandom > load; sync load; sleep 0.05; done";
    sandbox.start(Command::shell(load)).await.unwrap();
    for _ in 0..5 {
        pause_and_resume(&sandbox, Keep::Everything).await;
        assert_eq!(ask(&sandbox).await, hash);
    }
    sandbox.kill().await.unwrap();
}

#[tokio::test]
async fn forks_share_a_past_and_nothing_after_it() {
    let source = create(Berth::shared().await).await;
    serve(&source, COUNTER).await;
    let forks = source.fork(3, None).await.unwrap();
    let mut all: Vec<_> = forks.into_iter().map(Result::unwrap).collect();
    all.push(source);
    let mut random = BTreeSet::new();
    for sandbox in &all {
        assert_eq!(ask(sandbox).await, "2");
        let identity = run(sandbox, "echo $E2B_SANDBOX_ID >> id; cat id").await;
        assert_eq!(identity, sandbox.id());
        random.insert(run(sandbox, "head -c 16 /dev/urandom | base64").await);
        sandbox.kill().await.unwrap();
    }
    assert_eq!(random.len(), 4);
}

#[tokio::test]
async fn a_pause_without_memory_keeps_files_and_deletions_and_boots_anew() {
    let sandbox = create(Berth::shared().await).await;
    serve(&sandbox, COUNTER).await;
    run(&sandbox, CHANGE_FILES).await;
    let boot_id = "cat /proc/sys/kernel/random/boot_id";
    let first_boot = run(&sandbox, boot_id).await;
    for _ in 0..2 {
        pause_and_resume(&sandbox, Keep::FilesOnly).await;
        run(&sandbox, CHECK_FILES).await;
    }
    assert_ne!(run(&sandbox, boot_id).await, first_boot);
    run(&sandbox, "! pgrep -x python3").await;
    sandbox.kill().await.unwrap();
}

#[tokio::test]
async fn a_sandbox_outlives_the_snapshot_that_it_was_made_from() {
    let server = Berth::shared().await;
    let source = create(server).await;
    serve(&source, COUNTER).await;
    let snapshot = source.snapshot(None, Keep::Everything).await.unwrap();
    source.kill().await.unwrap();
    let from_snapshot = NewSandbox {
        template: Some(snapshot.id.clone()),
        ..NewSandbox::default()
    };
    let copy = server.client().create(&from_snapshot).await.unwrap();
    server.client().remove_snapshot(&snapshot.id).await.unwrap();
    let refusal = server.client().create(&from_snapshot).await.err().unwrap();
    assert!(refusal.to_string().contains("was not found"), "{refusal}");
    pause_and_resume(&copy, Keep::Everything).await;
    assert_eq!(ask(&copy).await, "2");
    copy.kill().await.unwrap();
}
