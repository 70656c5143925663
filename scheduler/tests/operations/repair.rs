//! Reports, crashes and outages.

use std::time::Duration;

use berth_model::{EndCause, State};
use berth_proto::guest::Request;
use berth_proto::host as proto;
use berth_scheduler::{ErrorKind, NewSandbox};
use tonic::Status;

use crate::rig::{Rig, assert_fails, named, until};

#[tokio::test]
async fn every_call_on_a_dead_sandbox_says_why_it_died() {
    let rig = Rig::new().await;
    let (scheduler, caller, sandbox) = (&rig.scheduler, &rig.caller, rig.sandbox().await);
    let route = scheduler.route(&sandbox.id).await.unwrap();
    rig.host.end(
        &sandbox,
        proto::EndCause::OutOfMemory,
        "it ran out\0of memory",
    );
    rig.host.report().await;

    let id = sandbox.id.as_str();
    for outcome in [
        scheduler.get(caller, id).await.map(drop),
        scheduler.access(caller, id).await.map(drop),
        scheduler.route(&sandbox.id).await.map(drop),
        scheduler.connect(caller, id, None).await.map(drop),
        scheduler
            .set_timeout(caller, id, Duration::ZERO)
            .await
            .map(drop),
        scheduler.metrics(caller, id).await.map(drop),
        scheduler.logs(caller, id, 0).await.map(drop),
        scheduler
            .guest(&route, "test", Request::default())
            .await
            .map(drop),
        scheduler.kill(caller, id).await,
    ] {
        assert_fails(outcome, ErrorKind::Gone, "has ended: it ran out of memory");
    }
    let ended = rig.in_state(State::Ended).await.remove(0);
    assert_eq!(ended.end.unwrap().cause, EndCause::OutOfMemory);
}

#[tokio::test]
async fn reports_from_before_a_start_do_not_lose_the_sandbox() {
    let rig = Rig::new().await;
    let stale = rig.host.compose_report();
    let (kept, vanished) = (rig.sandbox().await, rig.sandbox().await);
    rig.host.script().running.remove(vanished.id.as_str());
    until("the loss to be noticed", async || {
        rig.host.send(stale.clone()).await;
        rig.get(&vanished).await.is_err()
    })
    .await;
    assert_fails(
        rig.get(&vanished).await,
        ErrorKind::Gone,
        "its host lost it",
    );
    // It waits for any repair of this sandbox that is still under way.
    let connected = rig.scheduler.connect(&rig.caller, kept.id.as_str(), None);
    connected.await.unwrap();
    assert_eq!(rig.host.report().await.kill, []);
}

#[tokio::test]
async fn a_host_is_told_to_kill_what_is_unknown_outdated_or_anothers() {
    let rig = Rig::new().await;
    let sandbox = rig.sandbox().await;
    let mut report = rig.host.compose_report();
    for (id, generation) in [("unknown", 1), (sandbox.id.as_str(), 0)] {
        let id = id.to_owned();
        report.running.push(proto::RunningSandbox {
            sandbox: Some(proto::SandboxRef { id, generation }),
            ..Default::default()
        });
    }
    assert_eq!(rig.host.send(report.clone()).await.kill.len(), 2);
    let held = rig.host.held(&sandbox).unwrap();

    let other = rig.add_host().await;
    let claim = proto::HostReport {
        running: report.running,
        ended: vec![proto::EndedSandbox {
            sandbox: held.sandbox.clone(),
            ..Default::default()
        }],
        ..other.compose_report()
    };
    assert_eq!(other.send(claim).await.kill.len(), 3);
    assert_eq!(rig.get(&sandbox).await.unwrap(), sandbox);
    for (host, allowed) in [(&rig.host, true), (&other, false)] {
        let request = proto::GetRulesRequest {
            host: host.id.to_string(),
            sandbox: held.sandbox.clone(),
        };
        assert_eq!(host.control().get_rules(request).await.is_ok(), allowed);
    }
}

#[tokio::test]
async fn a_kill_and_a_deadline_that_missed_the_host_reach_it_after_a_restart() {
    let mut rig = Rig::new().await;
    let (doomed, extended) = (rig.sandbox().await, rig.sandbox().await);
    rig.host.script().refusal = Some(Status::unavailable("stopping"));
    let killed = rig.kill(doomed.id.as_str()).await;
    assert_fails(killed, ErrorKind::Unavailable, "will be ended");
    let (id, hour) = (extended.id.as_str(), Duration::from_secs(3600));
    let moved = rig.scheduler.set_timeout(&rig.caller, id, hour).await;
    assert_fails(moved, ErrorKind::Unavailable, "stopping");

    rig.restart().await;
    rig.host.script().refusal = None;
    let deadline = rig.get(&extended).await.unwrap().deadline;
    assert!(deadline > extended.deadline);
    rig.report_until("both repairs", async || {
        rig.in_state(State::Ended).await[0].lifecycle.observed == State::Ended
            && rig.host.held(&extended).unwrap().deadline_unix_ms == deadline.timestamp_millis()
    })
    .await;
    assert_eq!(rig.host.held(&doomed), None);
    assert_fails(rig.get(&doomed).await, ErrorKind::Gone, "killed by");
}

