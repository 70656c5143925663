//! A team's secrets. No operation gives a value back: only hosts get one, in a sandbox's rules.
//!
//! A secret's hosts are all that keeps its value from the team's programs, which choose where their
//! sandboxes send it. So only an administrator can change them, or remove a secret that has any.

use berth_model::audit::Event;
use berth_model::limits::{self, quoted};
use berth_model::policy::HostPattern;
use berth_model::{Caller, Pairs, Permission, Role, Secret, SecretId, secret};
use berth_store::{Place, SealedSecret};
use chrono::{DateTime, SubsecRound, Utc};
use serde_json::json;

use crate::{Error, ErrorKind, Page, PageRequest, Scheduler, auth, now};

/// What is left out stays as it is.
#[derive(Clone, Default)]
pub struct SecretChange {
    /// Makes a new version.
    pub value: Option<String>,
    /// Of that value. A value that comes without one never expires.
    pub expires_at: Option<DateTime<Utc>>,
    pub metadata: Option<Pairs>,
    /// An empty list lets any host receive it.
    pub hosts: Option<Vec<String>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Expectation {
    New,
    Existing,
    Either,
}

impl Scheduler {
    pub async fn secret(&self, caller: &Caller, id_or_name: &str) -> Result<Secret, Error> {
        let secret = self.store().secret(caller.team, id_or_name).await?;
        secret.ok_or_else(|| no_secret(id_or_name))
    }

    /// In order of name.
    pub async fn secrets(&self, caller: &Caller, page: PageRequest) -> Result<Page<Secret>, Error> {
        let (limit, after) = (page.checked_limit()?, page.token.unwrap_or_default());
        limits::check_text("the page token", &after, secret::MAX_NAME_BYTES)?;
        let secrets = self.store().secrets(caller.team, &after, limit + 1).await?;
        Ok(Page::of(secrets, limit, |last| last.name.clone()))
    }

    pub async fn create_secret(
        &self,
        caller: &Caller,
        name: &str,
        change: SecretChange,
    ) -> Result<Secret, Error> {
        self.write_secret(caller, name, change, Expectation::New)
            .await
    }

    pub async fn update_secret(
        &self,
        caller: &Caller,
        id_or_name: &str,
        change: SecretChange,
    ) -> Result<Secret, Error> {
        self.write_secret(caller, id_or_name, change, Expectation::Existing)
            .await
    }

    /// Creates or updates.
    pub async fn set_secret(
        &self,
        caller: &Caller,
        id_or_name: &str,
        change: SecretChange,
    ) -> Result<Secret, Error> {
        self.write_secret(caller, id_or_name, change, Expectation::Either)
            .await
    }

    /// Answers once running sandboxes have lost it.
    pub async fn remove_secret(&self, caller: &Caller, id_or_name: &str) -> Result<(), Error> {
        let remove = async {
            caller.require(Permission::Secrets)?;
            let mut edit = self.store().edit_secrets(caller.team).await?;
            let secret = edit
                .find(id_or_name)
                .await?
                .ok_or_else(|| no_secret(id_or_name))?
                .secret;
            // Or a program could put an unbound one in its place, and wait for the next value.
            if !secret.hosts.is_empty() {
                auth::require_role(
                    caller,
                    Role::Administrator,
                    "remove a secret that is bound to hosts",
                )?;
            }
            let event = Event::new(
                "secret.remove",
                &caller.actor,
                json!({ "secret": secret.name }),
            );
            Ok(edit.remove(secret.id, &event).await?)
        };
        let detail = json!({ "secret": shortened(id_or_name) });
        self.record_refusal(caller, "secret.remove", detail, remove.await)
            .await?;
        self.push_team_rules(caller.team).await;
        Ok(())
    }

    async fn write_secret(
        &self,
        caller: &Caller,
        id_or_name: &str,
        change: SecretChange,
        expectation: Expectation,
    ) -> Result<Secret, Error> {
        let change = checked(change)?;
        let detail = json!({ "secret": shortened(id_or_name), "hosts": change.hosts });
        let stored = self
            .store_secret(caller, id_or_name, change, expectation)
            .await;
        let secret = self
            .record_refusal(caller, "secret.set", detail, stored)
            .await?;
        self.push_team_rules(caller.team).await;
        Ok(secret)
    }

