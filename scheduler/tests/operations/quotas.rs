//! Quotas, rate limits and usage.

use std::time::Duration;

use berth_model::State;
use berth_model::quota::{InUse, Quota, Step, Usage, UsageFilter};
use berth_scheduler::{ErrorKind, NewSandbox, PageRequest, Scheduler};
use futures::future::join_all;
use tonic::Status;

use crate::rig::{Rig, assert_fails, until};

async fn limit(rig: &Rig, change: impl FnOnce(&mut Quota)) {
    let mut quota = Quota::default();
    change(&mut quota);
    let admin = rig.admin().await;
    rig.scheduler.set_quota(&admin, quota).await.unwrap();
}

async fn in_use(rig: &Rig) -> InUse {
    rig.scheduler.quota(&rig.caller).await.unwrap().1
}

#[tokio::test]
async fn forty_creates_on_two_replicas_against_a_quota_of_five_make_five() {
    let rig = Rig::new().await;
    let (other, _running) = rig.replica().await;
    limit(&rig, |quota| quota.sandboxes = Some(5)).await;
    for _ in 0..3 {
        let replicas = [&rig.scheduler, &other].into_iter().cycle().take(40);
        let creates = replicas.map(|replica| replica.create(&rig.caller, NewSandbox::default()));
        let metering = other.store().meter(Duration::ZERO);
        let (outcomes, metered) = tokio::join!(join_all(creates), metering);
        metered.unwrap();
        let (made, refused): (Vec<_>, Vec<_>) = outcomes.into_iter().partition(Result::is_ok);
        assert_eq!((made.len(), rig.host.script().running.len()), (5, 5));
        for outcome in refused {
            assert_fails(
                outcome,
                ErrorKind::Exhausted,
                "quota of 5 running sandboxes",
            );
        }
        for sandbox in rig.in_state(State::Running).await {
            rig.kill(sandbox.id.as_str()).await.unwrap();
        }
        assert_eq!(in_use(&rig).await, InUse::default());
    }
}

#[tokio::test]
async fn cpus_and_memory_are_added_up_and_a_failed_start_gives_its_share_back() {
    let rig = Rig::new().await;
    limit(&rig, |quota| {
        (quota.cpus, quota.memory_mib) = (Some(4), Some(1024));
    })
    .await;
    let sized = |cpus, memory_mib| NewSandbox {
        cpus: Some(cpus),
        memory_mib: Some(memory_mib),
        ..NewSandbox::default()
    };
    rig.create(sized(3, 512)).await.unwrap();
    let exhausted = ErrorKind::Exhausted;
    assert_fails(rig.create(sized(2, 128)).await, exhausted, "4 CPUs");
    assert_fails(rig.create(sized(1, 513)).await, exhausted, "1024 MiB of");
    let denial = "sandbox.create key:default denied".to_owned();
    assert!(rig.trail().await.contains(&denial));

    rig.host.script().refusal = Some(Status::invalid_argument("no"));
    assert_fails(rig.create(sized(1, 512)).await, ErrorKind::Invalid, "no");
    rig.host.script().refusal = None;
    rig.create(sized(1, 512)).await.unwrap();
}

#[tokio::test]
async fn a_repeat_of_the_create_that_filled_the_quota_is_answered() {
    let rig = Rig::new().await;
    limit(&rig, |quota| quota.sandboxes = Some(1)).await;
    let request = NewSandbox {
        idempotency_key: Some("once".into()),
        ..NewSandbox::default()
    };
    let first = rig.create(request.clone()).await.unwrap();
    assert_eq!(rig.create(request).await.unwrap().id, first.id);
}

#[tokio::test]
async fn replicas_share_a_rate_limit_and_keep_one_without_redis() {
    let mut rig = Rig::new().await;
    let (other, _running) = rig.replica().await;
    limit(&rig, |quota| quota.requests_per_second = Some(1)).await;
    let (caller, first) = (rig.caller.clone(), rig.scheduler.clone());
    // Two calls may fall into different seconds, so it takes one pair that does not.
    let is_limited = async |second: &Scheduler| {
        first.throttle(&caller).await.ok();
        let outcome = second.throttle(&caller).await;
        tokio::time::sleep(Duration::from_millis(1100)).await;
        outcome.is_err_and(|error| error.kind == ErrorKind::Throttled)
    };
    until("the other's refusal", async || is_limited(&other).await).await;
    other.throttle(&caller).await.unwrap();

    drop(rig.redis.take());
    until("a refusal without Redis", async || is_limited(&first).await).await;
    first.throttle(&caller).await.unwrap();
}

#[tokio::test]
async fn use_is_charged_to_the_hours_in_which_it_happened() {
    let rig = Rig::new().await;
    rig.sql(
        "INSERT INTO use_changes
             (team, at, sandboxes, cpus, memory_mib, stored_bytes, sandboxes_created, metered)
         SELECT id, date_trunc('day', now(), 'UTC') - interval '1 day' + make_interval(mins => at),
             sign, 2 * sign, 512 * sign, sign * 1073741824, greatest(sign, 0), metered
         FROM teams, (VALUES (-30, 1), (75, -1)) AS change (at, sign),
             unnest(ARRAY[true, false]) AS metered",
    )
    .await;
    rig.scheduler.store().meter(Duration::ZERO).await.unwrap();

    let read = async |step| {
        let filter = UsageFilter {
            since: None,
            until: None,
            step,
            all_teams: false,
        };
        let (mut periods, mut token) = (Vec::<Usage>::new(), None);
        loop {
            let limit = Some(2);
            let request = PageRequest { limit, token };
            let page = rig.scheduler.usage(&rig.caller, filter, request).await;
            let page = page.unwrap();
            periods.extend(page.items);
            token = page.next;
            if token.is_none() {
                return periods;
            }
        }
    };
    let hours = read(Step::Hour).await.into_iter();
    let hours: Vec<_> = hours
        .map(|hour| (hour.sandboxes_created, hour.sandbox_hours))
        .collect();
    assert_eq!(hours, [(1, 0.5), (0, 1.0), (0, 0.25)]);
    let day = read(Step::Day).await.remove(1);
    let weighted = (day.cpu_hours, day.memory_gib_hours, day.stored_gib_hours);
    assert_eq!(weighted, (2.5, 0.625, 1.25));
}
