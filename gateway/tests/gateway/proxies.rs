use std::io;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use crate::client::{Stream, echoes};
use crate::rig::{OTHER, Rig, Terms, egress};

type Log = Arc<Mutex<Vec<String>>>;

/// A proxy that leads every name to `other.test`, and logs what it was asked for.
async fn start_proxy(address: &str, tls: Option<TlsAcceptor>, is_socks: bool) -> Log {
    let (listener, log) = (TcpListener::bind(address).await.unwrap(), Log::default());
    let shared = log.clone();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let (tls, log) = (tls.clone(), shared.clone());
            tokio::spawn(async move {
                let mut client: Box<dyn Stream> = match tls {
                    Some(tls) => Box::new(tls.accept(client).await?),
                    None => Box::new(client),
                };
                let mut server = match is_socks {
                    true => answer_socks(&mut client, &log).await?,
                    false => answer_http(&mut client, &log).await?,
                };
                copy_bidirectional(&mut client, &mut server).await
            });
        }
    });
    log
}

async fn counted(client: &mut impl Stream) -> io::Result<String> {
    let mut bytes = vec![0; client.read_u8().await?.into()];
    client.read_exact(&mut bytes).await?;
    Ok(String::from_utf8(bytes).unwrap())
}

async fn answer_socks(client: &mut impl Stream, log: &Log) -> io::Result<TcpStream> {
    assert_eq!(
        (client.read_u8().await?, &*counted(client).await?),
        (5, "\0\u{2}")
    );
    client.write_all(&[5, 2]).await?;
    assert_eq!(client.read_u8().await?, 1);
    let (user, password) = (counted(client).await?, counted(client).await?);
    client.write_all(&[1, u8::from(password != "pw")]).await?;
    assert_eq!(client.read_u32().await?.to_be_bytes(), [5, 1, 0, 3]);
    let (name, port) = (counted(client).await?, client.read_u16().await?);
    log.lock().unwrap().push(format!("{user}@{name}:{port}"));
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await?;
    TcpStream::connect((OTHER, port)).await
}

async fn answer_http(client: &mut impl Stream, log: &Log) -> io::Result<TcpStream> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(client.read_u8().await?.into());
    }
    log.lock().unwrap().push(head.clone());
    let Some(target) = head.strip_prefix("CONNECT ") else {
        let mut server = TcpStream::connect((OTHER, 80)).await?;
        return server.write_all(head.as_bytes()).await.map(|()| server);
    };
    let port: u16 = target.split([':', ' ']).nth(1).unwrap().parse().unwrap();
    client
        .write_all(b"HTTP/1.1 200 Connection established\r\n\r\n")
        .await?;
    TcpStream::connect((OTHER, port)).await
}

fn through(proxy: Value, team: &str) -> Terms {
    egress(&format!("default = ['other.test:*']\n{team}")).requesting(json!({"egressProxy": proxy}))
}

#[tokio::test]
async fn the_companys_proxy_carries_all_but_what_is_excepted_or_closed() {
    let operator = "upstream_proxy = 'http://me:p%40ss@127.0.0.1:3128'\nno_proxy = ['api.test']";
    let rig = Rig::start(Terms {
        operator,
        ..egress("default = ['*']")
    })
    .await;
    let log = start_proxy("127.0.0.1:3128", None, false).await;
    rig.get("https://other.test/").await.expect(200, "ok");
    rig.get("http://unknown-here.test/a")
        .await
        .expect(200, "ok");
    assert!(rig.greeted("unknown-here.test").await.is_some());
    rig.get("https://api.test/").await.expect(200, "ok");
    rig.get("https://internal.test/")
        .await
        .expect(403, "a loopback address");

    let log = log.lock().unwrap();
    let lines: Vec<_> = log
        .iter()
        .map(|head| head.split(" HTTP/").next().unwrap())
        .collect();
    assert_eq!(
        lines,
        [
            "CONNECT other.test:443",
            "GET http://unknown-here.test/a",
            "CONNECT unknown-here.test:2222"
        ]
    );
    assert!(log.iter().all(|head| head.contains("Basic bWU6cEBzcw==")));
}

#[tokio::test]
async fn a_sandboxs_own_proxy_gets_allowed_names_and_resolves_them() {
    let proxy =
        |password| json!({"address": "203.0.113.9:1080", "username": "me", "password": password});
    let rig = Rig::start(through(proxy("pw"), "")).await;
    let log = start_proxy("203.0.113.9:1080", None, true).await;
    rig.get("https://other.test/").await.expect(200, "ok");
    rig.get("https://api.test/")
        .await
        .expect(403, "not allowed");
    let mut open = rig.greeted("other.test").await.unwrap();
    assert_eq!(
        *log.lock().unwrap(),
        ["me@other.test:443", "me@other.test:2222"]
    );
    assert!(!rig.names.was_asked_for("other.test"));

    rig.update(through(proxy("wrong"), "")).await;
    assert!(!echoes(&mut open).await);
    rig.get("http://other.test/")
        .await
        .expect(502, "refused the user name and password");
    rig.update(through(proxy("pw"), "ceiling = ['other.test']"))
        .await;
    rig.get("http://other.test/")
        .await
        .expect(403, "egressProxy is above the team's ceiling");
    rig.update(through(json!({"address": "127.0.0.9:1080"}), ""))
        .await;
    rig.get("http://other.test/")
        .await
        .expect(403, "a loopback address");
}

#[tokio::test]
async fn a_sandboxs_own_proxy_can_be_reached_over_verified_tls() {
    let rig = Rig::start(Terms::default()).await;
    start_proxy("203.0.113.9:1080", Some(rig.api.acceptor.clone()), true).await;
    let trusting = |mock: &crate::mock::Mock| {
        let root = std::fs::read_to_string(&mock.root).unwrap();
        let tls = json!({"enabled": true, "serverName": "api.test", "caCert": root});
        through(
            json!({"address": "203.0.113.9:1080", "username": "me", "password": "pw", "tls": tls}),
            "",
        )
    };
    rig.update(trusting(&rig.api)).await;
    assert!(echoes(&mut rig.greeted("other.test").await.unwrap()).await);
    rig.update(trusting(&rig.other)).await;
    rig.get("http://other.test/")
        .await
        .expect(502, "certificate");
}
