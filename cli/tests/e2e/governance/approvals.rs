//! A held request is sent once after approval, and otherwise never.

use berth_sdk::{Command, Sandbox};
use serde_json::Value;

use super::{API, arrivals, governed, run, sandbox};
use crate::harness::{Berth, eventually};

async fn post(sandbox: &Sandbox, path: &str) -> String {
    let flags = "-s -o /dev/null -w '%{http_code}' -H 'Authorization: Bearer hunter2' -d ship=it";
    run(sandbox, &format!("curl {flags} https://{API}{path}")).await
}

async fn held(server: &Berth) -> Value {
    let first = async || {
        server
            .cli(&["approvals", "ls"])
            .json()
            .await
            .get(0)
            .cloned()
    };
    eventually("a request to be held", first).await
}

async fn decide(server: &Berth, words: &[&str]) {
    let id = held(server).await["id"].as_str().unwrap().to_owned();
    server
        .cli(&[&["approvals"], words, &[&id]].concat())
        .ok()
        .await;
}

#[tokio::test]
async fn a_held_post_arrives_once_after_approval_and_never_otherwise() {
    let rule = format!(
        "[[egress.rules]]\nhost = '{API}'\nmethods = ['POST']\npath = '/deploy/**'\naction = 'ask'\n"
    );
    let (server, mock) = governed(&rule).await;
    let (sandbox, other) = (sandbox(&server, &[]).await, sandbox(&server, &[]).await);

    let review = async {
        let request = held(&server).await;
        assert_eq!(request["url"], format!("https://{API}/deploy/approved"));
        assert_eq!(request["body_start"], "ship=it");
        assert!(!request.to_string().contains("hunter2"), "{request}");
        let approve = || server.cli(&["approvals", "approve", request["id"].as_str().unwrap()]);
        approve()
            .env("BERTH_TOKEN", server.program_key())
            .fails()
            .await;
        assert_eq!(arrivals(&mock, "/deploy/approved"), 0);
        approve().ok().await;
        assert!(approve().fails().await.contains("already approved"));
    };
    assert_eq!(
        tokio::join!(post(&sandbox, "/deploy/approved"), review).0,
        "200"
    );
    assert_eq!(
        tokio::join!(post(&sandbox, "/deploy/denied"), decide(&server, &["deny"])).0,
        "403"
    );

    let leaving = format!("curl -s -d x https://{API}/deploy/abandoned &>/dev/null & echo $!");
    let pid = run(&sandbox, &leaving).await;
    let id = held(&server).await["id"].as_str().unwrap().to_owned();
    sandbox
        .exec(Command::shell(format!("kill {pid}")))
        .await
        .unwrap();
    let withdrawn =
        async || (server.client().approval(&id).await.unwrap().state == "withdrawn").then_some(());
    eventually("the request to be withdrawn", withdrawn).await;
    server.cli(&["approvals", "approve", &id]).fails().await;

    let for_life = decide(&server, &["approve", "--for-sandbox"]);
    assert_eq!(
        tokio::join!(post(&sandbox, "/deploy/first"), for_life).0,
        "200"
    );
    assert_eq!(post(&sandbox, "/deploy/second").await, "200");

    let policy = server.cli(&["policy", "show"]).ok().await + "[approvals]\ntimeout_seconds = 1\n";
    server
        .cli(&["policy", "apply", "-"])
        .input(policy)
        .ok()
        .await;
    assert_eq!(post(&other, "/deploy/expired").await, "403");

    let arrived: Vec<_> = mock.requests().into_iter().map(|seen| seen.path).collect();
    assert_eq!(
        arrived,
        ["/deploy/approved", "/deploy/first", "/deploy/second"]
    );
    let rows = server
        .cli(&["audit", "ls", "--kind", "approval.decide"])
        .json()
        .await;
    let outcomes: Vec<_> = rows
        .as_array()
        .unwrap()
        .iter()
        .map(|row| &row["outcome"])
        .collect();
    assert_eq!(
        outcomes,
        [
            "approved",
            "denied",
            "withdrawn",
            "approved",
            "approved",
            "expired"
        ]
    );
}