#[tokio::test]
async fn an_interrupted_create_is_finished_and_its_retry_gets_the_sandbox() {
    let mut rig = Rig::new().await;
    let request = NewSandbox {
        idempotency_key: Some("key".into()),
        env: [("KEPT".into(), "yes".into())].into(),
        ..NewSandbox::default()
    };
    let unheard = rig.create(request.clone()).await.unwrap();
    let unrecorded = rig.sandbox().await;
    // As a crash leaves them: one before the host heard of it, one before its answer was written.
    rig.sql("UPDATE sandboxes SET observed = 'starting', has_run = false")
        .await;
    rig.host.script().running.remove(unheard.id.as_str());
    rig.restart().await;

    let repaired = async || rig.in_state(State::Running).await.len() == 2;
    let (retried, ()) = tokio::join!(
        rig.create(request),
        rig.report_until("both starts", repaired)
    );
    assert_eq!(retried.unwrap().id, unheard.id);
    assert_eq!(rig.host.held(&unheard).unwrap().env["KEPT"], "yes");
    assert!(rig.host.held(&unrecorded).is_some());
}

#[tokio::test]
async fn after_a_restart_calls_work_before_any_report() {
    let mut rig = Rig::new().await;
    let sandbox = rig.sandbox().await;
    let token = rig.scheduler.tokens(&sandbox.id).access;
    assert!(rig.scheduler.ready());
    rig.restart().await;

    let route = rig.scheduler.route(&sandbox.id).await.unwrap();
    assert_eq!(route.tokens.access, token);
    rig.scheduler
        .guest(&route, "test", Request::default())
        .await
        .unwrap();
    assert!(!rig.scheduler.ready());
    rig.host.report().await;
    assert!(rig.scheduler.ready());
}

#[tokio::test]
async fn old_ends_and_abandoned_starts_are_pruned_and_nothing_else() {
    let mut rig = Rig::new().await;
    for name in ["old-end", "new-end", "abandoned", "restarting", "running"] {
        rig.create(named(name)).await.unwrap();
    }
    rig.kill("old-end").await.unwrap();
    rig.kill("new-end").await.unwrap();
    rig.sql(
        "UPDATE sandboxes SET started_at = now() - interval '2 days';
         UPDATE sandboxes SET ended_at = now() - interval '25 hours' WHERE name = 'old-end';
         UPDATE sandboxes SET observed = 'starting' WHERE name = 'restarting';
         UPDATE sandboxes SET observed = 'starting', has_run = false WHERE name = 'abandoned'",
    )
    .await;
    rig.restart().await;
    until("the pruning", async || rig.rows().await < 5).await;
    let names = sqlx::query_scalar("SELECT name FROM sandboxes ORDER BY name");
    let names: Vec<String> = names.fetch_all(&rig.db).await.unwrap();
    assert_eq!(names, ["new-end", "restarting", "running"]);
}

#[tokio::test]
async fn losing_redis_loses_nothing_and_it_is_used_again_when_it_is_back() {
    let mut rig = Rig::new().await;
    let (kept, doomed) = (rig.sandbox().await, rig.sandbox().await);
    rig.redis.take().unwrap().stop().await;

    rig.host.report().await;
    rig.sandbox().await;
    rig.kill(doomed.id.as_str()).await.unwrap();
    assert_fails(
        rig.scheduler.route(&doomed.id).await,
        ErrorKind::Gone,
        "killed",
    );
    let (replica, _running) = rig.replica().await;
    replica.route(&kept.id).await.unwrap();
    replica
        .create(&rig.caller, NewSandbox::default())
        .await
        .unwrap();

    rig.restart_redis().await;
    until("a route in the new Redis", async || {
        rig.scheduler.route(&kept.id).await.unwrap();
        replica.store().route(&kept.id).await.is_some()
    })
    .await;
    let mut wakeups = replica.store().wakeups();
    until("a wake-up through the new Redis", async || {
        rig.scheduler
            .store()
            .wake(berth_store::Wakeup::Credentials)
            .await;
        wakeups.try_recv().is_ok()
    })
    .await;
}
