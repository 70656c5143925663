//! Who a credential belongs to, the first team's credentials, and sandboxes' tokens.

use std::time::Duration;

use aws_lc_rs::hmac::{self, HMAC_SHA256};
use berth_model::{Caller, Credential, Permission, Role, SandboxId, TeamId};
use berth_store::Wakeup;
use serde_json::json;

use crate::{Bootstrap, Error, ErrorKind, Scheduler, Tokens};

/// The longest that a revoked credential works if its wake-up is lost.
pub(crate) const CALLER_CACHE_TIME: Duration = Duration::from_secs(5);

const FIRST_TEAM: &str = "default";
const FIRST_KEY: &str = "default";
const FIRST_PERSON: &str = "admin";

/// One key for each purpose, all from the root key.
pub(crate) struct Keys {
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
    pub async fn authenticate(&self, token: &str) -> Result<Caller, Error> {
        let refuse = |message| Error::new(ErrorKind::Unauthenticated, message);
        let credential = Credential::parse(token).ok_or_else(|| {
            refuse("the API key or token is malformed; `berth env` prints valid ones")
        })?;
        let hash = credential.hash();
        if let Some(caller) = self.0.callers.get(&hash) {
            return Ok(caller);
        }
        let _turn = self.anonymous_turn().await?;
        if let Some(caller) = self.0.callers.get(&hash) {
            return Ok(caller);
        }
        let ticket = self.0.callers.ticket();
        let caller = self.store().caller(&credential).await?;
        let caller = caller.ok_or_else(|| refuse("the API key or token is unknown or revoked"))?;
        self.0.callers.insert(ticket, hash, caller.clone());
        Ok(caller)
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

    /// Makes the first team, with a program's key and an administrator's token. Only hashes are
    /// stored, so each of the `previous` values is kept if it still works, and replaced if not.
    pub async fn bootstrap(&self, previous: Bootstrap) -> Result<Bootstrap, Error> {
        let store = self.store();
        let team = store.ensure_team(FIRST_TEAM).await?;
        let mut current = previous;
        for (text, role) in [
            (&mut current.program_key, None),
            (&mut current.admin_token, Some(Role::Administrator)),
        ] {
            let holder = match Credential::parse(text) {
                Some(credential) => store.caller(&credential).await?,
                None => None,
            };
            if holder.is_some_and(|holder| holder.team == team && holder.person == role) {
                continue;
            }
            let issued = match role {
                Some(role) => store.replace_token(team, FIRST_PERSON, role).await?,
                None => store.replace_key(team, FIRST_KEY).await?,
            };
            *text = issued.reveal();
            self.0.callers.clear();
            store.wake(Wakeup::Credentials).await;
        }
        Ok(current)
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

/// Refuses programs, and people below `role`. `action` completes "only ... can".
pub(crate) fn require_role(caller: &Caller, role: Role, action: &str) -> Result<(), Error> {
    if caller.person < Some(role) {
        let message = format!("only a person with the role {role} can {action}");
        return Err(Error::new(ErrorKind::Denied, message));
    }
    Ok(())
}
