//! Creating a sandbox: record it, have a host start it, record that it runs.
//!
//! This is the hot path. It reads the policy, writes twice, of which only the second waits for the
//! disk, and makes one call to a host.

use std::time::Duration;

use berth_model::audit;
use berth_model::limits::{self, quoted};
use berth_model::placement::Demand;
use berth_model::{
    Caller, EndCause, Lifecycle, Permission, Resources, Sandbox, SandboxId, Settings, State, TeamId,
};
use berth_store::{Admission, Idempotency, Insertion};
use serde_json::json;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::launch::START_WAIT;
use crate::lifecycle::ending;
use crate::templates::{BASE, Template, origin_name};
use crate::{Error, ErrorKind, NewSandbox, Scheduler, access, now};

/// How often a repeated request looks whether the first one has finished.
const REPEAT_POLL: Duration = Duration::from_millis(25);

impl Scheduler {
    pub async fn create(&self, caller: &Caller, request: NewSandbox) -> Result<Sandbox, Error> {
        self.require(caller, Permission::Sandboxes).await?;
        check(&request)?;
        let (scheduler, caller) = (self.clone(), caller.clone());
        let (reply, outcome) = oneshot::channel();
        self.spawn(Some(caller.team), async move {
            let name = request.template.as_deref().unwrap_or(BASE);
            let created = match scheduler.template(caller.team, name).await {
                Ok(template) => scheduler.admit(&caller, &request, &template).await,
                Err(error) => Err(scheduler.first_use(&caller, name, error).await),
            };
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

    pub(crate) async fn admit(
        &self,
        caller: &Caller,
        request: &NewSandbox,
        template: &Template,
    ) -> Result<Sandbox, Error> {
        let idempotency = self.idempotency(request)?;
        let governed = self.govern(caller, request).await;
        let asked = json!({ "template": template.id, "access": access::summary(&request.access) });
        let request = self
            .record_refusal(caller, "sandbox.create", asked.clone(), governed)
            .await?;
        let request = &self.resolve_volumes(caller, request).await?;
        let mut env = template.defaults.env.clone();
        env.extend(request.env.clone());
        let give_up = Instant::now() + START_WAIT;
        while Instant::now() < give_up {
            let sandbox = self.draft(caller, request, template).await?;
            let turn = self.0.turns.first(&sandbox.id).await;
            let admission = Admission {
                env: &env,
                sealed_access: self.seal_access(&sandbox, &request.access)?,
                idempotency: idempotency.as_ref(),
                event: creation_event(&sandbox, request),
            };
            let inserted = self.store().insert_sandbox(&sandbox, &admission).await;
            let inserted = inserted.map_err(Error::from);
            let inserted = self.record_refusal(caller, "sandbox.create", asked.clone(), inserted);
            match inserted.await? {
                Insertion::Done => {
                    let sandbox = self.launch(sandbox, &env, template.memory).await?;
                    drop(turn);
                    return self
                        .start_up_if_booted(caller, sandbox, &template.defaults)
                        .await;
                }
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
    async fn draft(
        &self,
        caller: &Caller,
        request: &NewSandbox,
        template: &Template,
    ) -> Result<Sandbox, Error> {
        let defaults = &template.defaults;
        let resources = Resources {
            cpus: request.cpus.unwrap_or(defaults.resources.cpus),
            memory_mib: request.memory_mib.unwrap_or(defaults.resources.memory_mib),
            ..defaults.resources
        };
        limits::check_resources(resources)?;
        let platform = self.platform_of(template.snapshot).await?;
        let min_isolation = request.settings.min_isolation.max(defaults.min_isolation);
        let demand = Demand {
            template: &origin_name(template.snapshot),
            resources,
            min_isolation,
            platform: platform.as_deref(),
        };
        let (host, isolation) = self.0.fleet.place(demand, None, &[])?;
        let started_at = now();
        Ok(Sandbox {
            id: SandboxId::random(),
            team: caller.team,
            name: request.name.clone(),
            template: template.id.clone(),
            snapshot: template.snapshot,
            resources,
            metadata: request.metadata.clone(),
            settings: Settings {
                default_user: defaults.user.clone(),
                default_workdir: match request.settings.default_workdir.as_str() {
                    "" => defaults.workdir.clone(),
                    asked => asked.to_owned(),
                },
                min_isolation,
                template_name: template.name.clone(),
                ..request.settings.clone()
            },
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
        "volumes": sandbox.settings.volumes,
        "access": access::summary(&request.access),
    });
    audit::Event::new("sandbox.create", &sandbox.created_by, detail).of_sandbox(&sandbox.id)
}

pub(crate) fn check(request: &NewSandbox) -> Result<(), Error> {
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
