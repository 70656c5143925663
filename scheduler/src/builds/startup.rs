//! Running a template's start command until its ready check passes: in its build, and again in each
//! sandbox that cannot restore the template's memory.

use std::pin::pin;
use std::time::Duration;

use berth_model::template::{Defaults, Job};
use berth_model::{Caller, EndCause, Sandbox, StartPath};
use tokio::time::{sleep, timeout};

use super::builder::succeed;
use super::log::Log;
use super::workshop::Workshop;
use crate::lifecycle::ending;
use crate::{Error, Scheduler};

const READY_WAIT: Duration = Duration::from_secs(600);
const READY_RETRY: Duration = Duration::from_secs(2);
/// What a start command without a ready check gets.
const START_GRACE: Duration = Duration::from_secs(2);

impl Scheduler {
    /// A new sandbox that had to boot gets what its template's memory would have brought, or ends.
    pub(crate) async fn start_up_if_booted(
        &self,
        caller: &Caller,
        sandbox: Sandbox,
        defaults: &Defaults,
    ) -> Result<Sandbox, Error> {
        if sandbox.start_path != Some(StartPath::Boot) || defaults.start.is_none() {
            return Ok(sandbox);
        }
        let started = async {
            let workshop = Workshop::enter(self, caller, sandbox.clone()).await?;
            workshop.start_up(defaults, None).await
        };
        if let Err(error) = started.await {
            let reason = format!("its template did not start: {error}");
            self.end(sandbox, &ending(EndCause::Killed, reason)).await?;
            let message = format!("the sandbox had to boot, and then {error}");
            return Err(Error::new(error.kind, message));
        }
        Ok(sandbox)
    }
}

impl Workshop {
    pub async fn start_up(&self, defaults: &Defaults, log: Option<&Log>) -> Result<(), Error> {
        let mut becomes_ready = pin!(async {
            match (&defaults.ready, &defaults.start) {
                (Some(check), _) => return self.await_success(check, log).await,
                (None, Some(_)) => sleep(START_GRACE).await,
                (None, None) => {}
            }
            Ok(())
        });
        if let Some(start) = &defaults.start {
            log.inspect(|log| log.info("Running the start command"));
            // A ready check that passes at once must not cut off the command's start.
            let running = self.start(start).await?;
            tokio::select! {
                ended = running.follow(log) => succeed("the start command", ended?)?,
                ready = &mut becomes_ready => return ready,
            }
        }
        becomes_ready.await
    }

    async fn await_success(&self, check: &Job, log: Option<&Log>) -> Result<(), Error> {
        log.inspect(|log| log.info("Waiting for the ready check"));
        let attempts = async {
            while self.start(check).await?.follow(log).await?.is_some() {
                sleep(READY_RETRY).await;
            }
            Ok(())
        };
        timeout(READY_WAIT, attempts).await.map_err(|_| {
            let minutes = READY_WAIT.as_secs() / 60;
            Error::invalid(format!("the ready check did not pass in {minutes} minutes"))
        })?
    }
}
