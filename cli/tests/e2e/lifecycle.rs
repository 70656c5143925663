//! Sandboxes from create to end, through restarts, full hosts and the loss of Redis.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use berth_sdk::{Client, Command, Error, Filter, NewSandbox, Sandbox};
use berth_store::local::LocalRedis;
use futures::future::join_all;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;

use crate::harness::{Berth, PATIENCE, eventually, run};

/// Without a pool, every machine belongs to a sandbox that the test asked for.
const NO_POOL: &str = "[scheduler]\npool_target = 0\n";

fn living(seconds: u64) -> NewSandbox {
    NewSandbox {
        timeout_seconds: Some(seconds),
        ..NewSandbox::default()
    }
}

fn keyed(key: &str) -> NewSandbox {
    NewSandbox {
        name: Some(key.to_owned()),
        idempotency_key: Some(key.to_owned()),
        ..NewSandbox::default()
    }
}

fn ids<'a>(sandboxes: impl IntoIterator<Item = &'a Sandbox>) -> BTreeSet<String> {
    let ids = sandboxes.into_iter().map(|sandbox| sandbox.id().to_owned());
    ids.collect()
}

async fn listed(client: &Client) -> BTreeSet<String> {
    ids(&client.list(&Filter::default()).await.unwrap())
}

/// The processes in the cgroups of this installation's machines.
fn machine_processes(server: &Berth) -> Vec<Pid> {
    let marker = format!("/berth-{}-", server.installation());
    let processes = fs::read_dir("/proc").unwrap().filter_map(|entry| {
        let entry = entry.ok()?;
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
        let cgroups = fs::read_to_string(entry.path().join("cgroup")).ok()?;
        cgroups.contains(&marker).then_some(pid)
    });
    processes.collect()
}

async fn no_machine_is_left(server: &Berth) {
    let gone = async || machine_processes(server).is_empty().then_some(());
    eventually("every machine to be gone", gone).await;
}

#[track_caller]
fn assert_error(error: Option<Error>, code: &str, words: &str) {
    let error = error.expect("the call should have failed");
    let expected = error.code() == Some(code) && error.to_string().contains(words);
    assert!(expected, "{error:?}");
}

#[tokio::test]
async fn a_sandbox_knows_who_it_is_and_a_kill_ends_its_waiting_calls() {
    let client = Berth::shared().await.client();
    let sandbox = client.create(&NewSandbox::default()).await.unwrap();
    let identity = run(
        &sandbox,
        "echo $E2B_SANDBOX $E2B_SANDBOX_ID $E2B_TEMPLATE_ID $USER",
    );
    assert_eq!(identity.await, format!("true {} base user\n", sandbox.id()));

    let (waiting, ()) = tokio::join!(
        sandbox.exec(Command::shell("touch begun; sleep 600")),
        async {
            eventually("the command", async || sandbox.stat("begun").await.ok()).await;
            sandbox.kill().await.unwrap();
        }
    );
    assert_error(waiting.err(), "sandbox_ended", "killed by key:default");
    assert_error(sandbox.kill().await.err(), "sandbox_ended", "killed by");
    assert!(!listed(&client).await.contains(sandbox.id()));
}

#[tokio::test]
async fn a_sandbox_expires_when_its_time_is_up_and_says_so() {
    let client = Berth::shared().await.client();
    let brief = client.create(&living(1)).await.unwrap();
    let shortened = client.create(&living(1800)).await.unwrap();
    let moved = shortened.set_timeout(Duration::from_secs(1)).await.unwrap();

    for (sandbox, deadline) in [
        (&shortened, moved.expires_at),
        (&brief, brief.info().expires_at),
    ] {
        let waiting = sandbox.exec(Command::shell("sleep 600")).await;
        assert!(chrono::Utc::now() >= deadline);
        assert_error(waiting.err(), "sandbox_ended", "its time ran out");
        let ended = eventually("the end", async || client.get(sandbox.id()).await.err()).await;
        assert_error(Some(ended), "sandbox_ended", "its time ran out");
    }
}

