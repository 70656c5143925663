//! The team's policy, and what sandboxes ask for under it.

use std::time::Duration;

use berth_model::policy::{Action, NetworkRequest, SandboxPolicy};
use berth_model::{Access, Sandbox};
use berth_scheduler::{ErrorKind, NewSandbox, PolicyChange};
use serde_json::json;
use tonic::Status;

use crate::rig::{Rig, assert_fails};

fn enforced(rig: &Rig, sandbox: &Sandbox, url: &str) -> Action {
    let rules = rig.host.held(sandbox).unwrap().rules.unwrap();
    let policy = SandboxPolicy::from_json(&rules.policy_json).unwrap();
    policy.check("GET", url).unwrap().action
}

fn allowing(host: &str) -> NetworkRequest {
    serde_json::from_value(json!({ "allowOut": [host] })).unwrap()
}

#[tokio::test]
async fn a_change_reaches_running_sandboxes_even_if_its_push_is_lost() {
    let rig = Rig::new().await;
    let sandbox = rig.sandbox().await;
    assert_eq!(enforced(&rig, &sandbox, "https://a.test"), Action::Deny);
    rig.apply("egress.default = ['a.test']").await;
    assert_eq!(enforced(&rig, &sandbox, "https://a.test"), Action::Allow);

    rig.host.script().refusal = Some(Status::unavailable("busy"));
    rig.apply("egress.default = []").await;
    rig.host.script().refusal = None;
    let closed = async || enforced(&rig, &sandbox, "https://a.test") == Action::Deny;
    rig.report_until("the rules to be repaired", closed).await;
}

#[tokio::test]
async fn a_refused_policy_leaves_the_old_one() {
    let rig = Rig::new().await;
    let (scheduler, admin) = (&rig.scheduler, rig.admin().await);
    rig.apply("egress.default = ['a.test']").await;
    let before = scheduler.policy(&admin).await.unwrap();

    let misspelt = PolicyChange::Replace("[egress]\ndefualt = ['*']".into());
    assert_fails(
        scheduler.change_policy(&admin, misspelt).await,
        ErrorKind::Invalid,
        "line 2",
    );
    let empty = scheduler.change_policy(&admin, PolicyChange::Replace("\r\n".into()));
    assert_fails(empty.await, ErrorKind::Invalid, "empty");
    let by_key = scheduler.change_policy(&rig.caller, PolicyChange::Allow("*".into()));
    assert_fails(by_key.await, ErrorKind::Denied, "only a person");
    assert_eq!(scheduler.policy(&admin).await.unwrap(), before);
    let expected = [
        "policy.apply person:admin ok",
        "policy.apply key:default denied",
    ];
    assert_eq!(rig.trail().await, expected);
}

#[tokio::test]
async fn edits_made_at_once_are_all_kept() {
    let rig = Rig::new().await;
    let admin = rig.admin().await;
    let hosts: Vec<_> = (0..8).map(|number| format!("host{number}.test")).collect();
    let allow = |host: &String| {
        rig.scheduler
            .change_policy(&admin, PolicyChange::Allow(host.clone()))
    };
    futures::future::try_join_all(hosts.iter().map(allow))
        .await
        .unwrap();
    let policy = rig.scheduler.policy(&admin).await.unwrap();
    assert!(
        hosts.iter().all(|host| policy.text.contains(host)),
        "{policy:?}"
    );
}

#[tokio::test]
async fn no_sandbox_gets_or_stays_above_the_ceiling() {
    let rig = Rig::new().await;
    rig.apply("[egress]\ndefault = []\nceiling = ['*.a.test']")
        .await;
    let asking = |host| NewSandbox {
        access: Access {
            network: allowing(host),
            ..Access::default()
        },
        ..NewSandbox::default()
    };
    assert_fails(
        rig.create(asking("b.test")).await,
        ErrorKind::Denied,
        "ceiling",
    );
    let sandbox = rig.create(asking("x.a.test")).await.unwrap();
    let change = |host| {
        rig.scheduler
            .set_network(&rig.caller, sandbox.id.as_str(), allowing(host))
    };
    assert_fails(change("b.test").await, ErrorKind::Denied, "ceiling");
    assert_eq!(enforced(&rig, &sandbox, "https://x.a.test"), Action::Allow);

    change("y.a.test").await.unwrap();
    assert_eq!(enforced(&rig, &sandbox, "https://x.a.test"), Action::Deny);
    assert_eq!(enforced(&rig, &sandbox, "https://y.a.test"), Action::Allow);
    rig.apply("[egress]\ndefault = []\nceiling = []").await;
    assert_eq!(enforced(&rig, &sandbox, "https://y.a.test"), Action::Deny);
}

#[tokio::test]
async fn isolation_lifetime_and_port_tokens_are_enforced() {
    let rig = Rig::new().await;
    let (scheduler, caller, hour) = (&rig.scheduler, &rig.caller, Duration::from_secs(3600));
    let earlier = rig.sandbox().await;
    rig.apply("[sandbox]\nmax_lifetime_seconds = 200\nports_need_token = true")
        .await;
    assert!(
        scheduler
            .route(&earlier.id)
            .await
            .unwrap()
            .ingress
            .private_ports
    );

    let long = NewSandbox {
        timeout: Some(hour),
        ..NewSandbox::default()
    };
    assert_fails(rig.create(long).await, ErrorKind::Denied, "200 seconds");
    let sandbox = rig.sandbox().await;
    let id = sandbox.id.as_str();
    assert!(sandbox.settings.ingress.private_ports);
    assert_fails(
        scheduler.set_timeout(caller, id, hour).await,
        ErrorKind::Denied,
        "200 seconds",
    );
    let connected = scheduler
        .connect(caller, id, Some(hour))
        .await
        .unwrap()
        .sandbox;
    assert_eq!(
        (connected.deadline - connected.started_at).num_seconds(),
        200
    );

    rig.apply("sandbox.min_isolation = 'firecracker'").await;
    assert_fails(
        rig.create(NewSandbox::default()).await,
        ErrorKind::Invalid,
        "firecracker",
    );
}
