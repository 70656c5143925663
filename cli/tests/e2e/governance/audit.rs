//! The trail misses nothing, and shows tampering.

use std::time::Duration;

use berth_sdk::AuditFilter;
use nix::sys::signal::Signal;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::{sleep, timeout};

use super::{API, governed, run, sandbox};
use crate::harness::{Berth, PATIENCE, eventually};

fn sql(server: &Berth, statement: &str) {
    let sockets = format!("/run/berth/{}/postgres", server.installation());
    let mut psql = std::process::Command::new("psql");
    psql.args([
        "-X", "-h", &sockets, "-p", "5432", "-U", "berth", "postgres", "-c", statement,
    ]);
    let output = psql.output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[tokio::test]
async fn nothing_leaves_while_the_server_is_dead_and_no_row_is_lost() {
    let (mut server, mock) = governed("").await;
    let sandbox = sandbox(&server, &[]).await;
    let tries = format!(
        "for n in $(seq 5000); do curl -sf -m 20 https://{API}/$n || echo $n >>failed; sleep 0.05; done"
    );
    run(&sandbox, &format!("({tries}) &>/dev/null &")).await;
    let more_than = async |count| {
        eventually("requests", async || {
            (mock.requests().len() > count).then_some(())
        })
        .await
    };
    more_than(3).await;

    server.stop(Signal::SIGKILL).await;
    let at_death = mock.requests().len();
    sleep(Duration::from_secs(3)).await;
    // One request may have been on its way already.
    assert!(mock.requests().len() <= at_death + 1);
    server.start().await;
    more_than(at_death + 3).await;
    assert_ne!(run(&sandbox, "cat failed").await, "");
    sandbox.kill().await.unwrap();

    let filter = AuditFilter {
        kind: Some("egress.request".into()),
        outcome: Some("allowed".into()),
        ..AuditFilter::default()
    };
    eventually(
        "a row for every request that arrived, and only one",
        async || {
            let rows = server.client().audit(&filter, 10_000).await.unwrap();
            let recorded =
                |path: &str| rows.iter().filter(|row| row.detail["path"] == path).count();
            mock.requests()
                .iter()
                .all(|seen| recorded(&seen.path) == 1)
                .then_some(())
        },
    )
    .await;
    server.cli(&["audit", "verify"]).ok().await;
}

#[tokio::test]
async fn verify_fails_after_a_row_is_edited_removed_or_cut() {
    let server = Berth::private("scheduler.pool_target = 0").await;
    for number in 1..=5 {
        server
            .cli(&["policy", "allow", &format!("host{number}.test")])
            .ok()
            .await;
    }
    let last = server.cli(&["audit", "verify"]).json().await["last_seq"].take();
    sql(
        &server,
        "CREATE TABLE rows AS TABLE audit; CREATE TABLE heads AS TABLE audit_heads",
    );

    for (tampering, finding) in [
        (
            "UPDATE audit SET actor = 'key:default' WHERE seq = 2",
            "row 2 was changed",
        ),
        (
            "UPDATE audit SET detail = replace(detail, 'host5', 'host9')",
            &format!("row {last} was changed"),
        ),
        ("DELETE FROM audit WHERE seq = 1", "row 1 was removed"),
        ("DELETE FROM audit WHERE seq = 3", "row 3 was removed"),
        (
            &format!("DELETE FROM audit WHERE seq = {last}"),
            &format!("row {last} was cut"),
        ),
        (
            "TRUNCATE audit, audit_heads",
            &format!("rows 1 to {last} were cut"),
        ),
    ] {
        sql(&server, tampering);
        let output = server.cli(&["audit", "verify"]).output().await;
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(
            !output.status.success() && report.contains(finding),
            "{tampering}: {output:?}"
        );
        sql(
            &server,
            "TRUNCATE audit, audit_heads; INSERT INTO audit TABLE rows; INSERT INTO audit_heads TABLE heads",
        );
        server.cli(&["audit", "verify"]).ok().await;
    }
}

#[tokio::test]
async fn a_sandboxs_rows_can_be_followed_listed_and_exported() {
    let server = Berth::shared().await;
    let sandbox = sandbox(server, &[]).await;
    let audit =
        |words: &[&str]| server.cli(&[&["audit"], words, &["--sandbox", sandbox.id()]].concat());
    let mut tail = audit(&["tail", "--json"]).command.spawn().unwrap();
    let mut lines = BufReader::new(tail.stdout.take().unwrap()).lines();
    let mut expect_next = async |kind: &str| {
        let line = timeout(PATIENCE, lines.next_line())
            .await
            .unwrap()
            .unwrap()
            .unwrap();
        assert!(line.contains(kind), "{line}");
    };
    expect_next("sandbox.create").await;
    run(&sandbox, "echo 'é;=1+1'").await;
    expect_next("command.start").await;
    expect_next("command.exit").await;
    sandbox.kill().await.unwrap();
    expect_next("sandbox.kill").await;

    let rows = audit(&["ls"]).json().await;
    let exported = audit(&["export"]).ok().await;
    let exported: Vec<serde_json::Value> =
        exported.lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(rows.as_array().unwrap(), &exported);
    assert_eq!(audit(&["ls", "-n", "1"]).json().await[0], rows[3]);
    let csv = audit(&["export", "--format", "csv"]).ok().await;
    assert!(
        csv.lines().count() == 5 && csv.is_ascii() && !csv.contains(";="),
        "{csv}"
    );
}
