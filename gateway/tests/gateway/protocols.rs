use std::time::{Duration, Instant};

use http::{Request, Version};
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};

use crate::client::{converse, echoes};
use crate::mock::Mock;
use crate::rig::{GREETER_PORT, GREETING, PATIENCE, Rig, egress};

const OPEN_ALL: &str = "default = ['*']\nopen_all_tls = true";

#[tokio::test]
async fn tls_without_a_rule_is_passed_through_and_recorded() {
    let rig = Rig::start(egress("default = ['api.test']")).await;
    assert!(!rig.opens("api.test").await);
    assert_eq!(
        rig.get("https://api.test/bytes/5000000").await.text.len(),
        5_000_000
    );
    let row = rig.host.row("egress.connect allowed").await;
    assert_eq!(
        row,
        serde_json::json!({"host": "api.test", "port": 443, "protocol": "tls"})
    );
}

#[tokio::test]
async fn requests_cross_between_every_version_of_http() {
    let rig = Rig::start(egress(OPEN_ALL)).await;
    assert!(rig.opens("api.test").await);
    let body = "b".repeat(300_000);
    for (url, mock, guest, server) in [
        (
            "https://api.test/a?b=%2F",
            &rig.api,
            Version::HTTP_11,
            Version::HTTP_11,
        ),
        (
            "https://api.test/a?b=%2F",
            &rig.api,
            Version::HTTP_2,
            Version::HTTP_2,
        ),
        (
            "https://other.test/a?b=%2F",
            &rig.other,
            Version::HTTP_2,
            Version::HTTP_11,
        ),
        (
            "http://api.test/a?b=%2F",
            &rig.api,
            Version::HTTP_11,
            Version::HTTP_11,
        ),
        (
            "http://api.test/a?b=%2F",
            &rig.api,
            Version::HTTP_2,
            Version::HTTP_2,
        ),
    ] {
        rig.send(
            Request::put(url).version(guest).header("x-mine", "1"),
            body.clone(),
        )
        .await
        .expect(200, "ok");
        let seen = mock.last_request();
        assert_eq!(
            (&*seen.method, &*seen.path, seen.version),
            ("PUT", "/a?b=%2F", server)
        );
        assert!(url.contains(&seen.host) && seen.header("x-mine") == "1" && seen.body == body);
    }
    assert_eq!(rig.host.row("egress.request allowed").await["path"], "/a");
}

#[tokio::test]
async fn one_connection_carries_many_requests_and_may_be_half_closed() {
    let rig = Rig::start(egress(OPEN_ALL)).await;
    let mut stream = rig.connect("api.test", 80).await.unwrap();
    let chunked = "GET / HTTP/1.1\r\nHost: api.test\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n";
    stream
        .write_all(chunked.repeat(3).as_bytes())
        .await
        .unwrap();
    stream.shutdown().await.unwrap();
    assert_eq!(converse(stream, "").await.matches("200 OK").count(), 3);
    assert_eq!(rig.api.last_request().body, "hi");
}

#[tokio::test]
async fn each_event_arrives_before_the_next_is_sent() {
    let rig = Rig::start(egress(OPEN_ALL)).await;
    for (url, mock, version) in [
        ("https://api.test/events", &rig.api, Version::HTTP_2),
        ("https://other.test/events", &rig.other, Version::HTTP_11),
    ] {
        let mut events = rig
            .begin(Request::get(url).version(version), "")
            .await
            .unwrap();
        for number in 0..3 {
            mock.send_event();
            let frame = timeout(PATIENCE, events.frame())
                .await
                .unwrap()
                .unwrap()
                .unwrap();
            assert_eq!(frame.into_data().unwrap(), format!("data: {number}\n\n"));
        }
    }
}

#[tokio::test]
async fn a_websocket_is_carried_but_an_upgrade_to_more_http_is_not() {
    let rig = Rig::start(egress(OPEN_ALL)).await;
    let upgrade = |to| {
        Request::get("https://api.test/socket")
            .header("connection", "upgrade")
            .header("upgrade", to)
    };
    let response = rig.begin(upgrade("websocket"), "").await.unwrap();
    let mut socket = TokioIo::new(hyper::upgrade::on(response).await.unwrap());
    assert!(echoes(&mut socket).await && echoes(&mut socket).await);
    rig.send(upgrade("h2c"), "").await.expect(200, "ok");

    rig.update(egress(
        "default = ['*']\nrules = [{ host = 'api.test', path = '/socket', action = 'deny' }]",
    ))
    .await;
    assert!(!echoes(&mut socket).await);
}