#[tokio::test]
async fn connecting_extends_a_life_and_never_shortens_it() {
    let server = Berth::shared().await;
    let client = server.client();
    let sandbox = client.create(&living(1800)).await.unwrap();
    let deadline_after_connecting = async |seconds: u64| {
        let url = format!("{}/v2/sandboxes/{}/connect", server.url(), sandbox.id());
        let http = reqwest::Client::builder().no_proxy().build().unwrap();
        let request = http.post(url).header("X-API-Key", server.program_key());
        let answer = request.json(&json!({ "timeout": seconds })).send().await;
        assert_eq!(answer.unwrap().status(), 200);
        client.get(sandbox.id()).await.unwrap().info().expires_at
    };
    let first = sandbox.info().expires_at;
    assert_eq!(deadline_after_connecting(300).await, first);
    assert!(deadline_after_connecting(3600).await >= first + Duration::from_secs(1800));
    sandbox.kill().await.unwrap();
}

#[tokio::test]
async fn creates_with_one_idempotency_key_make_one_sandbox() {
    let client = Berth::shared().await.client();
    let request = keyed("lifecycle-idempotent");
    let created = join_all((0..10).map(|_| client.create(&request))).await;
    let created: Vec<_> = created.into_iter().map(Result::unwrap).collect();
    assert_eq!(ids(&created).len(), 1);
    assert_eq!(run(&created[9], "echo ready").await, "ready\n");

    let different = NewSandbox {
        timeout_seconds: Some(60),
        ..request
    };
    assert_error(
        client.create(&different).await.err(),
        "conflict",
        "different request",
    );
    created[0].kill().await.unwrap();
}

#[tokio::test]
async fn a_full_host_says_why_and_has_room_again_after_a_kill() {
    let config = format!("{NO_POOL}[host]\nmax_sandboxes = 2\nmemory_mib = 2048");
    let server = Berth::private(&config).await;
    let client = server.client();
    let huge = NewSandbox {
        memory_mib: Some(4096),
        ..keyed("late")
    };
    assert_error(client.create(&huge).await.err(), "no_capacity", "4096 MiB");

    let plain = NewSandbox::default();
    let outcomes = join_all((0..6).map(|_| client.create(&plain))).await;
    let (admitted, refused): (Vec<_>, Vec<_>) = outcomes.into_iter().partition(Result::is_ok);
    let admitted: Vec<_> = admitted.into_iter().flatten().collect();
    assert_eq!(admitted.len(), 2);
    for outcome in refused {
        assert_error(outcome.err(), "no_capacity", "limit of 2 sandboxes");
    }
    assert_eq!(listed(&client).await, ids(&admitted));

    admitted[0].kill().await.unwrap();
    client.create(&keyed("late")).await.unwrap();
}

#[tokio::test]
async fn a_sandbox_that_never_becomes_ready_can_be_killed_and_frees_its_room() {
    let config = format!("{NO_POOL}[host]\nmax_sandboxes = 1");
    let server = Berth::private(&config).await;
    let (client, request) = (server.client(), keyed("stuck"));
    no_machine_is_left(&server).await;
    let stall = async {
        while machine_processes(&server).is_empty() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        for process in machine_processes(&server) {
            kill(process, Signal::SIGSTOP).ok();
        }
        let stuck = client.get("stuck").await.unwrap();
        assert_eq!(stuck.info().state, "starting");
        stuck.kill().await.unwrap();
    };
    let both = async { tokio::join!(client.create(&request), stall) };
    let (created, ()) = tokio::time::timeout(PATIENCE, both).await.unwrap();
    assert_error(created.err(), "sandbox_ended", "killed");
    assert!(listed(&client).await.is_empty());

    // A driver waits for a stalled machine before it gives up, and this test need not.
    for process in machine_processes(&server) {
        kill(process, Signal::SIGCONT).ok();
    }
    let successor = NewSandbox {
        idempotency_key: None,
        ..request
    };
    client
        .create(&successor)
        .await
        .unwrap()
        .kill()
        .await
        .unwrap();
    no_machine_is_left(&server).await;
}

