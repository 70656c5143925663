//! Leases, drains and several replicas.

use std::time::Duration;

use berth_model::{Sandbox, State, Wanted};
use berth_proto::host::HostRequest;
use berth_scheduler::{ErrorKind, HostState, NewSandbox, Resume};
use tonic::Status;

use crate::host::ScriptedHost;
use crate::rig::{Rig, assert_fails, until};

impl Rig {
    /// As if the control plane had been up for an hour since it last heard the first host.
    async fn outlast_lease(&self) {
        let silence =
            sqlx::query("UPDATE hosts SET heard_at = heard_at - interval '1 hour' WHERE id = $1");
        silence
            .bind(self.host.id.0)
            .execute(&self.db)
            .await
            .unwrap();
    }

    async fn paused(&self) -> Sandbox {
        let id = self.sandbox().await.id;
        self.scheduler
            .pause(&self.caller, id.as_str(), true)
            .await
            .unwrap()
    }

    async fn resume(&self, sandbox: &Sandbox) -> Result<Sandbox, berth_scheduler::Error> {
        let resumed = self
            .scheduler
            .resume(&self.caller, sandbox.id.as_str(), Resume::default());
        Ok(resumed.await?.sandbox)
    }

    async fn drain(&self) {
        let (admin, host) = (self.admin().await, self.host.id.to_string());
        self.scheduler
            .set_draining(&admin, &host, true)
            .await
            .unwrap();
    }

    async fn until_on(&self, host: &ScriptedHost, sandbox: &Sandbox, generation: u64) -> Sandbox {
        self.report_until("the move", async || {
            host.report().await;
            let now = self.get(sandbox).await.unwrap();
            (now.host, now.state(), now.lifecycle.generation)
                == (host.id, State::Running, generation)
        })
        .await;
        self.get(sandbox).await.unwrap()
    }
}

#[tokio::test]
async fn a_silent_hosts_sandboxes_are_lost_and_it_must_end_them_when_it_returns() {
    let rig = Rig::fleet().await;
    let sandbox = rig.sandbox().await;
    assert_eq!(rig.host.report().await.lease_ms, 300_000);
    rig.outlast_lease().await;
    until("the loss", async || rig.get(&sandbox).await.is_err()).await;
    assert_fails(
        rig.get(&sandbox).await,
        ErrorKind::Gone,
        "its lease ran out",
    );
    let admin = rig.admin().await;
    let state = async || rig.scheduler.hosts(&admin).await.unwrap()[0].state;
    assert_eq!(state().await, HostState::Lost);

    assert_eq!(rig.host.report().await.kill.len(), 1);
    assert_eq!(state().await, HostState::Ready);
    assert!(
        rig.trail()
            .await
            .contains(&"host.lose system failed".to_owned())
    );
}

#[tokio::test]
async fn a_lost_host_gets_no_lease_for_what_was_not_yet_given_up() {
    let rig = Rig::fleet().await;
    rig.sandbox().await;
    rig.host.report().await;
    rig.sql("UPDATE hosts SET lost = true").await;
    assert_eq!(rig.host.report().await.kill.len(), 1);
}

#[tokio::test]
async fn the_control_planes_own_downtime_does_not_count() {
    let rig = Rig::fleet().await;
    rig.sandbox().await;
    rig.sql(
        "UPDATE hosts SET seen_at = seen_at - interval '1 day';
         UPDATE fleet_clock SET ticked_at = ticked_at - interval '1 day'",
    )
    .await;
    let ticked = "SELECT ticked_at > now() - interval '1 hour' FROM fleet_clock";
    until("a tick", async || {
        sqlx::query_scalar(ticked).fetch_one(&rig.db).await.unwrap()
    })
    .await;
    let lost = rig
        .scheduler
        .store()
        .mark_lost_hosts(Duration::from_secs(600));
    assert_eq!(lost.await.unwrap(), [""; 0]);
    assert_eq!(rig.host.report().await.kill, []);
}

