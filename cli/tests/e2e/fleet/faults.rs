//! Parts that fail or restart under running sandboxes.

use berth_sdk::{Keep, NewSandbox};
use nix::sys::signal::Signal;

use super::{on_fleet, run_when_back};
use crate::harness::{eventually, run};

#[test]
#[ignore = "make test-fleet"]
fn hosts_fail_over_from_a_killed_replica_and_its_idempotency_keys_hold() {
    on_fleet(async |world| {
        let sandbox = world.ticker().await;
        for (killed, left) in [(0, 1), (1, 0)] {
            let new = NewSandbox {
                idempotency_key: Some(format!("at {killed}")),
                ..NewSandbox::default()
            };
            let first = world
                .fleet
                .client_at(killed)
                .unwrap()
                .create(&new)
                .await
                .unwrap();
            world.fleet.replicas[killed]
                .stop(Signal::SIGKILL)
                .await
                .unwrap();
            let died = chrono::Utc::now();

            let again = world
                .fleet
                .client_at(left)
                .unwrap()
                .create(&new)
                .await
                .unwrap();
            assert_eq!(again.id(), first.id());
            run(&again, "true").await;
            let reported = async || {
                let hosts = world.admin().hosts().await.unwrap();
                hosts
                    .iter()
                    .all(|host| host.seen_at > Some(died))
                    .then_some(())
            };
            eventually("every host to report to the other replica", reported).await;
            world.fleet.settle().await.unwrap();
        }
        world.ticks_on(&sandbox).await;
    });
}

#[test]
#[ignore = "make test-fleet"]
fn everything_works_without_redis() {
    on_fleet(async |world| {
        let earlier = world.ticker().await;
        world.fleet.redis.take().unwrap().stop().await;
        let sandbox = world.create().await;
        let elsewhere = world.at(1, &sandbox).await;
        run(&elsewhere, "echo kept > file").await;
        // The second replica hears of neither step, so the route that it remembers is stale.
        sandbox.pause(Keep::FilesOnly).await.unwrap();
        sandbox.resume(Keep::Everything, None).await.unwrap();
        assert_eq!(run(&elsewhere, "cat file").await, "kept\n");
        elsewhere.kill().await.unwrap();
        world.ticks_on(&earlier).await;
    });
}

#[test]
#[ignore = "make test-fleet"]
fn without_postgres_calls_get_503_and_a_restart_loses_nothing() {
    on_fleet(async |world| {
        let (sandbox, client) = (world.ticker().await, world.fleet.client_at(1).unwrap());
        let acknowledged = world.create().await;
        world.fleet.postgres.take().unwrap().stop().await;
        let new = NewSandbox::default();
        for refusal in futures::future::join_all((0..40).map(|_| client.create(&new))).await {
            assert_eq!(refusal.unwrap_err().code(), Some("unavailable"));
        }

        world.fleet.settle().await.unwrap();
        world.ticks_on(&sandbox).await;
        run_when_back(&acknowledged, "true").await;
        assert_eq!(client.list(&Default::default()).await.unwrap().len(), 2);
    });
}

#[test]
#[ignore = "make test-fleet"]
fn a_host_agent_is_replaced_under_running_sandboxes() {
    on_fleet(async |world| {
        world.open_only(1).await;
        let sandbox = world.ticker().await;
        let stopped = world.fleet.hosts[1].stop(Signal::SIGTERM).await.unwrap();
        assert!(stopped.success());
        let refusal = sandbox.read("/etc/hostname").await.unwrap_err();
        assert_eq!(refusal.code(), Some("unavailable"));

        world.fleet.settle().await.unwrap();
        world.ticks_on(&sandbox).await;
        run_when_back(&sandbox, "echo adopted").await;
        let trail = async || {
            world
                .cli(&["audit", "ls", "--sandbox", sandbox.id(), "--json"])
                .ok()
                .await
        };
        eventually("the new agent's audit row", async || {
            trail().await.contains("echo adopted").then_some(())
        })
        .await;
    });
}
