//! Who a credential belongs to, the first team's credentials, and sandboxes' tokens.

use std::time::Duration;

use aws_lc_rs::hmac::{self, HMAC_SHA256};
use berth_model::audit::{Event, SYSTEM};
use berth_model::tenancy::check_team_name;
use berth_model::{
    Caller, Credential, CredentialHash, CredentialKind, Permission, Role, SandboxId, TeamId,
};
use berth_store::{Holder, SignIn, Wakeup};
use chrono::{DateTime, Utc};
use serde_json::json;

use crate::tenancy::new_key;
use crate::{Bootstrap, Error, ErrorKind, NewKey, Scheduler, Tokens, now};

/// The longest that a revoked credential works if its wake-up is lost.
pub(crate) const CALLER_CACHE_TIME: Duration = Duration::from_secs(5);
/// How often a call that goes on is held against its credential.
const RECHECK_EVERY: Duration = Duration::from_secs(1);

pub(crate) const FIRST_TEAM: &str = "default";
const FIRST_KEY: &str = "default";
pub(crate) const FIRST_PERSON: &str = "admin";

/// A credential, and the team that was named with it.
pub(crate) type Presented = (CredentialHash, Option<String>);

/// One key for each purpose, all from the root key.
pub(crate) struct Keys {
    csrf: hmac::Key,
    pub(crate) sign_ins: hmac::Key,
    access: hmac::Key,
    traffic: hmac::Key,
    requests: hmac::Key,
    audit_grants: hmac::Key,
}

impl Keys {
    pub(crate) fn derive(root_key: &[u8; 32]) -> Self {
        let root = hmac::Key::new(HMAC_SHA256, root_key);
        let derive = |purpose: &str| {
            hmac::Key::new(HMAC_SHA256, hmac::sign(&root, purpose.as_bytes()).as_ref())
        };
        Self {
            csrf: derive("berth v1 csrf token"),
            sign_ins: derive("berth v1 sign-in flow"),
            access: derive("berth v1 access token"),
            traffic: derive("berth v1 traffic token"),
            requests: derive("berth v1 request hash"),
            audit_grants: derive("berth v1 audit grant"),
        }
    }

    /// Proof that a host was given a sandbox. Its events may arrive long after the row has gone.
    pub(crate) fn audit_grant(&self, sandbox: &berth_model::Sandbox) -> Vec<u8> {
        let held = format!("{} {} {}", sandbox.host, sandbox.team, sandbox.id);
        hmac::sign(&self.audit_grants, held.as_bytes())
            .as_ref()
            .to_vec()
    }

    pub(crate) fn grants_audit(
        &self,
        host: berth_model::HostId,
        event: &berth_proto::host::AuditEvent,
    ) -> bool {
        let held = format!("{host} {} {}", event.team, event.sandbox);
        hmac::verify(&self.audit_grants, held.as_bytes(), &event.grant).is_ok()
    }

    /// Keyed, since a request may hold a secret that is short enough to guess.
    pub(crate) fn hash_request(&self, request: &[u8]) -> Vec<u8> {
        hmac::sign(&self.requests, request).as_ref().to_vec()
    }
}

impl Scheduler {
    /// A key or a person's token, in its own team.
    pub async fn authenticate(&self, token: &str) -> Result<Caller, Error> {
        self.authenticate_in(token, None).await
    }

    /// `team` is the name or ID of any team that the holder can act in.
    pub async fn authenticate_in(&self, token: &str, team: Option<&str>) -> Result<Caller, Error> {
        use CredentialKind::{PersonToken, ProgramKey};
        match Credential::parse(token) {
            Some(token) if matches!(token.kind(), ProgramKey | PersonToken) => {
                self.identify(token.hash(), team).await
            }
            _ => Err(unauthenticated(
                "the API key or token is malformed; `berth env` prints valid ones",
            )),
        }
    }

    /// Whoever takes a session from a cookie must also guard against other sites' requests.
    pub async fn authenticate_session(
        &self,
        session: &str,
        team: Option<&str>,
    ) -> Result<Caller, Error> {
        match Credential::parse(session) {
            Some(session) if session.kind() == CredentialKind::Session => {
                self.identify(session.hash(), team).await
            }
            _ => Err(unauthenticated("the session is malformed; sign in again")),
        }
    }

    pub(crate) async fn identify(
        &self,
        credential: CredentialHash,
        team: Option<&str>,
    ) -> Result<Caller, Error> {
        let usable = team.filter(|team| names_a_team(team));
        let caller = self.holder(credential, usable).await?.caller;
        let caller = caller.filter(|_| usable == team);
        caller.ok_or_else(|| match team {
            Some(team) => Error::no_team(team),
            None => unauthenticated("you are no longer in this team; sign in again"),
        })
    }

    async fn holder(
        &self,
        credential: CredentialHash,
        team: Option<&str>,
    ) -> Result<Holder, Error> {
        let (cache, presented) = (&self.0.callers, (credential, team.map(str::to_owned)));
        let is_current = |holder: &Holder| holder.expires_at.is_none_or(|at| at > now());
        if let Some(holder) = cache.get(&presented).filter(is_current) {
            return Ok(holder);
        }
        let _turn = self.anonymous_turn().await?;
        if let Some(holder) = cache.get(&presented).filter(is_current) {
            return Ok(holder);
        }
        let ticket = cache.ticket();
        let holder = self.store().holder(credential, team).await?;
        let holder = holder.ok_or_else(|| {
            unauthenticated(match credential.kind {
                CredentialKind::ProgramKey => "the API key is unknown or revoked, or has expired",
                CredentialKind::Session => "the session has ended; sign in again",
                _ => "the token is unknown or revoked, or has expired; `berth login` gets a new one, and `berth key create` a key",
            })
        })?;
        if holder.caller.is_some() {
            cache.insert(ticket, presented, holder.clone());
        }
        Ok(holder)
    }

