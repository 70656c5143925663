//! Tells the control plane what this host has, and carries out the orders in its answer.

use std::time::{Duration, SystemTime};

use berth_proto::host::{HostOrders, HostReport, PoolLevel};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use crate::control::cause;
use crate::host::Host;
use crate::metrics::LAST_REPORT;
use crate::pool::Origin;

const INTERVAL: Duration = Duration::from_secs(1);
/// Changes that come close together share a report, which also keeps it off a create's path.
const GATHER_DELAY: Duration = Duration::from_millis(100);

/// Never returns. `constant` holds the fields that are the same in every report.
pub async fn keep_reporting(host: &Host, constant: HostReport, changed: &Notify) {
    let mut failing = false;
    loop {
        let asked = Instant::now();
        let inventory = host.registry.inventory();
        let abandoned = host.lease.abandoned_pauses();
        let level = |(origin, count): (Origin, usize)| PoolLevel {
            origin: Some(origin.into()),
            count: count.try_into().unwrap_or(u32::MAX),
        };
        let report = HostReport {
            capacity: Some(inventory.capacity),
            running: inventory.running,
            ended: inventory.ended.clone(),
            pools: host.pools.levels().into_iter().map(level).collect(),
            cached: host.storage.recent(),
            abandoned_pauses: abandoned.iter().map(ToString::to_string).collect(),
            ..constant.clone()
        };
        match host.control.report(report).await {
            Ok(orders) => {
                if std::mem::take(&mut failing) {
                    tracing::info!("reporting to the control plane again");
                }
                LAST_REPORT.set_time([], SystemTime::now());
                host.registry.mark_reported(&inventory.ended);
                host.lease.mark_reported(&abandoned);
                let lease_ms = orders.lease_ms;
                obey(host, orders);
                host.lease.renew(asked, lease_ms);
            }
            Err(error) => {
                host.control.fail_over();
                if !std::mem::replace(&mut failing, true) {
                    tracing::warn!(cause = cause(&error), "cannot report to the control plane");
                    continue;
                }
            }
        }
        if timeout(INTERVAL, changed.notified()).await.is_ok() {
            sleep(GATHER_DELAY).await;
        }
    }
}

fn obey(host: &Host, orders: HostOrders) {
    for unwanted in &orders.kill {
        if let Ok(sandbox) = host.registry.find(Some(unwanted)) {
            sandbox.kill();
        }
    }
    let target = |pool: PoolLevel| Some((pool.origin?.try_into().ok()?, pool.count as usize));
    let targets = orders.pools.into_iter().filter_map(target);
    host.pools.set_targets(targets.collect());
}
