//! Tunnels to ports, `berth forward`, and the ports that always need a token.

use std::time::Duration;

use berth_sdk::{AuditFilter, NewSandbox, Sandbox};
use reqwest::{StatusCode, Url};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use crate::harness::{Berth, PATIENCE, eventually, run};

const PORT: u16 = 49998;
const PAGE: &str = "<script>alert(1)</script>";
const ECHO_SERVER: &str = r#"
import socketserver
class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.sendall(b"hello")
        while data := self.request.recv(65536):
            self.request.sendall(data)
socketserver.ThreadingTCPServer(("127.0.0.1", 49998), Echo).serve_forever()
"#;

async fn serving(berth: &Berth, file: &str, content: &'static str, command: &str) -> Sandbox {
    let new = NewSandbox::default();
    let sandbox = berth.client().create(&new).await.unwrap();
    sandbox.write(file, content).await.unwrap();
    run(&sandbox, &format!("{command} > /dev/null 2>&1 &")).await;
    eventually("the server listens", async || {
        sandbox.tunnel(PORT).await.ok()
    })
    .await;
    sandbox
}

#[tokio::test]
async fn a_tunnel_carries_any_bytes_is_audited_and_ends_with_the_sandbox() {
    let berth = Berth::shared().await;
    let sandbox = serving(berth, "echo.py", ECHO_SERVER, "python3 echo.py").await;
    let (near, far) = tokio::io::duplex(4096);
    let ((mut answers, mut requests), (input, output)) =
        (tokio::io::split(near), tokio::io::split(far));
    let carried = tokio::spawn(sandbox.tunnel(PORT).await.unwrap().carry(input, output));

    let sent: Vec<u8> = (0..=250).cycle().take(3 << 20).collect();
    let mut received = vec![0; "hello".len() + sent.len()];
    tokio::try_join!(requests.write_all(&sent), answers.read_exact(&mut received)).unwrap();
    assert!(received == [b"hello", sent.as_slice()].concat());

    let filter = AuditFilter {
        sandbox: Some(sandbox.id().into()),
        kind: Some("port.connect".into()),
        ..AuditFilter::default()
    };
    let admin = berth_sdk::Client::new(berth.url(), berth.admin_token()).unwrap();
    let row = eventually("the connection is in the trail", async || {
        admin.audit(&filter, 1).await.unwrap().pop()
    })
    .await;
    assert_eq!(row.detail["port"], PORT);
    assert!(row.actor.starts_with("key:"), "{row:?}");

    let closed = sandbox.tunnel(9).await.unwrap_err().to_string();
    assert!(closed.contains("accepts connections on port 9"), "{closed}");
    let invalid = sandbox.tunnel(0).await.unwrap_err();
    assert_eq!(invalid.code(), Some("invalid_request"));

    sandbox.kill().await.unwrap();
    let ended = tokio::time::timeout(PATIENCE, carried).await;
    ended.unwrap().unwrap().unwrap();
}

#[tokio::test]
async fn forward_opens_a_private_port_to_whoever_has_its_address() {
    let berth = Berth::shared().await;
    let serve = format!("python3 -m http.server --bind 127.0.0.1 {PORT}");
    let sandbox = serving(berth, "index.html", PAGE, &serve).await;
    let http = reqwest::Client::builder().no_proxy();
    let http = http.timeout(Duration::from_secs(60)).build().unwrap();

    for port in [49990, PORT] {
        let direct = http.get(berth.url()).header("e2b-sandbox-port", port);
        let direct = direct.header("e2b-sandbox-id", sandbox.id()).send().await;
        assert_eq!(direct.unwrap().status(), StatusCode::FORBIDDEN);
    }

    let mut forward = berth.cli(&["forward", sandbox.id(), &PORT.to_string()]);
    let mut forward = forward.command.spawn().unwrap();
    let mut lines = BufReader::new(forward.stdout.take().unwrap()).lines();
    let url: Url = lines.next_line().await.unwrap().unwrap().parse().unwrap();
    let get = async |host: &str| {
        let request = http.get(format!("http://127.0.0.1:{}/", url.port().unwrap()));
        request.header("host", host).send().await.unwrap()
    };

    let page = get(url.authority()).await;
    assert!(!page.headers().contains_key("content-security-policy"));
    assert_eq!(page.text().await.unwrap(), PAGE);
    for guess in ["127.0.0.1", "localhost", "0.localhost"] {
        assert_eq!(get(guess).await.status(), StatusCode::FORBIDDEN);
    }

    let closed = berth.cli(&["forward", sandbox.id(), "9"]).fails().await;
    assert!(closed.contains("accepts connections on port 9"), "{closed}");
    sandbox.kill().await.unwrap();
    assert_eq!(get(url.authority()).await.status(), StatusCode::BAD_GATEWAY);
}