    /// When the caller's credential ends by itself.
    pub(crate) async fn expiry(&self, caller: &Caller) -> Result<Option<DateTime<Utc>>, Error> {
        match caller.credential {
            Some(credential) => Ok(self.holder(credential, None).await?.expires_at),
            None => Ok(None),
        }
    }

    /// Returns once the caller's credential has ended, or has lost a permission. It goes on
    /// waiting while the database cannot say.
    pub async fn withdrawn(&self, caller: &Caller) {
        let Some(credential) = caller.credential else {
            return std::future::pending().await;
        };
        loop {
            tokio::time::sleep(RECHECK_EVERY).await;
            let team = caller.team.to_string();
            match self.identify(credential, Some(&team)).await {
                Ok(now) if now.permissions.covers(caller.permissions) => {}
                Err(error) if error.kind == ErrorKind::Unavailable => {}
                // What was remembered of it for another team may be older than this.
                _ => return self.forget_credential_here(credential.bytes),
            }
        }
    }

    /// Has every replica ask the database again who holds what.
    pub(crate) async fn forget_callers(&self) {
        self.0.callers.clear();
        self.store().wake(Wakeup::Credentials).await;
    }

    /// The same for one credential, so that what anybody may do does not slow everybody else.
    pub(crate) async fn forget_credential(&self, credential: CredentialHash) {
        self.forget_credential_here(credential.bytes);
        (self.store().wake(Wakeup::Credential(credential.bytes))).await;
    }

    pub(crate) fn forget_credential_here(&self, hash: [u8; 32]) {
        (self.0.callers).remove_where(|(credential, _)| credential.bytes == hash);
    }

    /// What only a page that can read our answers knows about the caller's session.
    pub fn csrf_token(&self, caller: &Caller) -> Option<String> {
        let is_session = |hash: &CredentialHash| hash.kind == CredentialKind::Session;
        let session = caller.credential.filter(is_session)?;
        Some(hex::encode(hmac::sign(&self.0.keys.csrf, &session.bytes)))
    }

    /// Every operation that needs more than reading starts with this. A refusal is audited.
    pub async fn require(&self, caller: &Caller, permission: Permission) -> Result<(), Error> {
        let Err(refusal) = caller.require(permission) else {
            return Ok(());
        };
        let detail = json!({ "permission": permission });
        self.record_refusal(caller, "permission.check", detail, Err(refusal.into()))
            .await
    }

    /// The team whose trail also holds what concerns the whole installation.
    pub async fn first_team(&self) -> Result<TeamId, Error> {
        Ok(self.store().ensure_team(FIRST_TEAM).await?)
    }

    /// Makes the first team, with a program's key and an operator's token. Only hashes are stored,
    /// so each of the `previous` values is kept if it still works, and replaced if not.
    pub async fn bootstrap(&self, previous: Bootstrap) -> Result<Bootstrap, Error> {
        let (store, team) = (self.store(), self.first_team().await?);
        let (mut current, mut replaced) = (previous, Vec::new());
        let program = Caller::program(team, FIRST_KEY);
        if !self.proves(&current.program_key, &program).await? {
            let request = NewKey {
                name: Some(FIRST_KEY.to_owned()),
                ..NewKey::default()
            };
            let (key, credential) = new_key(request, SYSTEM)?;
            if store.replace_key(team, &key, credential.hash()).await? {
                replaced.push(program.actor);
            }
            current.program_key = credential.reveal();
        }
        let operator = Caller::person(team, FIRST_PERSON, Role::Administrator).into_operator();
        if !self.proves(&current.admin_token, &operator).await? {
            let token = Credential::random(CredentialKind::PersonToken);
            let sign_in = SignIn {
                person: FIRST_PERSON.to_owned(),
                team,
                expires_at: None,
            };
            if store.replace_operator_token(token.hash(), &sign_in).await? {
                replaced.push(operator.actor);
            }
            current.admin_token = token.reveal();
        }
        if !replaced.is_empty() {
            self.forget_callers().await;
            let detail = json!({ "replaced": replaced });
            let event = Event::new("installation.bootstrap", SYSTEM, detail);
            store.record(team, &event).await?;
        }
        Ok(current)
    }

    async fn proves(&self, token: &str, expected: &Caller) -> Result<bool, Error> {
        match self.authenticate(token).await {
            Ok(mut holder) => {
                holder.credential = None;
                Ok(holder == *expected)
            }
            Err(error) if error.kind == ErrorKind::Unauthenticated => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// They follow from the ID, so none is stored and they survive whatever the sandbox does.
    pub fn tokens(&self, id: &SandboxId) -> Tokens {
        let sign = |key| hex::encode(hmac::sign(key, id.as_str().as_bytes()));
        Tokens {
            access: sign(&self.0.keys.access),
            traffic: sign(&self.0.keys.traffic),
        }
    }
}

pub(crate) fn names_a_team(text: &str) -> bool {
    check_team_name(text).is_ok() || text.parse::<TeamId>().is_ok()
}

fn unauthenticated(message: &str) -> Error {
    Error::new(ErrorKind::Unauthenticated, message)
}

/// Refuses programs, and people below `role`. `action` completes "only ... can".
pub(crate) fn require_role(caller: &Caller, role: Role, action: &str) -> Result<(), Error> {
    if caller.person < Some(role) {
        let message = format!("only a person with the role {role} can {action}");
        return Err(Error::new(ErrorKind::Denied, message));
    }
    Ok(())
}