#[tokio::test]
async fn sandboxes_are_listed_and_answer_after_the_server_is_killed() {
    let mut server = Berth::private(NO_POOL).await;
    let mut survivors = Vec::new();
    for _ in 0..3 {
        let sandbox = server.client().create(&living(1800)).await.unwrap();
        let sleeper = run(&sandbox, "sleep 600 & echo $!").await;
        survivors.push((sandbox.id().to_owned(), sleeper));
    }
    let overdue = server.client().create(&living(2)).await.unwrap();
    server.stop(Signal::SIGKILL).await;
    let passed = async || (chrono::Utc::now() > overdue.info().expires_at).then_some(());
    eventually("a deadline to pass unwatched", passed).await;
    server.start().await;

    let client = server.client();
    for (id, sleeper) in &survivors {
        assert!(listed(&client).await.contains(id));
        let sandbox = client.get(id).await.unwrap();
        assert_eq!(&run(&sandbox, "pgrep -x sleep").await, sleeper);
        sandbox.kill().await.unwrap();
    }
    let ended = eventually("the expiry", async || client.get(overdue.id()).await.err()).await;
    assert_error(Some(ended), "sandbox_ended", "its time ran out");
    no_machine_is_left(&server).await;
}

#[tokio::test]
async fn a_crash_during_a_create_leaves_one_sandbox_for_the_retry() {
    let mut server = Berth::private(NO_POOL).await;
    let (client, request) = (server.client(), keyed("retried"));
    let crash = async {
        eventually("the record", async || client.get("retried").await.ok()).await;
        server.stop(Signal::SIGKILL).await
    };
    let (first, _) = tokio::join!(client.create(&request), crash);
    server.start().await;

    let client = server.client();
    let retried = client.create(&request).await.unwrap();
    // On a busy machine the first may have finished before the crash.
    assert!(first.iter().all(|first| first.id() == retried.id()));
    assert_eq!(run(&retried, "echo ready").await, "ready\n");
    assert_eq!(listed(&client).await, ids([&retried]));
    retried.kill().await.unwrap();
    no_machine_is_left(&server).await;
}

#[tokio::test]
async fn a_sandbox_that_dies_by_itself_is_reported_with_the_cause() {
    let server = Berth::private(NO_POOL).await;
    let client = server.client();
    let sandbox = client.create(&NewSandbox::default()).await.unwrap();
    for process in machine_processes(&server) {
        kill(process, Signal::SIGKILL).ok();
    }
    let ended = eventually("the end", async || client.get(sandbox.id()).await.err()).await;
    assert_error(Some(ended), "sandbox_ended", "crashed");
    let refused = sandbox.exec(Command::new("true")).await;
    assert_error(refused.err(), "sandbox_ended", "crashed");
}

#[tokio::test]
async fn losing_redis_loses_nothing() {
    let scratch = tempfile::tempdir().unwrap();
    let redis = LocalRedis::start(&scratch.path().join("log"), scratch.path()).await;
    let redis = redis.unwrap();
    let config = format!("{NO_POOL}[database]\nredis_url = '{}'", redis.url());
    let server = Berth::private(&config).await;
    let client = server.client();
    let before = client.create(&NewSandbox::default()).await.unwrap();
    run(&before, "echo kept > note").await;
    redis.stop().await;

    let after = client.create(&NewSandbox::default()).await.unwrap();
    assert_eq!(run(&after, "echo ready").await, "ready\n");
    assert_eq!(run(&before, "cat note").await, "kept\n");
    assert_eq!(listed(&client).await, ids([&before, &after]));
    before.kill().await.unwrap();
    let refused = before.exec(Command::new("true")).await;
    assert_error(refused.err(), "sandbox_ended", "killed");
}
