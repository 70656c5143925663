//! Volumes in real sandboxes: sharing them, and keeping them through whatever a sandbox does.

mod content;
mod guards;
mod images;
mod nfs;
mod nfs_client;

use berth_sdk::{Command, Keep, NewSandbox, Sandbox, Volume, VolumeMount};
use nix::sys::signal::Signal;

use crate::harness::{self, Berth, eventually};

/// Keeps one file open, and adds a line to it whenever the file `go` appears.
const APPENDER: &str = "exec 3>>/data/log; touch ready; \
                        while sleep 0.1; do rm go 2>/dev/null && echo line >&3; done";

async fn run(sandbox: &Sandbox, script: &str) -> String {
    harness::run(sandbox, script).await.trim().to_owned()
}

/// Runs a script that must fail, and gives its complaint.
async fn refused(sandbox: &Sandbox, script: &str) -> String {
    let output = sandbox.exec(Command::shell(script)).await.unwrap();
    assert!(!output.status.success(), "{script}: {output:?}");
    output.stderr
}

async fn new_volume(server: &Berth, name: &str) -> Volume {
    let client = server.client();
    client.create_volume(name, Some(32)).await.unwrap()
}

fn mount(volume: &Volume, path: &str, read_only: bool) -> VolumeMount {
    VolumeMount {
        name: volume.info().name.clone(),
        path: path.into(),
        read_only,
    }
}

fn mounting(volumes: impl Into<Vec<VolumeMount>>) -> NewSandbox {
    NewSandbox {
        timeout_seconds: Some(3600),
        volumes: volumes.into(),
        ..NewSandbox::default()
    }
}

/// A sandbox with the volume at `/data`.
async fn sandbox_with(server: &Berth, volume: &Volume) -> Sandbox {
    let new = mounting([mount(volume, "/data", false)]);
    server.client().create(&new).await.unwrap()
}

async fn start_appender(sandbox: &Sandbox) {
    sandbox.start(Command::shell(APPENDER)).await.unwrap();
    run(sandbox, "until test -e ready; do sleep 0.1; done").await;
}

async fn append_line(sandbox: &Sandbox, volume: &Volume, lines: usize) {
    run(sandbox, "touch go").await;
    let has_it = async || {
        let log = volume.read("log").await.unwrap();
        (log == "line\n".repeat(lines)).then_some(())
    };
    eventually("another line in the volume", has_it).await;
}

#[tokio::test]
async fn two_sandboxes_share_a_volume_through_pauses_and_a_fork() {
    let server = Berth::shared().await;
    let volume = new_volume(server, "shared").await;
    volume.write("in/seed", "from the API").await.unwrap();
    let first = sandbox_with(server, &volume).await;
    let second = sandbox_with(server, &volume).await;
    assert_eq!(first.info().volumes, [mount(&volume, "/data", false)]);
    assert_eq!(run(&first, "cat /data/in/seed").await, "from the API");
    run(
        &first,
        "echo one > /data/in/note; ln /data/in/note /data/link",
    )
    .await;
    let seen = run(&second, "cat /data/link; stat -c %U /data/link").await;
    assert_eq!(seen, "one\nuser");

    start_appender(&first).await;
    first.pause(Keep::Everything).await.unwrap();
    run(&second, "echo two > /data/in/note").await;
    first.resume(Keep::Everything, None).await.unwrap();
    assert_eq!(run(&first, "cat /data/link").await, "two");
    append_line(&first, &volume, 1).await;

    let fork = first.fork(1, None).await.unwrap().remove(0).unwrap();
    append_line(&fork, &volume, 2).await;
    append_line(&first, &volume, 3).await;

    second.pause(Keep::FilesOnly).await.unwrap();
    run(&first, "rm -r /data/in").await;
    second.resume(Keep::Everything, None).await.unwrap();
    assert_eq!(run(&second, "ls /data | xargs").await, "link log");

    second.pause(Keep::FilesOnly).await.unwrap();
    for sandbox in [first, fork, second] {
        let refusal = volume.delete().await.unwrap_err();
        assert_eq!(refusal.code(), Some("conflict"), "{refusal}");
        sandbox.kill().await.unwrap();
    }
    volume.delete().await.unwrap();
    let client = server.client();
    let late = client
        .create(&mounting([mount(&volume, "/data", false)]))
        .await;
    assert!(late.unwrap_err().is_not_found());
}

