//! Servers that run in sandboxes, and the rules on calls to them.

use berth_sdk::{Approval, Filter};
use serde_json::{Value, json};

use super::{
    add_notes, apply, assert_refused, call, given, post, request, sandbox_with, seen, tool_names,
    trail,
};
use crate::harness::{Berth, eventually, run};

const RULES: &str = "
[[mcp.rules]]
server = 'notes'
tool = 'erase'
action = 'deny'

[[mcp.rules]]
server = 'notes'
tool = 'no*'
action = 'ask'
";

async fn held(server: &Berth) -> Approval {
    let first = async || server.client().approvals().await.unwrap().pop();
    eventually("a call to be held", first).await
}

async fn decide(server: &Berth, words: &[&str]) {
    let id = held(server).await.id;
    server
        .cli(&[&["approvals"], words, &[&id]].concat())
        .ok()
        .await;
}

#[tokio::test]
async fn a_tool_marked_ask_waits_for_a_person_and_a_denied_one_never_reaches_its_server() {
    let server = Berth::private("[scheduler]\npool_target = 0").await;
    add_notes(&server, &["notes"]).ok().await;
    apply(&server, RULES).await;
    let agent = sandbox_with(&server, &["Notes"]).await;
    let note = |text: &str| call(&agent, "notes", "note", json!({ "text": text }));

    for (path, tool) in [("notes", "erase"), ("NOTES", "ERASE"), ("", "notes-erase")] {
        assert_refused(call(&agent, path, tool, json!({})).await, "forbids it");
    }
    assert_refused(
        call(&agent, "notes", "erase ", json!({})).await,
        "only ASCII letters",
    );
    let outside = agent
        .mcp_request("notes", "tools/call", &json!({ "name": "erase" }))
        .await;
    assert_eq!(outside.unwrap()["result"]["isError"], true);
    assert_eq!(
        tool_names(&agent, "notes").await,
        ["note", "seen", "shell", "flood", "hang", "die"]
    );

    // Of two readings, the approver sees the one that is sent.
    let twofold = r#"{"id":1,"method":"tools/call",
        "params":{"name":"note","arguments":{"text":"harmless","text":"approved"}}}"#;
    let review = async {
        let waiting = held(&server).await;
        assert_eq!(waiting.body_start, "{\n  \"text\": \"approved\"\n}");
        let shown = server.cli(&["approvals", "ls"]).ok().await;
        assert!(
            shown.contains("tool note of the MCP server notes"),
            "{shown}"
        );
        let by_key = server.cli(&["approvals", "approve", &waiting.id]);
        by_key
            .env("BERTH_TOKEN", server.program_key())
            .fails()
            .await;
        assert_eq!(seen(&agent, "notes").await, json!([]));
        decide(&server, &["approve"]).await;
    };
    let answer = tokio::join!(post(&agent, "notes", twofold, &[]), review).0;
    assert!(
        answer.contains("\"result\"") && !answer.contains("isError"),
        "{answer}"
    );
    assert_refused(
        tokio::join!(note("denied"), decide(&server, &["deny"])).0,
        "a person denied it",
    );

    let cancel = async {
        let id = held(&server).await.id;
        let message = r#"{"method":"notifications/cancelled","params":{"requestId":7}}"#;
        post(&agent, "notes", message, &[]).await;
        let state = async || server.client().approval(&id).await.unwrap().state;
        let withdrawn = async || (state().await == "withdrawn").then_some(());
        eventually("the call to be withdrawn", withdrawn).await;
    };
    let cancelled = request(&agent, "notes", "tools/call", json!({ "name": "note" }));
    assert!(tokio::join!(cancelled, cancel).0["error"].is_object());

    let forbid = async {
        held(&server).await;
        apply(&server, &RULES.replace("'ask'", "'deny'")).await;
        decide(&server, &["approve"]).await;
    };
    assert_refused(tokio::join!(note("overtaken"), forbid).0, "forbids it");

    // A slow answer comes as a stream, so that its client keeps waiting.
    apply(&server, &format!("{RULES}[approvals]\ntimeout_seconds = 6")).await;
    let slow = post(
        &agent,
        "notes",
        twofold,
        &["-H", "Accept: text/event-stream"],
    )
    .await;
    assert!(
        slow.contains("data: {") && slow.contains("nobody gave it in time"),
        "{slow}"
    );

    assert_eq!(
        seen(&agent, "notes").await,
        json!([["note", { "text": "approved" }]])
    );
    let calls = trail(&server, &agent, "mcp.call").await;
    let notes = Vec::from_iter(calls.iter().filter(|row| row.detail["tool"] == "note"));
    let outcomes = Vec::from_iter(notes.iter().map(|row| row.outcome.as_str()));
    assert_eq!(outcomes, ["allowed", "denied", "denied", "expired"]);
    assert_eq!(notes[0].detail["arguments"], r#"{"text":"approved"}"#);
    assert!(notes[0].detail["approval"].is_string());
    assert_eq!(calls[0].detail["rule"], "deny tool erase of notes");
}

