//! The control plane's leave to run sandboxes, which each answered report renews.
//!
//! It counts from when the report was sent, so it has run out here before the control plane, which
//! counts from when it heard the report, gives anything up.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use berth_model::SnapshotId;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep_until, timeout};
use tonic::Status;

use crate::lock;
use crate::metrics::LEASE_EXPIRY;

/// A host agent that has just started is called a moment before its first report is answered.
const FIRST_GRANT_WAIT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy)]
struct Grant {
    asked: Instant,
    /// `None` for the host inside `berth up`, which cannot be parted from its control plane.
    ends: Option<Instant>,
}

impl Grant {
    fn holds(&self) -> bool {
        self.ends.is_none_or(|ends| Instant::now() < ends)
    }
}

pub struct Lease {
    grant: watch::Sender<Option<Grant>>,
    report_now: Arc<Notify>,
    abandoned_pauses: Mutex<HashSet<SnapshotId>>,
}

impl Lease {
    pub fn new(report_now: Arc<Notify>) -> Self {
        let grant = watch::Sender::new(None);
        Self {
            grant,
            report_now,
            abandoned_pauses: Mutex::default(),
        }
    }

    /// Has the next report rule out that this pause is recorded late, which would undo all that its
    /// sandbox does from then on. Call it before [`Self::confirmed`].
    pub fn abandon_pause(&self, snapshot: SnapshotId) {
        lock(&self.abandoned_pauses).insert(snapshot);
    }

    pub fn abandoned_pauses(&self) -> HashSet<SnapshotId> {
        lock(&self.abandoned_pauses).clone()
    }

    pub fn mark_reported(&self, pauses: &HashSet<SnapshotId>) {
        lock(&self.abandoned_pauses).retain(|pause| !pauses.contains(pause));
    }

    /// For once the orders that came with it have been carried out.
    pub fn renew(&self, asked: Instant, lease_ms: u64) {
        let ends = (lease_ms > 0).then(|| asked + Duration::from_millis(lease_ms));
        self.grant.send_replace(Some(Grant { asked, ends }));
        if let Some(ends) = ends {
            let left = ends.saturating_duration_since(Instant::now());
            LEASE_EXPIRY.set_time([], SystemTime::now() + left);
        }
    }

    pub async fn require(&self) -> Result<(), Status> {
        let mut grants = self.grant.subscribe();
        let held = grants.wait_for(|grant| grant.is_some_and(|grant| grant.holds()));
        match timeout(FIRST_GRANT_WAIT, held).await {
            Ok(_) => Ok(()),
            Err(_) => Err(Status::unavailable(
                "the sandbox's host has lost touch with the control plane; try again",
            )),
        }
    }

    pub async fn lapsed(&self) {
        loop {
            let grant = *self.grant.borrow();
            match grant.filter(Grant::holds).map(|grant| grant.ends) {
                None => return,
                Some(None) => return std::future::pending().await,
                Some(Some(ends)) => sleep_until(ends).await,
            }
        }
    }

    /// Waits until the control plane has checked every generation that runs here now. Those that
    /// no longer stand have by then been told to end.
    pub async fn confirmed(&self) {
        let now = Instant::now();
        self.report_now.notify_one();
        let is_fresh =
            |grant: &Option<Grant>| grant.is_some_and(|grant| grant.asked > now && grant.holds());
        // It cannot fail: `self` holds the sender.
        let _ = self.grant.subscribe().wait_for(is_fresh).await;
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures::poll;

    use super::*;

    const HOUR_MS: u64 = 3_600_000;

    #[tokio::test]
    async fn an_answer_that_comes_too_late_grants_nothing() {
        let lease = Lease::new(Arc::default());
        assert!(poll!(pin!(lease.lapsed())).is_ready());
        lease.renew(Instant::now() - Duration::from_secs(2), 1000);
        assert!(poll!(pin!(lease.lapsed())).is_ready());
        for lease_ms in [HOUR_MS, 0] {
            lease.renew(Instant::now(), lease_ms);
            assert!(poll!(pin!(lease.lapsed())).is_pending());
        }
    }

    #[tokio::test]
    async fn only_a_later_report_confirms() {
        let (lease, earlier) = (Lease::new(Arc::default()), Instant::now());
        let mut confirmed = pin!(lease.confirmed());
        assert!(poll!(&mut confirmed).is_pending());
        lease.renew(earlier, HOUR_MS);
        assert!(poll!(&mut confirmed).is_pending());
        lease.renew(Instant::now() + Duration::from_millis(1), HOUR_MS);
        assert!(poll!(&mut confirmed).is_ready());
    }
}
