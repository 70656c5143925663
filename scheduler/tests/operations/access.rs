//! Credentials, teams, pools and calls into guests.

use std::time::Duration;

use berth_model::{Caller, Role, SandboxFilter};
use berth_proto::guest::{Frame, Request};
use berth_proto::host::EndCause;
use berth_scheduler::{Bootstrap, ErrorKind, GuestCall, NewSandbox, PageRequest};
use futures::StreamExt;

use crate::rig::{Rig, assert_fails, named, until};

#[tokio::test]
async fn bootstrap_keeps_what_works_and_replaces_what_does_not() {
    let rig = Rig::new().await;
    let (scheduler, first) = (&rig.scheduler, &rig.credentials);
    let digits = first.program_key.strip_prefix("e2b_").unwrap();
    assert!(digits.len() == 40 && digits.bytes().all(|digit| digit.is_ascii_hexdigit()));
    let stored = sqlx::query_scalar("SELECT api_keys::text FROM api_keys");
    let stored: String = stored.fetch_one(&rig.db).await.unwrap();
    assert!(!stored.contains(digits));
    let admin = scheduler.authenticate(&first.admin_token).await.unwrap();
    assert_eq!(
        (rig.caller.person, admin.person),
        (None, Some(Role::Administrator))
    );

    let same = scheduler.bootstrap(first.clone()).await.unwrap();
    assert_eq!(
        (&same.program_key, &same.admin_token),
        (&first.program_key, &first.admin_token)
    );

    // An administrator's token must never be handed out as the program's key.
    let swapped = Bootstrap {
        program_key: first.admin_token.clone(),
        admin_token: first.program_key.clone(),
    };
    let fresh = scheduler.bootstrap(swapped).await.unwrap();
    assert_eq!(
        scheduler
            .authenticate(&fresh.program_key)
            .await
            .unwrap()
            .actor,
        rig.caller.actor
    );
    assert_eq!(
        scheduler
            .authenticate(&fresh.admin_token)
            .await
            .unwrap()
            .permissions,
        admin.permissions
    );
    let disguised = fresh.program_key.replace("e2b_", "berth_");
    for refused in [
        &first.program_key,
        &first.admin_token,
        &disguised,
        "",
        "e2b_\0",
    ] {
        assert_fails(
            scheduler.authenticate(refused).await,
            ErrorKind::Unauthenticated,
            "key",
        );
    }
}

#[tokio::test]
async fn another_teams_sandbox_does_not_exist() {
    let rig = Rig::new().await;
    let (scheduler, store) = (&rig.scheduler, rig.scheduler.store());
    let team = store.ensure_team("other").await.unwrap();
    let other = &Caller::program(team, "default");
    let request = NewSandbox {
        idempotency_key: Some("key".into()),
        ..named("app")
    };
    let (live, dead) = (
        rig.create(request.clone()).await.unwrap(),
        rig.sandbox().await,
    );
    rig.kill(dead.id.as_str()).await.unwrap();
    scheduler.route(&live.id).await.unwrap();

    for id in [live.id.as_str(), dead.id.as_str(), "app", "no\0such"] {
        for outcome in [
            scheduler.get(other, id).await.map(drop),
            scheduler.access(other, id).await.map(drop),
            scheduler.connect(other, id, None).await.map(drop),
            scheduler
                .set_timeout(other, id, Duration::ZERO)
                .await
                .map(drop),
            scheduler.metrics(other, id).await.map(drop),
            scheduler.logs(other, id, 0).await.map(drop),
            scheduler.kill(other, id).await,
        ] {
            assert_fails(outcome, ErrorKind::NotFound, "was not found");
        }
    }
    let own = scheduler.create(other, request).await.unwrap();
    assert_ne!(own.id, live.id);
    let listed = scheduler.list(other, SandboxFilter::default(), PageRequest::default());
    assert_eq!(listed.await.unwrap().items, [own]);
}

#[tokio::test]
async fn tokens_differ_by_sandbox_and_purpose_and_only_running_sandboxes_have_routes() {
    let rig = Rig::new().await;
    let (running, killed) = (rig.sandbox().await, rig.sandbox().await);
    let [first, second] = [&running, &killed].map(|each| rig.scheduler.tokens(&each.id));
    assert!(first.access != first.traffic && first.access != second.access);

    let (replica, _running) = rig.replica().await;
    replica.route(&killed.id).await.unwrap();
    rig.kill(killed.id.as_str()).await.unwrap();
    assert_fails(
        rig.scheduler.route(&killed.id).await,
        ErrorKind::Gone,
        "killed",
    );
    until("the replica to forget", async || {
        replica.route(&killed.id).await.is_err()
    })
    .await;
    let routes = rig.scheduler.running_routes(10).await.unwrap();
    let tokens: Vec<_> = routes
        .into_iter()
        .map(|route| route.tokens.access)
        .collect();
    assert_eq!(tokens, [first.access]);
}

#[tokio::test]
async fn an_administrator_sets_the_pool_target_that_hosts_are_given() {
    let rig = Rig::new().await;
    let scheduler = &rig.scheduler;
    let admin = &scheduler
        .authenticate(&rig.credentials.admin_token)
        .await
        .unwrap();
    let pools = rig.host.report().await.pools;
    assert_eq!(pools[0].count, 2);
    let mut report = rig.host.compose_report();
    report.pools = pools;
    rig.host.send(report).await;
    assert_eq!(scheduler.pools(&rig.caller).await.unwrap()[0].ready, 2);

    let by_program = scheduler.set_pool(&rig.caller, "base", 1).await;
    assert_fails(by_program, ErrorKind::Denied, "administrator");
    assert_fails(
        scheduler.set_pool(admin, "base", 257).await,
        ErrorKind::Invalid,
        "0 to 256",
    );
    assert_fails(
        scheduler.set_pool(admin, "nope", 1).await,
        ErrorKind::NotFound,
        "nope",
    );
    assert_eq!(
        scheduler.set_pool(admin, "base", 0).await.unwrap().target,
        0
    );
    assert_eq!(rig.host.report().await.pools[0].count, 0);
}

#[tokio::test]
async fn a_guest_call_lasts_until_its_frames_are_dropped_or_the_sandbox_dies() {
    let rig = Rig::new().await;
    let sandbox = rig.sandbox().await;
    let route = rig.scheduler.route(&sandbox.id).await.unwrap();
    let call = async || {
        rig.scheduler
            .guest(&route, "test", Request::default())
            .await
            .unwrap()
    };

    let GuestCall { sender, mut frames } = call().await;
    sender.send(Frame::data("ping")).await.unwrap();
    assert_eq!(frames.next().await, Some(Ok(Frame::data("ping"))));
    drop(frames);
    until("the hang-up", async || rig.host.script().open_calls == 0).await;
    until("the sender to fail", async || {
        sender.send(Frame::end()).await.is_err()
    })
    .await;

    let GuestCall { sender, mut frames } = call().await;
    rig.host
        .end(&sandbox, EndCause::Expired, "its time ran out");
    rig.host.report().await;
    sender.send(Frame::end()).await.unwrap();
    assert_fails(
        frames.next().await.unwrap(),
        ErrorKind::Gone,
        "its time ran out",
    );
}
