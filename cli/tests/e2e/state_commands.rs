//! Pause, resume, fork and snapshots, through the user commands and gRPC.

use berth_proto::public as proto;
use berth_proto::public::sandboxes_client::SandboxesClient;
use berth_sdk::{Command, Keep, NewSandbox};
use serde_json::json;

use crate::grpc::{channel, signed};
use crate::harness::{Berth, eventually};
use crate::rest::new_sandbox;

#[tokio::test]
async fn stop_start_fork_and_snapshot_keep_files_and_processes() {
    let berth = Berth::shared().await;
    let sandbox = new_sandbox(berth).await;
    let (id, client) = (sandbox.id(), berth.client());
    sandbox.write("note", "kept").await.unwrap();
    sandbox
        .start(Command::new("sleep").arg("3000"))
        .await
        .unwrap();
    let assert_holds = async |id: &str, processes: usize| {
        let sandbox = client.get(id).await.unwrap();
        assert_eq!(sandbox.read("note").await.unwrap(), "kept");
        assert_eq!(sandbox.processes().await.unwrap().len(), processes);
    };

    assert_eq!(berth.cli(&["stop", id]).json().await["state"], "paused");
    assert!(
        berth
            .cli(&["exec", id, "true"])
            .fails()
            .await
            .contains("paused")
    );
    assert!(berth.cli(&["fork", id]).fails().await.contains("paused"));
    assert_eq!(berth.cli(&["start", id]).json().await["state"], "running");
    assert_holds(id, 1).await;

    let forks = berth.cli(&["fork", id, "-n", "2"]).ok().await;
    assert_eq!(forks.lines().count(), 2);
    for fork in forks.lines() {
        assert_holds(fork, 1).await;
        berth.cli(&["rm", fork]).ok().await;
    }

    let take = [
        "snapshot",
        "create",
        id,
        "--name",
        "cli-snapshot",
        "--files-only",
    ];
    let snapshot = berth.cli(&take).json().await;
    let listed = || berth.cli(&["snapshot", "ls", "--sandbox", id]).json();
    assert_eq!(listed().await, json!([snapshot]));
    let snapshot = snapshot["id"].as_str().unwrap();
    let booted = berth.cli(&["create", snapshot]).ok().await;
    assert_holds(booted.trim(), 0).await;
    berth.cli(&["rm", booted.trim(), id]).ok().await;
    berth.cli(&["snapshot", "rm", snapshot]).ok().await;
    assert_eq!(listed().await, json!([]));
}

#[tokio::test]
async fn a_sandbox_pauses_at_its_time_out_and_a_command_wakes_it() {
    let client = Berth::shared().await.client();
    let new = NewSandbox {
        timeout_seconds: Some(1),
        on_timeout: Some("pause".into()),
        auto_resume: true,
        ..NewSandbox::default()
    };
    let sandbox = client.create(&new).await.unwrap();
    let is_paused = async || client.get(sandbox.id()).await.unwrap().info().state == "paused";
    eventually("the pause", async || is_paused().await.then_some(())).await;
    assert_eq!(
        sandbox.pause(Keep::Everything).await.unwrap_err().code(),
        Some("conflict")
    );
    assert_eq!(
        sandbox.exec(Command::new("echo")).await.unwrap().stdout,
        "\n"
    );
    assert_eq!(
        sandbox.fork(0, None).await.unwrap_err().code(),
        Some("invalid_request")
    );
    sandbox.kill().await.unwrap();
}

#[tokio::test]
async fn grpc_offers_the_same() {
    let berth = Berth::shared().await;
    let source = new_sandbox(berth).await;
    let sandbox = || source.id().to_owned();
    let mut client = SandboxesClient::new(channel(berth));

    let pause = proto::PauseRequest {
        sandbox: sandbox(),
        files_only: true,
    };
    assert_eq!(
        client
            .pause(signed(berth, pause))
            .await
            .unwrap()
            .get_ref()
            .state,
        "paused"
    );
    let resume = proto::ResumeRequest {
        sandbox: sandbox(),
        ..Default::default()
    };
    let resumed = client.resume(signed(berth, resume)).await.unwrap();
    assert_eq!(resumed.get_ref().started_from(), "boot");
    let take = proto::CreateSnapshotRequest {
        sandbox: sandbox(),
        ..Default::default()
    };
    let snapshot = client
        .create_snapshot(signed(berth, take))
        .await
        .unwrap()
        .into_inner();
    assert!(snapshot.has_memory && snapshot.bytes_stored > 0);
    let fork = proto::ForkRequest {
        sandbox: sandbox(),
        ..Default::default()
    };
    let forks = client.fork(signed(berth, fork)).await.unwrap().into_inner();
    assert_eq!((forks.sandboxes.len(), forks.errors), (1, vec![]));

    berth
        .cli(&["rm", source.id(), &forks.sandboxes[0].id])
        .ok()
        .await;
    berth.client().remove_snapshot(&snapshot.id).await.unwrap();
}
