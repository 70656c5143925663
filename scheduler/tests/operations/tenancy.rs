//! Keys, people, sign-in links and the organisation's policy.

use std::time::Duration;

use berth_model::{Caller, Permission, Role};
use berth_scheduler::{ErrorKind, NewKey, NewSandbox, Scheduler};
use tokio::time::timeout;

use crate::rig::{Rig, assert_fails, until};

const PATIENCE: Duration = Duration::from_secs(60);

async fn key(rig: &Rig, request: NewKey) -> String {
    let admin = rig.admin().await;
    let (_, key) = rig.scheduler.create_key(&admin, request).await.unwrap();
    key.reveal()
}

fn named(name: &str) -> NewKey {
    NewKey {
        name: Some(name.to_owned()),
        ..NewKey::default()
    }
}

fn code(link: &str) -> &str {
    link.split_once('#').unwrap().1
}

/// The token that `maker`'s link for `person` gives.
async fn token(scheduler: &Scheduler, maker: &Caller, person: &str) -> String {
    let link = scheduler.sign_in_link(maker, Some(person)).await.unwrap();
    let token = scheduler.issue_token(code(&link.url), None).await;
    token.unwrap().reveal()
}

#[tokio::test]
async fn a_revoked_key_ends_on_every_replica_with_redis_or_without() {
    let mut rig = Rig::new().await;
    let ((replica, _running), admin) = (rig.replica().await, rig.admin().await);
    for has_redis in [true, false] {
        let key = key(&rig, named("ci")).await;
        let caller = replica.authenticate(&key).await.unwrap();
        if !has_redis {
            rig.redis = None;
        }
        rig.scheduler.revoke_key(&admin, "ci").await.unwrap();
        let here = rig.scheduler.authenticate(&key).await;
        assert_fails(here, ErrorKind::Unauthenticated, "revoked");
        timeout(PATIENCE, replica.withdrawn(&caller)).await.unwrap();
        let there = replica.authenticate(&key).await;
        assert_fails(there, ErrorKind::Unauthenticated, "revoked");
    }
}

#[tokio::test]
async fn a_key_expires_and_stays_within_its_scopes() {
    let rig = Rig::new().await;
    let (scheduler, admin) = (&rig.scheduler, rig.admin().await);
    let lasting = |seconds| NewKey {
        life: Some(Duration::from_secs(seconds)),
        ..NewKey::default()
    };
    let brief = key(&rig, lasting(1)).await;
    let has_ended = async || scheduler.authenticate(&brief).await.is_err();
    until("the key to expire", has_ended).await;

    let agent = NewKey {
        scopes: Some(vec![Permission::Sandboxes]),
        ..NewKey::default()
    };
    let agent = scheduler
        .authenticate(&key(&rig, agent).await)
        .await
        .unwrap();
    let own = scheduler
        .create(&agent, NewSandbox::default())
        .await
        .unwrap();
    let overwrite = scheduler.snapshot(&agent, own.id.as_str(), Some("prod"), true);
    assert_fails(overwrite.await, ErrorKind::Denied, "scope templates");

    let greedy = NewKey {
        scopes: Some(vec![Permission::Approve]),
        ..NewKey::default()
    };
    for (request, kind, words) in [
        (greedy, ErrorKind::Invalid, "approve is for people"),
        (lasting(0), ErrorKind::Invalid, "can last from 1"),
        (lasting(u64::MAX), ErrorKind::Invalid, "can last from 1"),
        (named("a\0"), ErrorKind::Invalid, "NUL"),
        (named("default"), ErrorKind::Conflict, "has a key named"),
    ] {
        assert_fails(scheduler.create_key(&admin, request).await, kind, words);
    }
}

