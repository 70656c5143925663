//! Having a host start a sandbox that is recorded as starting, whether new or resumed.

use std::time::Duration;

use berth_model::placement::Demand;
use berth_model::{Event, HostId, Isolation, Pairs, Sandbox, StartPath, audit};
use berth_proto::host::{self as proto, MemoryUse, StartRequest};
use berth_store::Change;
use chrono::TimeDelta;
use serde_json::json;

use crate::templates::origin_name;
use crate::{Error, ErrorKind, Scheduler, fleet, metrics, now, volumes};

/// Long enough for a boot on a busy host.
pub(crate) const START_WAIT: Duration = Duration::from_secs(180);
pub(crate) const MAX_PLACEMENTS: u32 = 3;
/// A start that takes longer does not count against the sandbox's time.
const SLOW_START: TimeDelta = TimeDelta::milliseconds(100);

impl Scheduler {
    pub(crate) fn place(
        &self,
        sandbox: &Sandbox,
        tried: &[HostId],
    ) -> Result<(HostId, Isolation), Error> {
        let demand = Demand {
            template: &origin_name(sandbox.snapshot),
            resources: sandbox.resources,
            min_isolation: sandbox.settings.min_isolation,
        };
        self.0.fleet.place(demand, tried)
    }

    /// Takes a recorded sandbox to running, on its host or another. If none starts it, a new one's
    /// record is removed and a resumed one is paused again. The caller holds the sandbox's turn.
    pub(crate) async fn launch(
        &self,
        sandbox: Sandbox,
        env: &Pairs,
        memory: MemoryUse,
    ) -> Result<Sandbox, Error> {
        let measured = metrics::Start::of(&sandbox);
        measured.over(self.try_hosts(sandbox, env, memory)).await
    }

    async fn try_hosts(
        &self,
        mut sandbox: Sandbox,
        env: &Pairs,
        memory: MemoryUse,
    ) -> Result<Sandbox, Error> {
        let mut tried = Vec::new();
        let error = loop {
            let start = async {
                self.join_volumes(&mut sandbox).await?;
                self.start_on_host(&sandbox, env, memory).await
            };
            let error = match start.await {
                Ok((path, deadline_sent)) => {
                    return self.record_start(sandbox, path, deadline_sent).await;
                }
                Err(error) => error,
            };
            tried.push(sandbox.host);
            let placement = self.place(&sandbox, &tried).ok();
            let hopeless = matches!(error.kind, ErrorKind::Invalid | ErrorKind::Denied);
            if hopeless || placement.is_none() || tried.len() >= MAX_PLACEMENTS as usize {
                break error;
            }
            let moved = Event::Moved(sandbox.lifecycle.generation);
            let change = Change {
                placement,
                ..Change::default()
            };
            sandbox = self.advance(sandbox, moved, &change).await?;
        };
        // Should a host have started it after all, the answer to its next report ends it.
        if self.store().discard_sandbox(&sandbox).await? {
            let detail = json!({ "cause": "never_started", "reason": error.message });
            let event = audit::Event::new("sandbox.end", audit::SYSTEM, detail);
            let event = event.of_sandbox(&sandbox.id).with_outcome("failed");
            self.store().record(sandbox.team, &event).await?;
            return Err(error);
        }
        let event = audit::Event::new(
            "sandbox.resume",
            audit::SYSTEM,
            json!({ "reason": error.message }),
        );
        let change = Change {
            event: Some(event.with_outcome("failed")),
            ..Change::default()
        };
        let failed = Event::ResumeFailed(sandbox.lifecycle.generation);
        match self.advance(sandbox, failed, &change).await {
            Err(killed) if killed.kind == ErrorKind::Gone => Err(killed),
            _ => Err(error),
        }
    }

    /// Gives how it started, and the deadline that the host now holds.
    async fn start_on_host(
        &self,
        sandbox: &Sandbox,
        env: &Pairs,
        memory: MemoryUse,
    ) -> Result<(Option<StartPath>, i64), Error> {
        let identity = [
            ("E2B_SANDBOX", "true"),
            ("E2B_SANDBOX_ID", sandbox.id.as_str()),
            ("E2B_TEMPLATE_ID", &sandbox.template),
        ];
        let identity = identity.map(|(name, value)| (name.to_owned(), value.to_owned()));
        // A short life must not run out while the sandbox is still starting.
        let deadline_unix_ms = sandbox
            .host_deadline()
            .max(now() + START_WAIT)
            .timestamp_millis();
        let request = StartRequest {
            sandbox: fleet::current(sandbox),
            team: sandbox.team.to_string(),
            origin: Some(fleet::origin(
                &origin_name(sandbox.snapshot),
                sandbox.resources,
            )),
            env: env.clone().into_iter().chain(identity).collect(),
            default_user: sandbox.settings.default_user.clone(),
            default_workdir: sandbox.settings.default_workdir.clone(),
            deadline_unix_ms,
            rules: Some(self.rules_for(sandbox).await?),
            memory: memory.into(),
            // One that has run before starts from its own pause.
            last_use: sandbox.start_path.is_some(),
            volumes: volumes::mounts_for_host(sandbox),
        };
        let mut host = self.host_client(sandbox.host).await?;
        let answer = fleet::within(START_WAIT, host.start(request)).await;
        // A damaged snapshot is such an error, and later pauses must not build on its chunks.
        if let (Err(error), Some(snapshot)) = (&answer, sandbox.snapshot)
            && error.kind == ErrorKind::Internal
        {
            self.store().distrust_chunks(snapshot).await?;
        }
        let path = match answer.map_err(|error| start_failure(error, memory))?.path() {
            proto::StartPath::Unspecified => None,
            proto::StartPath::Pool => Some(StartPath::Pool),
            proto::StartPath::Restore => Some(StartPath::Restore),
            proto::StartPath::Boot => Some(StartPath::Boot),
        };
        Ok((path, deadline_unix_ms))
    }

    async fn record_start(
        &self,
        sandbox: Sandbox,
        start_path: Option<StartPath>,
        deadline_sent: i64,
    ) -> Result<Sandbox, Error> {
        let took = now() - sandbox.started_at;
        let change = Change {
            start_path,
            delay: Some(took)
                .filter(|took| *took > SLOW_START)
                .unwrap_or_default(),
            ..Change::default()
        };
        let started = Event::Started(sandbox.lifecycle.generation);
        let ticket = self.0.routes.ticket();
        let sandbox = self.advance(sandbox, started, &change).await?;
        self.remember_route(ticket, &sandbox)?;
        if sandbox.host_deadline().timestamp_millis() != deadline_sent
            && let Err(error) = self.send_deadline(&sandbox).await
        {
            tracing::debug!(%error, "leaving a deadline to the reconciler");
        }
        Ok(sandbox)
    }
}

fn start_failure(error: Error, memory: MemoryUse) -> Error {
    let kind = match error.kind {
        ErrorKind::Exhausted => ErrorKind::Full,
        // The memory does not fit the host, and trying again will not change that.
        ErrorKind::Conflict if memory == MemoryUse::Required => ErrorKind::Conflict,
        ErrorKind::Conflict | ErrorKind::Gone => ErrorKind::Unavailable,
        kind => kind,
    };
    Error::new(kind, format!("cannot start the sandbox: {error}"))
}