#[tokio::test]
async fn nor_does_a_time_in_which_no_host_of_several_can_reach_it() {
    let rig = Rig::fleet().await;
    rig.add_host().await;
    let uptime_after_a_tick = async || -> String {
        let tick = rig
            .scheduler
            .store()
            .tick_fleet_clock(Duration::from_secs(300));
        tick.await.unwrap();
        let uptime = sqlx::query_scalar("SELECT uptime::text FROM fleet_clock");
        uptime.fetch_one(&rig.db).await.unwrap()
    };
    rig.sql("UPDATE hosts SET heard_at = heard_at - interval '400 seconds'")
        .await;
    let stopped = uptime_after_a_tick().await;
    assert_eq!(uptime_after_a_tick().await, stopped);
    rig.host.report().await;
    assert_ne!(uptime_after_a_tick().await, stopped);
}

#[tokio::test]
async fn a_host_agent_that_only_ever_starts_does_not_keep_its_sandboxes_for_ever() {
    let mut rig = Rig::fleet().await;
    let is_heard_after_keep_alive = async |rig: &Rig| -> bool {
        rig.sql("UPDATE hosts SET heard_at = NULL").await;
        let host = rig.host.id.to_string();
        rig.host
            .control()
            .keep_alive(HostRequest { host })
            .await
            .unwrap();
        let heard = sqlx::query_scalar("SELECT heard_at IS NOT NULL FROM hosts");
        heard.fetch_one(&rig.db).await.unwrap()
    };
    assert!(is_heard_after_keep_alive(&rig).await);
    rig.sql("UPDATE hosts SET seen_at = seen_at - interval '1 hour'")
        .await;
    rig.restart().await;
    assert!(!is_heard_after_keep_alive(&rig).await);
}

#[tokio::test]
async fn a_move_that_fails_everywhere_is_taken_up_again() {
    let mut rig = Rig::fleet().await;
    let sandbox = rig.paused().await;
    rig.host.script().refusal = Some(Status::unavailable("the object store failed"));
    rig.sql("UPDATE sandboxes SET wanted = 'running'").await;
    rig.report_until("both attempts", async || {
        let lifecycle = rig.get(&sandbox).await.unwrap().lifecycle;
        assert_eq!(lifecycle.wanted, Wanted::Running);
        (lifecycle.observed, lifecycle.generation) == (State::Paused, 3)
    })
    .await;
    rig.host.script().refusal = None;
    // Another replica need not wait out this one's rest.
    rig.restart().await;
    rig.until_on(&rig.host, &sandbox, 4).await;
}

#[tokio::test]
async fn a_resume_that_went_unanswered_goes_nowhere_else_until_the_lease_has_run_out() {
    let rig = Rig::fleet().await;
    let sandbox = rig.paused().await;
    rig.host.report().await;
    let other = rig
        .add_host_with(|script| script.free_memory_mib = 600)
        .await;
    rig.host.script().loses_answers = true;
    for _ in 0..2 {
        assert_fails(
            rig.resume(&sandbox).await,
            ErrorKind::Unavailable,
            "cannot be reached",
        );
    }
    assert!(rig.host.held(&sandbox).is_some());
    assert_eq!(other.script().starts_asked, 0);

    rig.outlast_lease().await;
    until("the pause to stand again", async || {
        rig.get(&sandbox).await.unwrap().state() == State::Paused
    })
    .await;
    rig.drain().await;
    assert_eq!(rig.resume(&sandbox).await.unwrap().host, other.id);
    assert_eq!(rig.host.report().await.kill.len(), 1);
}

