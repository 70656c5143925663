//! With a sandbox domain, each port is an origin of its own and no signed URL is searched for.

use berth_sdk::Command;
use reqwest::{Response, StatusCode};
use serde_json::{Value, json};

use crate::harness::{Berth, eventually};

const DOMAIN: &str = "sandboxes.example.test";
/// Sets a cookie, and answers with the one that it was sent.
const COOKIE_SERVER: &str = r#"
from http.server import BaseHTTPRequestHandler, HTTPServer
class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Set-Cookie", "theme=dark")
        self.end_headers()
        self.wfile.write(self.headers.get("Cookie", "none").encode())
HTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
"#;

fn is_guarded(response: &Response) -> bool {
    response.headers().contains_key("content-security-policy")
}

#[tokio::test]
async fn only_ports_under_the_sandbox_domain_go_unguarded() {
    let berth = Berth::private(&format!("[api]\nsandbox_domain = \"{DOMAIN}\"\n")).await;
    let http = reqwest::Client::builder().no_proxy().build().unwrap();
    let get = |path: &str| {
        http.get(format!("{}{path}", berth.url()))
            .header("cookie", "a=b")
    };

    let create = http.post(format!("{}/v2/sandboxes", berth.url()));
    let create = create.header("x-api-key", berth.program_key());
    let created = create.json(&json!({"templateID": "base"})).send().await;
    let created: Value = created.unwrap().json().await.unwrap();
    assert_eq!(created["domain"], DOMAIN);
    let id = created["sandboxID"].as_str().unwrap();
    let sandbox = berth.client().get(id).await.unwrap();
    sandbox.write("server.py", COOKIE_SERVER).await.unwrap();
    let start = Command::shell("python3 server.py > /dev/null 2>&1 &");
    sandbox.exec(start).await.unwrap();

    let own = eventually("the guest's server answers", async || {
        let response = get("/")
            .header("host", format!("8000-{id}.{DOMAIN}"))
            .send();
        response.await.unwrap().error_for_status().ok()
    })
    .await;
    assert!(!is_guarded(&own));
    assert_eq!(own.headers()["set-cookie"], "theme=dark");
    assert_eq!(own.text().await.unwrap(), "a=b");

    let shared = get("/")
        .header("e2b-sandbox-id", id)
        .header("e2b-sandbox-port", 8000);
    let shared = shared.send().await.unwrap();
    assert_eq!(shared.status(), StatusCode::BAD_REQUEST);
    assert!(shared.text().await.unwrap().contains("<port>-<id>"));

    let file = get("/files?path=server.py").header("host", format!("49983-{id}.{DOMAIN}"));
    let file = file.header(
        "x-access-token",
        created["envdAccessToken"].as_str().unwrap(),
    );
    let file = file.send().await.unwrap();
    assert!(is_guarded(&file));
    assert_eq!(file.text().await.unwrap(), COOKIE_SERVER);

    let nameless = get(&format!("/files?path=a&signature=v1_{}", "A".repeat(43)));
    let nameless = nameless.send().await.unwrap();
    assert_eq!(nameless.status(), StatusCode::BAD_REQUEST);
    assert!(
        nameless
            .text()
            .await
            .unwrap()
            .contains("must name its sandbox")
    );
}
