//! Agents that have to be installed: one from a user's file, and Claude Code against a mock model.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use super::{Project, REPOSITORY};
use crate::harness::{Berth, Mock};
use crate::mcp::NOTES;

const MODEL_HOST: &str = "api.anthropic.com";
const KEY: &str = "sk-ant-test-7c41e09b5d2f48a6";

#[tokio::test]
async fn an_agent_of_the_users_own_is_installed_once_and_gets_a_placeholder() {
    let server = Berth::shared().await;
    let set = server.cli(&[
        "secret",
        "set",
        "OWN_AGENT_KEY",
        "--host",
        "api.example.test",
    ]);
    set.input(KEY).ok().await;
    let project = Project::new(
        server,
        r#"cat > own.toml <<'TOML'
install = 'echo "$RANDOM$RANDOM ${OWN_AGENT_KEY:-none}" > ~/installed'
setup = 'ls > ~/seen'
command = ["bash", "-c", 'cat ~/installed ~/seen; echo "$GREETING $0 $OWN_AGENT_KEY"']
env = { GREETING = "hello" }
credentials = { OWN_AGENT_KEY = ["api.example.test"] }
TOML"#,
    );
    let run = |name| {
        project
            .berth(&["run", "own.toml", "--name", name, "--", "you"])
            .slow()
            .ok()
    };
    let first = run("own-first").await;
    assert!(
        first.contains(" none\nown.toml\nhello you berth_placeholder_"),
        "{first}"
    );
    assert_eq!(run("own-second").await, first);
    project.berth(&["rm", "own-first", "own-second"]).ok().await;
}

/// The key and the body of each request for a message.
type Asked = Arc<Mutex<Vec<(String, String)>>>;

#[tokio::test]
#[ignore = "downloads Claude Code; run `make test-agents`"]
async fn claude_code_makes_a_tool_call_with_only_a_placeholder_for_its_key() {
    let authority = Mock::start(&[MODEL_HOST]).await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (root, address) = (authority.root.path(), listener.local_addr().unwrap());
    let asked = Asked::default();
    tokio::spawn(serve(listener, authority.acceptor.clone(), asked.clone()));
    let server = Berth::private(&format!(
        "[scheduler]\npool_target = 0\n[egress]\nextra_roots = [{root:?}]\n\
         [egress.hosts]\n'{MODEL_HOST}:443' = '{address}'"
    ))
    .await;
    let policy = format!(
        "[egress]\ndefault = ['@registries']\nceiling = ['@registries', '{MODEL_HOST}']\n\
         [[egress.rules]]\nhost = '{MODEL_HOST}:80'\naction = 'deny'"
    );
    server
        .cli(&["policy", "apply", "-"])
        .input(policy)
        .ok()
        .await;
    let set = server.cli(&["secret", "set", "ANTHROPIC_API_KEY", "--host", MODEL_HOST]);
    set.input(KEY).ok().await;
    server
        .cli(&[&["mcp", "add", "notes"], &NOTES[..]].concat())
        .ok()
        .await;

    let project = Project::new(
        &server,
        &format!("{REPOSITORY}; git commit -q --allow-empty -m a"),
    );
    let run = [
        "run",
        "claude",
        "--name",
        "real",
        "--mcp",
        "notes",
        "--",
        "--print",
        "Write your key to a file",
    ];
    assert!(
        project
            .berth(&run)
            .slow()
            .ok()
            .await
            .contains("It is written.")
    );
    project.berth(&["apply", "real", "--yes"]).ok().await;
    assert!(project.sh("cat key.txt").starts_with("berth_placeholder_"));
    let asked = asked.lock().unwrap().clone();
    assert!(
        asked
            .iter()
            .all(|(key, body)| key == KEY && !body.contains(KEY))
    );
    assert!(asked.iter().any(|(_, body)| tool_results(body) == 2));
    let calls = server
        .cli(&["audit", "ls", "--kind", "mcp.call"])
        .json()
        .await;
    assert_eq!(calls[0]["detail"]["arguments"], r#"{"text":"done"}"#);
}

fn tool_results(body: &str) -> usize {
    body.matches(r#""type":"tool_result""#).count()
}

async fn serve(listener: TcpListener, acceptor: TlsAcceptor, asked: Asked) {
    while let Ok((stream, _)) = listener.accept().await {
        let (acceptor, asked) = (acceptor.clone(), asked.clone());
        tokio::spawn(async move {
            let stream = TokioIo::new(acceptor.accept(stream).await.ok()?);
            let service = hyper::service::service_fn(move |request| answer(request, asked.clone()));
            Builder::new(TokioExecutor::new())
                .serve_connection(stream, service)
                .await
                .ok()
        });
    }
}

/// A model that asks for one shell command and one MCP tool, and then says that it is done.
async fn answer(request: Request<Incoming>, asked: Asked) -> hyper::Result<Response<Full<Bytes>>> {
    let (head, body) = request.into_parts();
    let body = String::from_utf8_lossy(&body.collect().await?.to_bytes()).into_owned();
    if head.uri.path() != "/v1/messages" {
        return Ok(Response::builder().status(404).body("{}".into()).unwrap());
    }
    let steps = [
        (
            "Bash",
            json!({ "command": "printenv ANTHROPIC_API_KEY > key.txt" }),
        ),
        ("mcp__notes__note", json!({ "text": "done" })),
    ];
    let step = tool_results(&body);
    let (block, delta, stop_reason) = match steps.get(step) {
        Some((name, input)) => (
            json!({ "type": "tool_use", "id": format!("toolu_{step}"), "name": name, "input": {} }),
            json!({ "type": "input_json_delta", "partial_json": input.to_string() }),
            "tool_use",
        ),
        None => (
            json!({ "type": "text", "text": "" }),
            json!({ "type": "text_delta", "text": "It is written." }),
            "end_turn",
        ),
    };
    let key = head
        .headers
        .get("x-api-key")
        .map(|key| key.to_str().unwrap());
    asked
        .lock()
        .unwrap()
        .push((key.unwrap_or_default().to_owned(), body));
    let usage = json!({ "input_tokens": 1, "output_tokens": 1 });
    let message = json!({
        "id": format!("msg_{step}"), "type": "message", "role": "assistant", "model": "mock",
        "content": [], "usage": usage,
    });
    let events = [
        json!({ "type": "message_start", "message": message }),
        json!({ "type": "content_block_start", "index": 0, "content_block": block }),
        json!({ "type": "content_block_delta", "index": 0, "delta": delta }),
        json!({ "type": "content_block_stop", "index": 0 }),
        json!({ "type": "message_delta", "delta": { "stop_reason": stop_reason }, "usage": usage }),
        json!({ "type": "message_stop" }),
    ];
    let line = |event: Value| {
        format!(
            "event: {}\ndata: {event}\n\n",
            event["type"].as_str().unwrap()
        )
    };
    let response = Response::builder().header("content-type", "text/event-stream");
    Ok(response.body(events.map(line).concat().into()).unwrap())
}
