use std::sync::atomic::Ordering;

use http::{Request, Version};
use http_body_util::BodyExt;
use serde_json::json;
use tokio::io::AsyncWriteExt;

use crate::client::{converse, echoes};
use crate::rig::{Rig, egress};

const RESTRICTED: &str = "default = ['*']
rules = [{ host = 'api.test', methods = ['POST'], path = '/admin/**', action = 'deny' }]";

#[tokio::test]
async fn an_unlisted_host_is_told_why_and_how_to_allow_it() {
    let rig = Rig::start(egress("default = ['api.test']")).await;
    for (url, version) in [
        ("http://other.test/", Version::HTTP_11),
        ("https://other.test/", Version::HTTP_11),
        ("https://other.test/", Version::HTTP_2),
    ] {
        let reply = rig.send(Request::get(url).version(version), "").await;
        reply.expect(403, "`berth policy allow other.test`");
        assert_eq!(reply.headers["x-berth-egress"], "denied");
    }
    rig.get("http://203.0.113.2/")
        .await
        .expect(403, "203.0.113.2:80 is not allowed");
    assert!(rig.greeted("api.test").await.is_none());
    assert_eq!(
        rig.host.row("egress.connect denied").await["host"],
        "api.test"
    );
    assert_eq!(rig.other.connections(), 0);
}

#[tokio::test]
async fn another_hosts_name_does_not_reroute_a_connection() {
    let rig = Rig::start(egress(
        "default = ['api.test', 'other.test']\nopen_all_tls = true",
    ))
    .await;
    for url in ["http://api.test/", "https://api.test/"] {
        for host in ["other.test", "api.test:8080", "3405803778"] {
            assert_eq!(
                rig.send(Request::get(url).header("host", host), "")
                    .await
                    .status,
                403,
                "{host}"
            );
        }
        rig.send(Request::get(url).header("host", "api.test@other.test"), "")
            .await
            .expect(400, "invalid");
    }
    for text in [
        "GET http://other.test/ HTTP/1.1\r\nHost: api.test\r\n\r\n",
        "GET / HTTP/1.1\r\nHost: api.test\r\nHost: other.test\r\n\r\n",
        "CONNECT other.test:80 HTTP/1.1\r\nHost: api.test\r\n\r\n",
    ] {
        assert!(
            converse(rig.tls("api.test").await, text)
                .await
                .starts_with("HTTP/1.1 403"),
            "{text}"
        );
    }
    let to_api = rig.connect("api.test", 443).await.unwrap();
    let named_other = rig
        .handshake(to_api, "other.test", "http/1.1")
        .await
        .unwrap();
    assert!(
        converse(named_other, "GET / HTTP/1.0\r\n\r\n")
            .await
            .contains("403")
    );
    let disguised = "\r\nGET / HTTP/1.1\r\nHost: other.test\r\n\r\n";
    assert_eq!(
        converse(rig.connect("api.test", 80).await.unwrap(), disguised).await,
        ""
    );
    assert_eq!(rig.api.connections() + rig.other.connections(), 0);
}

#[tokio::test]
async fn a_path_rule_holds_against_other_spellings_and_method_overrides() {
    let rig = Rig::start(egress(RESTRICTED)).await;
    for path in ["/admin/x", "//admin/x", "/a/%2e%2e/admin/x", "/%61dmin"] {
        rig.send(Request::post(format!("https://api.test{path}")), "")
            .await
            .expect(403, "rule 1");
    }
    let overridden =
        Request::get("http://API.test./admin/x").header("x-http-method-override", "get, post");
    assert_eq!(rig.send(overridden, "").await.status, 403);
    assert_eq!(rig.api.connections(), 0);
    rig.get("https://api.test/admin/x").await.expect(200, "ok");
}

