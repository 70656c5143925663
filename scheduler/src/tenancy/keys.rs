//! Programs' keys.

use std::time::Duration;

use berth_model::audit::Event;
use berth_model::limits::{self, quoted};
use berth_model::tenancy::{self, Key, KeyId};
use berth_model::{Caller, Credential, CredentialKind, Permission, Permissions};
use serde_json::json;

use super::by_name;
use crate::{Error, ErrorKind, Page, PageRequest, Scheduler, now};

const MAX_KEY_LIFE: Duration = Duration::from_hours(10 * 365 * 24);

#[derive(Clone, Debug, Default)]
pub struct NewKey {
    /// `None` makes one up.
    pub name: Option<String>,
    /// `None` means all.
    pub scopes: Option<Vec<Permission>>,
    /// `None` means until it is revoked.
    pub life: Option<Duration>,
}

pub(crate) fn new_key(request: NewKey, actor: &str) -> Result<(Key, Credential), Error> {
    let scopes = request.scopes.as_deref();
    if let Some(other) = scopes.into_iter().flatten().find(|one| !one.is_scope()) {
        return Err(Error::invalid(format!(
            "{other} is for people; a key's scopes are read, sandboxes, templates, volumes and secrets"
        )));
    }
    if (request.life).is_some_and(|life| life.is_zero() || life > MAX_KEY_LIFE) {
        return Err(Error::invalid(format!(
            "a key can last from 1 to {} seconds, or else have no expiry",
            MAX_KEY_LIFE.as_secs()
        )));
    }
    let (id, created_at) = (KeyId::random(), now());
    let made_up = || format!("key-{}", hex::encode(&id.0.as_bytes()[..4]));
    let name = request.name.unwrap_or_else(made_up);
    tenancy::check_key_name(&name)?;
    let credential = Credential::random(CredentialKind::ProgramKey);
    let permissions = Permissions::of_scopes(scopes.unwrap_or(&Permission::ALL));
    let key = Key {
        id,
        name,
        scopes: permissions.iter().collect(),
        hint: credential.hint().to_owned(),
        created_by: actor.to_owned(),
        created_at,
        expires_at: request.life.map(|life| created_at + life),
        last_used_at: None,
    };
    Ok((key, credential))
}

impl Scheduler {
    /// The credential cannot be had again.
    pub async fn create_key(
        &self,
        caller: &Caller,
        request: NewKey,
    ) -> Result<(Key, Credential), Error> {
        self.require(caller, Permission::Administer).await?;
        let (key, credential) = new_key(request, &caller.actor)?;
        let detail = json!({
            "key": key.id,
            "name": key.name,
            "scopes": key.scopes,
            "expires_at": key.expires_at,
        });
        let event = Event::new("key.create", &caller.actor, detail);
        let added = (self.store()).add_key(caller.team, &key, credential.hash(), &event);
        if !added.await? {
            let message = format!(
                "the team has a key named {}; revoke it, or choose another name",
                quoted(&key.name)
            );
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        Ok((key, credential))
    }

    /// In order of name. One that has expired is listed until it is revoked.
    pub async fn keys(&self, caller: &Caller, page: PageRequest) -> Result<Page<Key>, Error> {
        self.require(caller, Permission::Administer).await?;
        let (after, limit) = by_name(page)?;
        let keys = self.store().keys(caller.team, &after, limit + 1).await?;
        Ok(Page::of(keys, limit, |last| last.name.clone()))
    }

    pub async fn revoke_key(&self, caller: &Caller, id_or_name: &str) -> Result<(), Error> {
        self.require(caller, Permission::Administer).await?;
        limits::check_text("the key's ID or name", id_or_name, limits::MAX_NAME_BYTES)?;
        if Credential::parse(id_or_name).is_some() {
            let message = "that is the key itself; give its ID or name, which `berth key ls` shows";
            return Err(Error::invalid(message));
        }
        let event = |id, name: &str| {
            let detail = json!({ "key": id, "name": name });
            Event::new("key.revoke", &caller.actor, detail)
        };
        let store = self.store();
        if !store.revoke_key(caller.team, id_or_name, event).await? {
            let message = format!("the key {} was not found", quoted(id_or_name));
            return Err(Error::new(ErrorKind::NotFound, message));
        }
        self.forget_callers().await;
        Ok(())
    }
}
