//! Resuming: on request, on traffic, and after a shutdown.

use std::time::Duration;

use berth_model::audit::{self, SYSTEM};
use berth_model::{Caller, Event, Permission, Sandbox, State, limits};
use berth_proto::host::MemoryUse;
use berth_store::{Change, DeadlineChange};
use futures::StreamExt;
use serde_json::json;

use crate::{Connected, Error, Scheduler, access, now};

const PARALLEL_RESUMES: usize = 4;
/// So that one which was about to expire can still be reached after a restart.
const SHORTEST_LIFE_AFTER_RESTART: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default)]
pub struct Resume {
    /// The least that it is to live from now.
    pub timeout: Option<Duration>,
    /// Boots from the files and leaves the memory behind.
    pub cold: bool,
}

impl Scheduler {
    /// Resumes a paused sandbox, and extends the life of a running one. After a failure it is
    /// still paused.
    pub async fn resume(
        &self,
        caller: &Caller,
        id_or_name: &str,
        resume: Resume,
    ) -> Result<Connected, Error> {
        self.require(caller, Permission::Sandboxes).await?;
        let timeout = limits::check_timeout(resume.timeout.unwrap_or(limits::DEFAULT_TIMEOUT))?;
        let (sandbox, actor) = (self.get(caller, id_or_name).await?, caller.actor.clone());
        let connected = self.wake(sandbox, actor, timeout, resume.cold).await?;
        if connected.resumed {
            return Ok(connected);
        }
        let extend = DeadlineChange::OnlyExtend;
        let sandbox = self
            .move_deadline(caller, connected.sandbox, timeout, extend)
            .await?;
        Ok(Connected {
            sandbox,
            ..connected
        })
    }

    /// Gives the sandbox running if it asked to be woken by traffic, and else as it is.
    pub(crate) async fn wake_on_traffic(&self, sandbox: Sandbox) -> Result<Sandbox, Error> {
        let asleep = matches!(sandbox.state(), State::Paused | State::Starting);
        // Without its memory, whatever the traffic is meant for would not be there.
        if !asleep
            || !sandbox.settings.auto_resume
            || self.paused_with_memory(&sandbox).await? == Some(false)
        {
            return Ok(sandbox);
        }
        let last_life = (sandbox.deadline - sandbox.started_at)
            .to_std()
            .unwrap_or_default();
        let timeout = last_life.max(limits::DEFAULT_TIMEOUT);
        Ok(self
            .wake(sandbox, "traffic".into(), timeout, false)
            .await?
            .sandbox)
    }

    /// Resumes what [`Self::suspend_host`] paused, each with the time that it had left. Gives how
    /// many could not be resumed, which stay paused.
    pub async fn resume_suspended(&self) -> Result<usize, Error> {
        let suspended = futures::stream::iter(self.store().suspended_sandboxes().await?);
        let resumes = suspended.map(|(sandbox, left)| async move {
            let (id, timeout) = (sandbox.id.clone(), left.max(SHORTEST_LIFE_AFTER_RESTART));
            let outcome = self.wake(sandbox, SYSTEM.into(), timeout, false).await;
            outcome.inspect_err(
                |error| tracing::warn!(sandbox = %id, %error, "cannot resume a sandbox"),
            )
        });
        let outcomes: Vec<_> = resumes.buffer_unordered(PARALLEL_RESUMES).collect().await;
        Ok(outcomes.iter().filter(|outcome| outcome.is_err()).count())
    }

    /// Waits for a pause or resume that is under way, and resumes the sandbox if it is then paused.
    async fn wake(
        &self,
        sandbox: Sandbox,
        actor: String,
        timeout: Duration,
        cold: bool,
    ) -> Result<Connected, Error> {
        self.operation(|scheduler| async move {
            let _turn = scheduler.0.turns.wait(&sandbox.id).await;
            let mut sandbox = scheduler.reload(&sandbox).await?;
            let resumed = sandbox.state() == State::Paused;
            if resumed {
                sandbox = scheduler.resume_now(sandbox, &actor, timeout, cold).await?;
            }
            Ok(Connected { sandbox, resumed })
        })
        .await
    }

    async fn resume_now(
        &self,
        mut sandbox: Sandbox,
        actor: &str,
        timeout: Duration,
        cold: bool,
    ) -> Result<Sandbox, Error> {
        // The policy may have become stricter during the pause.
        let policy = self.team_policy(sandbox.team).await?;
        let timeout = access::longest_life(&policy).map_or(timeout, |longest| timeout.min(longest));
        let weakest = &mut sandbox.settings.min_isolation;
        *weakest = (*weakest).max(Some(policy.sandbox.min_isolation));
        let (detail, at) = (json!({ "snapshot": sandbox.snapshot, "cold": cold }), now());
        let change = Change {
            placement: Some(self.place(&sandbox, &[])?),
            run: Some(at..at + timeout),
            event: Some(audit::Event::new("sandbox.resume", actor, detail)),
            ..Change::default()
        };
        let env = self.store().sandbox_env(sandbox.team, &sandbox.id).await?;
        let resuming = Event::ResumeRequested(sandbox.lifecycle.generation);
        let sandbox = self.advance(sandbox, resuming, &change).await?;
        let memory = if cold {
            MemoryUse::Never
        } else {
            MemoryUse::Required
        };
        self.launch(sandbox, &env, memory).await
    }
}
