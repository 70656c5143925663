//! The organisation's policy, which caps every team's.

use std::time::Duration;

use berth_model::audit::Event;
use berth_model::policy::{DEFAULT_ORGANISATION_POLICY_TEXT, OrganisationPolicy, SandboxRules};
use berth_model::{Caller, Permission, Sandbox, SandboxFilter, State};
use futures::StreamExt;
use serde_json::json;

use crate::{Error, ErrorKind, PageRequest, Policy, Scheduler, now};

const PARALLEL_TEAMS: usize = 4;

impl Scheduler {
    /// Anybody may read it, since it explains their own refusals.
    pub async fn organisation_policy(&self) -> Result<Policy, Error> {
        let (text, version) = self.store().organisation_policy().await?;
        let text = text.unwrap_or_else(|| DEFAULT_ORGANISATION_POLICY_TEXT.to_owned());
        Ok(Policy { text, version })
    }

    /// Answers once every team's running sandboxes are under it.
    pub async fn apply_organisation_policy(
        &self,
        caller: &Caller,
        text: String,
    ) -> Result<Policy, Error> {
        self.require(caller, Permission::Operate).await?;
        // A failed export leaves such a file, and it would lift every cap.
        if text.trim().is_empty() {
            let message = "it is empty; to cap nothing, write the line [egress]";
            return Err(Error::invalid(message));
        }
        let parsed = OrganisationPolicy::parse(&text);
        let caps = parsed.map_err(|error| Error::invalid(error.to_string()))?;
        let caller = caller.clone();
        self.operation(caller.team, |scheduler| {
            scheduler.impose(caller, text, caps.sandbox)
        })
        .await
    }

    async fn impose(
        self,
        caller: Caller,
        text: String,
        caps: SandboxRules,
    ) -> Result<Policy, Error> {
        let event = |version| {
            let detail = json!({ "version": version, "policy": text });
            Event::new("organisation.policy", &caller.actor, detail)
        };
        let store = self.store();
        let (version, teams) = store.replace_organisation_policy(&text, event).await?;
        let imposed = futures::stream::iter(teams).map(|team| {
            let caller = caller.clone();
            self.impose_on_team(Caller { team, ..caller }, &caps)
        });
        let outcomes: Vec<_> = imposed.buffer_unordered(PARALLEL_TEAMS).collect().await;
        match outcomes.into_iter().find_map(Result::err) {
            None => Ok(Policy { text, version }),
            Some(error) => {
                let message = format!(
                    "version {version} is in force, but a running sandbox is not yet under it \
                     ({error}); apply it again"
                );
                Err(Error::new(ErrorKind::Unavailable, message))
            }
        }
    }

    /// Goes on after a sandbox that fails, so that it does not shield the rest.
    async fn impose_on_team(&self, caller: Caller, caps: &SandboxRules) -> Result<(), Error> {
        self.push_team_policy(caller.team, caps).await?;
        let filter = SandboxFilter {
            states: vec![State::Starting, State::Running],
            ..SandboxFilter::default()
        };
        let (mut request, mut outcome) = (PageRequest::default(), Ok(()));
        loop {
            let page = self.list(&caller, filter.clone(), request.clone()).await?;
            for sandbox in &page.items {
                let has_stopped = |error: &Error| match error.kind {
                    ErrorKind::NotRunning => sandbox.state() == State::Running,
                    kind => kind == ErrorKind::Gone,
                };
                let imposed = self.impose_on_sandbox(&caller, sandbox, caps).await;
                if !imposed.as_ref().is_err_and(has_stopped) {
                    outcome = outcome.and(imposed);
                }
            }
            request.token = page.next;
            if request.token.is_none() {
                return outcome;
            }
        }
    }

    /// What rules cannot change: a sandbox's isolation, and the deadline that it was given.
    async fn impose_on_sandbox(
        &self,
        caller: &Caller,
        sandbox: &Sandbox,
        caps: &SandboxRules,
    ) -> Result<(), Error> {
        let id = sandbox.id.as_str();
        let longest = caps.max_lifetime_seconds.map(Duration::from_secs);
        let latest = longest.map(|longest| sandbox.started_at + longest);
        if sandbox.isolation < caps.min_isolation {
            self.pause(caller, id, true).await?;
        } else if let Some(latest) = latest.filter(|latest| sandbox.deadline > *latest) {
            let left = (latest - now()).to_std().unwrap_or_default();
            self.set_timeout(caller, id, left).await?;
        }
        Ok(())
    }
}