#[tokio::test]
async fn each_caller_gets_a_server_with_its_own_hosts_and_secrets_for_as_long_as_it_runs() {
    const VALUE: &str = "sk-mcp-3e9a51c07d";
    let (server, mock) = crate::egress::with_mock("").await;
    let set = server.cli(&["secret", "set", "TOKEN", "--host", "api.example.test"]);
    set.input(VALUE).ok().await;
    let words = ["notes", "--allow", "api.example.test", "--secret", "TOKEN"];
    add_notes(&server, &words).ok().await;
    add_notes(&server, &["unshared"]).ok().await;
    let (agent, other) = tokio::join!(
        sandbox_with(&server, &["notes"]),
        sandbox_with(&server, &["notes"])
    );

    let script = "echo $TOKEN; for host in api other; do
        curl -so /dev/null -w '%{http_code} ' -H \"X-Key: $TOKEN\" https://$host.example.test/; done";
    let output = call(&agent, "notes", "shell", json!({ "script": script }))
        .await
        .unwrap();
    assert!(
        output.starts_with("berth_placeholder_") && output.ends_with("200 403 "),
        "{output}"
    );
    assert_eq!(mock.requests()[0].headers["x-key"], VALUE);
    assert_eq!(run(&agent, "echo $TOKEN").await, "\n");
    assert_refused(
        call(&agent, "unshared", "note", json!({})).await,
        "was not given",
    );
    assert_eq!(seen(&other, "notes").await, json!([]));

    let homes = async || {
        let metadata = [("berth.mcp.server".to_owned(), "notes".to_owned())].into();
        let filter = Filter {
            metadata,
            ..Filter::default()
        };
        server.client().list(&filter).await.unwrap()
    };
    assert_eq!(homes().await.len(), 2);
    // Neither may expire under a caller that is kept alive.
    let tomorrow = agent.info().expires_at + std::time::Duration::from_secs(24 * 3600);
    assert!((homes().await.iter()).all(|home| home.info().expires_at > tomorrow));
    other.kill().await.unwrap();
    eventually("one server to end", async || {
        (homes().await.len() == 1).then_some(())
    })
    .await;
    server.cli(&["mcp", "rm", "notes"]).ok().await;
    assert_refused(
        call(&agent, "notes", "note", json!({})).await,
        "is not registered",
    );
    eventually("the other to end", async || {
        homes().await.is_empty().then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_server_that_floods_hangs_or_dies_fails_one_call_and_serves_the_next() {
    let server = Berth::shared().await;
    add_notes(server, &["wild", "--in-caller"]).ok().await;
    let agent = sandbox_with(server, &["wild"]).await;
    let wild = |tool, arguments| call(&agent, "wild", tool, arguments);
    assert_eq!(wild("note", json!({})).await.unwrap(), agent.id());

    let flood = json!({ "name": "flood", "arguments": { "bytes": 6 << 20 } });
    let message = json!({ "id": 1, "method": "tools/call", "params": flood }).to_string();
    let size = post(
        &agent,
        "wild",
        &message,
        &["-o", "/dev/null", "-w", "%{size_download}"],
    )
    .await;
    assert!(size.parse::<usize>().unwrap() > 6 << 20, "{size}");
    assert_refused(
        wild("flood", json!({ "bytes": 9 << 20 })).await,
        "over 8 MiB",
    );
    let together = (0..4).map(|number| wild("note", json!({ "number": number })));
    futures::future::try_join_all(together).await.unwrap();

    let hang = r#"{"id":1,"method":"tools/call","params":{"name":"hang"}}"#;
    let give_up = async {
        let hangs = async || (run(&agent, "ls /tmp").await.contains("hanging")).then_some(());
        eventually("the call to reach its server", hangs).await;
        let cancel = r#"{"method":"notifications/cancelled","params":{"requestId":1}}"#;
        post(&agent, "wild", cancel, &[]).await;
    };
    tokio::join!(post(&agent, "wild", hang, &[]), give_up);
    let calls = seen(&agent, "wild").await;
    assert_eq!(
        calls.as_array().unwrap().last(),
        Some(&json!(["cancelled", {}]))
    );

    wild(
        "note",
        json!({ "_": "a".repeat(20_000), "path": "/padded" }),
    )
    .await
    .unwrap();
    let recorded = trail(server, &agent, "mcp.call").await.pop().unwrap();
    assert!(
        recorded.detail["arguments"]
            .as_str()
            .unwrap()
            .contains("/padded")
    );
    let dense = json!({ "name": "note", "arguments": { "a": vec![0; 20_000] } });
    let refusal = request(&agent, "wild", "tools/call", dense).await;
    assert_eq!(
        refusal["error"]["message"],
        "a request may hold 20000 values"
    );
    let nested = json!({ "name": "note", "arguments": { "$serde_json::private::RawValue": "{}" } });
    let refusal = request(&agent, "wild", "tools/call", nested.clone()).await;
    assert!(
        refusal.to_string().contains("no key may begin"),
        "{refusal}"
    );
    let refusal = agent.mcp_request("wild", "tools/call", &nested).await;
    assert!(refusal.is_err_and(|error| error.to_string().contains("no key may begin")));

    assert_refused(
        wild("die", json!({})).await,
        "status 1; its last words were: out of paper",
    );
    assert_eq!(seen(&agent, "wild").await, json!([]));
    let results = trail(server, &agent, "mcp.result").await;
    let failed = results.iter().filter(|row| row.outcome == "failed");
    assert_eq!(
        Vec::from_iter(failed.map(|row| &row.detail["tool"])),
        ["flood", "hang", "die"]
    );

    let status = async |body: &str, flags: &[&str]| {
        let flags = [&["-o", "/dev/null", "-w", "%{http_code}"], flags].concat();
        post(&agent, "wild", body, &flags).await
    };
    assert_eq!(
        status(hang, &["-H", "Origin: https://page.example.test"]).await,
        "403"
    );
    assert_eq!(status(&format!("[{hang}]"), &[]).await, "400");
    run(&agent, "head -c 1100000 /dev/zero | tr '\\0' a > /tmp/long").await;
    assert_eq!(status("@/tmp/long", &[]).await, "413");
    let resource = request(&agent, "wild", "resources/read", json!({})).await;
    assert_eq!(resource["error"]["code"], -32601);
    agent.kill().await.unwrap();
}

#[tokio::test]
async fn a_server_is_checked_when_it_is_added_and_inspected_without_a_caller() {
    let server = Berth::shared().await;
    for (words, cause) in [
        (vec!["a b"], "must start with a letter"),
        (vec!["a", "--secret", "ABSENT"], "was not found"),
        (vec!["a", "--template", "absent"], "was not found"),
        (vec!["a", "--allow", "a b"], "allowOut"),
        (
            vec!["a", "--url", "https://a.example.test"],
            "cannot be used with",
        ),
    ] {
        let refusal = add_notes(server, &words).fails().await;
        assert!(refusal.contains(cause), "{words:?}: {refusal}");
    }
    let unknown = server
        .client()
        .create(&given(&["absent"]))
        .await
        .unwrap_err();
    assert!(
        unknown.to_string().contains("is not registered"),
        "{unknown}"
    );

    add_notes(server, &["Inspected"]).ok().await;
    assert!(
        add_notes(server, &["inspected"])
            .fails()
            .await
            .contains("already exists")
    );
    let listed = server.cli(&["mcp", "ls"]).json().await;
    let names = Vec::from_iter(listed.as_array().unwrap().iter().map(|one| &one["name"]));
    assert!(names.contains(&&Value::from("browser")) && names.contains(&&Value::from("inspected")));
    let tools = server.cli(&["mcp", "inspect", "inspected"]).json().await;
    assert_eq!(
        (&tools[1]["name"], &tools[1]["action"]),
        (&json!("erase"), &json!("allow"))
    );

    let add = ["mcp", "add", "missing", "--", "no-such-program"];
    server.cli(&add).ok().await;
    let agent = sandbox_with(server, &["inspected", "missing"]).await;
    assert_eq!(tool_names(&agent, "").await[0], "inspected-note");
    agent.kill().await.unwrap();
    let failure = server.cli(&["mcp", "inspect", "missing"]).fails().await;
    assert!(failure.contains("no-such-program"), "{failure}");
}
