//! Teams, keys, people, signing in, and the organisation's policy.

mod browser;
mod oidc;
mod sessions;
mod walk;

use berth_sdk::{Client, Command, Input, Login, NewSandbox};
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use crate::egress::with_mock;
use crate::harness::{Berth, PATIENCE, eventually, run};

fn operator(server: &Berth) -> Client {
    Client::new(server.url(), server.admin_token()).unwrap()
}

/// Gives a person a role in a team, and gives their token.
pub async fn person(server: &Berth, team: &str, name: &str, role: &str) -> String {
    let there = operator(server).with_team(team);
    there.set_role(name, role).await.unwrap();
    let link = there.sign_in_link(Some(name)).await.unwrap();
    Login::by_link(&link.url).await.unwrap().token
}

/// The console's terminal, as the WebSocket's raw bytes.
async fn terminal(server: &Berth, token: &str, sandbox: &str) -> reqwest::Upgraded {
    let url = format!("{}/berth/v1/sandboxes/{sandbox}/terminal", server.url());
    let request = (browser::http().build().unwrap().get(url))
        .bearer_auth(token)
        .header("connection", "upgrade")
        .header("upgrade", "websocket")
        .header("sec-websocket-version", "13")
        .header("sec-websocket-key", "AAAAAAAAAAAAAAAAAAAAAA==");
    request.send().await.unwrap().upgrade().await.unwrap()
}

fn long_lived() -> NewSandbox {
    NewSandbox {
        timeout_seconds: Some(3600),
        ..NewSandbox::default()
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

/// Each row of a team's trail, as `KIND ACTOR OUTCOME`.
async fn trail(server: &Berth, team: &str) -> Vec<String> {
    let rows = server.cli(&["audit", "ls", "--team", team]).json().await;
    let line = |row: &Value| {
        ["kind", "actor", "outcome"]
            .map(|name| text(&row[name]))
            .join(" ")
    };
    rows.as_array().unwrap().iter().map(line).collect()
}

#[tokio::test]
async fn a_team_lives_from_its_first_key_to_its_removal() {
    let server = Berth::shared().await;
    let berth = |line: &str| server.cli(&Vec::from_iter(line.split(' ')));
    berth("team create web --max-sandboxes 3").ok().await;
    assert!(
        berth("team create web")
            .fails()
            .await
            .contains("a team named")
    );
    assert!(berth("team create Web!").fails().await.contains("only a-z"));
    let quota = berth("quota show --team web").json().await;
    assert_eq!(quota["limits"]["sandboxes"], 3);

    let key = berth("key create --team web --name ci").json().await;
    let as_key = |line| berth(line).env("BERTH_TOKEN", text(&key["key"]));
    let me = as_key("whoami").json().await;
    assert_eq!([&me["actor"], &me["team"]["name"]], ["key:ci", "web"]);
    assert!(
        as_key("ls --team default")
            .fails()
            .await
            .contains("not found")
    );
    let listed = berth("key ls --team web").json().await;
    assert!(listed[0]["last_used_at"].is_string());
    assert!(!listed.to_string().contains(text(&key["key"])));

    let reader = berth("key create --team web --scope read").ok().await;
    let refusal = berth("create").env("BERTH_TOKEN", reader).fails().await;
    assert!(refusal.contains("lacks the scope sandboxes"), "{refusal}");

    let client = Client::new(server.url(), text(&key["key"])).unwrap();
    let sandbox = client.create(&long_lived()).await.unwrap();
    let mut stream = sandbox
        .spawn(Command::new("cat"), Input::Pipe)
        .await
        .unwrap();
    let mut terminal = terminal(server, text(&key["key"]), sandbox.id()).await;
    let waiting = sandbox.exec(Command::shell("touch began; sleep 600"));
    let revoke = async {
        eventually("the command", async || sandbox.stat("began").await.ok()).await;
        berth("key revoke").arg(text(&key["id"])).ok().await
    };
    let calls = async { tokio::join!(stream.wait(), waiting, revoke) };
    let (streamed, waited, _) = timeout(PATIENCE, calls).await.unwrap();
    assert_eq!(streamed.unwrap_err().code(), Some("unauthenticated"));
    assert_eq!(waited.unwrap_err().code(), Some("unauthenticated"));
    let mut frames = Vec::new();
    let farewell = async || {
        assert_ne!(terminal.read_buf(&mut frames).await.unwrap(), 0);
        let has_come = String::from_utf8_lossy(&frames).contains("unauthenticated");
        has_come.then_some(())
    };
    let farewell = eventually("the terminal to end", farewell);
    timeout(PATIENCE, farewell).await.unwrap();
    assert!(as_key("ls").fails().await.contains("revoked"));

    assert!(
        berth("team rm web")
            .fails()
            .await
            .contains("still has sandboxes")
    );
    berth("rm --team web").arg(sandbox.id()).ok().await;
    berth("team rm web").ok().await;
    assert!(!berth("team ls").ok().await.contains("web"));
    let trail = trail(server, "web").await;
    for kind in ["team.create", "key.create", "key.revoke", "team.remove"] {
        let row = format!("{kind} person:admin ok");
        assert!(trail.contains(&row), "{row} is not in {trail:?}");
    }
}

#[tokio::test]
async fn the_organisation_caps_a_sandbox_that_is_already_running() {
    let (server, mock) = with_mock("open_all_tls = true").await;
    let sandbox = server.client().create(&long_lived()).await.unwrap();
    let status = async |url: &str| {
        let script = format!("curl -s -o /dev/null -w '%{{http_code}}' https://{url}");
        run(&sandbox, &script).await
    };
    assert_eq!(status("other.example.test/before").await, "200");
    run(&sandbox, "sudo true").await;

    let apply = || server.cli(&["policy", "apply", "--organisation", "-"]);
    let caps = "[egress]\nceiling = ['api.example.test']\n\
                rules = [{ host = 'api.example.test', path = '/admin/**', action = 'deny' }]\n\
                [sandbox]\nroot = false\n";
    apply().input(caps).ok().await;
    let refusal = apply().input("[egress]\ncieling = []").fails().await;
    assert!(refusal.contains("line 2") && refusal.contains("old policy stays"));
    let shown = server
        .cli(&["policy", "show", "--organisation"])
        .json()
        .await;
    assert_eq!(shown, json!({ "text": caps, "version": 1 }));

    let lax = "[egress]\nopen_all_tls = true\ndefault = ['*.example.test']\n\
               rules = [{ host = 'api.example.test', action = 'allow' }]";
    server.cli(&["policy", "apply", "-"]).input(lax).ok().await;
    assert_eq!(status("api.example.test/open").await, "200");
    assert_eq!(status("api.example.test/admin/closed").await, "403");
    assert_eq!(status("other.example.test/closed").await, "403");
    assert!(
        mock.requests()
            .iter()
            .all(|seen| !seen.path.contains("closed"))
    );
    let sudo = sandbox.exec(Command::shell("sudo true")).await.unwrap();
    assert!(!sudo.status.success());
}