#[tokio::test]
async fn a_role_holds_in_its_own_team_and_only_while_it_is_given() {
    let rig = Rig::new().await;
    let (scheduler, admin) = (&rig.scheduler, rig.admin().await);
    let team = scheduler.create_team(&admin, "web").await.unwrap().id;
    let in_web = Caller {
        team,
        ..admin.clone()
    };
    scheduler
        .set_role(&admin, "ada", Role::Viewer)
        .await
        .unwrap();
    scheduler
        .set_role(&in_web, "Ada", Role::Administrator)
        .await
        .unwrap();
    let token = token(scheduler, &in_web, "ada").await;
    let ada = async |team| scheduler.authenticate_in(&token, team).await;
    let at_home = ada(None).await.unwrap();
    assert_eq!(
        (at_home.team, at_home.person),
        (team, Some(Role::Administrator))
    );
    assert_eq!(
        ada(Some("default")).await.unwrap().person,
        Some(Role::Viewer)
    );
    for team in ["absent", "", "a\0"] {
        assert_fails(ada(Some(team)).await, ErrorKind::NotFound, "team");
    }

    // Taking somebody into one's team gives no way to become them.
    scheduler
        .set_role(&at_home, "admin", Role::Viewer)
        .await
        .unwrap();
    let link = scheduler.sign_in_link(&at_home, Some("admin")).await;
    assert_fails(link, ErrorKind::Denied, "only an operator");

    scheduler
        .set_role(&in_web, "ada", Role::Member)
        .await
        .unwrap();
    timeout(PATIENCE, scheduler.withdrawn(&at_home))
        .await
        .unwrap();
    scheduler.remove_person(&in_web, "ada").await.unwrap();
    assert_fails(ada(None).await, ErrorKind::Unauthenticated, "no longer");
    scheduler.remove_person(&admin, "ada").await.unwrap();
    scheduler
        .set_role(&in_web, "ada", Role::Member)
        .await
        .unwrap();
    assert_fails(ada(None).await, ErrorKind::Unauthenticated, "revoked");
}

#[tokio::test]
async fn a_link_works_once_and_prolongs_nobodys_sign_in() {
    let rig = Rig::new().await;
    let (scheduler, admin) = (&rig.scheduler, rig.admin().await);
    scheduler.add_operator(&admin, "ada").await.unwrap();
    let link = async || {
        scheduler
            .sign_in_link(&admin, Some("ada"))
            .await
            .unwrap()
            .url
    };
    let shared = link().await;
    let attempts = (0..8).map(|_| scheduler.start_session(code(&shared)));
    let attempts = futures::future::join_all(attempts).await;
    assert_eq!(attempts.iter().flatten().count(), 1);

    let first = token(scheduler, &admin, "ada").await;
    let first = scheduler.authenticate(&first).await.unwrap();
    let second = token(scheduler, &first, "ada").await;
    let expiry = async |caller: Caller| scheduler.me(&caller).await.unwrap().expires_at.unwrap();
    let again = scheduler.authenticate(&second).await.unwrap();
    let as_admin = scheduler.sign_in_link(&first, Some("admin")).await;
    assert_fails(as_admin, ErrorKind::Denied, "only \"admin\"");
    assert_eq!(expiry(first).await, expiry(again).await);

    let old = link().await;
    rig.sql("UPDATE sign_in_codes SET expires_at = now()").await;
    let is_refused = async |link: String| {
        let session = scheduler.start_session(code(&link)).await;
        assert_fails(session, ErrorKind::Unauthenticated, "sign-in link");
    };
    is_refused(old).await;
    let unused = link().await;
    scheduler.sign_out_everywhere(&admin, "ada").await.unwrap();
    is_refused(unused).await;
    assert!(scheduler.authenticate(&second).await.is_err());
    let last = scheduler.remove_operator(&admin, "admin").await;
    assert_fails(last, ErrorKind::Invalid, "stays an operator");
}

#[tokio::test]
async fn the_organisation_caps_the_life_and_isolation_of_every_teams_sandboxes() {
    let rig = Rig::new().await;
    let (scheduler, admin) = (&rig.scheduler, rig.admin().await);
    let team = scheduler.create_team(&admin, "web").await.unwrap().id;
    let program = Caller::program(team, "ci");
    let lasting = |seconds| NewSandbox {
        timeout: Some(Duration::from_secs(seconds)),
        ..NewSandbox::default()
    };
    let sandbox = scheduler.create(&program, lasting(7200)).await.unwrap();
    let apply = async |text: &str| {
        scheduler
            .apply_organisation_policy(&admin, text.into())
            .await
    };
    apply("sandbox.max_lifetime_seconds = 600").await.unwrap();
    let capped = scheduler.get(&program, sandbox.id.as_str()).await.unwrap();
    assert!((600..660).contains(&(capped.deadline - capped.started_at).num_seconds()));
    let too_long = scheduler.create(&program, lasting(601)).await;
    assert_fails(too_long, ErrorKind::Denied, "600 seconds");

    assert_fails(apply(" \n").await, ErrorKind::Invalid, "empty");
    // This host takes no snapshots, so the pause that the policy calls for cannot be done.
    let stricter = apply("sandbox.min_isolation = 'firecracker'").await;
    assert_fails(stricter, ErrorKind::Unavailable, "not yet under it");
    let refusal = scheduler.create(&program, lasting(60)).await.unwrap_err();
    assert!(refusal.message.contains("firecracker"), "{refusal}");
    let applied = "organisation.policy person:admin ok".to_owned();
    assert_eq!(rig.trail().await, [applied.clone(), applied]);
}
