//! A team's policy: showing it, changing it, and asking what it would decide.

use berth_model::audit::Event;
use berth_model::policy::{
    self, DEFAULT_POLICY_TEXT, Decision, Layer, NetworkRequest, OrganisationPolicy, PolicyError,
    SandboxRules, TeamPolicy,
};
use berth_model::{Caller, Role, TeamId};
use serde_json::json;

use crate::{Error, ErrorKind, Scheduler, auth};

/// How often a change is decided anew because another came first.
pub(crate) const MAX_ATTEMPTS: usize = 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy {
    /// As it was applied, with its comments.
    pub text: String,
    /// 0 for the built-in policy, and one more with each change.
    pub version: u64,
}

#[derive(Clone, Debug)]
pub enum PolicyChange {
    Replace(String),
    Allow(String),
    Deny(String),
}

impl PolicyChange {
    fn applied_to(&self, text: &str) -> Result<String, PolicyError> {
        match self {
            // A failed export leaves such a file, and it would lift the ceiling and every rule.
            Self::Replace(text) if text.trim().is_empty() => Err(PolicyError {
                line: None,
                message: "it is empty; for the built-in policy, write the line [egress]".to_owned(),
            }),
            Self::Replace(text) => Ok(text.clone()),
            Self::Allow(host) => policy::allow_host(text, host),
            Self::Deny(host) => policy::deny_host(text, host),
        }
    }
}

/// A stored policy was valid when it was applied. Should it no longer be, nothing is allowed.
pub(crate) fn parse_stored(
    team: Option<&str>,
    organisation: Option<&str>,
) -> Result<TeamPolicy, Error> {
    let invalid = |whose: Layer, error| {
        let message = format!("the {whose}'s stored policy is invalid ({error}); apply it again");
        Error::new(ErrorKind::Denied, message)
    };
    let team = team.map(TeamPolicy::parse).transpose();
    let team = team.map_err(|error| invalid(Layer::Team, error))?;
    let caps = organisation.map(OrganisationPolicy::parse).transpose();
    let caps = caps.map_err(|error| invalid(Layer::Organisation, error))?;
    Ok(team.unwrap_or_default().capped_by(caps.unwrap_or_default()))
}

impl Scheduler {
    pub async fn policy(&self, caller: &Caller) -> Result<Policy, Error> {
        let stored = self.store().policy(caller.team).await?;
        Ok(Policy {
            text: stored
                .text
                .unwrap_or_else(|| DEFAULT_POLICY_TEXT.to_owned()),
            version: stored.version,
        })
    }

    /// As the organisation's policy caps it.
    pub(crate) async fn team_policy(&self, team: TeamId) -> Result<TeamPolicy, Error> {
        let stored = self.store().policy(team).await?;
        parse_stored(stored.text.as_deref(), stored.organisation.as_deref())
    }

    /// Answers once running sandboxes are under the new policy. A refusal changes nothing.
    pub async fn change_policy(
        &self,
        caller: &Caller,
        change: PolicyChange,
    ) -> Result<Policy, Error> {
        let allowed = auth::require_role(caller, Role::Administrator, "change the policy");
        self.record_refusal(caller, "policy.apply", json!({}), allowed)
            .await?;
        let caller = caller.clone();
        self.operation(caller.team, |scheduler| async move {
            let (policy, parsed) = scheduler.store_policy(&caller, &change).await?;
            scheduler
                .push_team_policy(caller.team, &parsed.sandbox)
                .await?;
            Ok(policy)
        })
        .await
    }

    pub(crate) async fn push_team_policy(
        &self,
        team: TeamId,
        rules: &SandboxRules,
    ) -> Result<(), Error> {
        if rules.ports_need_token {
            for id in self.store().close_ports(team).await? {
                self.withdraw_route(&id).await;
            }
        }
        self.push_team_rules(team).await;
        Ok(())
    }

    async fn store_policy(
        &self,
        caller: &Caller,
        change: &PolicyChange,
    ) -> Result<(Policy, TeamPolicy), Error> {
        let refuse = |error: PolicyError| Error::invalid(error.to_string());
        for _ in 0..MAX_ATTEMPTS {
            let old = self.policy(caller).await?;
            let text = change.applied_to(&old.text).map_err(refuse)?;
            let parsed = TeamPolicy::parse(&text).map_err(refuse)?;
            let version = old.version + 1;
            let detail = json!({ "version": version, "policy": text });
            let event = Event::new("policy.apply", &caller.actor, detail);
            if self
                .store()
                .replace_policy(caller.team, old.version, &text, &event)
                .await?
            {
                return Ok((Policy { text, version }, parsed));
            }
        }
        let message = "others are changing the policy; try again";
        Err(Error::new(ErrorKind::Conflict, message))
    }

    /// What would become of a request from this sandbox, or from one that asked for nothing.
    pub async fn check_policy(
        &self,
        caller: &Caller,
        sandbox: Option<&str>,
        method: &str,
        url: &str,
    ) -> Result<Decision, Error> {
        let (network, host) = match sandbox {
            Some(id_or_name) => {
                let sandbox = self.get(caller, id_or_name).await?;
                (
                    self.access_of(&sandbox).await?.0.network,
                    Some(sandbox.host),
                )
            }
            None => (NetworkRequest::default(), None),
        };
        let policy = self.team_policy(caller.team).await?;
        let policy = policy.for_sandbox(&network, &self.0.fleet.registries(host));
        policy
            .check(method, url)
            .map_err(|error| Error::invalid(error.to_string()))
    }
}
