//! Creating, naming, extending and killing.

use std::collections::HashSet;
use std::time::Duration;

use berth_model::{Isolation, OnTimeout, Resources, StartPath, State};
use berth_scheduler::{ErrorKind, NewSandbox};
use futures::future::join_all;
use tonic::Status;

use crate::rig::{Rig, assert_fails, named, until};

fn keyed() -> NewSandbox {
    NewSandbox {
        idempotency_key: Some("key".into()),
        ..named("app")
    }
}

fn full() -> Option<Status> {
    Some(Status::resource_exhausted("the host is full"))
}

#[tokio::test]
async fn a_sandbox_starts_with_its_identity_and_the_templates_defaults() {
    let rig = Rig::new().await;
    let mut request = named("app");
    request.env = [
        ("GREETING".into(), "héllo".into()),
        ("E2B_SANDBOX_ID".into(), "x".into()),
    ]
    .into();
    request.timeout = Some(Duration::from_secs(3));
    let sandbox = rig.create(request).await.unwrap();

    assert_eq!(sandbox.state(), State::Running);
    assert_eq!(sandbox.resources, Resources::default());
    assert_eq!(sandbox.start_path, Some(StartPath::Pool));
    assert_eq!(
        (sandbox.deadline - sandbox.started_at).num_milliseconds(),
        3000
    );
    assert_eq!(
        rig.scheduler.get(&rig.caller, "app").await.unwrap(),
        sandbox
    );
    let held = rig.host.held(&sandbox).unwrap();
    assert_eq!(held.deadline_unix_ms, sandbox.deadline.timestamp_millis());
    assert_eq!(held.default_user, "user");
    assert_eq!(held.env["GREETING"], "héllo");
    assert_eq!(held.env["E2B_SANDBOX"], "true");
    assert_eq!(held.env["E2B_SANDBOX_ID"], sandbox.id.as_str());
    assert_eq!(held.env["E2B_TEMPLATE_ID"], "base");

    rig.kill("app").await.unwrap();
    let env = rig.scheduler.store().sandbox_env(sandbox.team, &sandbox.id);
    assert!(env.await.unwrap().is_empty());
    assert_eq!(rig.host.held(&sandbox), None);
}

#[tokio::test]
async fn bad_requests_name_their_cause_and_leave_nothing() {
    let rig = Rig::new().await;
    type Fault = fn(&mut NewSandbox);
    let faults: [(Fault, &str); 9] = [
        (|new| new.name = Some("a b".into()), "the name"),
        (|new| new.timeout = Some(Duration::ZERO), "timeout"),
        (|new| new.timeout = Some(Duration::MAX), "timeout"),
        (|new| new.cpus = Some(0), "CPUs"),
        (|new| new.memory_mib = Some(u32::MAX), "memory"),
        (
            |new| new.metadata = [("k".into(), "\0".into())].into(),
            "NUL",
        ),
        (
            |new| new.env = [("A=B".into(), String::new())].into(),
            "'='",
        ),
        (
            |new| new.idempotency_key = Some(String::new()),
            "idempotency key",
        ),
        (
            |new| new.settings.min_isolation = Some(Isolation::Firecracker),
            "firecracker",
        ),
    ];
    for (fault, cause) in faults {
        let mut request = NewSandbox::default();
        fault(&mut request);
        assert_fails(rig.create(request).await, ErrorKind::Invalid, cause);
    }
    let unknown = NewSandbox {
        template: Some("nope".into()),
        ..NewSandbox::default()
    };
    assert_fails(
        rig.create(unknown).await,
        ErrorKind::NotFound,
        "template \"nope\"",
    );
    assert_eq!(rig.rows().await, 0);
    assert_eq!(rig.host.script().starts_asked, 0);
}

#[tokio::test]
async fn one_idempotency_key_makes_one_sandbox_across_replicas() {
    let rig = Rig::new().await;
    let (replica, _running) = rig.replica().await;
    let schedulers = [&rig.scheduler, &replica].into_iter().cycle().take(20);
    let created = join_all(schedulers.map(|each| each.create(&rig.caller, keyed()))).await;
    let ids: HashSet<_> = created.into_iter().map(|each| each.unwrap().id).collect();
    assert_eq!((ids.len(), rig.host.script().starts_asked), (1, 1));

    let mut other = keyed();
    other.env.insert("NEW".into(), "value".into());
    assert_fails(
        rig.create(other).await,
        ErrorKind::Conflict,
        "different request",
    );
    rig.kill("app").await.unwrap();
    assert_fails(rig.create(keyed()).await, ErrorKind::Gone, "killed");
}

#[tokio::test]
async fn a_name_belongs_to_one_sandbox_until_it_ends() {
    let rig = Rig::new().await;
    let created = join_all((0..8).map(|_| rig.create(named("app")))).await;
    let (won, lost): (Vec<_>, Vec<_>) = created.into_iter().partition(Result::is_ok);
    assert_eq!(won.len(), 1);
    for outcome in lost {
        assert_fails(outcome, ErrorKind::Conflict, "\"app\" already exists");
    }
    rig.kill("app").await.unwrap();
    assert_fails(
        rig.kill("app").await,
        ErrorKind::Gone,
        "killed by key:default",
    );
    let second = rig.create(named("app")).await.unwrap();
    assert_eq!(rig.scheduler.get(&rig.caller, "app").await.unwrap(), second);
}

