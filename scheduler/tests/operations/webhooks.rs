//! Lifecycle webhooks.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use berth_model::webhook::{Delivery, DeliveryState, EventKind};
use berth_scheduler::{ErrorKind, PageRequest};
use serde_json::Value;

use crate::receiver::Receiver;
use crate::rig::{Rig, assert_fails, named, until};

async fn rig_that_may_reach_loopback() -> Rig {
    let mut rig = Rig::new().await;
    rig.config.webhook_guard.opened = vec!["127.0.0.1/32".parse().unwrap()];
    rig.restart().await;
    rig
}

/// Gives the webhook's ID and key.
async fn add(rig: &Rig, url: &str, events: &[EventKind]) -> (String, Vec<u8>) {
    let admin = rig.admin().await;
    let added = rig.scheduler.add_webhook(&admin, url, events).await;
    let (webhook, secret) = added.unwrap();
    let key = BASE64_STANDARD.decode(secret.strip_prefix("whsec_").unwrap());
    (webhook.id.to_string(), key.unwrap())
}

async fn deliveries(rig: &Rig, id: &str) -> Vec<Delivery> {
    let admin = rig.admin().await;
    let page = rig.scheduler.deliveries(&admin, id, PageRequest::default());
    page.await.unwrap().items
}

#[tokio::test]
async fn an_event_is_signed_and_sent_again_even_after_a_restart() {
    let (mut rig, receiver) = (rig_that_may_reach_loopback().await, Receiver::start().await);
    let (id, key) = add(&rig, &receiver.url, &[EventKind::Ended]).await;
    let sandbox = rig.create(named("told")).await.unwrap();
    rig.kill("told").await.unwrap();

    let first = receiver.answer("500 Oops", &key).await;
    until("the failure to be recorded", async || {
        deliveries(&rig, &id).await[0].last_result.is_some()
    })
    .await;
    rig.restart().await;
    assert_eq!(receiver.answer("204 Fine", &key).await, first);

    let body: Value = serde_json::from_str(&first.1).unwrap();
    assert_eq!(body["type"], "sandbox.ended");
    assert_eq!(body["data"]["id"], sandbox.id.as_str());
    assert_eq!(body["data"]["end_cause"], "killed");
    until("the delivery to be recorded", async || {
        let all = deliveries(&rig, &id).await;
        let outcomes = all.iter().map(|sent| (sent.state, sent.attempts));
        outcomes.eq([(DeliveryState::Delivered, 2)])
    })
    .await;
}

#[tokio::test]
async fn a_delivery_is_given_up_after_its_last_attempt() {
    let (rig, receiver) = (rig_that_may_reach_loopback().await, Receiver::start().await);
    rig.sql("ALTER TABLE webhook_deliveries ALTER attempts SET DEFAULT 9")
        .await;
    let (id, key) = add(&rig, &receiver.url, &[]).await;
    rig.sandbox().await;
    receiver.answer("302 Elsewhere", &key).await;
    until("the delivery to fail", async || {
        deliveries(&rig, &id).await[0].state == DeliveryState::Failed
    })
    .await;
}

#[tokio::test]
async fn a_name_that_leads_to_a_closed_address_is_not_dialled() {
    let (rig, receiver) = (Rig::new().await, Receiver::start().await);
    let admin = rig.admin().await;
    let refused = rig.scheduler.add_webhook(&admin, &receiver.url, &[]).await;
    assert_fails(refused, ErrorKind::Invalid, "a loopback address");

    let (id, _) = add(&rig, &receiver.url.replace("127.0.0.1", "localhost"), &[]).await;
    rig.sandbox().await;
    until("the refusal", async || {
        let result = deliveries(&rig, &id).await.remove(0).last_result;
        result.is_some_and(|result| result.contains("localhost is a loopback address"))
    })
    .await;
}
