//! Having a host start a sandbox that is recorded as starting, whether new or resumed.

use std::time::Duration;

use berth_model::placement::Demand;
use berth_model::{Event, HostId, Isolation, Pairs, Sandbox, SnapshotId, StartPath, Wanted, audit};
use berth_proto::host::{self as proto, MemoryUse, StartRequest};
use berth_proto::transport;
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

/// A snapshot's platform never changes.
pub(crate) const PLATFORM_CACHE_TIME: Duration = Duration::from_secs(600);

/// Why a host did not start a sandbox, as far as we know.
struct Failure {
    error: Error,
    host_said: HostSaid,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum HostSaid {
    No,
    NothingWasAsked,
    /// It may have started the sandbox.
    Nothing,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let host_said = HostSaid::NothingWasAsked;
        Self { error, host_said }
    }
}

impl Scheduler {
    pub(crate) async fn place(
        &self,
        sandbox: &Sandbox,
        tried: &[HostId],
    ) -> Result<(HostId, Isolation), Error> {
        self.place_near(sandbox, sandbox.host, tried).await
    }

    /// `near` is considered however large the fleet is.
    pub(crate) async fn place_near(
        &self,
        sandbox: &Sandbox,
        near: HostId,
        tried: &[HostId],
    ) -> Result<(HostId, Isolation), Error> {
        let platform = self.platform_of(sandbox.snapshot).await?;
        let demand = Demand {
            template: &origin_name(sandbox.snapshot),
            resources: sandbox.resources,
            min_isolation: sandbox.settings.min_isolation,
            platform: platform.as_deref(),
        };
        self.0.fleet.place(demand, Some(near), tried)
    }

    pub(crate) async fn platform_of(
        &self,
        snapshot: Option<SnapshotId>,
    ) -> Result<Option<String>, Error> {
        let (Some(snapshot), known) = (snapshot, &self.0.platforms) else {
            return Ok(None);
        };
        if let Some(platform) = known.get(&snapshot) {
            return Ok(platform);
        }
        let platform = self.store().snapshot_platform(snapshot).await?;
        known.insert(known.ticket(), snapshot, platform.clone());
        Ok(platform)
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
        measured
            .over(self.try_hosts(sandbox, env, memory, false))
            .await
    }

    /// Like [`Self::launch`], for a start that was cut short at some unknown point.
    pub(crate) async fn finish_start(&self, sandbox: Sandbox) -> Result<Sandbox, Error> {
        let env = self.store().sandbox_env(sandbox.team, &sandbox.id).await?;
        // One that has run before is being resumed.
        let memory = sandbox
            .start_path
            .map_or(MemoryUse::IfPossible, |_| MemoryUse::Required);
        let measured = metrics::Start::of(&sandbox);
        measured
            .over(self.try_hosts(sandbox, &env, memory, true))
            .await
    }

    async fn try_hosts(
        &self,
        mut sandbox: Sandbox,
        env: &Pairs,
        memory: MemoryUse,
        mut was_asked: bool,
    ) -> Result<Sandbox, Error> {
        let mut tried = Vec::new();
        let _place = match self.0.admissions.enter(sandbox.team).await {
            Ok(place) => place,
            Err(error) if was_asked => return Err(error),
            Err(error) => return Err(self.fail_start(sandbox, error).await),
        };
        let error = loop {
            let start = async {
                self.join_volumes(&mut sandbox).await?;
                self.start_on_host(&sandbox, env, memory).await
            };
            let Failure { error, host_said } = match start.await {
                Ok((path, deadline_sent)) => {
                    return self.record_start(sandbox, path, deadline_sent).await;
                }
                Err(failure) => failure,
            };
            // A resumed sandbox acts at once, so it goes nowhere else while it may run there. That
            // host's next report or the end of its lease settles it.
            let may_run =
                host_said == HostSaid::Nothing || (was_asked && host_said != HostSaid::No);
            if may_run && sandbox.start_path.is_some() {
                return Err(error);
            }
            was_asked = false;
            tried.push(sandbox.host);
            let placement = self.place(&sandbox, &tried).await.ok();
            // A fork acts at once too. It is given up, so that its ID never runs on two hosts.
            let hopeless = matches!(error.kind, ErrorKind::Invalid | ErrorKind::Denied)
                || (may_run && memory == MemoryUse::Required);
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
        Err(self.fail_start(sandbox, error).await)
    }

    /// Gives what to tell the caller.
    async fn fail_start(&self, sandbox: Sandbox, error: Error) -> Error {
        match self.abandon_start(sandbox, &error).await {
            Err(killed) if killed.kind == ErrorKind::Gone => killed,
            _ => error,
        }
    }

    /// Should a host have started it after all, the answer to its next report ends it.
    pub(crate) async fn abandon_start(&self, sandbox: Sandbox, cause: &Error) -> Result<(), Error> {
        let reason = &cause.message;
        if self.store().discard_sandbox(&sandbox).await? {
            let detail = json!({ "cause": "never_started", "reason": reason });
            let event = audit::Event::new("sandbox.end", audit::SYSTEM, detail);
            let event = event.of_sandbox(&sandbox.id).with_outcome("failed");
            return Ok(self.store().record(sandbox.team, &event).await?);
        }
        let event = audit::Event::new("sandbox.resume", audit::SYSTEM, json!({ "reason": reason }));
        let change = Change {
            event: Some(event.with_outcome("failed")),
            ..Change::default()
        };
        // A move keeps its share of the quota and is tried again, while another try could help.
        let may_pass = matches!(
            cause.kind,
            ErrorKind::Unavailable | ErrorKind::Full | ErrorKind::Conflict
        );
        let is_fleet = self.0.config.fleet.is_some();
        let wanted = match may_pass && is_fleet && self.store().is_being_moved(&sandbox.id).await? {
            true => Wanted::Running,
            false => Wanted::Paused,
        };
        let failed = Event::ResumeFailed(sandbox.lifecycle.generation, wanted);
        self.advance(sandbox, failed, &change).await.map(drop)
    }

    /// Gives how it started, and the deadline that the host now holds.
    async fn start_on_host(
        &self,
        sandbox: &Sandbox,
        env: &Pairs,
        memory: MemoryUse,
    ) -> Result<(Option<StartPath>, i64), Failure> {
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
            audit_grant: self.0.keys.audit_grant(sandbox).into(),
        };
        let mut host = self.host_client(sandbox.host).await?;
        let mut host_said = HostSaid::Nothing;
        let mut is_damaged = false;
        let call = async {
            host.start(request).await.inspect_err(|status| {
                host_said = what_host_said(status);
                is_damaged = status.code() == tonic::Code::DataLoss;
            })
        };
        let answer = fleet::within(START_WAIT, call)
            .await
            .map_err(|error| Failure {
                error: start_failure(error, memory),
                host_said,
            });
        // Later pauses must not build on its chunks.
        if let Some(snapshot) = sandbox.snapshot.filter(|_| is_damaged) {
            let distrusted = self.store().distrust_chunks(snapshot).await;
            distrusted.map_err(|error| Failure {
                error: error.into(),
                host_said,
            })?;
        }
        let path = match answer?.path() {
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

fn what_host_said(status: &tonic::Status) -> HostSaid {
    // Only a status made on this side, from a broken connection, has a source.
    match std::error::Error::source(status) {
        None => HostSaid::No,
        Some(_) if transport::was_never_sent(status) => HostSaid::NothingWasAsked,
        Some(_) => HostSaid::Nothing,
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
