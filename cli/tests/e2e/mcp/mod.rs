//! MCP in both directions, with real sandboxes.

mod real;
mod remote;
mod serve;
mod stdio;

use berth_sdk::{AuditFilter, AuditRow, Command, NewSandbox, Sandbox};
use serde_json::{Value, json};

use crate::harness::{Berth, Cli};

/// The end of a `berth mcp add` for a server that remembers every call.
pub const NOTES: [&str; 4] = ["--", "python3", "-c", include_str!("notes.py")];

fn add_notes(server: &Berth, words: &[&str]) -> Cli {
    server.cli(&[&["mcp", "add"], words, &NOTES].concat())
}

pub fn given(servers: &[&str]) -> NewSandbox {
    NewSandbox {
        mcp: servers.iter().map(|&name| name.to_owned()).collect(),
        timeout_seconds: Some(1800),
        ..NewSandbox::default()
    }
}

async fn sandbox_with(server: &Berth, servers: &[&str]) -> Sandbox {
    server.client().create(&given(servers)).await.unwrap()
}

/// What a program in the sandbox is answered.
async fn post(sandbox: &Sandbox, server: &str, body: &str, flags: &[&str]) -> String {
    let url = format!("http://mcp.berth.internal/{server}");
    let curl = Command::new("curl").args(["-sS", &url, "-d", body]);
    let output = sandbox.exec(curl.args(flags.iter().copied())).await;
    output.unwrap().stdout
}

async fn request(sandbox: &Sandbox, server: &str, method: &str, params: Value) -> Value {
    let message = json!({ "jsonrpc": "2.0", "id": 7, "method": method, "params": params });
    let response = post(sandbox, server, &message.to_string(), &[]).await;
    let response: Value = serde_json::from_str(&response).expect(&response);
    assert_eq!(response["id"], 7, "{response}");
    response
}

/// The text of a tool's result, or of its failure.
pub async fn call(
    sandbox: &Sandbox,
    server: &str,
    tool: &str,
    arguments: Value,
) -> Result<String, String> {
    let params = json!({ "name": tool, "arguments": arguments });
    let response = request(sandbox, server, "tools/call", params).await;
    let text = response["result"]["content"][0]["text"].as_str();
    let text = text.unwrap_or_else(|| panic!("{response}")).to_owned();
    match response["result"]["isError"] == true {
        true => Err(text),
        false => Ok(text),
    }
}

/// The calls that have reached this sandbox's run of `notes.py`.
pub async fn seen(sandbox: &Sandbox, server: &str) -> Value {
    serde_json::from_str(&call(sandbox, server, "seen", json!({})).await.unwrap()).unwrap()
}

async fn tool_names(sandbox: &Sandbox, server: &str) -> Vec<String> {
    let response = request(sandbox, server, "tools/list", json!({})).await;
    let tools = response["result"]["tools"].as_array();
    let tools = tools.unwrap_or_else(|| panic!("{response}")).iter();
    tools
        .map(|tool| tool["name"].as_str().unwrap().to_owned())
        .collect()
}

async fn trail(server: &Berth, sandbox: &Sandbox, kind: &str) -> Vec<AuditRow> {
    let filter = AuditFilter {
        sandbox: Some(sandbox.id().to_owned()),
        kind: Some(kind.to_owned()),
        ..AuditFilter::default()
    };
    server.client().audit(&filter, 100).await.unwrap()
}

async fn apply(server: &Berth, policy: &str) {
    server
        .cli(&["policy", "apply", "-"])
        .input(policy)
        .ok()
        .await;
}

#[track_caller]
fn assert_refused(outcome: Result<String, String>, words: &str) {
    assert!(
        outcome.as_ref().is_err_and(|text| text.contains(words)),
        "{outcome:?}"
    );
}
