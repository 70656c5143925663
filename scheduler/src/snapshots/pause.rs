//! Pausing: on request, when a sandbox's time runs out, and before a shutdown.

use std::time::Duration;

use berth_model::audit::{self, SYSTEM};
use berth_model::{Caller, EndCause, Event, HostId, OnTimeout, Permission, Sandbox, State, Wanted};
use berth_proto::host::{KillRequest, ThawRequest};
use berth_store::Change;
use futures::StreamExt;
use serde_json::json;

use super::Capture;
use crate::fleet::{self, CALL_WAIT};
use crate::lifecycle::ending;
use crate::{Error, ErrorKind, Scheduler, now};

/// How long a sandbox that could not be paused at its deadline runs before the next attempt.
pub(crate) const FAILED_PAUSE_REST: Duration = Duration::from_secs(10);
const SETTLE_WAIT: Duration = Duration::from_secs(20);
const PARALLEL_PAUSES: usize = 4;

struct Pause<'a> {
    actor: &'a str,
    memory: bool,
    /// `Running` has the sandbox resumed as soon as a host can take it.
    then: Wanted,
}

impl Scheduler {
    /// Answers once the snapshot is stored. After a failure the sandbox is still running.
    pub async fn pause(
        &self,
        caller: &Caller,
        id_or_name: &str,
        memory: bool,
    ) -> Result<Sandbox, Error> {
        self.require(caller, Permission::Sandboxes).await?;
        let (sandbox, actor) = (self.get(caller, id_or_name).await?, caller.actor.clone());
        self.operation(sandbox.team, |scheduler| async move {
            let _turn = scheduler.0.turns.wait(&sandbox.id).await?;
            let sandbox = scheduler.reload(&sandbox).await?;
            if sandbox.state() == State::Paused {
                let message = format!("sandbox {} is already paused", sandbox.id);
                return Err(Error::new(ErrorKind::Conflict, message));
            }
            let (actor, then) = (actor.as_str(), Wanted::Paused);
            scheduler
                .pause_now(
                    sandbox,
                    Pause {
                        actor,
                        memory,
                        then,
                    },
                )
                .await
        })
        .await
    }

    /// Like [`Self::get`], but a pause that is due is given a while to finish, so that a sandbox
    /// past its deadline is not shown as running.
    pub async fn get_settled(&self, caller: &Caller, id_or_name: &str) -> Result<Sandbox, Error> {
        let sandbox = self.get(caller, id_or_name).await?;
        if !sandbox.is_due_to_pause(now()) {
            return Ok(sandbox);
        }
        let pause = self.operation(sandbox.team, |scheduler| async move {
            let _turn = scheduler.0.turns.wait(&sandbox.id).await?;
            let sandbox = scheduler.reload(&sandbox).await?;
            scheduler.pause_if_due(sandbox).await
        });
        if let Ok(Err(error)) = tokio::time::timeout(SETTLE_WAIT, pause).await {
            tracing::warn!(%error, "cannot pause a sandbox at its deadline");
        }
        self.get(caller, id_or_name).await
    }

    /// For a paused sandbox, whether its memory was kept with its files.
    pub async fn paused_with_memory(&self, sandbox: &Sandbox) -> Result<Option<bool>, Error> {
        let Some(snapshot) = sandbox
            .snapshot
            .filter(|_| sandbox.state() == State::Paused)
        else {
            return Ok(None);
        };
        Ok(Some(
            self.store()
                .snapshot_has_memory(sandbox.team, snapshot)
                .await?,
        ))
    }

    /// Pauses all that a host runs, to be resumed by [`Self::resume_suspended`]. Gives how many
    /// could not be paused, which run on.
    pub async fn suspend_host(&self, host: HostId) -> Result<usize, Error> {
        let sandboxes = self.store().sandboxes_on(host).await?;
        let pauses = futures::stream::iter(sandboxes).map(|sandbox| self.suspend(sandbox));
        let outcomes: Vec<_> = pauses.buffer_unordered(PARALLEL_PAUSES).collect().await;
        Ok(outcomes.iter().filter(|outcome| outcome.is_err()).count())
    }

