use std::sync::atomic::Ordering;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use berth_gateway::Secret;
use http::request::Builder;
use http::{Request, Version};
use serde_json::json;

use crate::rig::{Rig, Terms, egress};

const VALUE: &str = "sk-real-0123456789";
const PLACEHOLDER: &str = "berth-placeholder-1";

fn secret() -> Secret {
    Secret {
        name: "API_KEY".into(),
        value: VALUE.into(),
        placeholder: PLACEHOLDER.into(),
        hosts: vec!["api.test".into()],
        expires_unix_ms: 0,
    }
}

fn holding(secret: Secret) -> Terms {
    Terms {
        secrets: vec![secret],
        ..egress("default = ['*']")
    }
}

fn bearer(url: &str) -> Builder {
    Request::post(url).header("authorization", format!("Bearer {PLACEHOLDER}"))
}

#[tokio::test]
async fn a_placeholder_is_replaced_in_headers_only_and_masked_on_the_way_back() {
    let rig = Rig::start(holding(secret())).await;
    for version in [Version::HTTP_11, Version::HTTP_2] {
        let request = bearer(&format!("https://api.test/echo?k={PLACEHOLDER}")).version(version);
        let reply = rig
            .send(request.header("accept-encoding", "gzip"), PLACEHOLDER)
            .await;
        let seen = rig.api.last_request();
        assert_eq!(seen.header("authorization"), format!("Bearer {VALUE}"));
        assert_eq!(seen.header("accept-encoding"), "identity");
        assert!(seen.body == PLACEHOLDER && seen.path.ends_with(PLACEHOLDER));
        reply.expect(200, "Bearer ******");
        assert!(!format!("{reply:?}").contains(VALUE));
    }
    assert_eq!(
        rig.host.row("secret.use allowed").await,
        json!({"secret": "API_KEY", "host": "api.test", "port": 443})
    );
    rig.get(&format!("https://api.test/{VALUE}"))
        .await
        .expect(200, "ok");
    assert!(!format!("{:?}", rig.host.rows).contains(VALUE));
}

#[tokio::test]
async fn a_placeholder_inside_basic_credentials_is_replaced() {
    let rig = Rig::start(holding(secret())).await;
    let basic = |password| format!("Basic {}", STANDARD.encode(format!("git:{password}")));
    let request = Request::get("https://api.test/echo").header("authorization", basic(PLACEHOLDER));
    let reply = rig.send(request, "").await;
    assert_eq!(rig.api.last_request().header("authorization"), basic(VALUE));
    reply.expect(200, "Basic ******");
}

#[tokio::test]
async fn a_secret_goes_to_no_other_host_and_never_without_tls() {
    let rule = json!({"rules": {"neighbour.test": [{"transform": {"headers": {"x-key": "${e2b.secrets.api_key}"}}}]}});
    let rig = Rig::start(holding(secret()).requesting(rule)).await;
    assert!(!rig.opens("other.test").await);
    for url in [
        "https://other.test/",
        "http://other.test/",
        "http://api.test/",
    ] {
        rig.send(bearer(url), "").await.expect(200, "ok");
    }
    rig.get("https://neighbour.test/")
        .await
        .expect(403, "API_KEY is not bound to neighbour.test");
    assert!(!format!("{:?}", [rig.api.requests(), rig.other.requests()]).contains(VALUE));
    assert_eq!(
        rig.host.row("secret.use denied").await["host"],
        "neighbour.test"
    );
}

#[tokio::test]
async fn header_rules_overwrite_with_text_secrets_and_identity_tokens() {
    let headers = json!({
        "Authorization": "Bearer ${e2b.secrets.api_key}",
        "X-Identity": "${e2b.identity.tokens.aws}",
        "X-Plain": "plain-text",
    });
    let rules = json!({"rules": {"*.test": [{"transform": {"headers": headers}}]}});
    let rig = Rig::start(
        holding(Secret {
            placeholder: String::new(),
            ..secret()
        })
        .requesting(rules),
    )
    .await;
    for _ in 0..2 {
        let request = Request::get("https://api.test/echo")
            .header("authorization", "mine")
            .header("connection", "x-plain");
        let reply = rig.send(request, "").await;
        let seen = rig.api.last_request();
        assert_eq!(seen.header("authorization"), format!("Bearer {VALUE}"));
        assert_eq!(seen.header("x-identity"), "token-for-aws");
        reply.expect(200, "x-plain: plain-text");
        assert!(!reply.text.contains(VALUE) && !reply.text.contains("token-for"));
    }
    assert_eq!(rig.host.tokens_issued.load(Ordering::SeqCst), 1);
    rig.get("http://api.test/").await.expect(200, "ok");
    assert_eq!(rig.api.last_request().header("x-plain"), "");
}

