use berth_gateway::Verdict;
use http::{Request, Version};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use crate::rig::{PATIENCE, Rig, egress};

const ASKING: &str = "default = ['api.test']
rules = [{ host = 'api.test', methods = ['POST'], path = '/deploy/**', action = 'ask' }]";
const URL: &str = "https://api.test/deploy/web?force=1";

#[tokio::test]
async fn an_approved_request_is_sent_once_and_whole() {
    let rig = Rig::start(egress(ASKING)).await;
    let body = "b".repeat(1 << 20);
    for (sent_before, version) in [Version::HTTP_11, Version::HTTP_2].into_iter().enumerate() {
        let request = Request::post(URL)
            .version(version)
            .header("x-api-key", "mine")
            .header("x-note", "hi");
        let approving = async {
            let (held, decide) = rig.host.question().await;
            assert_eq!((&*held.method, &*held.url), ("POST", URL));
            assert_eq!(held.rule, "ask POST api.test/deploy/**");
            assert!(held.body_continues && held.body_start == body.as_bytes()[..4096]);
            for header in [("x-api-key", "***"), ("x-note", "hi")] {
                assert!(held.headers.contains(&(header.0.into(), header.1.into())));
            }
            assert_eq!(rig.api.requests().len(), sent_before);
            decide.send(Verdict::Approved).unwrap();
        };
        tokio::join!(rig.send(request, body.clone()), approving)
            .0
            .expect(200, "ok");
        assert_eq!(rig.api.requests().len(), sent_before + 1);
        assert!(rig.api.last_request().body == body);
    }
    assert_eq!(
        rig.host.row("egress.request allowed").await["approval"],
        "a1"
    );
}

#[tokio::test]
async fn anything_but_an_approval_is_a_refusal() {
    let rig = Rig::start(egress(ASKING)).await;
    for (verdict, reason) in [
        (Some(Verdict::Denied), "a person denied it"),
        (Some(Verdict::Expired), "in time"),
        (None, "the control plane is down"),
    ] {
        let deciding = async {
            let (_, decide) = rig.host.question().await;
            verdict.map(|verdict| decide.send(verdict))
        };
        tokio::join!(rig.send(Request::post(URL), "x"), deciding)
            .0
            .expect(403, reason);
    }
    assert_eq!(rig.api.connections(), 0);
}

#[tokio::test]
async fn a_request_whose_client_has_gone_is_withdrawn() {
    let rig = Rig::start(egress(ASKING)).await;
    // Bytes behind the request must not hide that the client has left.
    for extra in ["", "GET /next HTTP/1.1\r\n"] {
        let mut stream = rig.tls("api.test").await;
        let text = format!(
            "POST /deploy/x HTTP/1.1\r\nHost: api.test\r\nContent-Length: 1\r\n\r\nx{extra}"
        );
        stream.write_all(text.as_bytes()).await.unwrap();
        let (_, mut decide) = rig.host.question().await;
        drop(stream);
        timeout(PATIENCE, decide.closed()).await.unwrap();
    }
    let (_, mut decide) = tokio::select! {
        reply = rig.send(Request::post(URL).version(Version::HTTP_2), "x") => panic!("{reply:?}"),
        question = rig.host.question() => question,
    };
    timeout(PATIENCE, decide.closed()).await.unwrap();
    assert_eq!(rig.api.connections(), 0);
}

#[tokio::test]
async fn an_approval_just_after_the_client_left_sends_nothing() {
    let rig = Rig::start(egress(ASKING)).await;
    let mut stream = rig.tls("api.test").await;
    stream
        .write_all(b"POST /deploy/x HTTP/1.1\r\nHost: api.test\r\n\r\n")
        .await
        .unwrap();
    let (_, decide) = rig.host.question().await;
    drop(stream);
    let _ = decide.send(Verdict::Approved);
    assert!(
        rig.host.row("egress.request failed").await["reason"]
            .as_str()
            .unwrap()
            .contains("client left")
    );
    assert_eq!(rig.api.connections(), 0);
}

#[tokio::test]
async fn a_policy_that_now_denies_a_held_request_withdraws_it() {
    let rig = Rig::start(egress(ASKING)).await;
    let denying = async {
        let (_, mut decide) = rig.host.question().await;
        rig.update(egress(&ASKING.replace("'ask'", "'deny'"))).await;
        timeout(PATIENCE, decide.closed()).await.unwrap();
    };
    assert!(
        tokio::join!(rig.begin(Request::post(URL), "x"), denying)
            .0
            .is_err()
    );
    assert_eq!(rig.api.connections(), 0);
}

#[tokio::test]
async fn one_approval_cannot_cover_two_rules() {
    let rig = Rig::start(egress(&ASKING.replace(
        "}]",
        "}, { host = 'api.test', methods = ['PUT'], action = 'ask' }]",
    )))
    .await;
    let request = Request::post(URL).header("x-http-method-override", "PUT");
    rig.send(request, "").await.expect(403, "different rules");
}