    async fn suspend(&self, sandbox: Sandbox) -> Result<(), Error> {
        let _turn = self.0.turns.wait(&sandbox.id).await?;
        let (sandbox, id) = (self.reload(&sandbox).await?, sandbox.id);
        if sandbox.state() != State::Running {
            return Ok(());
        }
        match self.pause_for_later(sandbox).await {
            Err(error) if error.kind != ErrorKind::Gone => {
                tracing::warn!(sandbox = %id, %error, "cannot pause a sandbox");
                Err(error)
            }
            _ => Ok(()),
        }
    }

    /// Leaves the sandbox wanted running. The caller holds its turn.
    pub(crate) async fn pause_for_later(&self, sandbox: Sandbox) -> Result<Sandbox, Error> {
        let pause = Pause {
            actor: SYSTEM,
            memory: true,
            then: Wanted::Running,
        };
        self.pause_now(sandbox, pause).await
    }

    /// The caller holds the sandbox's turn, and read the sandbox after taking it.
    pub(crate) async fn pause_if_due(&self, sandbox: Sandbox) -> Result<(), Error> {
        let (rests, id) = (&self.0.failed_pauses, sandbox.id.clone());
        if !sandbox.is_due_to_pause(now()) || rests.get(&id).is_some() {
            return Ok(());
        }
        let pause = Pause {
            actor: SYSTEM,
            memory: sandbox.settings.on_timeout == OnTimeout::Pause,
            then: Wanted::Paused,
        };
        match self.pause_now(sandbox.clone(), pause).await {
            Ok(_) => Ok(()),
            // The sandbox itself is the obstacle, and must not outlive its deadline by being one.
            Err(error)
                if error.kind == ErrorKind::Conflict
                    && self.reload(&sandbox).await?.lifecycle == sandbox.lifecycle =>
            {
                let reason = format!("its time ran out, and it could not be paused ({error})");
                self.end(sandbox, &ending(EndCause::Expired, reason)).await
            }
            Err(error) => {
                rests.insert(rests.ticket(), id, ());
                Err(error)
            }
        }
    }

    /// For a host that is about to let these pauses' sandboxes run on.
    pub(crate) async fn abandon_pauses(
        &self,
        host: HostId,
        snapshots: &[String],
    ) -> Result<(), Error> {
        let ids = Vec::from_iter(snapshots.iter().filter_map(|id| id.parse().ok()));
        if !ids.is_empty() {
            self.store().abandon_pauses(host, &ids).await?;
        }
        Ok(())
    }

    async fn pause_now(&self, sandbox: Sandbox, pause: Pause<'_>) -> Result<Sandbox, Error> {
        let mut host = self.host_client(sandbox.host).await?;
        let running = fleet::current(&sandbox);
        let outcome = self.store_and_record(sandbox, pause).await;
        let verdict = match outcome {
            Ok(_) => {
                let kill = KillRequest { sandbox: running };
                fleet::within(CALL_WAIT, host.kill(kill)).await.map(drop)
            }
            Err(_) => {
                let thaw = ThawRequest { sandbox: running };
                fleet::within(CALL_WAIT, host.thaw(thaw)).await.map(drop)
            }
        };
        if let Err(error) = verdict {
            // The host thaws by itself, and the answer to its next report ends what is paused.
            tracing::debug!(%error, "a host did not hear how a pause ended");
        }
        outcome
    }

    async fn store_and_record(&self, sandbox: Sandbox, pause: Pause<'_>) -> Result<Sandbox, Error> {
        let (memory, team) = (pause.memory, sandbox.team);
        let taken = self
            .take_snapshot(
                &sandbox,
                Capture {
                    memory,
                    freeze: true,
                },
            )
            .await?;
        let detail =
            json!({ "snapshot": taken.id, "memory": memory, "bytes_stored": taken.bytes_stored });
        let change = Change {
            snapshot: Some(taken.id),
            event: Some(audit::Event::new("sandbox.pause", pause.actor, detail)),
            ..Change::default()
        };
        let paused = Event::Paused(sandbox.lifecycle.generation, pause.then);
        let outcome = self.advance(sandbox, paused, &change).await;
        self.release(team, taken.id).await;
        outcome
    }
}