    async fn store_secret(
        &self,
        caller: &Caller,
        id_or_name: &str,
        change: SecretChange,
        expectation: Expectation,
    ) -> Result<Secret, Error> {
        caller.require(Permission::Secrets)?;
        let mut edit = self.store().edit_secrets(caller.team).await?;
        let mut stored = match (edit.find(id_or_name).await?, expectation) {
            (Some(_), Expectation::New) => {
                let message = format!("a secret named {} already exists", quoted(id_or_name));
                return Err(Error::new(ErrorKind::Conflict, message));
            }
            (Some(stored), _) => stored,
            (None, Expectation::Existing) => return Err(no_secret(id_or_name)),
            (None, Expectation::Either) if change.value.is_none() => {
                return Err(no_secret(id_or_name));
            }
            (None, _) if !edit.has_room().await? => {
                let message = format!(
                    "a team can have {} secrets; remove one",
                    secret::MAX_PER_TEAM
                );
                return Err(Error::new(ErrorKind::Exhausted, message));
            }
            (None, _) => blank(id_or_name)?,
        };

        let secret = &mut stored.secret;
        if let Some(hosts) = change.hosts.filter(|hosts| *hosts != secret.hosts) {
            auth::require_role(caller, Role::Administrator, "choose a secret's hosts")?;
            secret.hosts = hosts;
        }
        if let Some(value) = change.value {
            let place = Place::Secret(caller.team, &secret.name);
            stored.sealed = self.0.keyring.vault.seal(place, value.as_bytes())?;
            secret.version += 1;
            secret.expires_at = change.expires_at;
        }
        if secret.version == 0 {
            return Err(Error::invalid("a new secret needs a value"));
        }
        if let Some(metadata) = change.metadata {
            secret.metadata = metadata;
        }
        secret.updated_at = now();
        let detail = json!({
            "secret": secret.name,
            "version": secret.version,
            "hosts": secret.hosts,
            "expires_at": secret.expires_at,
        });
        edit.save(&stored, &Event::new("secret.set", &caller.actor, detail))
            .await?;
        Ok(stored.secret)
    }
}

fn blank(name: &str) -> Result<SealedSecret, Error> {
    secret::check_name(name)?;
    let secret = Secret {
        id: SecretId::random(),
        name: name.to_owned(),
        version: 0,
        hosts: Vec::new(),
        metadata: Pairs::new(),
        expires_at: None,
        created_at: now(),
        updated_at: now(),
    };
    Ok(SealedSecret {
        secret,
        sealed: Vec::new(),
    })
}

/// Also spells the hosts in their one canonical way.
fn checked(mut change: SecretChange) -> Result<SecretChange, Error> {
    change
        .value
        .as_deref()
        .map(secret::check_value)
        .transpose()?;
    if let Some(metadata) = &change.metadata {
        limits::check_pairs(metadata, &limits::METADATA)?;
    }
    if let Some(expiry) = &mut change.expires_at {
        *expiry = expiry.trunc_subsecs(3);
        if change.value.is_none() {
            return Err(Error::invalid(
                "an expiry belongs to a value; send them together",
            ));
        }
        if *expiry <= now() {
            return Err(Error::invalid("the secret's expiry is in the past"));
        }
    }
    if let Some(hosts) = &mut change.hosts {
        limits::check_count(
            "the list of a secret's hosts",
            hosts.len(),
            secret::MAX_HOSTS,
        )?;
        for host in hosts.iter_mut() {
            let pattern = host.parse::<HostPattern>();
            *host = pattern
                .map_err(|error| Error::invalid(error.to_string()))?
                .to_string();
        }
        hosts.sort();
        hosts.dedup();
    }
    Ok(change)
}

fn shortened(name: &str) -> &str {
    &name[..name.floor_char_boundary(secret::MAX_NAME_BYTES)]
}

fn no_secret(id_or_name: &str) -> Error {
    let message = format!(
        "the secret {} was not found; `berth secret set` makes one",
        quoted(id_or_name)
    );
    Error::new(ErrorKind::NotFound, message)
}
