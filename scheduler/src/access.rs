//! What a sandbox asks for, held against its team's policy.

use std::time::Duration;

use berth_model::audit::Event;
use berth_model::limits::{self, quoted};
use berth_model::policy::{NetworkRequest, RequestError, TeamPolicy};
use berth_model::{Access, Caller, HostId, Permission, Sandbox, SandboxId, TeamId};
use berth_store::{DeadlineChange, Place};
use chrono::{DateTime, Utc};
use serde_json::{Value, json};

use crate::policy::MAX_ATTEMPTS;
use crate::{Error, ErrorKind, NewSandbox, Scheduler, now};

impl Scheduler {
    /// The request as the team's policy lets it stand, with placeholders among its variables.
    pub(crate) async fn govern(
        &self,
        caller: &Caller,
        request: &NewSandbox,
    ) -> Result<NewSandbox, Error> {
        let policy = self.team_policy(caller.team).await?;
        let mut request = request.clone();
        self.admit_access(&policy, &request.access, None)?;
        request.access.mcp = self
            .registered_names(caller.team, &request.access.mcp)
            .await?;

        let (rules, settings) = (&policy.sandbox, &mut request.settings);
        if rules.min_isolation > TeamPolicy::default().sandbox.min_isolation {
            settings.min_isolation = settings.min_isolation.max(Some(rules.min_isolation));
        }
        settings.ingress.private_ports |= rules.ports_need_token;
        if let Some(longest) = longest_life(&policy) {
            let timeout = request
                .timeout
                .unwrap_or(limits::DEFAULT_TIMEOUT.min(longest));
            if timeout > longest {
                return Err(too_long(longest));
            }
            request.timeout = Some(timeout);
        }

        for name in &request.access.secrets {
            let secret = self.secret(caller, name).await;
            let secret = secret.map_err(|error| match error.kind {
                ErrorKind::NotFound => Error::invalid(error.message),
                _ => error,
            })?;
            let (shown, placeholder) =
                (quoted(name), self.0.keyring.placeholder(caller.team, name));
            if secret.has_expired(now()) {
                return Err(Error::invalid(format!(
                    "the secret {shown} has expired; set it again"
                )));
            }
            let replaced = request.env.insert(name.clone(), placeholder.clone());
            if replaced.is_some_and(|value| value != placeholder) {
                return Err(Error::invalid(format!(
                    "{shown} is given both as a variable and as a secret"
                )));
            }
        }
        Ok(request)
    }

    /// Clients extend at every connect without being asked to, so that is cut short, not refused.
    pub(crate) async fn allowed_deadline(
        &self,
        caller: &Caller,
        sandbox: &Sandbox,
        wanted: DateTime<Utc>,
        change: DeadlineChange,
    ) -> Result<DateTime<Utc>, Error> {
        let Some(longest) = longest_life(&self.team_policy(sandbox.team).await?) else {
            return Ok(wanted);
        };
        let latest = sandbox.deadline.max(sandbox.started_at + longest);
        if wanted <= latest || change == DeadlineChange::OnlyExtend {
            return Ok(wanted.min(latest));
        }
        let detail = json!({ "sandbox": sandbox.id, "deadline": wanted });
        self.record_refusal(caller, "sandbox.timeout", detail, Err(too_long(longest)))
            .await
    }

    /// What the sandbox asked of the network, without its proxy's password.
    pub async fn network(
        &self,
        caller: &Caller,
        id_or_name: &str,
    ) -> Result<NetworkRequest, Error> {
        let sandbox = self.get(caller, id_or_name).await?;
        Ok(self.access_of(&sandbox).await?.0.network.without_password())
    }

    /// Replaces the whole request, and answers once the sandbox is under it.
    pub async fn set_network(
        &self,
        caller: &Caller,
        id_or_name: &str,
        network: NetworkRequest,
    ) -> Result<(), Error> {
        self.require(caller, Permission::Sandboxes).await?;
        let (sandbox, caller) = (self.get(caller, id_or_name).await?, caller.clone());
        self.operation(caller.team, |scheduler| async move {
            let stored = scheduler.store_network(&caller, &sandbox, network).await;
            let detail = json!({ "sandbox": sandbox.id });
            scheduler
                .record_refusal(&caller, "sandbox.network", detail, stored)
                .await?;
            match scheduler.push_rules(&sandbox.id).await {
                Ok(()) => Ok(()),
                Err(error) => Err(scheduler.explain(sandbox.team, &sandbox.id, error).await),
            }
        })
        .await
    }

