//! One attached sandbox: its current rules, and the connections that depend on them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use berth_model::SandboxId;
use berth_model::policy::SandboxPolicy;
use http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::Services;
use super::credentials::Credential;
use super::http::mcp;
use super::limits::{Counter, Pacer};
use super::names::Names;
use super::refusal::Refusal;
use super::restricted::RestrictedAddresses;
use crate::channel::{Answered, Call, Kind, Outcome, Terms};
use crate::{EventError, IdentityToken, lock};

/// Each look-up occupies a thread that all sandboxes share.
const MAX_LOOKUPS: usize = 16;
const MAX_HELD_BYTES: usize = 64 << 20;
/// For everything but a person's decision.
const CALL_WAIT: Duration = Duration::from_secs(30);

/// Replaced as a whole by an update.
pub struct Rules {
    pub policy: SandboxPolicy,
    pub credentials: Vec<Credential>,
    pub identity_tokens: Mutex<HashMap<String, IdentityToken>>,
    pub restricted: RestrictedAddresses,
}

impl From<Terms> for Rules {
    fn from(terms: Terms) -> Self {
        Self {
            policy: terms.policy,
            credentials: terms.secrets.into_iter().map(Credential::from).collect(),
            identity_tokens: Mutex::default(),
            restricted: RestrictedAddresses::default(),
        }
    }
}

/// Tasks that end together: a sandbox's, or those of one of its connections.
#[derive(Clone, Default)]
pub struct Scope(CancellationToken);

impl Scope {
    pub fn nested(&self) -> Self {
        Self(self.0.child_token())
    }

    pub fn end(&self) {
        self.0.cancel();
    }

    pub fn has_ended(&self) -> bool {
        self.0.is_cancelled()
    }

    pub fn spawn(&self, work: impl Future + Send + 'static) {
        let token = self.0.clone();
        tokio::spawn(async move {
            // The end comes first, so that nothing more is carried after it.
            tokio::select! {
                biased;
                () = token.cancelled() => {}
                _ = work => {}
            }
        });
    }
}

type Condition = Box<dyn Fn(&Sandbox, &Rules) -> bool + Send + Sync>;

/// While it exists, its scope is ended as soon as the rules no longer meet its condition.
pub struct Grant {
    condition: Condition,
    scope: Scope,
}

pub struct Sandbox {
    id: SandboxId,
    pub services: Arc<Services>,
    pub scope: Scope,
    /// Within `scope`, and around the scope of each connection.
    connections: Mutex<Scope>,
    rules: Mutex<Arc<Rules>>,
    grants: Mutex<Vec<Weak<Grant>>>,
    pub names: Mutex<Names>,
    pub guest_connections: Counter,
    /// Counted apart, since one HTTP/2 connection from the guest can need many.
    pub upstream_connections: Counter,
    pub pacer: Arc<Pacer>,
    pub lookups: Arc<Semaphore>,
    pub open_requests: Counter,
    pub held_requests: Counter,
    pub held_bytes: Arc<Semaphore>,
    pub mcp: mcp::Requests,
}

impl Sandbox {
    pub fn new(
        id: SandboxId,
        services: Arc<Services>,
        terms: Terms,
        answers: Vec<Answered>,
    ) -> Arc<Self> {
        let scope = Scope::default();
        Arc::new(Self {
            id,
            services,
            connections: Mutex::new(scope.nested()),
            scope,
            pacer: Arc::new(Pacer::new(terms.policy.max_bytes_per_second())),
            rules: Mutex::new(Arc::new(terms.into())),
            grants: Mutex::default(),
            names: Mutex::new(answers.into_iter().collect()),
            guest_connections: Counter::default(),
            upstream_connections: Counter::default(),
            lookups: Arc::new(Semaphore::new(MAX_LOOKUPS)),
            open_requests: Counter::default(),
            held_requests: Counter::default(),
            held_bytes: Arc::new(Semaphore::new(MAX_HELD_BYTES)),
            mcp: mcp::Requests::default(),
        })
    }

    pub fn rules(&self) -> Arc<Rules> {
        lock(&self.rules).clone()
    }

    pub fn update(self: &Arc<Self>, terms: Terms) {
        self.pacer.set_rate(terms.policy.max_bytes_per_second());
        *lock(&self.rules) = Arc::new(terms.into());
        if self.review_grants() == 0 {
            return;
        }
        // A connection may lead to a newly restricted host by its address, which takes a look-up.
        let sandbox = self.clone();
        self.scope.spawn(async move {
            let rules = sandbox.rules();
            rules.restricted.refresh(&sandbox, &rules.policy).await;
            sandbox.review_grants();
        });
    }

    pub fn scope_for_connection(&self) -> Scope {
        lock(&self.connections).nested()
    }

    pub fn reset_connections(&self) {
        std::mem::replace(&mut *lock(&self.connections), self.scope.nested()).end();
    }

    pub fn close(&self) {
        self.scope.end();
    }

    /// Fails if an update has already overtaken the caller's own decision.
    pub fn grant(
        &self,
        scope: &Scope,
        condition: impl Fn(&Sandbox, &Rules) -> bool + Send + Sync + 'static,
    ) -> Result<Arc<Grant>, Refusal> {
        let grant = Arc::new(Grant {
            condition: Box::new(condition),
            scope: scope.clone(),
        });
        {
            let mut grants = lock(&self.grants);
            if grants.len() == grants.capacity() {
                grants.retain(|grant| grant.strong_count() > 0);
            }
            grants.push(Arc::downgrade(&grant));
        }
        let holds = (grant.condition)(self, &self.rules());
        holds
            .then_some(grant)
            .ok_or_else(|| Refusal::denied("the policy has just changed; try again"))
    }

    /// Returns how many grants there were.
    fn review_grants(&self) -> usize {
        let rules = self.rules();
        let grants: Vec<_> = lock(&self.grants)
            .iter()
            .filter_map(Weak::upgrade)
            .collect();
        let broken = grants
            .iter()
            .filter(|grant| !(grant.condition)(self, &rules));
        broken.for_each(|grant| grant.scope.end());
        grants.len()
    }

    pub async fn call<T: DeserializeOwned>(&self, call: Call) -> Result<T, EventError> {
        self.call_within(CALL_WAIT, call).await?
    }

    /// The outer error means that the time ran out.
    pub async fn call_within<T: DeserializeOwned>(
        &self,
        wait: Duration,
        call: Call,
    ) -> Result<Result<T, EventError>, EventError> {
        let reply = tokio::time::timeout(wait, self.services.uplink.call(&self.id, call));
        reply
            .await
            .map_err(|_| EventError("no answer came in time".into()))
    }

    /// Must succeed before the action is taken.
    pub async fn record(&self, kind: Kind, outcome: Outcome, detail: Value) -> Result<(), Refusal> {
        self.call(Call::Record(kind, outcome, detail))
            .await
            .map_err(|error| {
                Refusal::failed(format!("it cannot be recorded in the audit trail: {error}"))
                    .with_status(StatusCode::SERVICE_UNAVAILABLE)
            })
    }

    pub async fn record_refusal(&self, kind: Kind, mut detail: Value, refusal: &Refusal) {
        detail["reason"] = refusal.reason.as_str().into();
        if let Some(rule) = &refusal.rule {
            detail["rule"] = rule.as_str().into();
        }
        // The refusal stands whether or not it can be recorded.
        let _ = self.record(kind, refusal.outcome, detail).await;
    }
}
