//! Creating a sandbox: record it, have a host start it, record that it runs.
//!
//! This is the hot path. It reads the policy, writes twice, of which only the second waits for the
//! disk, and makes one call to a host.

use std::time::Duration;

use berth_model::audit;
use berth_model::limits::{self, quoted};
use berth_model::placement::Demand;
use berth_model::{
    Caller, EndCause, Event, Lifecycle, Pairs, Resources, Sandbox, SandboxId, StartPath, State,
    TeamId,
};
use berth_proto::host::{self as proto, StartRequest};
use berth_store::{Admission, Change, Idempotency, Insertion};
use chrono::TimeDelta;
use serde_json::json;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::lifecycle::ending;
use crate::templates::{BASE, Template};
use crate::{Error, ErrorKind, NewSandbox, Scheduler, access, fleet, now};

/// Long enough for a boot on a busy host.
pub(crate) const START_WAIT: Duration = Duration::from_secs(180);
pub(crate) const MAX_PLACEMENTS: u32 = 3;
/// A start that takes longer does not count against the sandbox's time.
const SLOW_START: TimeDelta = TimeDelta::milliseconds(100);
/// How often a repeated request looks whether the first one has finished.
const REPEAT_POLL: Duration = Duration::from_millis(25);

impl Scheduler {
    pub async fn create(&self, caller: &Caller, request: NewSandbox) -> Result<Sandbox, Error> {
        check(&request)?;
        let (scheduler, caller) = (self.clone(), caller.clone());
        let (reply, outcome) = oneshot::channel();
        self.spawn(async move {
            let created = scheduler.admit(&caller, &request).await;
            // With an idempotency key, the caller may yet come back for it.
            if let Err(Ok(unwanted)) = reply.send(created)
                && request.idempotency_key.is_none()
            {
                let reason = "its creator hung up before it was ready".to_owned();
                if let Err(error) = scheduler
                    .end(unwanted, &ending(EndCause::Killed, reason))
                    .await
                {
                    tracing::warn!(%error, "cannot end an abandoned sandbox");
                }
            }
        })?;
        outcome.await.map_err(Error::internal)?
    }

    async fn admit(&self, caller: &Caller, request: &NewSandbox) -> Result<Sandbox, Error> {
        let name = request.template.as_deref().unwrap_or(BASE);
        let template = self.template(caller.team, name).await?;
        let idempotency = self.idempotency(request)?;
        let governed = self.govern(caller, request).await;
        let asked = json!({ "template": template.id, "access": access::summary(&request.access) });
        let request = &self
            .record_refusal(caller, "sandbox.create", asked, governed)
            .await?;
        let give_up = Instant::now() + START_WAIT;
        while Instant::now() < give_up {
            let sandbox = self.draft(caller, request, &template)?;
            let _turn = self.0.turns.wait(&sandbox.id).await;
            let admission = Admission {
                env: &request.env,
                sealed_access: self.seal_access(&sandbox, &request.access)?,
                idempotency: idempotency.as_ref(),
                event: creation_event(&sandbox, request),
            };
            match self.store().insert_sandbox(&sandbox, &admission).await? {
                Insertion::Done => return self.launch(sandbox, &template, &request.env).await,
                Insertion::Repeat(id) => {
                    if let Some(first) = self.await_start(caller.team, &id, give_up).await? {
                        return Ok(first);
                    }
                }
                Insertion::TryAgain => {}
                Insertion::NameTaken => {
                    let name = quoted(request.name.as_deref().unwrap_or_default());
                    let message = format!("a sandbox named {name} already exists");
                    return Err(Error::new(ErrorKind::Conflict, message));
                }
                Insertion::KeyUsedOtherwise => {
                    let message = "this idempotency key was already used for a different request";
                    return Err(Error::new(ErrorKind::Conflict, message));
                }
            }
        }
        let message = "an earlier request with this idempotency key is still under way; try again";
        Err(Error::new(ErrorKind::Unavailable, message))
    }

    fn idempotency(&self, request: &NewSandbox) -> Result<Option<Idempotency>, Error> {
        let Some(key) = request.idempotency_key.clone() else {
            return Ok(None);
        };
        let json = serde_json::to_vec(request).map_err(Error::internal)?;
        let request_hash = self.0.keys.hash_request(&json);
        Ok(Some(Idempotency { key, request_hash }))
    }

    /// The record of a new sandbox, placed on a host.
    fn draft(
        &self,
        caller: &Caller,
        request: &NewSandbox,
        template: &Template,
    ) -> Result<Sandbox, Error> {
        let resources = Resources {
            cpus: request.cpus.unwrap_or(template.resources.cpus),
            memory_mib: request.memory_mib.unwrap_or(template.resources.memory_mib),
            ..template.resources
        };
        limits::check_resources(resources)?;
        let demand = Demand {
            template: &template.id,
            resources,
            min_isolation: request.settings.min_isolation,
        };
        let (host, isolation) = self.0.fleet.place(demand, &[])?;
        let started_at = now();
        Ok(Sandbox {
            id: SandboxId::random(),
            team: caller.team,
            name: request.name.clone(),
            template: template.id.clone(),
            resources,
            metadata: request.metadata.clone(),
            settings: request.settings.clone(),
            lifecycle: Lifecycle::NEW,
            host,
            isolation,
            start_path: None,
            created_by: caller.actor.clone(),
            started_at,
            deadline: started_at + request.timeout.unwrap_or(limits::DEFAULT_TIMEOUT),
            end: None,
        })
    }

