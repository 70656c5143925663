//! The sums by which a report is compared with Postgres, and reports that share a statement.

use berth_model::OnTimeout;
use berth_scheduler::NewSandbox;
use berth_store::Tally;
use chrono::Utc;
use futures::future::join_all;

use crate::rig::Rig;

fn reported(rig: &Rig) -> Option<Tally> {
    let mut tally = Tally::default();
    for running in rig.host.compose_report().running {
        let sandbox = running.sandbox.unwrap();
        let (deadline, rules) = (running.deadline_unix_ms, running.rules_version);
        tally.add(&sandbox.id, sandbox.generation, deadline, rules);
    }
    Some(tally)
}

async fn recorded(rig: &Rig) -> Option<Tally> {
    let (store, host) = (rig.scheduler.store(), rig.host.id);
    store.hear_hosts(&[host], Utc::now()).await.unwrap()[&host].tally
}

#[tokio::test]
async fn a_report_tallies_with_the_rows_only_while_they_agree() {
    let rig = Rig::new().await;
    assert_eq!(recorded(&rig).await, reported(&rig));
    for on_timeout in [OnTimeout::Kill, OnTimeout::Pause, OnTimeout::PauseFiles] {
        let mut request = NewSandbox::default();
        request.settings.on_timeout = on_timeout;
        rig.create(request).await.unwrap();
        assert_eq!(recorded(&rig).await, reported(&rig), "{on_timeout}");
    }
    for (change, undo) in [
        (
            "UPDATE sandboxes SET generation = 2",
            "UPDATE sandboxes SET generation = 1",
        ),
        (
            "UPDATE sandboxes SET deadline = deadline + '1 ms'",
            "UPDATE sandboxes SET deadline = deadline - interval '1 ms'",
        ),
        (
            "UPDATE sandboxes SET observed = 'starting'",
            "UPDATE sandboxes SET observed = 'running'",
        ),
        (
            "UPDATE sandboxes SET access_version = 1",
            "UPDATE sandboxes SET access_version = 0",
        ),
        (
            "UPDATE teams SET rules_version = rules_version + 1",
            "UPDATE teams SET rules_version = rules_version - 1",
        ),
    ] {
        rig.sql(change).await;
        assert_ne!(recorded(&rig).await, reported(&rig), "{change}");
        rig.sql(undo).await;
        assert_eq!(recorded(&rig).await, reported(&rig), "{undo}");
    }
}

#[tokio::test]
async fn hosts_that_report_together_each_get_their_own_orders() {
    let rig = Rig::new().await;
    let sandbox = rig.sandbox().await;
    let held = rig.host.held(&sandbox).unwrap();
    let mut hosts = vec![rig.host.clone()];
    for _ in 0..8 {
        let impostor = rig.add_host().await;
        let id = sandbox.id.to_string();
        impostor.script().running.insert(id, held.clone());
        hosts.push(impostor);
    }
    let orders = join_all(hosts.iter().map(|host| host.report())).await;
    let kills = Vec::from_iter(orders.iter().map(|orders| orders.kill.len()));
    assert_eq!(kills, [0, 1, 1, 1, 1, 1, 1, 1, 1]);
}