#[tokio::test]
async fn raw_tcp_works_whoever_speaks_first() {
    let rig = Rig::start(egress("default = ['other.test:2222']")).await;
    assert!(echoes(&mut rig.greeted("other.test").await.unwrap()).await);

    let sent: Vec<u8> = (0..=250).cycle().take(4 << 20).collect();
    let (mut reader, mut writer) = rig
        .connect("other.test", GREETER_PORT)
        .await
        .unwrap()
        .into_split();
    let mut received = Vec::new();
    let writing = async { writer.write_all(&sent).await.and(writer.shutdown().await) };
    tokio::try_join!(writing, reader.read_to_end(&mut received)).unwrap();
    assert!(received == [GREETING, &sent].concat());
}

#[tokio::test]
async fn a_slow_client_on_another_port_is_still_read_and_dials_once() {
    let rig = Rig::start(egress("default = ['other.test:*']")).await;
    let (https, http) = (
        "203.0.113.2:8443".parse().unwrap(),
        "203.0.113.2:8080".parse().unwrap(),
    );
    let mock = Mock::start_at(&["other.test"], https, http, &[]).await;
    let stream = rig.connect("other.test", 8080).await.unwrap();
    crate::rig::eventually("the server is dialled", || {
        (mock.connections() > 0).then_some(())
    })
    .await;
    let answer = converse(
        stream,
        "GET /late HTTP/1.0\r\nHost: other.test:8080\r\n\r\n",
    )
    .await;
    assert!(answer.ends_with("ok"), "{answer}");
    assert_eq!(
        rig.host.row("egress.request allowed").await["path"],
        "/late"
    );
    assert_eq!(mock.connections(), 1);
}

#[tokio::test]
async fn an_upstream_certificate_for_another_name_is_refused() {
    let rig = Rig::start(egress(OPEN_ALL)).await;
    rig.get("https://alias.test/")
        .await
        .expect(502, "TLS to alias.test failed");
    rig.get("http://other.test:81/")
        .await
        .expect(502, "cannot connect to other.test:81");
    assert!(rig.api.requests().is_empty());
}

#[tokio::test]
async fn connections_are_capped_and_the_room_comes_back() {
    let rig = Rig::start(egress("default = ['*']\nmax_connections = 2")).await;
    let open = [
        rig.greeted("other.test").await.unwrap(),
        rig.greeted("other.test").await.unwrap(),
    ];
    assert!(rig.greeted("other.test").await.is_none());
    let row = rig.host.row("egress.connect denied").await;
    assert!(row["reason"].as_str().unwrap().contains("max_connections"));
    drop(open);
    let deadline = Instant::now() + PATIENCE;
    while rig.greeted("other.test").await.is_none() {
        assert!(Instant::now() < deadline);
        sleep(Duration::from_millis(20)).await;
    }
}

#[tokio::test]
async fn bandwidth_is_capped_across_opened_and_unopened_connections() {
    let rig = Rig::start(egress("default = ['*']\nmax_megabits_per_second = 8")).await;
    let start = Instant::now();
    let (passed, read) = tokio::join!(
        rig.get("https://api.test/bytes/700000"),
        rig.get("http://api.test/bytes/700000")
    );
    assert_eq!(passed.text.len() + read.text.len(), 1_400_000);
    // A lower bound, which a slow machine cannot break.
    assert!(start.elapsed() > Duration::from_secs(1));
}

#[tokio::test]
async fn ssh_on_a_web_port_reaches_only_an_ssh_server() {
    let rig = Rig::start(egress("default = ['other.test', '203.0.113.22']")).await;
    let disguised = "SSH-2.0 / HTTP/1.1\r\nHost: api.test\r\n\r\n";
    assert_eq!(
        converse(rig.connect("other.test", 80).await.unwrap(), disguised).await,
        ""
    );
    assert!(rig.other.requests().is_empty());

    let listener = tokio::net::TcpListener::bind("203.0.113.22:443")
        .await
        .unwrap();
    let serving = async {
        let (mut stream, _) = listener.accept().await.unwrap();
        stream.write_all(b"SSH-2.0-server\r\n").await.unwrap();
        stream.read_exact(&mut [0; 16]).await.unwrap();
    };
    let client = converse(
        rig.connect("203.0.113.22", 443).await.unwrap(),
        "SSH-2.0-client\r\n",
    );
    assert_eq!(tokio::join!(client, serving).0, "SSH-2.0-server\r\n");
}
