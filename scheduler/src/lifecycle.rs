//! Changes of lifecycle, and killing.

use berth_model::{
    Caller, End, EndCause, Event, Permission, Refusal, Sandbox, SandboxId, State, TeamId,
};
use berth_proto::host::KillRequest;
use berth_store::Change;

use crate::fleet::{self, CALL_WAIT};
use crate::{Error, ErrorKind, Scheduler, now};

impl Scheduler {
    /// Answers once nothing in the sandbox can run.
    pub async fn kill(&self, caller: &Caller, id_or_name: &str) -> Result<(), Error> {
        self.require(caller, Permission::Sandboxes).await?;
        let sandbox = self.find(caller, id_or_name).await?;
        let reason = format!("it was killed by {}", caller.actor);
        let change = Change {
            actor: Some(caller.actor.clone()),
            ..ending(EndCause::Killed, reason)
        };
        self.operation(sandbox.team, |scheduler| async move {
            scheduler.end(sandbox, &change).await
        })
        .await
    }

    /// Ends the sandboxes that a shutdown paused, in place of resuming them.
    pub async fn end_suspended(&self) -> Result<(), Error> {
        let change = ending(EndCause::Killed, "it was ended by `berth down`".to_owned());
        for (sandbox, _) in self.store().suspended_sandboxes().await? {
            self.end(sandbox, &change).await?;
        }
        Ok(())
    }

    pub(crate) async fn end(&self, sandbox: Sandbox, change: &Change) -> Result<(), Error> {
        let sandbox = self.advance(sandbox, Event::KillRequested, change).await?;
        self.finish_kill(sandbox).await
    }

    /// Has the host end a sandbox whose end has been asked for.
    pub(crate) async fn finish_kill(&self, sandbox: Sandbox) -> Result<(), Error> {
        if sandbox.lifecycle.observed == State::Ended {
            return Ok(());
        }
        let request = KillRequest {
            sandbox: fleet::current(&sandbox),
        };
        let mut host = self.host_client(sandbox.host).await?;
        // One that never ran was never handed to anyone, so its host need not confirm.
        if let Err(error) = fleet::within(CALL_WAIT, host.kill(request)).await
            && error.kind != ErrorKind::Gone
            && sandbox.lifecycle.observed != State::Starting
        {
            let message = format!("the sandbox will be ended once its host answers: {error}");
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        self.record_stop(sandbox, &Change::default()).await
    }

    /// Records that the sandbox's present generation no longer runs.
    pub(crate) async fn record_stop(&self, sandbox: Sandbox, change: &Change) -> Result<(), Error> {
        let stopped = Event::Stopped(sandbox.lifecycle.generation);
        match self.advance(sandbox, stopped, change).await {
            Err(error) if !matches!(error.kind, ErrorKind::Gone | ErrorKind::Conflict) => {
                Err(error)
            }
            _ => Ok(()),
        }
    }

    /// Applies an event to the stored sandbox, deciding anew whenever another change came first.
    pub(crate) async fn advance(
        &self,
        mut sandbox: Sandbox,
        event: Event,
        change: &Change,
    ) -> Result<Sandbox, Error> {
        loop {
            let next = match sandbox.lifecycle.apply(event) {
                Ok(next) if next == sandbox.lifecycle => return Ok(sandbox),
                Ok(next) => next,
                Err(Refusal::Ended) => return Err(Error::not_running(&sandbox)),
                Err(refusal @ Refusal::Superseded) => {
                    return Err(Error::new(ErrorKind::Conflict, refusal.to_string()));
                }
            };
            if let Some(changed) = self.store().transition(&sandbox, next, change).await? {
                if sandbox.state() == State::Running {
                    self.withdraw_route(&sandbox.id).await;
                }
                return Ok(changed);
            }
            let (id, before) = (sandbox.id, sandbox.lifecycle);
            let reloaded = self.store().sandbox(sandbox.team, &id).await?;
            let discarded = || Error::new(ErrorKind::Gone, format!("sandbox {id} never started"));
            sandbox = reloaded.ok_or_else(discarded)?;
            if sandbox.lifecycle == before && change.snapshot.is_some() {
                let message = "the pause took too long, and the sandbox has run on; try again";
                return Err(Error::new(ErrorKind::Unavailable, message));
            }
        }
    }

    /// If a host's call failed because the sandbox has ended, says why it ended.
    pub(crate) async fn explain(&self, team: TeamId, id: &SandboxId, error: Error) -> Error {
        if error.kind != ErrorKind::Gone {
            return error;
        }
        self.withdraw_route(id).await;
        match self.store().sandbox(team, id).await {
            Ok(Some(sandbox)) if sandbox.state() != State::Running => Error::not_running(&sandbox),
            // It may only have been paused or moved.
            Err(unknown) => unknown.into(),
            // The host has yet to report it, and has said why itself.
            _ => error,
        }
    }
}

pub(crate) fn ending(cause: EndCause, reason: String) -> Change {
    let at = now();
    Change {
        end: Some(End { cause, reason, at }),
        ..Change::default()
    }
}