#[tokio::test]
async fn a_snapshot_holds_nothing_of_a_volume_and_starts_with_any_other() {
    let server = Berth::shared().await;
    let volume = new_volume(server, "snapshotted").await;
    let other = new_volume(server, "replacement").await;
    other.write("theirs", "").await.unwrap();
    let source = sandbox_with(server, &volume).await;
    run(&source, "touch /data/private kept").await;
    let snapshot = source.snapshot(None, Keep::Everything).await.unwrap();
    for (volumes, expected) in [
        (vec![], "kept"),
        (vec![mount(&other, "/data", false)], "theirs\nkept"),
    ] {
        let new = NewSandbox {
            template: Some(snapshot.id.clone()),
            ..mounting(volumes)
        };
        let copy = server.client().create(&new).await.unwrap();
        assert_eq!(run(&copy, "ls -A /data; ls kept").await, expected);
        copy.kill().await.unwrap();
    }
    source.kill().await.unwrap();
}

#[tokio::test]
async fn a_deleted_open_file_fails_a_pause_and_the_sandbox_runs_on() {
    let server = Berth::shared().await;
    let volume = new_volume(server, "deleted-open").await;
    let sandbox = sandbox_with(server, &volume).await;
    start_appender(&sandbox).await;
    run(&sandbox, "rm /data/log").await;
    let error = sandbox.pause(Keep::Everything).await.unwrap_err();
    let message = error.to_string();
    assert!(message.contains("deleted but is still open"), "{message}");
    assert!(message.contains("\"log\""), "{message}");
    assert_eq!(error.code(), Some("conflict"));

    assert_eq!(sandbox.processes().await.unwrap().len(), 1);
    run(&sandbox, "echo alive > /data/after; pkill -f 'exec [3]'").await;
    sandbox.pause(Keep::Everything).await.unwrap();
    sandbox.resume(Keep::Everything, None).await.unwrap();
    assert_eq!(run(&sandbox, "cat /data/after").await, "alive");
    sandbox.kill().await.unwrap();
}

#[tokio::test]
async fn a_sandbox_whose_open_file_went_during_its_pause_resumes_from_its_files() {
    let server = Berth::shared().await;
    let volume = new_volume(server, "gone-meanwhile").await;
    let sandbox = sandbox_with(server, &volume).await;
    start_appender(&sandbox).await;
    sandbox.pause(Keep::Everything).await.unwrap();
    volume.remove("log").await.unwrap();
    let error = sandbox.resume(Keep::Everything, None).await.unwrap_err();
    assert!(
        error.to_string().contains("from its files alone"),
        "{error}"
    );
    sandbox.resume(Keep::FilesOnly, None).await.unwrap();
    run(&sandbox, "test -e ready && touch /data/new").await;
    sandbox.kill().await.unwrap();
}

#[tokio::test]
async fn mounts_last_through_a_crash_and_a_restart_and_leave_nothing_behind() {
    let mut server = Berth::private("").await;
    let volume = new_volume(&server, "lasting").await;
    let sandbox = sandbox_with(&server, &volume).await;
    start_appender(&sandbox).await;
    for (signal, lines) in [(Signal::SIGKILL, 1), (Signal::SIGTERM, 2)] {
        server.stop(signal).await;
        server.start().await;
        let answers = async || sandbox.exec(Command::new("true")).await.ok();
        eventually("the sandbox to answer", answers).await;
        append_line(&sandbox, &volume, lines).await;
    }
    sandbox.kill().await.unwrap();
    let id = &volume.info().id;
    assert!(images::is_attached(id));
    volume.delete().await.unwrap();
    let is_detached = async || (!images::is_attached(id)).then_some(());
    eventually("the loop device to go", is_detached).await;
    let root = server.data_dir().join("host/volumes");
    assert_eq!(root.read_dir().unwrap().count(), 0);
}