#[tokio::test]
async fn replicas_take_turns_and_share_idempotency_keys() {
    let rig = Rig::fleet().await;
    let (second, _running) = rig.replica().await;
    let request = NewSandbox {
        idempotency_key: Some("once".into()),
        ..NewSandbox::default()
    };
    let (here, there) = tokio::join!(
        rig.create(request.clone()),
        second.create(&rig.caller, request)
    );
    let id = here.unwrap().id;
    assert_eq!(there.unwrap().id, id);

    let (caller, replicas) = (&rig.caller, [&rig.scheduler, &second]);
    let pauses =
        futures::future::join_all(replicas.map(|at| at.pause(caller, id.as_str(), true))).await;
    assert_eq!(pauses.iter().filter(|pause| pause.is_ok()).count(), 1);
    assert_eq!(rig.host.script().snapshots_taken, 1);

    let resumes =
        futures::future::join_all(replicas.map(|at| at.connect(caller, id.as_str(), None))).await;
    let resumed = resumes
        .into_iter()
        .filter(|resume| resume.as_ref().unwrap().resumed);
    assert_eq!(resumed.count(), 1);
    assert_eq!(rig.host.script().starts_asked, 2);
}

#[tokio::test]
async fn a_drain_keeps_the_deadline_and_a_stale_route_still_arrives() {
    let rig = Rig::fleet().await;
    let sandbox = rig.sandbox().await;
    let stale = rig
        .scheduler
        .access(&rig.caller, sandbox.id.as_str())
        .await
        .unwrap();
    rig.drain().await;
    assert_fails(
        rig.create(NewSandbox::default()).await,
        ErrorKind::Unavailable,
        "no host",
    );
    assert_eq!(rig.host.report().await.pools, []);
    let (admin, host) = (rig.admin().await, rig.host.id.to_string());
    assert_fails(
        rig.scheduler.remove_host(&admin, &host, false).await,
        ErrorKind::Conflict,
        "holds 1",
    );

    let other = rig.add_host_with(|_| {}).await;
    let moved = rig.until_on(&other, &sandbox, 2).await;
    assert!(moved.deadline >= sandbox.deadline);
    assert!(moved.deadline - moved.started_at <= sandbox.deadline - sandbox.started_at);
    assert_eq!(rig.host.held(&sandbox), None);
    rig.scheduler
        .guest(&stale, "test", Default::default())
        .await
        .unwrap();
    rig.scheduler
        .remove_host(&admin, &host, false)
        .await
        .unwrap();
}

#[tokio::test]
async fn a_sandbox_that_no_other_host_can_restore_runs_on_where_it_was() {
    let rig = Rig::fleet().await;
    let sandbox = rig.sandbox().await;
    let misfit = Status::failed_precondition("it needs the CPU feature avx2");
    let _other = rig
        .add_host_with(|script| script.refusal = Some(misfit))
        .await;
    rig.drain().await;
    rig.until_on(&rig.host, &sandbox, 3).await;
}

#[tokio::test]
async fn a_move_that_was_cut_short_is_finished() {
    let rig = Rig::fleet().await;
    let sandbox = rig.paused().await;
    rig.sql("UPDATE sandboxes SET wanted = 'running'").await;
    rig.until_on(&rig.host, &sandbox, 2).await;
}

#[tokio::test]
async fn memory_is_resumed_on_its_own_platform_before_a_roomier_one() {
    let rig = Rig::fleet().await;
    let sandbox = rig.paused().await;
    rig.drain().await;
    let _roomier = rig
        .add_host_with(|script| script.platform = "gvisor other")
        .await;
    let alike = rig
        .add_host_with(|script| script.free_memory_mib = 600)
        .await;
    assert_eq!(rig.resume(&sandbox).await.unwrap().host, alike.id);
}

#[tokio::test]
async fn only_an_operator_sees_or_changes_hosts() {
    let rig = Rig::fleet().await;
    let (scheduler, key, host) = (&rig.scheduler, &rig.caller, rig.host.id.to_string());
    assert_fails(scheduler.hosts(key).await, ErrorKind::Denied, "");
    assert_fails(scheduler.join_token(key, None).await, ErrorKind::Denied, "");
    assert_fails(
        scheduler.set_draining(key, &host, true).await,
        ErrorKind::Denied,
        "",
    );
    assert_fails(
        scheduler.remove_host(key, &host, true).await,
        ErrorKind::Denied,
        "",
    );
}
