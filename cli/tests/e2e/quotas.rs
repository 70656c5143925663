//! Quotas, rate limits, usage and webhooks, as operators and programs meet them.

use berth_sdk::{Client, Keep, NewSandbox};
use futures::future::join_all;
use reqwest::StatusCode;
use serde_json::json;

use crate::harness::{Berth, eventually, run};

/// Gives a new team's name and key.
async fn team(server: &Berth, name: &'static str, limits: &[&str]) -> (&'static str, String) {
    let create = [&["team", "create", name], limits].concat();
    server.cli(&create).ok().await;
    let key = server.cli(&["key", "create", "--team", name]).json().await;
    (name, key["key"].as_str().unwrap().to_owned())
}

#[tokio::test]
async fn forty_concurrent_creates_against_a_quota_of_five_make_five() {
    let server = Berth::shared().await;
    let (team, key) = team(server, "five", &["--max-sandboxes", "5"]).await;
    let http = reqwest::Client::new();
    let create = async |_| {
        let request = http.post(format!("{}/v2/sandboxes", server.url()));
        let request = request.header("x-api-key", &key);
        let answer = request.json(&json!({ "templateID": "base" })).send().await;
        answer.unwrap().status().as_u16()
    };
    let mut statuses = join_all((0..40).map(create)).await;
    statuses.sort_unstable();
    assert_eq!(statuses, [vec![201; 5], vec![429; 35]].concat());

    let client = Client::new(server.url(), &key).unwrap();
    let sandboxes = client.list(&Default::default()).await.unwrap();
    assert_eq!(sandboxes.len(), 5);
    for sandbox in sandboxes {
        sandbox.kill().await.unwrap();
    }
    eventually("the five to be metered", async || {
        let days = server.cli(&["usage", "--team", team]).json().await;
        let days = days.as_array()?.iter();
        let created = days.filter_map(|day| day["sandboxes_created"].as_u64());
        (created.sum::<u64>() == 5).then_some(())
    })
    .await;
    let csv = server.cli(&["usage", "--all-teams", "--csv"]).ok().await;
    assert!(csv.starts_with("team,start,") && csv.contains("\r\n\"five\",20"));
}

#[tokio::test]
async fn a_team_that_stores_too_much_keeps_its_work_and_gets_no_more() {
    let server = Berth::shared().await;
    let limits = ["--max-stored", "8M", "--max-sandboxes", "1"];
    let (team, key) = team(server, "hoarders", &limits).await;
    // The shared server may not reach loopback, so the events only queue up.
    let add = ["webhook", "add", "http://localhost:1/", "--team", team];
    let webhook = server.cli(&add).json().await;
    let (client, new) = (
        Client::new(server.url(), &key).unwrap(),
        NewSandbox::default(),
    );
    let sandbox = client.create(&new).await.unwrap();
    run(&sandbox, "head -c 10M /dev/urandom > work").await;
    let is_too_much = |error: berth_sdk::Error| {
        error.code() == Some("limit_reached") && error.to_string().contains("8 MiB stored")
    };

    let snapshot = sandbox.snapshot(None, Keep::FilesOnly).await;
    assert!(snapshot.is_err_and(is_too_much));
    sandbox.pause(Keep::FilesOnly).await.unwrap();
    let in_use = client.quota().await.unwrap().in_use;
    assert!(
        in_use.sandboxes == 0 && in_use.stored_mib >= 10,
        "{in_use:?}"
    );
    assert!(client.create(&new).await.is_err_and(is_too_much));

    let set = async |count| {
        let set = ["quota", "set", "--max-sandboxes", count, "--team", team];
        server.cli(&set).json().await["limits"].take()
    };
    assert_eq!(set("0").await["stored_mib"], 8);
    let refusal = sandbox.resume(Keep::Everything, None).await.unwrap_err();
    assert_eq!(refusal.code(), Some("limit_reached"));
    assert_eq!(set("none").await["sandboxes"], json!(null));
    sandbox.resume(Keep::Everything, None).await.unwrap();
    run(&sandbox, "test -s work").await;
    sandbox.kill().await.unwrap();
    eventually("the bytes to be given back", async || {
        (client.quota().await.unwrap().in_use.stored_mib == 0).then_some(())
    })
    .await;

    let id = webhook["id"].as_str().unwrap();
    let sent = ["webhook", "deliveries", id, "--team", team];
    let sent = server.cli(&sent).json().await;
    let events = sent.as_array().unwrap().iter().rev();
    let events: Vec<_> = events.map(|sent| sent["event"].clone()).collect();
    let life = ["started", "paused", "resumed", "ended"];
    assert_eq!(events, life.map(|word| format!("sandbox.{word}")));
    server
        .cli(&["webhook", "rm", id, "--team", team])
        .ok()
        .await;
}

#[tokio::test]
async fn of_volumes_made_at_once_only_those_that_fit_are_made() {
    let server = Berth::shared().await;
    let (_, key) = team(server, "shelves", &["--max-stored", "40M"]).await;
    let client = Client::new(server.url(), &key).unwrap();
    let create = async |name| client.create_volume(name, Some(16)).await;
    let outcomes = join_all(["a", "b", "c", "d"].map(create)).await;
    let refusals = outcomes.iter().filter_map(|made| made.as_ref().err());
    let codes: Vec<_> = refusals.map(berth_sdk::Error::code).collect();
    assert_eq!(codes, [Some("limit_reached"); 2]);
    assert_eq!(client.quota().await.unwrap().in_use.stored_mib, 32);
}

#[tokio::test]
async fn too_many_requests_get_429_with_retry_after() {
    let server = Berth::shared().await;
    let (_, key) = team(server, "hasty", &["--max-requests", "1"]).await;
    let http = reqwest::Client::new();
    for path in ["/v2/sandboxes", "/berth/v1/sandboxes"] {
        let refusal = eventually("a refusal", async || {
            let request = http.get(format!("{}{path}", server.url()));
            let request = request.header("x-api-key", &key).bearer_auth(&key);
            let answer = request.send().await.unwrap();
            (answer.status() != StatusCode::OK).then_some(answer)
        })
        .await;
        assert_eq!(refusal.status(), StatusCode::TOO_MANY_REQUESTS);
        assert_eq!(refusal.headers()["retry-after"], "1");
    }
}