#[tokio::test]
async fn a_rotated_expired_or_unusable_secret_takes_effect_at_once() {
    let rig = Rig::start(holding(secret())).await;
    rig.update(holding(Secret {
        value: "rotated".into(),
        ..secret()
    }))
    .await;
    rig.send(bearer("https://api.test/"), "")
        .await
        .expect(200, "ok");
    assert_eq!(
        rig.api.last_request().header("authorization"),
        "Bearer rotated"
    );

    rig.update(holding(Secret {
        expires_unix_ms: 1,
        ..secret()
    }))
    .await;
    rig.send(bearer("https://api.test/"), "")
        .await
        .expect(403, "API_KEY has expired");
    rig.update(holding(Secret {
        value: "a\r\nX-Evil: 1".into(),
        ..secret()
    }))
    .await;
    rig.send(bearer("https://api.test/"), "")
        .await
        .expect(403, "line break");
    assert_eq!(rig.api.requests().len(), 1);
}

#[tokio::test]
async fn an_unbound_secret_goes_anywhere_but_one_with_an_unreadable_binding_nowhere() {
    let rig = Rig::start(holding(Secret {
        hosts: vec![],
        ..secret()
    }))
    .await;
    rig.send(bearer("https://other.test/"), "")
        .await
        .expect(200, "ok");
    assert!(
        rig.other
            .last_request()
            .header("authorization")
            .ends_with(VALUE)
    );
    rig.update(holding(Secret {
        hosts: vec!["not a host".into()],
        ..secret()
    }))
    .await;
    rig.send(bearer("https://other.test/"), "")
        .await
        .expect(200, "ok");
    assert!(
        rig.other
            .last_request()
            .header("authorization")
            .ends_with(PLACEHOLDER)
    );
}

#[tokio::test]
async fn a_secret_enters_no_header_that_changes_the_request_or_is_echoed() {
    let rig = Rig::start(holding(secret())).await;
    let request = Request::post("https://api.test/").header("x-http-method-override", PLACEHOLDER);
    rig.send(request.header("origin", PLACEHOLDER), "")
        .await
        .expect(200, "ok");
    assert!(!format!("{:?}", rig.api.requests()).contains(VALUE));
}

#[tokio::test]
async fn a_secret_bound_to_an_address_does_not_go_to_a_name_that_the_guest_chose() {
    let bound = Secret {
        hosts: vec!["203.0.113.1".into()],
        ..secret()
    };
    let only = json!({"allowOut": ["203.0.113.1"], "denyOut": ["0.0.0.0/0"]});
    let rig = Rig::start(holding(bound).requesting(only)).await;
    let stream = rig.connect("203.0.113.1", 443).await.unwrap();
    let stream = rig
        .handshake(stream, "neighbour.test", "http/1.1")
        .await
        .unwrap();
    crate::client::converse(
        stream,
        &format!("GET / HTTP/1.0\r\nX-Key: {PLACEHOLDER}\r\n\r\n"),
    )
    .await;
    assert_eq!(rig.api.last_request().header("x-key"), PLACEHOLDER);
}

#[tokio::test]
async fn a_held_body_does_not_tell_whether_a_guess_begins_a_secret() {
    let asking = egress("default = ['*']\nrules = [{ host = 'other.test', action = 'ask' }]");
    let rig = Rig::start(Terms {
        secrets: vec![secret()],
        ..asking
    })
    .await;
    let padding = "A".repeat(4091);
    for (guess, shown) in [
        (&VALUE[..5], &VALUE[..5]),
        ("wrong", "wrong"),
        (VALUE, "*****"),
    ] {
        let sending = rig.send(
            Request::post("https://other.test/"),
            format!("{padding}{guess}tail"),
        );
        let (_, start) = tokio::join!(sending, async { rig.host.question().await.0.body_start });
        assert!(start == format!("{padding}{shown}").as_bytes(), "{guess}");
    }
}