#[tokio::test]
async fn a_rule_cannot_be_passed_by_raw_tcp_an_address_an_alias_or_a_missing_sni() {
    let rig = Rig::start(egress(RESTRICTED)).await;
    // The address comes first, while the guest has never asked for the name.
    for host in ["203.0.113.1", "alias.test", "api.test"] {
        assert_eq!(
            rig.send(Request::post(format!("http://{host}/admin/x")), "")
                .await
                .status,
            403
        );
        let stream = rig.connect(host, 443).await.unwrap();
        assert!(
            rig.handshake(stream, "203.0.113.1", "http/1.1")
                .await
                .is_err(),
            "{host}"
        );
        let raw = converse(rig.connect(host, 2222).await.unwrap(), "\0raw").await;
        assert_eq!(raw, "", "{host}");
    }
    assert_eq!(rig.api.connections(), 0);

    // A neighbour at the same address works, but is opened so that it cannot front for the host.
    rig.get("https://neighbour.test/").await.expect(200, "ok");
    let fronted = Request::post("https://neighbour.test/admin/x").header("host", "api.test");
    assert_eq!(rig.send(fronted, "").await.status, 403);
    assert!(!rig.opens("other.test").await && rig.greeted("203.0.113.2").await.is_some());
}

#[tokio::test]
async fn ranges_allow_and_deny_by_address() {
    let only = json!({"allowOut": ["203.0.113.2/31"], "denyOut": ["0.0.0.0/0"]});
    let rig = Rig::start(egress("default = ['*']").requesting(only)).await;
    assert!(rig.greeted("203.0.113.2").await.is_some());
    rig.send(
        Request::get("http://203.0.113.2/").header("host", "other.test"),
        "",
    )
    .await
    .expect(200, "ok");
    rig.get("http://203.0.113.1/").await.expect(403, "allowOut");

    rig.update(egress("default = ['*']").requesting(json!({"denyOut": ["203.0.113.2"]})))
        .await;
    rig.get("https://other.test/").await.expect(403, "denyOut");
    rig.get("https://api.test/").await.expect(200, "ok");
}

#[tokio::test]
async fn an_update_closes_only_what_it_no_longer_allows() {
    let rig = Rig::start(egress("default = ['*.test:*']")).await;
    let (mut kept, mut closed) = (
        rig.greeted("other.test").await.unwrap(),
        rig.greeted("api.test").await.unwrap(),
    );
    let mut events = rig
        .begin(Request::get("http://api.test/events"), "")
        .await
        .unwrap();
    let unopened = rig.tls("other.test").await;

    let narrower = "default = ['other.test:*']\nrules = [{ host = 'other.test:443', path = '/x', action = 'ask' }]";
    rig.update(egress(narrower)).await;
    assert!(echoes(&mut kept).await && !echoes(&mut closed).await);
    rig.api.send_event();
    assert!(events.frame().await.unwrap().is_err());
    assert_eq!(converse(unopened, "GET /x HTTP/1.0\r\n\r\n").await, "");
    assert!(rig.other.requests().is_empty());
}

#[tokio::test]
async fn nothing_leaves_that_cannot_be_recorded() {
    let rig = Rig::start(egress("default = ['*']")).await;
    rig.host.journal_is_full.store(true, Ordering::SeqCst);
    rig.get("http://203.0.113.1/")
        .await
        .expect(503, "the journal is full");
    assert!(rig.greeted("203.0.113.1").await.is_none());
    assert_eq!(
        rig.ask_dns("api.test", hickory_proto::rr::RecordType::A)
            .await
            .answers,
        []
    );
    assert!(rig.api.connections() == 0 && !rig.names.was_asked_for("api"));
}

#[tokio::test]
async fn a_client_that_uploads_before_it_reads_still_learns_why() {
    let rig = Rig::start(egress("default = []")).await;
    let mut stream = rig.connect("other.test", 80).await.unwrap();
    let body = "b".repeat(16 << 20);
    let head = format!(
        "PUT / HTTP/1.1\r\nHost: other.test\r\nContent-Length: {}\r\n\r\n",
        body.len()
    );
    stream.write_all((head + &body).as_bytes()).await.unwrap();
    assert!(
        converse(stream, "")
            .await
            .contains("berth policy allow other.test")
    );

    let malformed = "GET / HTTP/1.1\r\nno colon\r\n\r\n";
    let answer = converse(rig.connect("other.test", 80).await.unwrap(), malformed).await;
    assert!(answer.starts_with("HTTP/1.1 400"), "{answer}");
}
