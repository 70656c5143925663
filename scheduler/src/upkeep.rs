//! The work that no request or report sets off.

use std::sync::atomic::Ordering;
use std::time::Duration;

use berth_store::Wakeup;
use tokio::sync::broadcast::{Receiver, error::RecvError};

use crate::launch::{MAX_PLACEMENTS, START_WAIT};
use crate::{Error, Scheduler, metrics, now, snapshots, volumes};

const REFRESH_EVERY: Duration = Duration::from_secs(2);
const PING_EVERY: Duration = Duration::from_millis(500);
const PING_WAIT: Duration = Duration::from_secs(5);
const COLLECT_EVERY: Duration = Duration::from_secs(5);
const PRUNE_EVERY: Duration = Duration::from_secs(60);
/// For this long after its end, a sandbox says why it ended and holds its idempotency key.
const KEEP_ENDED: Duration = Duration::from_secs(24 * 3600);

impl Scheduler {
    pub(crate) fn start_upkeep(&self) {
        self.every(REFRESH_EVERY, "refresh the hosts", |scheduler| async move {
            scheduler.refresh_fleet().await
        });
        self.every(PRUNE_EVERY, "prune sandboxes", Self::prune);
        self.every(PRUNE_EVERY, "prune sign-ins", |scheduler| async move {
            Ok(scheduler.store().prune_sign_ins().await?)
        });
        self.every(
            REFRESH_EVERY,
            "withdraw approvals",
            |scheduler| async move { Ok(scheduler.store().withdraw_abandoned_approvals().await?) },
        );
        self.every(COLLECT_EVERY, "collect garbage", |scheduler| async move {
            scheduler.collect_garbage().await
        });
        self.every(
            snapshots::RENEW_EVERY,
            "renew snapshots",
            Self::renew_snapshots,
        );
        self.every(volumes::SWEEP_EVERY, "sweep volumes", Self::sweep_volumes);
        self.every(PING_EVERY, "reach the database", Self::watch_database);
        self.start_audit_upkeep();
        self.start_measuring();
        self.start_meter();
        self.start_courier();
        self.start_mcp_upkeep();
        self.start_build_upkeep();
        self.start_fleet_upkeep();
        self.until_shutdown(self.clone().heed(self.store().wakeups()));
    }

    /// Runs `work` now, and again `period` after each time that it finishes.
    pub(crate) fn every<F>(&self, period: Duration, job: &'static str, work: fn(Self) -> F)
    where
        F: Future<Output = Result<(), Error>> + Send + 'static,
    {
        let scheduler = self.clone();
        self.until_shutdown(async move {
            loop {
                let outcome = work(scheduler.clone()).await;
                metrics::count_task(job, &outcome);
                if let Err(error) = outcome {
                    tracing::debug!(%error, "cannot {job}");
                }
                tokio::time::sleep(period).await;
            }
        });
    }

    pub(crate) fn until_shutdown(&self, work: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.0.shutdown.clone().run_until_cancelled_owned(work));
    }

    async fn watch_database(self) -> Result<(), Error> {
        let answer = tokio::time::timeout(PING_WAIT, self.store().ping()).await;
        let is_down = !matches!(answer, Ok(Ok(())));
        self.0.database_is_down.store(is_down, Ordering::Relaxed);
        Ok(())
    }

    async fn prune(self) -> Result<(), Error> {
        self.0.turns.sweep().await?;
        // A start this old is on a host that never reported again.
        let asked_before = now() - START_WAIT * (MAX_PLACEMENTS + 1);
        let store = self.store();
        Ok(store
            .prune_sandboxes(now() - KEEP_ENDED, asked_before)
            .await?)
    }

    async fn heed(self, mut wakeups: Receiver<Wakeup>) {
        loop {
            match wakeups.recv().await {
                Ok(Wakeup::Route(id)) => self.0.routes.remove(&id),
                Ok(Wakeup::Credentials) => self.0.callers.clear(),
                Ok(Wakeup::Credential(hash)) => self.forget_credential_here(hash),
                Ok(Wakeup::Approval(_)) => {}
                Err(RecvError::Lagged(_)) => {
                    self.0.routes.clear();
                    self.0.callers.clear();
                }
                Err(RecvError::Closed) => return,
            }
        }
    }
}
