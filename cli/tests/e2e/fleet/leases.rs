//! Hosts that lose touch with the control plane.

use berth_sdk::{Command, Keep};
use nix::sys::signal::Signal;
use tokio::time::sleep;

use super::{LEASE, MARGIN, World, on_fleet, run_when_back};
use crate::harness::eventually;

impl World {
    async fn until_frozen(&self, host: usize, machines: usize) {
        let frozen = async || (self.frozen(host) == vec![true; machines]).then_some(());
        eventually("the host to freeze its sandboxes", frozen).await;
    }
}

#[test]
#[ignore = "make test-fleet"]
fn a_partitioned_host_is_fenced_and_no_sandbox_runs_twice() {
    on_fleet(async |world| {
        world.open_only(0).await;
        let (running, resumed) = (world.ticker().await, world.ticker().await);
        resumed.pause(Keep::Everything).await.unwrap();
        let (client, admin) = (world.fleet.client_at(1).unwrap(), world.admin());

        world.fleet.partition(0).unwrap();
        // The host still reaches the outside, so only its lease can stop the ticks.
        world.ticks_on(&running).await;
        let (resume, exec) = tokio::join!(
            resumed.resume(Keep::Everything, None),
            running.exec(Command::new("true"))
        );
        assert_eq!(resume.unwrap_err().code(), Some("unavailable"));
        assert!(exec.is_err());
        admin.undrain_host("host-2").await.unwrap();

        let lost = eventually("the loss", async || client.get(running.id()).await.err()).await;
        assert_eq!(
            world.frozen(0),
            [true],
            "it was given up while it could run"
        );
        assert!(
            lost.to_string().contains("its host host-1 fell silent"),
            "{lost}"
        );
        let last_ticks = world.ticks(&running);
        eventually("a resume", async || {
            resumed.resume(Keep::Everything, None).await.ok()
        })
        .await;
        world.ticks_on(&resumed).await;
        assert_eq!(world.holdings().await, [0, 1, 0]);

        world.fleet.settle().await.unwrap();
        eventually("the host to end it", async || {
            world.frozen(0).is_empty().then_some(())
        })
        .await;
        world.ticks_on(&resumed).await;
        assert_eq!(world.ticks(&running), last_ticks);
    });
}

#[test]
#[ignore = "make test-fleet"]
fn an_outage_of_the_whole_control_plane_that_outlasts_the_lease_loses_no_sandbox() {
    on_fleet(async |world| {
        world.open_only(1).await;
        let sandbox = world.ticker().await;
        for replica in &mut world.fleet.replicas {
            replica.stop(Signal::SIGKILL).await.unwrap();
        }
        world.fleet.postgres.take().unwrap().stop().await;
        world.fleet.redis.take().unwrap().stop().await;
        world.until_frozen(1, 1).await;
        sleep(LEASE / 4).await;
        let ticks = world.ticks(&sandbox);
        sleep(MARGIN).await;
        assert_eq!(world.ticks(&sandbox), ticks);

        world.fleet.settle().await.unwrap();
        world.ticks_on(&sandbox).await;
        assert_eq!(run_when_back(&sandbox, "echo back").await, "back\n");
    });
}

#[test]
#[ignore = "make test-fleet"]
fn a_host_agent_that_was_dead_too_long_ends_what_was_given_up_before_it_can_act() {
    on_fleet(async |world| {
        world.open_only(1).await;
        let (sandbox, client) = (world.ticker().await, world.fleet.client_at(0).unwrap());
        world.fleet.hosts[1].stop(Signal::SIGKILL).await.unwrap();
        eventually("the loss", async || client.get(sandbox.id()).await.err()).await;
        let ticks = world.ticks(&sandbox);

        world.fleet.settle().await.unwrap();
        eventually("the host to end it", async || {
            world.frozen(1).is_empty().then_some(())
        })
        .await;
        assert_eq!(world.ticks(&sandbox), ticks);
    });
}
