//! Secrets, the master key and identity tokens.

use berth_model::{Access, Caller, Sandbox};
use berth_proto::host::{GetRulesRequest, IdentityTokenRequest, Secret};
use berth_scheduler::{ErrorKind, NewSandbox, Scheduler, SchedulerConfig, SecretChange};
use chrono::{TimeDelta, Utc};
use jsonwebtoken::{Algorithm, DecodingKey, Validation};
use serde_json::{Value, json};

use crate::rig::{Rig, assert_fails};

fn value(text: &str) -> SecretChange {
    SecretChange {
        value: Some(text.to_owned()),
        ..SecretChange::default()
    }
}

fn bound(change: SecretChange, hosts: &[&str]) -> SecretChange {
    let hosts = Some(hosts.iter().map(|&host| host.to_owned()).collect());
    SecretChange { hosts, ..change }
}

fn asking(access: Value) -> NewSandbox {
    let access: Access = serde_json::from_value(access).unwrap();
    NewSandbox {
        access,
        ..NewSandbox::default()
    }
}

fn held(rig: &Rig, sandbox: &Sandbox) -> Vec<Secret> {
    rig.host.held(sandbox).unwrap().rules.unwrap().secrets
}

#[tokio::test]
async fn a_host_gets_only_the_secrets_that_its_sandbox_uses_and_every_change_to_them() {
    let rig = Rig::new().await;
    let (scheduler, admin) = (&rig.scheduler, rig.admin().await);
    let first = bound(value("one"), &["HTTPS://API.a.test./"]);
    scheduler
        .create_secret(&admin, "API_KEY", first)
        .await
        .unwrap();
    scheduler
        .create_secret(&admin, "unused", value("other"))
        .await
        .unwrap();
    let sandbox = rig
        .create(asking(json!({ "secrets": ["API_KEY"] })))
        .await
        .unwrap();

    let [secret] = held(&rig, &sandbox).try_into().unwrap();
    assert_eq!(secret.value, "one");
    assert!(
        secret.hosts[0].starts_with("api.a.test"),
        "{:?}",
        secret.hosts
    );
    assert_eq!(
        rig.host.held(&sandbox).unwrap().env["API_KEY"],
        secret.placeholder
    );

    let expiry = Utc::now() + TimeDelta::hours(1);
    let expires_at = Some(expiry);
    let second = SecretChange {
        expires_at,
        ..value("two")
    };
    let updated = scheduler
        .update_secret(&rig.caller, "api_key", second)
        .await
        .unwrap();
    assert_eq!((updated.version, updated.hosts), (2, secret.hosts));
    let [secret] = held(&rig, &sandbox).try_into().unwrap();
    assert_eq!(
        (&*secret.value, secret.expires_unix_ms),
        ("two", expiry.timestamp_millis())
    );

    rig.sql("UPDATE secrets SET expires_at = now() - interval '1 minute'")
        .await;
    let late = rig.create(asking(json!({ "secrets": ["API_KEY"] })));
    assert_fails(late.await, ErrorKind::Invalid, "expired");
    scheduler
        .remove_secret(&admin, &updated.id.to_string())
        .await
        .unwrap();
    assert_eq!(held(&rig, &sandbox), []);
}

#[tokio::test]
async fn a_key_cannot_free_a_secret_from_its_hosts_and_another_team_cannot_see_it() {
    let rig = Rig::new().await;
    let (scheduler, key) = (&rig.scheduler, &rig.caller);
    let secret = bound(value("one"), &["a.test"]);
    let secret = scheduler
        .create_secret(&rig.admin().await, "token", secret)
        .await
        .unwrap();

    for hosts in [&["b.test"][..], &["a.test", "b.test"], &[]] {
        let rebind = scheduler.set_secret(key, "TOKEN", bound(SecretChange::default(), hosts));
        assert_fails(rebind.await, ErrorKind::Denied, "only a person");
    }
    assert_fails(
        scheduler.remove_secret(key, "token").await,
        ErrorKind::Denied,
        "only a person",
    );
    assert_fails(
        scheduler.create_secret(key, "Token", value("x")).await,
        ErrorKind::Conflict,
        "exists",
    );
    assert_eq!(scheduler.secret(key, "token").await.unwrap(), secret);

    let team = scheduler.store().ensure_team("other").await.unwrap();
    let stranger = Caller {
        team,
        ..rig.admin().await
    };
    assert_fails(
        scheduler.secret(&stranger, &secret.id.to_string()).await,
        ErrorKind::NotFound,
        "",
    );
    let borrowing = scheduler.create(&stranger, asking(json!({ "secrets": ["token"] })));
    assert_fails(borrowing.await, ErrorKind::Invalid, "was not found");
}

#[tokio::test]
async fn rotation_retires_the_old_key_and_changes_nothing_else() {
    let mut rig = Rig::new().await;
    rig.scheduler
        .create_secret(&rig.caller, "token", value("one"))
        .await
        .unwrap();
    let sandbox = rig
        .create(asking(json!({ "secrets": ["token"] })))
        .await
        .unwrap();
    let stable = |scheduler: &Scheduler| {
        (
            scheduler.tokens(&sandbox.id).access,
            scheduler.identity_keys(),
        )
    };
    let before = stable(&rig.scheduler);
    rig.scheduler.seal_audit().await.unwrap();

    let old = std::mem::replace(&mut rig.config.master_key, [8; 32]);
    rig.config.retired_master_keys = vec![old];
    rig.restart().await;
    rig.config.retired_master_keys.clear();
    rig.restart().await;

    assert_eq!(stable(&rig.scheduler), before);
    let start = rig.host.held(&sandbox).unwrap();
    let request = GetRulesRequest {
        host: rig.host.id.to_string(),
        sandbox: start.sandbox,
    };
    let rules = rig.host.control().get_rules(request).await.unwrap();
    assert_eq!(Some(rules.into_inner()), start.rules);
    assert_eq!(
        rig.scheduler
            .verify_audit(&rig.caller)
            .await
            .unwrap()
            .faults,
        []
    );
    let store = rig.scheduler.store().clone();
    let stale = Scheduler::start(store, SchedulerConfig::new(old), Default::default());
    assert_fails(stale.await, ErrorKind::Invalid, "another master key");
}

#[tokio::test]
async fn an_identity_token_verifies_against_the_published_keys() {
    let rig = Rig::new().await;
    let declared = json!({ "identity_tokens": { "aws": { "audience": "sts.test", "tokenType": "JWT-SVID" } } });
    let sandbox = rig.create(asking(declared)).await.unwrap();
    let issue = async |name: &str| {
        let request = IdentityTokenRequest {
            host: rig.host.id.to_string(),
            sandbox: rig.host.held(&sandbox).unwrap().sandbox,
            name: name.to_owned(),
        };
        rig.host.control().identity_token(request).await
    };
    assert!(issue("undeclared").await.is_err());

    let token = issue("aws").await.unwrap().into_inner().token;
    let key_id = jsonwebtoken::decode_header(&token).unwrap().kid.unwrap();
    let key = DecodingKey::from_jwk(rig.scheduler.identity_keys().find(&key_id).unwrap()).unwrap();
    let mut validation = Validation::new(Algorithm::ES256);
    validation.set_audience(&["sts.test"]);
    validation.set_issuer(&[rig.scheduler.public_url()]);
    let claims = jsonwebtoken::decode::<Value>(&token, &key, &validation)
        .unwrap()
        .claims;
    assert_eq!(claims["sandbox"], sandbox.id.as_str());
    assert_eq!(
        claims["exp"].as_i64().unwrap() - claims["iat"].as_i64().unwrap(),
        300
    );
}