    /// Gives `None` if the start failed, or has not finished by `give_up`.
    async fn await_start(
        &self,
        team: TeamId,
        id: &SandboxId,
        give_up: Instant,
    ) -> Result<Option<Sandbox>, Error> {
        while Instant::now() < give_up
            && let Some(sandbox) = self.store().sandbox(team, id).await?
        {
            match sandbox.state() {
                State::Starting => tokio::time::sleep(REPEAT_POLL).await,
                State::Running | State::Paused => return Ok(Some(sandbox)),
                State::Ended => return Err(Error::not_running(&sandbox)),
            }
        }
        Ok(None)
    }

    /// Takes a recorded sandbox to running, on its host or another, or removes its record.
    /// The caller holds the sandbox's turn.
    pub(crate) async fn launch(
        &self,
        mut sandbox: Sandbox,
        template: &Template,
        env: &Pairs,
    ) -> Result<Sandbox, Error> {
        let mut tried = Vec::new();
        let error = loop {
            let error = match self.start_on_host(&sandbox, template, env).await {
                Ok((path, deadline_sent)) => {
                    return self.record_start(sandbox, path, deadline_sent).await;
                }
                Err(error) => error,
            };
            tried.push(sandbox.host);
            let demand = Demand {
                template: &sandbox.template,
                resources: sandbox.resources,
                min_isolation: sandbox.settings.min_isolation,
            };
            let placement = self.0.fleet.place(demand, &tried).ok();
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
        match self.store().sandbox(sandbox.team, &sandbox.id).await? {
            Some(killed) if killed.end.is_some() => Err(Error::not_running(&killed)),
            _ => Err(error),
        }
    }

    /// Gives how it started, and the deadline that the host now holds.
    async fn start_on_host(
        &self,
        sandbox: &Sandbox,
        template: &Template,
        env: &Pairs,
    ) -> Result<(Option<StartPath>, i64), Error> {
        let identity = [
            ("E2B_SANDBOX", "true"),
            ("E2B_SANDBOX_ID", sandbox.id.as_str()),
            ("E2B_TEMPLATE_ID", &sandbox.template),
        ];
        let identity = identity.map(|(name, value)| (name.to_owned(), value.to_owned()));
        // A short life must not run out while the sandbox is still starting.
        let deadline_unix_ms = sandbox.deadline.max(now() + START_WAIT).timestamp_millis();
        let request = StartRequest {
            sandbox: fleet::current(sandbox),
            team: sandbox.team.to_string(),
            origin: Some(fleet::origin(&sandbox.template, sandbox.resources)),
            env: env.clone().into_iter().chain(identity).collect(),
            default_user: template.user.clone(),
            default_workdir: template.workdir.clone(),
            deadline_unix_ms,
            rules: Some(self.rules_for(sandbox).await?),
            ..StartRequest::default()
        };
        let mut host = self.host_client(sandbox.host).await?;
        let answer = fleet::within(START_WAIT, host.start(request)).await;
        let path = match answer.map_err(start_failure)?.path() {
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
        if sandbox.deadline.timestamp_millis() != deadline_sent
            && let Err(error) = self.send_deadline(&sandbox).await
        {
            tracing::debug!(%error, "leaving a deadline to the reconciler");
        }
        Ok(sandbox)
    }
}

/// Variables are named without their values, which may be credentials.
fn creation_event(sandbox: &Sandbox, request: &NewSandbox) -> audit::Event {
    let detail = json!({
        "template": sandbox.template,
        "name": sandbox.name,
        "isolation": sandbox.isolation,
        "cpus": sandbox.resources.cpus,
        "memory_mib": sandbox.resources.memory_mib,
        "deadline": sandbox.deadline,
        "variables": Vec::from_iter(request.env.keys()),
        "access": access::summary(&request.access),
    });
    audit::Event::new("sandbox.create", &sandbox.created_by, detail).of_sandbox(&sandbox.id)
}

fn start_failure(error: Error) -> Error {
    let kind = match error.kind {
        ErrorKind::Exhausted => ErrorKind::Full,
        ErrorKind::Conflict | ErrorKind::Gone => ErrorKind::Unavailable,
        kind => kind,
    };
    Error::new(kind, format!("cannot start the sandbox: {error}"))
}

fn check(request: &NewSandbox) -> Result<(), Error> {
    if let Some(name) = &request.name {
        limits::check_sandbox_name(name)?;
    }
    if let Some(key) = &request.idempotency_key {
        limits::check_label(
            "the idempotency key",
            key,
            limits::MAX_IDEMPOTENCY_KEY_BYTES,
        )?;
    }
    if let Some(timeout) = request.timeout
        && limits::check_timeout(timeout)?.is_zero()
    {
        return Err(Error::invalid("the timeout of a new sandbox must not be 0"));
    }
    limits::check_pairs(&request.metadata, &limits::METADATA)?;
    limits::check_variables(&request.env)?;
    Ok(limits::check_ingress(&request.settings.ingress)?)
}
