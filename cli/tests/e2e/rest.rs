//! Our REST API, as curl and the Rust SDK use it.

use std::time::Duration;

use berth_sdk::{Command, FileKind, Filter, NewSandbox, Sandbox};
use reqwest::{Method, RequestBuilder, Response};
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;

use crate::harness::{Berth, eventually};

pub async fn new_sandbox(berth: &Berth) -> Sandbox {
    berth.client().create(&NewSandbox::default()).await.unwrap()
}

/// Waits until exactly `count` commands run in the sandbox.
pub async fn await_processes(sandbox: &Sandbox, count: usize) {
    let probe = async || (sandbox.processes().await.unwrap().len() == count).then_some(());
    eventually("the number of commands to change", probe).await;
}

pub fn anonymous(berth: &Berth, method: Method, path: &str) -> RequestBuilder {
    let http = reqwest::Client::builder().no_proxy().tls_certs_only([]);
    http.build()
        .unwrap()
        .request(method, format!("{}/berth/v1{path}", berth.url()))
}

pub fn call(berth: &Berth, method: Method, path: &str) -> RequestBuilder {
    anonymous(berth, method, path).bearer_auth(berth.program_key())
}

pub async fn answer(request: RequestBuilder) -> Value {
    let response = request.send().await.unwrap();
    assert!(
        response.status().is_success(),
        "{:?}",
        response.text().await
    );
    response.json().await.unwrap()
}

async fn assert_refused(request: RequestBuilder, status: u16, code: &str, cause: &str) {
    let response = request.send().await.unwrap();
    let found = response.status().as_u16();
    let error: Value = response.json().await.unwrap();
    assert_eq!(
        (found, error["code"].as_str()),
        (status, Some(code)),
        "{error}"
    );
    assert!(
        error["message"].as_str().unwrap().contains(cause),
        "{cause}: {error}"
    );
}

async fn exec(berth: &Berth, sandbox: &Sandbox, body: Value) -> Value {
    let path = format!("/sandboxes/{}/exec", sandbox.id());
    answer(call(berth, Method::POST, &path).json(&body)).await
}

