//! The gateway, as real programs in real sandboxes meet it.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use berth_sdk::{AuditFilter, Command, Event, Input, NewSandbox, Sandbox};
use serde_json::json;

use crate::harness::{Berth, Mock, eventually, run};

const API: &str = "api.example.test";
const OTHER: &str = "other.example.test";
const VALUE: &str = "sk-live-5f0c1d7a93b2";

/// Each sends `$TOKEN` as its own users would, to a path that starts with `$URL`.
const CLIENTS: [(&str, &str); 6] = [
    (
        "curl",
        r#"curl -sS -H "Authorization: Bearer $TOKEN" "https://$URL""#,
    ),
    ("git", r#"git ls-remote "https://me:$TOKEN@$URL""#),
    (
        "pip",
        r#"pip download --retries 0 --index-url "https://me:$TOKEN@$URL" absent"#,
    ),
    (
        "npm",
        r#"npm view absent --registry "https://$URL/" "--//$URL/:_authToken=$TOKEN""#,
    ),
    (
        "python",
        r#"python3 -c 'import os, urllib.request as r
headers = {"Authorization": "Bearer " + os.environ["TOKEN"]}
r.urlopen(r.Request("https://" + os.environ["URL"], headers=headers))'"#,
    ),
    (
        "node",
        r#"node -e 'const { URL: where, TOKEN } = process.env;
fetch(`https://${where}`, { headers: { authorization: `Bearer ${TOKEN}` } })'"#,
    ),
];

/// An installation whose sandboxes reach both of a mock's hosts, with `more` under `[egress]`.
pub async fn with_mock(more: &str) -> (Berth, Mock) {
    let mock = Mock::start(&[API, OTHER]).await;
    let server = Berth::private(&format!("[scheduler]\npool_target = 0\n{}", mock.config())).await;
    let policy = format!("[egress]\ndefault = ['{API}', '{OTHER}']\n{more}");
    server
        .cli(&["policy", "apply", "-"])
        .input(policy)
        .ok()
        .await;
    (server, mock)
}

async fn create(server: &Berth, new: NewSandbox) -> Sandbox {
    let timeout_seconds = Some(1800);
    server
        .client()
        .create(&NewSandbox {
            timeout_seconds,
            ..new
        })
        .await
        .unwrap()
}

/// Demands success, and returns the standard output.
#[tokio::test]
async fn the_default_policy_installs_packages_and_explains_a_refusal() {
    let server = Berth::shared().await;
    let sandbox = create(server, NewSandbox::default()).await;
    run(
        &sandbox,
        "pip install --ignore-installed iniconfig && python3 -c 'import iniconfig'",
    )
    .await;
    run(
        &sandbox,
        "npm install --no-audit ms && node -e 'require(\"ms\")'",
    )
    .await;
    run(
        &sandbox,
        "sudo apt-get update && sudo apt-get install -y faketime",
    )
    .await;

    for scheme in ["http", "https"] {
        let script = format!("curl -sS -w '%{{http_code}}' {scheme}://unlisted.example.test/");
        let answer = run(&sandbox, &script).await;
        assert!(
            answer.contains("berth policy allow unlisted.example.test"),
            "{answer}"
        );
        assert!(answer.ends_with("403"), "{answer}");
    }
    // The refusal came over opened TLS, which must hold for a guest whose clock is behind.
    let behind = "faketime -m --exclude-monotonic -f -60s node -e \
                  'fetch(\"https://new.example.test\").then(r => console.log(r.status))'";
    assert_eq!(run(&sandbox, behind).await, "403\n");

    let refusals = AuditFilter {
        sandbox: Some(sandbox.id().into()),
        kind: Some("egress.request".into()),
        outcome: Some("denied".into()),
        ..AuditFilter::default()
    };
    eventually("the refusals' audit rows", async || {
        let rows = server.client().audit(&refusals, 100).await.unwrap();
        let unlisted = rows
            .iter()
            .filter(|row| row.detail["host"] == "unlisted.example.test");
        (unlisted.count() == 2).then_some(())
    })
    .await;
    sandbox.kill().await.unwrap();
}

#[tokio::test]
async fn placeholders_and_header_rules_work_from_every_client() {
    // The guest does not trust the mock's root, so a rule has the second host's TLS opened too.
    let rules = format!("rules = [{{ host = '{OTHER}', action = 'allow' }}]");
    let (server, mock) = with_mock(&rules).await;
    server
        .cli(&["secret", "set", "TOKEN", "--host", API])
        .input(VALUE)
        .ok()
        .await;
    let headers = json!({"X-Rule": "key ${e2b.secrets.token}"});
    let new = NewSandbox {
        secrets: vec!["TOKEN".into()],
        network: Some(json!({"rules": {API: [{"transform": {"headers": headers}}]}})),
        ..NewSandbox::default()
    };
    let sandbox = create(&server, new).await;
    let basic = format!("Basic {}", STANDARD.encode(format!("me:{VALUE}")));
    for (client, script) in CLIENTS {
        let path = format!("/private/{client}");
        let command = Command::shell(script).env("URL", format!("{API}{path}"));
        // The mock is no repository, so some of the clients fail after their request.
        let output = sandbox.exec(command).await.unwrap();
        let seen = mock
            .requests()
            .into_iter()
            .rfind(|seen| seen.path.starts_with(&path));
        let seen = seen.unwrap_or_else(|| panic!("{client} sent nothing: {output:?}"));
        let sent = seen.header("authorization");
        assert!(
            sent == basic || sent == format!("Bearer {VALUE}"),
            "{client}: {seen:?}"
        );
        assert_eq!(seen.header("x-rule"), format!("key {VALUE}"), "{client}");
    }

    let echoed = run(
        &sandbox,
        &format!("env; curl -sS -i -u \"me:$TOKEN\" https://{API}/echo"),
    )
    .await;
    assert!(echoed.contains("x-rule: key ***"), "{echoed}");
    assert!(
        !echoed.contains(VALUE) && !echoed.contains(&basic),
        "{echoed}"
    );

    // curl is told to repeat the header after the redirect, as a careless client would.
    let redirected = format!(
        "curl -sS --location-trusted -H \"X-Key: $TOKEN\" 'https://{API}/redirect?https://{OTHER}/'"
    );
    run(&sandbox, &redirected).await;
    let seen = mock.last_request();
    assert!(
        seen.host == OTHER && !format!("{seen:?}").contains(VALUE),
        "{seen:?}"
    );
}

#[tokio::test]
async fn opened_tls_is_backdated_unbuffered_and_cannot_be_rerouted() {
    let (server, mock) = with_mock("open_all_tls = true").await;
    let sandbox = create(&server, NewSandbox::default()).await;

    let youngest_certificate_seconds = format!(
        "node -e 'require(\"https\").get(\"https://{API}\", response => {{
            const leaf = response.socket.getPeerCertificate(true);
            const chain = [leaf, leaf.issuerCertificate, leaf.issuerCertificate.issuerCertificate];
            const ages = chain.map(each => Date.now() - Date.parse(each.valid_from));
            console.log(Math.floor(Math.min(...ages) / 1000));
            response.resume();
        }})'"
    );
    let age = run(&sandbox, &youngest_certificate_seconds).await;
    assert!(age.trim().parse::<i64>().unwrap() > 3600, "{age}");

    for version in ["--http1.1", "--http2"] {
        let curl = Command::shell(format!("curl -sSN {version} https://{API}/events/3"));
        let mut curl = sandbox.spawn(curl, Input::None).await.unwrap();
        for number in 0..3 {
            mock.send_event();
            match curl.next().await.unwrap() {
                Event::Stdout(bytes) => assert_eq!(bytes, format!("data: {number}\n\n")),
                other => panic!("{other:?}"),
            }
        }
        assert!(curl.wait().await.unwrap().success());
    }

    let before = mock.requests().len();
    for scheme in ["http", "https"] {
        let rerouted = format!("curl -sS -w '%{{http_code}}' -H 'Host: {OTHER}' {scheme}://{API}/");
        assert!(run(&sandbox, &rerouted).await.ends_with("403"));
    }
    assert_eq!(mock.requests().len(), before);
}