#[tokio::test]
async fn a_full_host_leaves_no_row_name_or_key_behind() {
    let rig = Rig::new().await;
    rig.host.script().refusal = full();
    for outcome in join_all((0..4).map(|_| rig.create(keyed()))).await {
        assert_fails(outcome, ErrorKind::Full, "the host is full");
    }
    assert_eq!(rig.rows().await, 0);
    rig.host.script().refusal = None;
    rig.create(keyed()).await.unwrap();
}

#[tokio::test]
async fn a_refused_placement_tries_another_host_under_a_new_generation() {
    let rig = Rig::new().await;
    let other = rig.add_host().await;
    rig.host.script().refusal = full();
    let mut generations = HashSet::new();
    for _ in 0..6 {
        let sandbox = rig.sandbox().await;
        assert_eq!(sandbox.host, other.id);
        let held = other.held(&sandbox).unwrap().sandbox.unwrap();
        assert_eq!(held.generation, sandbox.lifecycle.generation);
        generations.insert(held.generation);
    }
    assert!(generations.contains(&2));
}

#[tokio::test]
async fn a_sandbox_that_never_becomes_ready_can_be_killed() {
    let rig = Rig::new().await;
    let stuck = rig.host.start_gate.write().await;
    let (created, ()) = tokio::join!(rig.create(named("app")), async {
        until("the start", async || rig.host.script().starts_asked == 1).await;
        let access = rig.scheduler.access(&rig.caller, "app").await;
        assert_fails(access, ErrorKind::NotRunning, "is starting");
        rig.kill("app").await.unwrap();
        assert_eq!(rig.in_state(State::Starting).await, []);
        // The host starts it after all, as if the kill had overtaken the start.
        drop(stuck);
    });
    assert_fails(created, ErrorKind::Gone, "killed");
    assert_eq!(rig.host.report().await.kill.len(), 1);
    rig.create(named("app")).await.unwrap();
}

#[tokio::test]
async fn a_creator_who_hangs_up_keeps_the_sandbox_only_with_an_idempotency_key() {
    let rig = Rig::new().await;
    let stuck = rig.host.start_gate.write().await;
    tokio::select! {
        _ = join_all([rig.create(keyed()), rig.create(named("other"))]) => panic!("no start can end"),
        () = until("both starts", async || rig.host.script().starts_asked == 2) => {}
    }
    drop(stuck);
    let kept = rig.create(keyed()).await.unwrap();
    until("the other to end", async || {
        rig.in_state(State::Ended).await.len() == 1 && rig.host.script().running.len() == 1
    })
    .await;
    assert_eq!(rig.in_state(State::Running).await, [kept]);
}

#[tokio::test]
async fn a_slow_start_does_not_use_up_a_short_life() {
    let rig = Rig::new().await;
    let (timeout, stuck) = (
        Duration::from_millis(150),
        rig.host.start_gate.write().await,
    );
    let request = NewSandbox {
        timeout: Some(timeout),
        ..NewSandbox::default()
    };
    let (created, released_at) = tokio::join!(rig.create(request), async {
        until("the start", async || rig.host.script().starts_asked == 1).await;
        tokio::time::sleep(timeout * 2).await;
        drop(stuck);
        chrono::Utc::now()
    });
    assert!(created.unwrap().deadline > released_at);
}

#[tokio::test]
async fn connecting_only_extends_and_keeps_settings_while_a_timeout_may_shorten() {
    let rig = Rig::new().await;
    let (scheduler, caller, seconds) = (&rig.scheduler, &rig.caller, Duration::from_secs);
    let mut request = named("app");
    request.timeout = Some(seconds(1800));
    request.settings.on_timeout = OnTimeout::Pause;
    request.settings.auto_resume = true;
    let created = rig.create(request).await.unwrap();
    let connect = async |timeout| {
        let connected = scheduler
            .connect(caller, "app", Some(seconds(timeout)))
            .await;
        connected.unwrap().sandbox
    };
    let on_host = || rig.host.held(&created).unwrap().deadline_unix_ms;

    assert_eq!(connect(300).await, created);
    let (longest, _) = tokio::join!(connect(7200), join_all([3600, 60, 5000].map(connect)));
    assert!(longest.deadline > created.deadline + seconds(5000));
    assert_eq!(longest.settings.on_timeout, OnTimeout::Pause);
    assert!(longest.settings.auto_resume);
    assert_eq!(on_host(), longest.host_deadline().timestamp_millis());

    let shortened = scheduler
        .set_timeout(caller, "app", seconds(60))
        .await
        .unwrap();
    assert!(shortened.deadline < created.deadline);
    assert_eq!(on_host(), shortened.host_deadline().timestamp_millis());
}
