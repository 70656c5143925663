//! The policy and secrets that a host enforces for a sandbox.
//!
//! A change is stored first and then pushed. Hosts report the version that they hold, so a push
//! that was lost is made again within a second or two.

use std::collections::HashMap;

use berth_model::{HostId, Sandbox, SandboxId, TeamId};
use berth_proto::host::{self as proto, HostReport, Rules, SetRulesRequest};
use berth_store::{Place, RulesSource, SealedSecret};
use futures::StreamExt;

use crate::fleet::{self, CALL_WAIT};
use crate::policy::parse_stored;
use crate::{Error, ErrorKind, Scheduler};

const PARALLEL_PUSHES: usize = 8;

impl Scheduler {
    /// The one source of a sandbox's rules, for its start and for a host that adopts it.
    pub(crate) async fn rules_for(&self, sandbox: &Sandbox) -> Result<Rules, Error> {
        self.rules_from(&self.rules_source(&sandbox.id).await?)
            .await
    }

    async fn rules_source(&self, id: &SandboxId) -> Result<RulesSource, Error> {
        let source = self.store().rules_source(id).await?;
        source.ok_or_else(|| Error::new(ErrorKind::Gone, format!("sandbox {id} has ended")))
    }

    /// Secrets are read after the version, so they are never older than it says.
    async fn rules_from(&self, source: &RulesSource) -> Result<Rules, Error> {
        let access = self.open_access(
            source.team,
            &source.sandbox,
            source.sealed_access.as_deref(),
        )?;
        let registries = self.0.fleet.registries(Some(source.host));
        let caps = source.organisation_policy.as_deref();
        let policy = parse_stored(source.policy.as_deref(), caps)?;
        let policy = policy.for_sandbox(&access.network, &registries);
        let names = Vec::from_iter(access.secret_names());
        let stored = self.store().sealed_secrets(source.team, &names).await?;
        let secrets = stored
            .into_iter()
            .map(|stored| self.for_host(source.team, stored, &access.secrets));
        Ok(Rules {
            version: source.rules_version,
            policy_json: serde_json::to_string(&policy).map_err(Error::internal)?,
            secrets: secrets.collect::<Result<_, _>>()?,
        })
    }

    fn for_host(
        &self,
        team: TeamId,
        stored: SealedSecret,
        variables: &[String],
    ) -> Result<proto::Secret, Error> {
        let (keyring, secret) = (&self.0.keyring, stored.secret);
        let value = keyring
            .vault
            .open(Place::Secret(team, &secret.name), &stored.sealed)?;
        let in_a_variable = variables
            .iter()
            .any(|name| name.eq_ignore_ascii_case(&secret.name));
        let placeholder = in_a_variable.then(|| keyring.placeholder(team, &secret.name));
        Ok(proto::Secret {
            name: secret.name.to_ascii_lowercase(),
            value: String::from_utf8(value).map_err(Error::internal)?,
            placeholder: placeholder.unwrap_or_default(),
            hosts: secret.hosts,
            expires_unix_ms: secret.expires_at.map_or(0, |at| at.timestamp_millis()),
        })
    }

    /// Pushes may cross, since a host keeps the greater version.
    pub(crate) async fn push_rules(&self, id: &SandboxId) -> Result<(), Error> {
        let source = self.rules_source(id).await?;
        let request = SetRulesRequest {
            sandbox: Some(fleet::reference(id, source.generation)),
            rules: Some(self.rules_from(&source).await?),
        };
        let mut host = self.host_client(source.host).await?;
        fleet::within(CALL_WAIT, host.set_rules(request)).await?;
        Ok(())
    }

    async fn push_or_log(&self, id: &SandboxId) {
        if let Err(error) = self.push_rules(id).await
            && error.kind != ErrorKind::Gone
        {
            tracing::warn!(sandbox = %id, %error, "a sandbox's new rules wait for its host");
        }
    }

    /// The change is already stored, so what fails or takes too long is left to the next report.
    pub(crate) async fn push_team_rules(&self, team: TeamId) {
        let sandboxes = self.store().rules_versions(None, Some(team)).await;
        let pushes = futures::stream::iter(sandboxes.unwrap_or_default())
            .for_each_concurrent(PARALLEL_PUSHES, |(id, _)| async move {
                self.push_or_log(&id).await
            });
        tokio::time::timeout(CALL_WAIT, pushes).await.ok();
    }

    pub(crate) async fn repair_rules(
        &self,
        host: HostId,
        report: &HostReport,
    ) -> Result<(), Error> {
        let held: HashMap<&str, u64> = (report.running.iter())
            .filter_map(|entry| Some((entry.sandbox.as_ref()?.id.as_str(), entry.rules_version)))
            .collect();
        if held.is_empty() {
            return Ok(());
        }
        let mut behind = self.store().rules_versions(Some(host), None).await?;
        behind.retain(|(id, version)| held.get(id.as_str()).is_some_and(|held| held < version));
        for (id, _) in behind {
            let scheduler = self.clone();
            let repair = self.spawn(None, async move {
                if let Ok(Some(_turn)) = scheduler.0.turns.take_if_free(&id).await {
                    scheduler.push_or_log(&id).await;
                }
            });
            repair.ok();
        }
        Ok(())
    }
}
