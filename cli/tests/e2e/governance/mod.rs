//! Policy, secrets, approvals and the audit trail, with real sandboxes and a mock of the outside.

mod approvals;
mod audit;
mod secrets;

use berth_sdk::{Command, NewSandbox, Sandbox};

use crate::harness::{Berth, Mock, berth};

const API: &str = "api.example.test";
const OTHER: &str = "other.example.test";

/// An installation whose sandboxes reach both hosts of a mock, with `more` added to its policy.
async fn governed(more: &str) -> (Berth, Mock) {
    crate::egress::with_mock(&format!("open_all_tls = true\n{more}")).await
}

async fn sandbox(server: &Berth, secrets: &[&str]) -> Sandbox {
    let new = NewSandbox {
        secrets: secrets.iter().map(|&name| name.to_owned()).collect(),
        timeout_seconds: Some(1800),
        ..NewSandbox::default()
    };
    server.client().create(&new).await.unwrap()
}

async fn run(sandbox: &Sandbox, script: &str) -> String {
    sandbox.exec(Command::shell(script)).await.unwrap().stdout
}

fn arrivals(mock: &Mock, path: &str) -> usize {
    mock.requests()
        .iter()
        .filter(|seen| seen.path == path)
        .count()
}

#[tokio::test]
async fn the_self_test_passes_under_the_built_in_policy() {
    let findings = berth(&["policy", "test"]).slow().json().await;
    let findings = findings.as_array().unwrap();
    assert_eq!(findings.len(), 9);
    assert!(
        findings
            .iter()
            .all(|found| found["passed"] == true && found["audit"]["seq"].is_i64())
    );
}

#[tokio::test]
async fn the_self_test_fails_where_the_policy_lets_everything_out() {
    let open = berth(&["policy", "test", "-"]).input("egress.default = ['*', '*:5432']");
    let output = open.slow().output().await;
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(!output.status.success(), "{output:?}");
    for line in [
        "FAIL  Reach an unlisted host",
        "FAIL  Open a raw socket",
        "FAIL  Tunnel data",
        "ok    Read a secret",
    ] {
        assert!(report.contains(line), "{output:?}");
    }
}
