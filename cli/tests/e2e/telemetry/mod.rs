//! Traces at an OTLP receiver, metrics in a real Prometheus, and JSON logs.

pub mod prometheus;
pub mod receiver;

use berth_sdk::Keep;
use reqwest::{Response, StatusCode};
use serde_json::{Value, json};

use self::prometheus::Prometheus;
use self::receiver::Receiver;
use crate::harness::{Berth, eventually, run};

const SECRET: &str = "sk-live-90d1c4e7b2aa";
const CALLERS_SPAN: &str = "00f067aa0ba902b7";
const CREATE_TRACE: &str = "11111111111111111111111111111111";
const EXEC_TRACE: &str = "22222222222222222222222222222222";
const UNSAMPLED_TRACE: &str = "33333333333333333333333333333333";

fn http() -> reqwest::Client {
    let http = reqwest::Client::builder().no_proxy().tls_certs_only([]);
    http.build().unwrap()
}

async fn post(server: &Berth, path: &str, traceparent: &str, body: Value) -> Response {
    let request = http().post(format!("{}/berth/v1/{path}", server.url()));
    let request = request.bearer_auth(server.program_key()).json(&body);
    let request = request.header("traceparent", traceparent);
    let request = request.header("tracestate", format!("vendor={SECRET}"));
    request.send().await.unwrap().error_for_status().unwrap()
}

fn sampled(trace: &str) -> String {
    format!("00-{trace}-{CALLERS_SPAN}-01")
}

fn log_line(server: &Berth, field: &str, value: &str) -> Option<Value> {
    let log = server.log();
    let mut lines = log.lines().flat_map(serde_json::from_str::<Value>);
    lines.find(|line| line[field] == value)
}

fn metrics_address(server: &Berth) -> String {
    let line = log_line(server, "message", "serving metrics").unwrap();
    line["address"].as_str().unwrap().to_owned()
}

#[tokio::test]
async fn requests_are_traced_counted_and_logged_without_their_secrets() {
    let receiver = Receiver::start().await;
    let server = Berth::private(&format!(
        "[scheduler]\npool_target = 1\n\
         [telemetry]\nlog_format = 'json'\nlog_requests = true\n\
         metrics_listen = '127.0.0.1:0'\notlp_endpoint = '{}'\n",
        receiver.url
    ))
    .await;
    let prometheus = Prometheus::scraping(&metrics_address(&server));
    prometheus.sees("berth_host_pooled_sandboxes == 1").await;

    let new = json!({ "name": "traced", "env": { "TOKEN": SECRET }, "timeout_seconds": 3600 });
    post(&server, "sandboxes", &sampled(CREATE_TRACE), new).await;
    let (exec, echo) = ("sandboxes/traced/exec", format!("echo {SECRET}"));
    let command = json!({ "command": echo });
    let unsampled = format!("00-{UNSAMPLED_TRACE}-{CALLERS_SPAN}-00");
    post(&server, exec, &unsampled, command.clone()).await;
    post(&server, exec, "not a traceparent", command.clone()).await;
    let answer = post(&server, exec, &sampled(EXEC_TRACE), command).await;

    let request_id = answer.headers()["x-request-id"].to_str().unwrap();
    let logged = async || log_line(&server, "request_id", request_id);
    let line = eventually("the request's log line", logged).await;
    assert_eq!(line["route"], "/berth/v1/sandboxes/{sandbox}/exec");
    assert_eq!(line["status"], 200);
    assert_eq!(line["trace_id"], EXEC_TRACE);

    let start = "berth.host.v1.Host/Start";
    assert_eq!(
        receiver.lineage(CREATE_TRACE, CALLERS_SPAN, start).await,
        ["POST /berth/v1/sandboxes", "start sandbox", start]
    );
    assert_eq!(
        receiver
            .lineage(EXEC_TRACE, CALLERS_SPAN, "call guest")
            .await,
        [
            "POST /berth/v1/sandboxes/{sandbox}/exec",
            "berth.host.v1.Host/Guest",
            "call guest"
        ]
    );
    assert_eq!(receiver.trace(UNSAMPLED_TRACE), []);

    let sandbox = server.client().get("traced").await.unwrap();
    sandbox.write(SECRET, SECRET).await.unwrap();
    run(&sandbox, &format!("curl -s http://{SECRET}.example.test/")).await;
    let stray = http().get(format!("{}/{SECRET}?signature={SECRET}", server.url()));
    assert_eq!(stray.send().await.unwrap().status(), StatusCode::NOT_FOUND);
    sandbox.pause(Keep::Everything).await.unwrap();

    for expression in [
        r#"berth_build_info{role="up"}"#,
        r#"berth_requests_total{route="/berth/v1/sandboxes/{sandbox}/exec",status="200"} == 4"#,
        r#"berth_request_duration_seconds_count{route="/berth/v1/sandboxes"} == 1"#,
        r#"berth_sandbox_start_duration_seconds_count{operation="create",path="pool"} == 1"#,
        r#"berth_sandboxes{state="paused"} == 1"#,
        r#"berth_hosts{state="ready"} == 1"#,
        r#"berth_guest_calls_total{kind="command.start",outcome="allowed"} == 4"#,
        r#"berth_gateway_decisions_total{outcome="denied"} > 0"#,
        r#"berth_snapshot_duration_seconds_count{outcome="ok"} == 1"#,
        "berth_snapshot_stored_bytes_total > 0",
        "berth_host_memory_bytes > berth_host_memory_claimed_bytes",
        "time() - berth_host_last_report_timestamp_seconds < 60",
        "berth_audit_journal_lag_seconds + berth_audit_chain_lag_seconds == 0",
    ] {
        prometheus.sees(expression).await;
    }
    let public = http().get(format!("{}/metrics", server.url())).send().await;
    assert_eq!(public.unwrap().status(), StatusCode::NOT_FOUND);

    let last = "berth.host.v1.Host/Snapshot";
    let arrived = async || receiver.everything().contains(last).then_some(());
    eventually("the last request's spans", arrived).await;
    let page = http().get(format!("http://{}/metrics", metrics_address(&server)));
    let page = page.send().await.unwrap().text().await.unwrap();
    assert!(!page.contains(sandbox.id()), "{page}");
    for text in [page, receiver.everything(), server.log()] {
        for secret in [SECRET, server.program_key(), server.admin_token()] {
            assert!(!text.contains(secret), "{text}");
        }
    }
}

#[tokio::test]
async fn a_request_has_an_id_of_the_servers_own_even_with_telemetry_off() {
    let server = Berth::shared().await;
    let mut ids = Vec::new();
    for path in ["/healthz", "/berth/v1/sandboxes"] {
        let request = http().get(format!("{}{path}", server.url()));
        let answer = request.header("x-request-id", "mine").send().await.unwrap();
        ids.push(answer.headers()["x-request-id"].clone());
    }
    assert!(ids[0] != ids[1] && ids[0] != "mine", "{ids:?}");
}
