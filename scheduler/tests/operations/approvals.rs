//! Held requests, as a host asks about them.

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_model::approval::{ApprovalState, Ruling, Scope};
use berth_model::{Caller, Sandbox};
use berth_proto::host::{AskRequest, Verdict};
use berth_scheduler::{ErrorKind, NewSandbox, PageRequest, Webhook};
use tokio::task::JoinHandle;

use crate::receiver::Receiver;
use crate::rig::{Rig, assert_fails, until};

const ONCE: Ruling = Ruling::Approve(Scope::Once);

fn ask(rig: &Rig, sandbox: &Sandbox, rule: &str) -> JoinHandle<Verdict> {
    let request = AskRequest {
        host: rig.host.id.to_string(),
        sandbox: rig.host.held(sandbox).unwrap().sandbox,
        method: "POST".into(),
        url: "https://a.test/deploy?signature=hunter2".into(),
        rule: rule.into(),
        ..AskRequest::default()
    };
    let mut control = rig.host.control();
    tokio::spawn(async move { control.ask(request).await.unwrap().get_ref().verdict() })
}

/// The IDs of the requests that wait, once there are `N`.
async fn waiting<const N: usize>(rig: &Rig) -> [String; N] {
    let mut ids = Vec::new();
    until("requests to be held", async || {
        let page = rig
            .scheduler
            .approvals(&rig.caller, PageRequest::default())
            .await;
        ids = page
            .unwrap()
            .items
            .iter()
            .map(|held| held.id.to_string())
            .collect();
        ids.len() == N
    })
    .await;
    ids.try_into().unwrap()
}

#[tokio::test]
async fn only_a_person_of_the_team_decides_and_only_once() {
    let rig = Rig::new().await;
    let (scheduler, admin) = (&rig.scheduler, rig.admin().await);
    let asking = ask(&rig, &rig.sandbox().await, "rule");
    let [id] = waiting(&rig).await;

    assert_fails(
        scheduler.decide(&rig.caller, &id, ONCE).await,
        ErrorKind::Denied,
        "key",
    );
    let team = scheduler.store().ensure_team("other").await.unwrap();
    let stranger = Caller {
        team,
        ..admin.clone()
    };
    assert_fails(
        scheduler.decide(&stranger, &id, ONCE).await,
        ErrorKind::NotFound,
        "",
    );

    let (replica, _running) = rig.replica().await;
    let (approved, denied) = tokio::join!(
        replica.decide(&admin, &id, ONCE),
        scheduler.decide(&admin, &id, Ruling::Deny)
    );
    assert_ne!(approved.is_ok(), denied.is_ok());
    assert_eq!(asking.await.unwrap() == Verdict::Approved, approved.is_ok());
    let trail = rig.trail().await;
    assert_eq!(
        trail
            .iter()
            .filter(|row| row.starts_with("approval.decide"))
            .count(),
        1
    );
}

#[tokio::test]
async fn an_approval_for_the_sandbox_covers_only_its_rule_and_its_sandbox() {
    let rig = Rig::new().await;
    let (sandbox, admin) = (rig.sandbox().await, rig.admin().await);
    let both = [ask(&rig, &sandbox, "rule"), ask(&rig, &sandbox, "rule")];
    let [id, _] = waiting(&rig).await;
    rig.scheduler
        .decide(&admin, &id, Ruling::Approve(Scope::Sandbox))
        .await
        .unwrap();
    for asking in both.into_iter().chain([ask(&rig, &sandbox, "rule")]) {
        assert_eq!(asking.await.unwrap(), Verdict::Approved);
    }
    let others = [
        ask(&rig, &sandbox, "another rule"),
        ask(&rig, &rig.sandbox().await, "rule"),
    ];
    waiting::<2>(&rig).await;
    assert!(!others.iter().any(JoinHandle::is_finished));
}

#[tokio::test]
async fn a_request_that_expired_or_was_withdrawn_cannot_be_approved() {
    let rig = Rig::new().await;
    let (scheduler, sandbox, admin) = (&rig.scheduler, rig.sandbox().await, rig.admin().await);
    let asking = ask(&rig, &sandbox, "rule");
    let [id] = waiting(&rig).await;
    asking.abort();
    let withdrawn =
        async || scheduler.approval(&admin, &id).await.unwrap().state == ApprovalState::Withdrawn;
    until("the request to be withdrawn", withdrawn).await;
    assert_fails(
        scheduler.decide(&admin, &id, ONCE).await,
        ErrorKind::Conflict,
        "withdrawn",
    );

    rig.apply("approvals.timeout_seconds = 1").await;
    assert_eq!(ask(&rig, &sandbox, "rule").await.unwrap(), Verdict::Expired);
    let expired = sqlx::query_scalar("SELECT id::text FROM approvals WHERE state = 'expired'");
    let id: String = expired.fetch_one(&rig.db).await.unwrap();
    assert_fails(
        scheduler.decide(&admin, &id, ONCE).await,
        ErrorKind::Conflict,
        "expired",
    );
}

#[tokio::test]
async fn the_starter_can_be_barred() {
    let rig = Rig::new().await;
    let admin = rig.admin().await;
    rig.apply("approvals.starter_may_approve = false").await;
    let sandbox = rig
        .scheduler
        .create(&admin, NewSandbox::default())
        .await
        .unwrap();
    let asking = ask(&rig, &sandbox, "rule");
    let [id] = waiting(&rig).await;
    assert_fails(
        rig.scheduler.decide(&admin, &id, ONCE).await,
        ErrorKind::Denied,
        "bars",
    );
    let colleague = Caller {
        actor: "person:ada".into(),
        ..admin
    };
    rig.scheduler.decide(&colleague, &id, ONCE).await.unwrap();
    assert_eq!(asking.await.unwrap(), Verdict::Approved);
}

#[tokio::test]
async fn the_webhook_gets_a_signed_announcement_again_after_a_failure() {
    const SECRET: &str = "sixteen letters!";
    let receiver = Receiver::start().await;
    let mut rig = Rig::new().await;
    let encoded = format!("whsec_{}", BASE64_STANDARD.encode(SECRET));
    rig.config.webhook = Some(Webhook::new(&receiver.url, &encoded).unwrap());
    rig.restart().await;
    let _asking = ask(&rig, &rig.sandbox().await, "rule");
    let [id] = waiting(&rig).await;

    for status in ["500 Oops", "204 Fine"] {
        let (message, body) = receiver.answer(status, SECRET.as_bytes()).await;
        assert_eq!(message, id);
        assert!(
            body.contains("https://a.test/deploy") && !body.contains("hunter2"),
            "{body}"
        );
    }
}
