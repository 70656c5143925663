use hickory_proto::op::{Message, ResponseCode};
use hickory_proto::rr::RecordType;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::client::query;
use crate::network::NameServer;
use crate::rig::{API, INTERNAL, OTHER, Rig, Terms, egress};

#[tokio::test]
async fn only_allowed_names_are_looked_up() {
    let rig = Rig::start(egress("default = ['api.test', 'missing.test']")).await;
    assert_eq!(rig.resolve("API.test").await, API);
    assert_eq!(
        rig.ask_dns("api.test", RecordType::TXT).await.answers.len(),
        1
    );
    assert_eq!(rig.ask_dns("api.test", RecordType::AAAA).await.answers, []);
    let missing = rig.ask_dns("missing.test", RecordType::A).await;
    assert_eq!(missing.metadata.response_code, ResponseCode::NXDomain);

    assert_eq!(rig.resolve("c2VjcmV0.other.test").await.octets()[0], 198);
    for kind in [RecordType::TXT, RecordType::AAAA, RecordType::NULL] {
        assert_eq!(rig.ask_dns("c2VjcmV0.other.test", kind).await.answers, []);
    }
    rig.get("https://other.test/")
        .await
        .expect(403, "not allowed");
    assert!(rig.names.was_asked_for("api.test") && !rig.names.was_asked_for("other.test"));
    assert_eq!(
        rig.host.row("egress.dns denied").await["host"],
        "other.test"
    );
}

#[tokio::test]
async fn dns_over_tcp_is_answered_here_whichever_server_it_was_sent_to() {
    let rig = Rig::start(egress("default = ['api.test']")).await;
    let mut stream = rig.connect("203.0.113.53", 53).await.unwrap();
    for _ in 0..2 {
        let question = query("api.test", RecordType::A);
        stream
            .write_u16(question.len().try_into().unwrap())
            .await
            .unwrap();
        stream.write_all(&question).await.unwrap();
        let mut answer = vec![0; stream.read_u16().await.unwrap().into()];
        stream.read_exact(&mut answer).await.unwrap();
        assert_eq!(
            Message::from_vec(&answer).unwrap().answers[0]
                .data
                .ip_addr(),
            Some(API.into())
        );
    }
}

#[tokio::test]
async fn malformed_queries_do_no_harm() {
    let rig = Rig::start(egress("default = ['api.test']")).await;
    let (child, whole) = (rig.gateway().process_id(), query("api.test", RecordType::A));
    for length in 0..whole.len() {
        rig.udp().send(&whole[..length]).await.unwrap();
    }
    assert_eq!(rig.resolve("api.test").await, API);
    assert_eq!(rig.gateway().process_id(), child);
}

#[tokio::test]
async fn a_name_that_leads_to_a_closed_address_gets_a_stand_in_and_a_reason() {
    let rig = Rig::start(egress("default = ['*']")).await;
    assert_ne!(rig.resolve("internal.test").await, INTERNAL);
    for url in [
        "https://internal.test/",
        "http://localhost/",
        "http://127.0.0.9/",
    ] {
        rig.get(url).await.expect(403, "a loopback address");
    }
    assert!(rig.greeted("internal.test").await.is_none());
}

#[tokio::test]
async fn the_operator_can_map_a_name_and_open_a_range() {
    let operator =
        "private_ranges_allowed = ['127.0.0.8/30']\n[hosts]\n'Mapped.test:2222' = '127.0.0.1:2222'";
    let rig = Rig::start(Terms {
        operator,
        ..egress("default = ['*']")
    })
    .await;
    assert!(rig.greeted("internal.test").await.is_some());
    assert!(rig.greeted("mapped.test").await.is_some());
    assert!(!rig.names.was_asked_for("mapped"));
    rig.get("http://127.0.0.1/")
        .await
        .expect(403, "a loopback address");
}

#[tokio::test]
async fn a_cached_stand_in_works_once_its_name_is_allowed() {
    let rig = Rig::start(egress("default = []")).await;
    let cached = rig.resolve("other.test").await.to_string();
    rig.update(egress("default = ['other.test:2222']")).await;
    assert!(rig.greeted(&cached).await.is_some());
}

#[tokio::test]
async fn a_sandboxs_own_resolver_is_used_only_under_the_ceiling() {
    let terms = |ceiling: &str| Terms {
        operator: "hosts.'203.0.113.53:53' = '127.0.0.1:5353'",
        ..egress(&format!("default = ['api.test']\nceiling = [{ceiling}]"))
            .requesting(json!({"dnsServers": ["203.0.113.53"]}))
    };
    let rig = Rig::start(terms("'*'")).await;
    NameServer::start("127.0.0.1:5353".parse().unwrap(), &[("api.test", OTHER)]).await;
    assert_eq!(rig.resolve("api.test").await, OTHER);
    rig.update(terms("'api.test'")).await;
    assert_eq!(rig.resolve("api.test").await, API);
}

#[tokio::test]
async fn answers_from_before_a_fork_still_lead_to_listed_names() {
    let operator = "private_ranges_allowed = ['127.0.0.9/32']";
    let mut rig = Rig::start(Terms {
        operator,
        ..egress("default = ['other.test:2222', 'internal.test:2222']")
    })
    .await;
    let cached = [
        rig.resolve("other.test").await,
        rig.resolve("internal.test").await,
    ];
    rig.stop_gateway();
    rig.sandbox = berth_model::SandboxId::random();
    rig.start_gateway().await;
    for address in cached {
        assert!(
            rig.greeted(&address.to_string()).await.is_some(),
            "{address}"
        );
    }
    assert!(rig.greeted(&API.to_string()).await.is_none());
}
