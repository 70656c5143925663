//! Gives up the sandboxes of a host that has been silent for its lease and the margin.
//!
//! Its lease began before its last report was heard, and the fleet's clock is never fast, so the
//! host has frozen them by then. It gets no new lease until all of them are given up, and the
//! answer that grants one tells it to end them.

use std::time::Duration;

use berth_model::audit::{Event, SYSTEM};
use berth_model::{EndCause, HostId, Sandbox, State};
use serde_json::json;

use crate::lifecycle::ending;
use crate::{Error, ErrorKind, Scheduler, now};

const LONGEST_RESTART: Duration = Duration::from_secs(15 * 60);

impl Scheduler {
    pub(super) async fn tick(self) -> Result<(), Error> {
        let lease = self.require_fleet()?.lease;
        Ok(self.store().tick_fleet_clock(lease).await?)
    }

    pub(super) async fn give_up_lost_hosts(self) -> Result<(), Error> {
        let terms = self.require_fleet()?;
        for name in self
            .store()
            .mark_lost_hosts(terms.lease + terms.margin)
            .await?
        {
            tracing::warn!(
                host = name,
                "a host has been silent for too long, and is given up"
            );
            let event = Event::new("host.lose", SYSTEM, json!({ "name": name }));
            self.record_for_fleet(event.with_outcome("failed")).await?;
        }
        self.give_up_sandboxes(None).await
    }

    /// For a host agent that is starting. One that never gets as far as a report is still given up.
    pub(crate) async fn keep_host_alive(&self, host: HostId) -> Result<(), Error> {
        let last_report = self.0.fleet.known(host).and_then(|known| known.seen_at);
        if last_report.is_some_and(|at| at + LONGEST_RESTART > now()) {
            self.store().keep_host_alive(host).await?;
        }
        Ok(())
    }

    /// For a lost host that reports again.
    pub(crate) async fn take_back(&self, host: HostId) -> Result<(), Error> {
        self.give_up_sandboxes(Some(host)).await?;
        Ok(self.store().mark_host_found(host).await?)
    }

    async fn give_up_sandboxes(&self, only: Option<HostId>) -> Result<(), Error> {
        loop {
            let sandboxes = self.store().sandboxes_on_lost_hosts(only).await?;
            if sandboxes.is_empty() {
                return Ok(());
            }
            for sandbox in sandboxes {
                self.give_up(sandbox).await?;
            }
        }
    }

    /// It waits for no turn, since whoever holds that may be waiting for the host.
    async fn give_up(&self, sandbox: Sandbox) -> Result<(), Error> {
        let host = self.0.fleet.name(sandbox.host);
        let reason = format!("its host {host} fell silent, and its lease ran out");
        if sandbox.state() != State::Starting {
            return self
                .record_stop(sandbox, &ending(EndCause::Lost, reason))
                .await;
        }
        match self
            .abandon_start(sandbox, &Error::new(ErrorKind::Unavailable, reason))
            .await
        {
            Err(error) if matches!(error.kind, ErrorKind::Gone | ErrorKind::Conflict) => Ok(()),
            outcome => outcome,
        }
    }
}
