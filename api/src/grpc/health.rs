//! The standard health service, which says what `/readyz` says.

use std::time::Duration;

use berth_proto::public::sandboxes_server::SERVICE_NAME;
use berth_scheduler::Scheduler;
use tokio_util::sync::CancellationToken;
use tonic_health::ServingStatus;
use tonic_health::pb::health_server::{Health, HealthServer};
use tonic_health::server::{HealthReporter, health_reporter};

const CHECK_INTERVAL: Duration = Duration::from_millis(100);
const WHOLE_SERVER: &str = "";

pub(super) fn service(
    scheduler: Scheduler,
    shutdown: CancellationToken,
) -> HealthServer<impl Health> {
    let (reporter, service) = health_reporter();
    tokio::spawn(async move {
        shutdown
            .run_until_cancelled(follow(&scheduler, &reporter))
            .await;
        report(&reporter, false).await;
    });
    service
}

async fn follow(scheduler: &Scheduler, reporter: &HealthReporter) {
    let mut reported = None;
    loop {
        let ready = scheduler.ready();
        // Every report wakes those who watch.
        if reported.replace(ready) != Some(ready) {
            report(reporter, ready).await;
        }
        tokio::time::sleep(CHECK_INTERVAL).await;
    }
}

async fn report(reporter: &HealthReporter, ready: bool) {
    let status = match ready {
        true => ServingStatus::Serving,
        false => ServingStatus::NotServing,
    };
    for name in [WHOLE_SERVER, SERVICE_NAME] {
        reporter.set_service_status(name, status).await;
    }
}
