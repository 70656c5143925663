//! How long a sandbox lives. Postgres holds the deadline, and the host enforces it.

use std::time::Duration;

use berth_model::audit::Event;
use berth_model::{Caller, Permission, Sandbox, limits};
use berth_proto::host::SetDeadlineRequest;
use berth_store::DeadlineChange;
use serde_json::json;

use crate::fleet::{self, CALL_WAIT};
use crate::{Connected, Error, Resume, Scheduler, now};

impl Scheduler {
    /// Makes the sandbox live for at least `timeout` from now. It never shortens its life,
    /// and it resumes one that is paused.
    pub async fn connect(
        &self,
        caller: &Caller,
        id_or_name: &str,
        timeout: Option<Duration>,
    ) -> Result<Connected, Error> {
        let cold = false;
        self.resume(caller, id_or_name, Resume { timeout, cold })
            .await
    }

    /// Makes the sandbox live for exactly `timeout` from now.
    pub async fn set_timeout(
        &self,
        caller: &Caller,
        id_or_name: &str,
        timeout: Duration,
    ) -> Result<Sandbox, Error> {
        self.require(caller, Permission::Sandboxes).await?;
        limits::check_timeout(timeout)?;
        let sandbox = self.get(caller, id_or_name).await?;
        self.move_deadline(caller, sandbox, timeout, DeadlineChange::Replace)
            .await
    }

    pub(crate) async fn move_deadline(
        &self,
        caller: &Caller,
        sandbox: Sandbox,
        timeout: Duration,
        change: DeadlineChange,
    ) -> Result<Sandbox, Error> {
        let deadline = self
            .allowed_deadline(caller, &sandbox, now() + timeout, change)
            .await?;
        let actor = caller.actor.clone();
        self.operation(sandbox.team, |scheduler| async move {
            let (store, team, id) = (scheduler.store(), sandbox.team, &sandbox.id);
            let _turn = scheduler.0.turns.wait(id).await?;
            let Some(moved) = store.set_deadline(&sandbox, deadline, change).await? else {
                return Err(match store.sandbox(team, id).await? {
                    Some(sandbox) => Error::not_running(&sandbox),
                    None => Error::no_sandbox(id.as_str()),
                });
            };
            if moved.deadline != sandbox.deadline {
                let event = Event::new(
                    "sandbox.timeout",
                    &actor,
                    json!({ "deadline": moved.deadline }),
                );
                store.record(team, &event.of_sandbox(id)).await?;
            }
            match scheduler.send_deadline(&moved).await {
                Ok(()) => Ok(moved),
                Err(error) => Err(scheduler.explain(team, id, error).await),
            }
        })
        .await
    }

    /// The caller holds the sandbox's turn, and read the sandbox after taking it.
    pub(crate) async fn send_deadline(&self, sandbox: &Sandbox) -> Result<(), Error> {
        let request = SetDeadlineRequest {
            sandbox: fleet::current(sandbox),
            deadline_unix_ms: sandbox.host_deadline().timestamp_millis(),
        };
        let mut host = self.host_client(sandbox.host).await?;
        fleet::within(CALL_WAIT, host.set_deadline(request)).await?;
        Ok(())
    }
}
