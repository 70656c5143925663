//! `berth mcp serve`, as the official client library meets it.

use rmcp::ServiceExt;
use rmcp::model::CallToolRequestParams;
use serde_json::{Value, json};

use super::sandbox_with;
use crate::harness::{Berth, eventually};

#[tokio::test]
async fn a_client_works_in_sandboxes_of_its_own_and_gets_short_answers() {
    let server = Berth::shared().await;
    let serve = server.cli(&["mcp", "serve", "--timeout", "30m"]);
    let mut child = serve
        .env("BERTH_TOKEN", server.program_key())
        .command
        .spawn()
        .unwrap();
    let pipes = (child.stdout.take().unwrap(), child.stdin.take().unwrap());
    let client = ().serve(pipes).await.unwrap();
    let tools = client.list_all_tools().await.unwrap();
    let exec = tools.iter().find(|tool| tool.name == "exec").unwrap();
    assert_eq!(exec.input_schema["required"], json!(["sandbox", "command"]));

    let call = async |name: &'static str, arguments: Value| {
        let arguments = arguments.as_object().unwrap().clone();
        let request = CallToolRequestParams::new(name).with_arguments(arguments);
        let result = client.call_tool(request).await.unwrap();
        let failure = json!(result.content).to_string();
        result.structured_content.ok_or(failure)
    };
    let id = call("create_sandbox", json!({})).await.unwrap()["id"].clone();
    let there = async |name: &'static str, mut arguments: Value| {
        arguments["sandbox"] = id.clone();
        call(name, arguments).await
    };

    let content = format!("a{}", "é".repeat(40_000));
    there(
        "write_file",
        json!({ "path": "dir/long", "content": content }),
    )
    .await
    .unwrap();
    let first = there("read_file", json!({ "path": "dir/long" }))
        .await
        .unwrap();
    let rest = json!({ "path": "dir/long", "offset": first["next_offset"] });
    let rest = there("read_file", rest).await.unwrap();
    let parts = [&first, &rest].map(|part| part["content"].as_str().unwrap());
    assert!(parts.concat() == content && rest["next_offset"].is_null());
    let files = there("list_files", json!({ "path": "dir" })).await.unwrap();
    assert_eq!(
        files["files"],
        json!([{ "name": "long", "kind": "file", "size": 80_001 }])
    );

    let ran = there(
        "exec",
        json!({ "command": "seq 500000; echo oops >&2; exit 3" }),
    )
    .await
    .unwrap();
    let stdout = ran["stdout"].as_str().unwrap();
    assert!(stdout.starts_with("1\n") && stdout.ends_with("500000\n") && stdout.len() < 33 << 10);
    assert_eq!(
        (&ran["stderr"], &ran["exit_code"]),
        (&json!("oops\n"), &json!(3))
    );
    let slow = there(
        "exec",
        json!({ "command": "sleep 600", "timeout_seconds": 1 }),
    )
    .await;
    assert_eq!(slow.unwrap()["timed_out"], true);
    let listen = json!({ "command": "python3 -m http.server 8123", "background": true });
    there("exec", listen).await.unwrap();
    let port = async || {
        there("list_ports", json!({})).await.unwrap()["ports"]
            .get(0)
            .cloned()
    };
    assert_eq!(eventually("the port to open", port).await["port"], 8123);

    for (name, arguments, cause) in [
        ("read_file", json!({ "path": "/bin/bash" }), "not UTF-8"),
        ("exec", json!({ "cmd": "true" }), "unknown field"),
        ("format_disk", json!({}), "there is no tool"),
    ] {
        let failure = there(name, arguments).await.unwrap_err();
        assert!(failure.contains(cause), "{failure}");
    }
    let foreign = sandbox_with(server, &[]).await;
    let refusal = call("kill_sandbox", json!({ "sandbox": foreign.id() })).await;
    assert!(refusal.unwrap_err().contains("was not made here"));
    assert_eq!(call("list_sandboxes", json!({})).await.unwrap()["total"], 1);
    there("kill_sandbox", json!({})).await.unwrap();
    assert_eq!(call("list_sandboxes", json!({})).await.unwrap()["total"], 0);
    foreign.kill().await.unwrap();
    client.cancel().await.unwrap();
    assert!(child.wait().await.unwrap().success());
}
