//! Resuming: on request, on traffic, and after a shutdown.

use std::time::Duration;

use berth_model::audit::{self, SYSTEM};
use berth_model::{Caller, Event, HostId, Isolation, Permission, Sandbox, State, Wanted, limits};
use berth_proto::host::MemoryUse;
use berth_store::{Change, DeadlineChange};
use futures::StreamExt;
use serde_json::json;

use crate::{Connected, Error, Scheduler, access, now};

const MOVE_WAIT: Duration = Duration::from_secs(60);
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

/// One resume, as it is carried out.
pub(crate) struct Restart {
    pub actor: String,
    pub timeout: Duration,
    pub cold: bool,
    /// In place of a placement.
    pub onto: Option<(HostId, Isolation)>,
}

impl Restart {
    /// For a sandbox that nobody asked to pause, with the time that it had left.
    pub(crate) fn with_time(left: Duration) -> Self {
        Self {
            actor: SYSTEM.into(),
            timeout: left.max(SHORTEST_LIFE_AFTER_RESTART),
            cold: false,
            onto: None,
        }
    }

    fn asked(actor: String, timeout: Duration, cold: bool) -> Self {
        let onto = None;
        Self {
            actor,
            timeout,
            cold,
            onto,
        }
    }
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
        let connected = self
            .wake(sandbox, Restart::asked(actor, timeout, resume.cold))
            .await?;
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
        let sandbox = self.await_move(sandbox).await?;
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
            .wake(sandbox, Restart::asked("traffic".into(), timeout, false))
            .await?
            .sandbox)
    }

    /// Waits out a move to another host, or a resume, so that traffic sees neither as a pause.
    pub(crate) async fn await_move(&self, sandbox: Sandbox) -> Result<Sandbox, Error> {
        let is_on_its_way = sandbox.lifecycle.wanted == Wanted::Running
            && sandbox.state() != State::Running
            && sandbox.start_path.is_some();
        if !is_on_its_way {
            return Ok(sandbox);
        }
        // Whoever has it in hand is done when the turn is ours.
        let turn = tokio::time::timeout(MOVE_WAIT, self.0.turns.wait(&sandbox.id)).await;
        drop(turn);
        self.reload(&sandbox).await
    }

    /// Resumes what [`Self::suspend_host`] paused, each with the time that it had left. Gives how
    /// many could not be resumed, which stay paused.
    pub async fn resume_suspended(&self) -> Result<usize, Error> {
        let suspended = futures::stream::iter(self.store().suspended_sandboxes().await?);
        let resumes = suspended.map(|(sandbox, left)| async move {
            let id = sandbox.id.clone();
            let outcome = self.wake(sandbox, Restart::with_time(left)).await;
            outcome.inspect_err(
                |error| tracing::warn!(sandbox = %id, %error, "cannot resume a sandbox"),
            )
        });
        let outcomes: Vec<_> = resumes.buffer_unordered(PARALLEL_RESUMES).collect().await;
        Ok(outcomes.iter().filter(|outcome| outcome.is_err()).count())
    }

    /// Waits for a pause or resume that is under way, and resumes the sandbox if it is then paused.
    async fn wake(&self, sandbox: Sandbox, restart: Restart) -> Result<Connected, Error> {
        self.operation(sandbox.team, |scheduler| async move {
            let _turn = scheduler.0.turns.wait(&sandbox.id).await?;
            let mut sandbox = scheduler.reload(&sandbox).await?;
            let resumed = sandbox.state() == State::Paused;
            if resumed {
                sandbox = scheduler.resume_now(sandbox, restart).await?;
            } else if sandbox.state() == State::Starting && sandbox.start_path.is_some() {
                sandbox = scheduler.finish_start(sandbox).await?;
            }
            Ok(Connected { sandbox, resumed })
        })
        .await
    }

    /// The caller holds the sandbox's turn.
    pub(crate) async fn resume_now(
        &self,
        mut sandbox: Sandbox,
        restart: Restart,
    ) -> Result<Sandbox, Error> {
        let Restart {
            actor,
            timeout,
            cold,
            onto,
        } = restart;
        // The policy may have become stricter during the pause.
        let policy = self.team_policy(sandbox.team).await?;
        let timeout = access::longest_life(&policy).map_or(timeout, |longest| timeout.min(longest));
        let weakest = &mut sandbox.settings.min_isolation;
        *weakest = (*weakest).max(Some(policy.sandbox.min_isolation));
        let (detail, at) = (json!({ "snapshot": sandbox.snapshot, "cold": cold }), now());
        let change = Change {
            placement: Some(match onto {
                Some(host) => host,
                None => self.place(&sandbox, &[]).await?,
            }),
            run: Some(at..at + timeout),
            event: Some(audit::Event::new("sandbox.resume", &actor, detail)),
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