    async fn store_network(
        &self,
        caller: &Caller,
        sandbox: &Sandbox,
        network: NetworkRequest,
    ) -> Result<(), Error> {
        let policy = self.team_policy(sandbox.team).await?;
        for _ in 0..MAX_ATTEMPTS {
            let (mut access, version) = self.access_of(sandbox).await?;
            access.network = network.clone();
            self.admit_access(&policy, &access, Some(sandbox.host))?;
            let sealed = self.seal_access(sandbox, &access)?;
            let event = Event::new("sandbox.network", &caller.actor, summary(&access));
            let event = event.of_sandbox(&sandbox.id);
            if self
                .store()
                .replace_access(sandbox, version, sealed.as_deref(), &event)
                .await?
            {
                return Ok(());
            }
            self.get(caller, sandbox.id.as_str()).await?;
        }
        let message = "others are changing this sandbox's network; try again";
        Err(Error::new(ErrorKind::Conflict, message))
    }

    fn admit_access(
        &self,
        policy: &TeamPolicy,
        access: &Access,
        host: Option<HostId>,
    ) -> Result<(), Error> {
        let admitted = policy.admit(&access.network, &self.0.fleet.registries(host));
        admitted.map_err(|error| match error {
            RequestError::Invalid(_) => Error::invalid(error.to_string()),
            RequestError::AboveCeiling(..) => Error::new(ErrorKind::Denied, error.to_string()),
        })?;
        Ok(access.check()?)
    }

    /// With its version.
    pub(crate) async fn access_of(&self, sandbox: &Sandbox) -> Result<(Access, i64), Error> {
        let stored = self.store().access(sandbox).await?;
        let access = self.open_access(sandbox.team, &sandbox.id, stored.sealed.as_deref())?;
        Ok((access, stored.version))
    }

    pub(crate) fn seal_access(
        &self,
        sandbox: &Sandbox,
        access: &Access,
    ) -> Result<Option<Vec<u8>>, Error> {
        if *access == Access::default() {
            return Ok(None);
        }
        let json = serde_json::to_vec(access).map_err(Error::internal)?;
        let place = Place::Access(sandbox.team, &sandbox.id);
        Ok(Some(self.0.keyring.vault.seal(place, &json)?))
    }

    pub(crate) fn open_access(
        &self,
        team: TeamId,
        id: &SandboxId,
        sealed: Option<&[u8]>,
    ) -> Result<Access, Error> {
        let Some(sealed) = sealed else {
            return Ok(Access::default());
        };
        let json = self.0.keyring.vault.open(Place::Access(team, id), sealed)?;
        // The parser's message could quote a credential.
        serde_json::from_slice(&json)
            .map_err(|_| Error::internal(format!("cannot parse the access of {id}")))
    }
}

/// For the audit trail, so it holds no header value and no password.
pub(crate) fn summary(access: &Access) -> Value {
    let network = &access.network;
    let mut summary = json!({
        "internet": network.allow_internet_access,
        "allow_out": network.allow_out,
        "deny_out": network.deny_out,
        "dns_servers": network.dns_servers,
        "proxy": network.egress_proxy.as_ref().and_then(|proxy| Some(proxy.endpoint().ok()?.to_string())),
        "header_rules": Vec::from_iter(network.rules.keys()),
        "secrets": access.secret_names(),
        "identity_tokens": access.identity_tokens,
        "mcp": access.mcp,
    });
    if let Some(fields) = summary.as_object_mut() {
        fields.retain(|_, value| ![Value::Null, json!([]), json!({})].contains(value));
    }
    summary
}

pub(crate) fn longest_life(policy: &TeamPolicy) -> Option<Duration> {
    policy.sandbox.max_lifetime_seconds.map(Duration::from_secs)
}

fn too_long(longest: Duration) -> Error {
    let seconds = longest.as_secs();
    let message =
        format!("policy lets a sandbox run for {seconds} seconds at a time; ask for less");
    Error::new(ErrorKind::Denied, message)
}