#[tokio::test]
async fn one_curl_call_runs_a_command() {
    let berth = Berth::shared().await;
    let sandbox = new_sandbox(berth).await;
    let curl = tokio::process::Command::new("curl")
        .args([
            "-sS",
            "--noproxy",
            "*",
            "--oauth2-bearer",
            berth.program_key(),
        ])
        .args(["-d", r#"{"command": "echo out; echo err >&2; exit 3"}"#])
        .arg(format!(
            "{}/berth/v1/sandboxes/{}/exec",
            berth.url(),
            sandbox.id()
        ))
        .output();
    let output: Value = serde_json::from_slice(&curl.await.unwrap().stdout).unwrap();
    let expected = json!({
        "exit_code": 3, "signal": null, "timed_out": false, "out_of_memory": false,
        "stdout": "out\n", "stderr": "err\n", "stdout_truncated": false, "stderr_truncated": false,
    });
    assert_eq!(output, expected);
    sandbox.kill().await.unwrap();
}

#[tokio::test]
async fn a_sandbox_is_made_once_found_by_name_and_says_why_it_ended() {
    let client = Berth::shared().await.client();
    let new = NewSandbox {
        name: Some("rest-once".into()),
        env: [("GREETING".into(), "a b".into())].into(),
        idempotency_key: Some("rest-once".into()),
        ..NewSandbox::default()
    };
    let (first, second) = tokio::join!(client.create(&new), client.create(&new));
    let sandbox = first.unwrap();
    assert_eq!(second.unwrap().id(), sandbox.id());
    let info = client.get("rest-once").await.unwrap().info().clone();
    assert_eq!(
        (info.id.as_str(), info.state.as_str()),
        (sandbox.id(), "running")
    );
    assert!(matches!(info.isolation.as_str(), "gvisor" | "firecracker"));
    assert!(matches!(
        info.started_from.as_deref(),
        Some("pool" | "restore")
    ));
    let output = sandbox.exec(Command::new("printenv").arg("GREETING")).await;
    assert_eq!(output.unwrap().stdout, "a b\n");

    let same_name = NewSandbox {
        idempotency_key: None,
        ..new
    };
    assert_eq!(
        client.create(&same_name).await.unwrap_err().code(),
        Some("conflict")
    );
    let extended = sandbox
        .set_timeout(Duration::from_secs(3600))
        .await
        .unwrap();
    assert!(extended.expires_at > info.expires_at);

    sandbox.kill().await.unwrap();
    let error = sandbox.exec(Command::new("true")).await.unwrap_err();
    assert_eq!(error.code(), Some("sandbox_ended"), "{error}");
    assert!(client.get("rest-once").await.unwrap_err().is_not_found());
}

#[tokio::test]
async fn a_listing_is_filtered_and_paged() {
    let berth = Berth::shared().await;
    let client = berth.client();
    let new = NewSandbox {
        metadata: [("a&b".into(), "c=d é".into())].into(),
        ..NewSandbox::default()
    };
    let older = client.create(&new).await.unwrap();
    let newer = client.create(&new).await.unwrap();
    let list = || {
        call(berth, Method::GET, "/sandboxes").query(&[("metadata.a&b", "c=d é"), ("limit", "1")])
    };
    let first = answer(list()).await;
    let second = answer(list().query(&[("cursor", &first["next_cursor"])])).await;
    assert_eq!(first["items"][0]["id"], newer.id());
    assert_eq!(second["items"][0]["id"], older.id());
    assert_eq!(second["next_cursor"], Value::Null);

    let filter = Filter {
        template: Some("base".into()),
        metadata: new.metadata,
    };
    let listed = client.list(&filter).await.unwrap();
    assert_eq!(
        listed.iter().map(Sandbox::id).collect::<Vec<_>>(),
        [newer.id(), older.id()]
    );
    for sandbox in listed {
        sandbox.kill().await.unwrap();
    }
    assert!(client.list(&filter).await.unwrap().is_empty());
}

#[tokio::test]
async fn exec_takes_input_keeps_bytes_and_bounds_output_and_time() {
    let berth = Berth::shared().await;
    let sandbox = new_sandbox(berth).await;
    let run = async |body| exec(berth, &sandbox, body).await;

    let large = "x".repeat(900_000);
    assert_eq!(
        run(json!({"argv": ["cat"], "stdin": large})).await["stdout"],
        large
    );
    assert_eq!(
        run(json!({"argv": ["true"], "stdin": large})).await["exit_code"],
        0
    );
    let binary = json!({"argv": ["cat"], "stdin": "/wD+", "encoding": "base64"});
    assert_eq!(run(binary).await["stdout"], "/wD+");
    let placed = json!({"command": "echo $A $PWD $USER", "env": {"A": "$(id)"}, "cwd": "/tmp", "user": "root"});
    assert_eq!(run(placed).await["stdout"], "$(id) /tmp root\n");

    let flood = sandbox
        .exec(Command::shell("yes | head -c 3000000; echo done >&2"))
        .await
        .unwrap();
    assert_eq!(
        (flood.stdout.len(), flood.stdout_truncated),
        (1 << 20, true)
    );
    assert_eq!(
        (flood.stderr.as_str(), flood.stderr_truncated),
        ("done\n", false)
    );

    let slow = Command::new("sleep")
        .arg("300")
        .timeout(Duration::from_millis(10));
    let status = sandbox.exec(slow).await.unwrap().status;
    assert_eq!(
        (status.timed_out, status.exit_code, status.signal),
        (true, 137, Some(9))
    );
    sandbox.kill().await.unwrap();
}

#[tokio::test]
async fn a_command_ends_with_its_caller_and_a_caller_with_its_sandbox() {
    let sandbox = new_sandbox(Berth::shared().await).await;
    let sleep = || sandbox.exec(Command::new("sleep").arg("300"));
    tokio::select! {
        output = sleep() => panic!("{output:?}"),
        () = await_processes(&sandbox, 1) => {}
    }
    await_processes(&sandbox, 0).await;

    let kill = async {
        await_processes(&sandbox, 1).await;
        sandbox.kill().await.unwrap();
    };
    let error = tokio::join!(sleep(), kill).0.unwrap_err();
    assert_eq!(error.code(), Some("sandbox_ended"), "{error}");
}

#[tokio::test]
async fn a_background_server_shows_in_processes_ports_logs_and_metrics() {
    let sandbox = new_sandbox(Berth::shared().await).await;
    let server = Command::new("python3").args(["-m", "http.server", "-b", "127.0.0.1", "8123"]);
    let process = sandbox.start(server).await.unwrap();
    let port = eventually("the port", async || sandbox.ports().await.unwrap().pop()).await;
    assert_eq!((port.port, port.address.as_str()), (8123, "127.0.0.1"));
    assert_eq!(
        sandbox.processes().await.unwrap(),
        std::slice::from_ref(&process)
    );

    let lines = sandbox.logs(None).await.unwrap();
    let later = lines.last().unwrap().time + chrono::TimeDelta::hours(1);
    assert_eq!(sandbox.logs(Some(later)).await.unwrap(), []);
    assert!(
        sandbox
            .metrics()
            .await
            .unwrap()
            .last()
            .unwrap()
            .memory_used_bytes
            > 0
    );

    sandbox.signal(process.pid, 15).await.unwrap();
    await_processes(&sandbox, 0).await;
    sandbox.kill().await.unwrap();
}

fn assert_guarded(response: &Response) {
    assert_eq!(response.headers()["content-security-policy"], "sandbox");
    assert_eq!(response.headers()["x-content-type-options"], "nosniff");
}

#[tokio::test]
async fn files_stream_both_ways_under_the_guard() {
    let berth = Berth::shared().await;
    let sandbox = new_sandbox(berth).await;
    let path = "a b/é&?#%2F.html";
    let size = 5 << 20;
    let info = sandbox
        .upload(path, tokio::io::repeat(7).take(size), Some(0o750))
        .await
        .unwrap();
    assert_eq!(
        (info.kind, info.size, info.mode),
        (FileKind::File, size, 0o750)
    );
    assert_eq!(
        (info.path, info.owner),
        (format!("/home/user/{path}"), "user".into())
    );
    assert_eq!(
        sandbox.list_directory("a b").await.unwrap(),
        [sandbox.stat(path).await.unwrap()]
    );

    let route = format!("/sandboxes/{}/files", sandbox.id());
    let download = call(berth, Method::GET, &route).query(&[("path", path)]);
    let response = download.send().await.unwrap();
    assert_guarded(&response);
    assert_eq!(
        response.headers()["content-type"],
        "application/octet-stream"
    );
    assert!(response.bytes().await.unwrap() == vec![7; 5 << 20]);

    let archive = sandbox.download_archive("a b").await.unwrap();
    sandbox
        .as_user("root")
        .upload_archive("/opt/copy", archive)
        .await
        .unwrap();
    let copy = sandbox.stat("/opt/copy/é&?#%2F.html").await.unwrap();
    assert_eq!((copy.size, copy.owner.as_str()), (size, "root"));

    sandbox.remove("a b").await.unwrap();
    assert_eq!(
        sandbox.read(path).await.unwrap_err().code(),
        Some("not_found")
    );
    assert_eq!(
        sandbox.download_archive("a b").await.err().unwrap().code(),
        Some("not_found")
    );
    let refused = sandbox
        .upload("/tmp", tokio::io::repeat(0).take(size), None)
        .await;
    assert_eq!(refused.unwrap_err().code(), Some("invalid_request"));
    sandbox.kill().await.unwrap();
}

#[tokio::test]
async fn a_download_whose_sandbox_dies_is_an_error_and_not_a_short_file() {
    let sandbox = new_sandbox(Berth::shared().await).await;
    sandbox
        .exec(Command::shell("truncate -s 1G large"))
        .await
        .unwrap();
    let mut download = sandbox.download("large").await.unwrap();
    download.read_u8().await.unwrap();
    sandbox.kill().await.unwrap();
    assert!(
        tokio::io::copy(&mut download, &mut tokio::io::sink())
            .await
            .is_err()
    );
}

#[tokio::test]
async fn every_route_that_is_not_documented_as_open_demands_a_token() {
    let berth = Berth::shared().await;
    let document = answer(anonymous(berth, Method::GET, "/openapi.json")).await;
    let paths = document["paths"].as_object().unwrap();
    assert!(paths.contains_key("/berth/v1/sandboxes/{sandbox}/exec"));
    for (path, operations) in paths {
        let path = path
            .strip_prefix("/berth/v1")
            .unwrap()
            .replace(['{', '}'], "");
        let operations = operations.as_object().unwrap().iter();
        for (method, _) in operations.filter(|(_, operation)| operation["security"].is_null()) {
            let request = || anonymous(berth, method.to_uppercase().parse().unwrap(), &path);
            assert_refused(request(), 401, "unauthenticated", "Bearer").await;
            assert_refused(request().bearer_auth("wrong"), 401, "unauthenticated", "").await;
        }
    }
    for reference in document.to_string().split("\"$ref\":\"#").skip(1) {
        let pointer = reference.split('"').next().unwrap();
        assert!(
            document.pointer(pointer).is_some(),
            "{pointer} is undefined"
        );
    }
}

#[tokio::test]
async fn bad_creates_and_a_full_host_name_their_cause_and_leave_nothing() {
    let berth = &Berth::private("[host]\nmax_sandboxes = 1\n[scheduler]\npool_target = 0").await;
    let create = || call(berth, Method::POST, "/sandboxes");
    for (body, cause) in [
        (r#"{"template": "#, "EOF"),
        ("[]", "JSON object"),
        (r#"{"timeout": 5}"#, "unknown field `timeout`"),
        (r#"{"timeout_seconds": -1}"#, "negative"),
        (r#"{"timeout_seconds": 9223372036854775807}"#, "limit"),
        (r#"{"cpus": "two"}"#, "cpus"),
        (r#"{"memory_mib": 1}"#, "memory"),
        (r#"{"isolation": "docker"}"#, "docker"),
        (r#"{"name": "a/b"}"#, "name"),
        (r#"{"env": {"A": "\u0000"}}"#, "NUL"),
    ] {
        assert_refused(create().body(body), 400, "invalid_request", cause).await;
    }
    assert_refused(
        create().json(&json!({"template": "nope"})),
        404,
        "not_found",
        "nope",
    )
    .await;
    let oversized = || vec![b' '; 3 << 20];
    let chunked = futures::stream::iter([Ok::<_, std::io::Error>(oversized())]);
    for body in [oversized().into(), reqwest::Body::wrap_stream(chunked)] {
        assert_refused(create().body(body), 413, "body_too_large", "2 MiB").await;
    }
    assert!(
        berth
            .client()
            .list(&Filter::default())
            .await
            .unwrap()
            .is_empty()
    );

    let small = answer(create().body("\u{feff}{\"cpus\": 1, \"memory_mib\": 256}\r\n")).await;
    assert_eq!([&small["cpus"], &small["memory_mib"]], [1, 256]);
    assert_eq!(small["started_from"], "boot");
    assert_refused(create(), 503, "no_capacity", "host").await;
    assert_eq!(
        berth.client().list(&Filter::default()).await.unwrap().len(),
        1
    );
}

#[tokio::test]
async fn other_bad_calls_name_their_cause() {
    let berth = Berth::shared().await;
    let sandbox = new_sandbox(berth).await;
    let within = |method, route| {
        call(
            berth,
            method,
            &format!("/sandboxes/{}/{route}", sandbox.id()),
        )
    };
    for (body, cause) in [
        (json!({}), "`command` or `argv`"),
        (json!({"argv": []}), "program"),
        (json!({"argv": ["a\0"]}), "NUL"),
        (
            json!({"command": "true", "timeout_seconds": -1}),
            "negative",
        ),
        (json!({"command": "true", "user": "stranger"}), "stranger"),
        (json!({"command": "true", "cwd": "/missing"}), "/missing"),
        (
            json!({"command": "true", "stdin": "!", "encoding": "base64"}),
            "base64",
        ),
    ] {
        assert_refused(
            within(Method::POST, "exec").json(&body),
            400,
            "invalid_request",
            cause,
        )
        .await;
    }
    let get = |path| call(berth, Method::GET, path);
    for (request, cause) in [
        (within(Method::GET, "files"), "missing field `path`"),
        (within(Method::GET, "files?path=a&paht=b"), "paht"),
        (within(Method::PUT, "files?path=a&mode=9"), "octal"),
        (within(Method::DELETE, "files?path="), "empty"),
        (within(Method::GET, "logs?since=yesterday"), "since"),
        (within(Method::POST, "processes/x/signal"), "pid"),
        (
            within(Method::POST, "processes/1/signal").body(r#"{"signal": 99}"#),
            "99",
        ),
        (get("/sandboxes?limit=0"), "0"),
        (get("/sandboxes?cursor=x"), ""),
        (get("/sandboxes?colour=red"), "colour"),
    ] {
        assert_refused(request, 400, "invalid_request", cause).await;
    }
    assert_refused(get("/sandboxes/missing"), 404, "not_found", "missing").await;
    assert_refused(get("/sandboxes/%00"), 404, "not_found", "").await;
    for path in ["/nothing", "/", ""] {
        assert_refused(get(path), 404, "not_found", "openapi.json").await;
    }
    assert_refused(
        within(Method::GET, "exec"),
        405,
        "method_not_allowed",
        "GET",
    )
    .await;
    let set_pool = call(berth, Method::PUT, "/pools/base").json(&json!({"target": 9}));
    assert_refused(set_pool, 403, "permission_denied", "administrator").await;
    sandbox.kill().await.unwrap();
}
