//! Running a fleet: who may join it, how long a host may be silent, and moving sandboxes off one.

mod authority;
mod drain;
mod hearings;
mod joining;
mod leases;
mod manage;

use std::time::Duration;

pub(crate) use self::authority::Authorities;
pub(crate) use self::drain::MISFIT_REST;
pub(crate) use self::hearings::Hearings;
pub(crate) use self::joining::MembershipService;
pub use self::manage::{Host, HostState};
use crate::Scheduler;

const TICK_EVERY: Duration = Duration::from_secs(1);
const DRAIN_EVERY: Duration = Duration::from_secs(2);

/// What holds where replicas and hosts are processes of their own, which fail apart.
#[derive(Clone, Copy, Debug)]
pub struct FleetTerms {
    /// How long a host runs its sandboxes after a report that was answered.
    pub lease: Duration,
    /// How much longer the control plane waits before it gives them up.
    pub margin: Duration,
    pub certificate_life: Duration,
}

impl Scheduler {
    pub(crate) fn start_fleet_upkeep(&self) {
        let Some(terms) = self.0.config.fleet else {
            return;
        };
        self.every(TICK_EVERY, "advance the fleet's clock", Self::tick);
        self.every(TICK_EVERY, "give up lost hosts", Self::give_up_lost_hosts);
        self.every(DRAIN_EVERY, "drain hosts", Self::drain_hosts);
        self.every(DRAIN_EVERY, "finish moves", Self::finish_moves);
        let renew_every = (terms.certificate_life / 3).min(Duration::from_hours(1));
        self.every(
            renew_every,
            "renew this replica's certificate",
            |scheduler| async move { scheduler.0.authorities.renew_own() },
        );
    }
}