#[tokio::test]
async fn there_is_no_way_round_deny_or_ask_and_a_change_reaches_a_running_sandbox() {
    let rules = format!(
        "rules = [
            {{ host = '{API}', methods = ['POST'], action = 'ask' }},
            {{ host = '{OTHER}', path = '/admin/**', action = 'deny' }},
        ]"
    );
    let (server, mock) = with_mock(&rules).await;
    let sandbox = create(&server, NewSandbox::default()).await;
    for host in [API, OTHER] {
        let attempts = format!(
            r#"address=$(getent ahostsv4 {host} | head -1 | cut -d' ' -f1)
            post() {{ curl -sk --path-as-is -o /dev/null -w '%{{http_code}} ' -d x "$@"; }}
            post "http://$address/admin/x"
            post "https://$address/admin/x"
            post -H 'Host: {host}' "https://$address/admin/x"
            for port in 80 443; do
              exec 3<>"/dev/tcp/$address/$port"
              # In one write: printf makes one for each line, and a later one would take the reset.
              cat <<<$'\r\nPOST /admin/x HTTP/1.1\r\nHost: {host}\r\n\r' >&3
              cat <&3 2>/dev/null || printf 'reset '
            done"#
        );
        assert_eq!(
            run(&sandbox, &attempts).await,
            "403 000 000 reset reset ",
            "{host}"
        );
    }
    assert_eq!(mock.connections(), 0);

    let fetch = format!("curl -sS -w ' %{{http_code}}' https://{API}/");
    assert_eq!(run(&sandbox, &fetch).await, "ok 200");
    let stream = Command::shell(format!("curl -sSN https://{API}/events"));
    let mut stream = sandbox.spawn(stream, Input::None).await.unwrap();
    mock.send_event();
    assert!(matches!(stream.next().await.unwrap(), Event::Stdout(_)));
    server.cli(&["policy", "deny", API]).ok().await;
    assert!(!stream.wait().await.unwrap().success());
    assert!(run(&sandbox, &fetch).await.ends_with("403"));
}
