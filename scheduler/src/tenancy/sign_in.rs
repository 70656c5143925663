//! Sign-in links and codes, the tokens and sessions that they become, and signing out.

use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use berth_model::audit::Event;
use berth_model::tenancy::person_name;
use berth_model::{Caller, Credential, CredentialHash, CredentialKind, Permission};
use berth_store::{SignIn, SignInCode};
use chrono::{DateTime, Utc};
use serde_json::json;

use super::people::no_person;
use crate::auth::FIRST_PERSON;
use crate::{Error, ErrorKind, Scheduler, now};

const LINK_LIFE: Duration = Duration::from_hours(1);
/// Of the session or token that a link gives.
const LINK_SIGN_IN_LIFE: Duration = Duration::from_hours(7 * 24);
/// The console's page that takes a link. The code is in the fragment, so it reaches no log, and
/// no program that previews links uses it up.
const SIGN_IN_PAGE: &str = "/sign-in#";

pub struct SignInLink {
    pub url: String,
    pub expires_at: DateTime<Utc>,
}

pub(super) fn sign_in_event(sign_in: &SignIn, kind: CredentialKind, method: &str) -> Event {
    let client = match kind {
        CredentialKind::Session => "console",
        _ => "token",
    };
    let detail = json!({ "method": method, "client": client, "expires_at": sign_in.expires_at });
    let actor = format!("person:{}", sign_in.person);
    Event::new("person.sign_in", &actor, detail)
}

/// The caller's name and credential.
fn signed_in(caller: &Caller) -> Result<(&str, CredentialHash), Error> {
    let person = caller.person_name().zip(caller.credential);
    person.ok_or_else(|| Error::new(ErrorKind::Denied, "only a person can do this, not a key"))
}

impl Scheduler {
    /// For the caller, or as an operator for anybody. A team's administrator cannot make one for
    /// a colleague, who may have more rights in another team.
    pub async fn sign_in_link(
        &self,
        caller: &Caller,
        person: Option<&str>,
    ) -> Result<SignInLink, Error> {
        let (own_name, _) = signed_in(caller)?;
        let person = person_name(person.unwrap_or(own_name))?;
        if person != own_name {
            self.require(caller, Permission::Operate).await?;
            if person == FIRST_PERSON {
                let message = format!("only {FIRST_PERSON:?} can make a link for {FIRST_PERSON:?}");
                return Err(Error::new(ErrorKind::Denied, message));
            }
        }
        // Or a person could stay signed in for ever, without the provider being asked again.
        let longest = now() + LINK_SIGN_IN_LIFE;
        let until = self
            .expiry(caller)
            .await?
            .map_or(longest, |own| own.min(longest));
        let team = self.store().home_team(&person, caller.team).await?;
        let gives = SignIn {
            team: team.ok_or_else(|| no_person(&person))?,
            expires_at: Some(until),
            person,
        };
        let expires_at = until.min(now() + LINK_LIFE);
        let code = self.issue_code(&caller.actor, gives, None, expires_at);
        let url = format!(
            "{}{SIGN_IN_PAGE}{}",
            self.public_url(),
            code.await?.reveal()
        );
        Ok(SignInLink { url, expires_at })
    }

    pub(super) async fn issue_code(
        &self,
        actor: &str,
        gives: SignIn,
        challenge: Option<String>,
        expires_at: DateTime<Utc>,
    ) -> Result<Credential, Error> {
        let code = Credential::random(CredentialKind::SignInCode);
        let detail = json!({ "person": gives.person, "expires_at": expires_at });
        let stored = SignInCode {
            hash: code.hash(),
            challenge,
            expires_at,
            gives,
        };
        let event = Event::new("person.sign_in_code", actor, detail);
        self.store().add_sign_in_code(&stored, &event).await?;
        Ok(code)
    }

    /// Uses up a link's code, and gives the console's cookie.
    pub async fn start_session(&self, code: &str) -> Result<Credential, Error> {
        self.exchange_code(code, None, CredentialKind::Session)
            .await
    }

    /// Uses up a code, and gives a bearer token. One from the provider's sign-in needs `verifier`.
    pub async fn issue_token(
        &self,
        code: &str,
        verifier: Option<&str>,
    ) -> Result<Credential, Error> {
        self.exchange_code(code, verifier, CredentialKind::PersonToken)
            .await
    }

    async fn exchange_code(
        &self,
        code: &str,
        verifier: Option<&str>,
        kind: CredentialKind,
    ) -> Result<Credential, Error> {
        let refusal = || {
            let message = "this sign-in link or code is wrong, has expired or has been used; \
                           `berth console` makes a new link";
            Error::new(ErrorKind::Unauthenticated, message)
        };
        let code = Credential::parse(code.trim()).ok_or_else(refusal)?;
        let challenge = verifier.map(|text| hex::encode(digest(&SHA256, text.as_bytes())));
        let method = verifier.map_or("link", |_| "oidc");
        let token = Credential::random(kind);
        let event = |sign_in: &SignIn| sign_in_event(sign_in, kind, method);
        let _turn = self.anonymous_turn().await?;
        let exchanged = self
            .store()
            .exchange_sign_in_code(code.hash(), challenge.as_deref(), token.hash(), event)
            .await?;
        exchanged.then_some(token).ok_or_else(refusal)
    }

    /// Changes where the caller's calls act if they name no team, and gives the caller there.
    pub async fn switch_team(&self, caller: &Caller, id_or_name: &str) -> Result<Caller, Error> {
        let (_, credential) = signed_in(caller)?;
        let team = self.team(caller, id_or_name).await?;
        self.store().set_token_team(credential, team.id).await?;
        self.forget_credential(credential).await;
        self.identify(credential, None).await
    }

    /// Ends the token or session that the caller used.
    pub async fn sign_out(&self, caller: &Caller) -> Result<(), Error> {
        let (name, credential) = signed_in(caller)?;
        let event = Event::new("person.sign_out", &caller.actor, json!({ "person": name }));
        let store = self.store();
        store.revoke_token(credential, caller.team, &event).await?;
        self.forget_credential(credential).await;
        Ok(())
    }

    /// Ends all of a person's tokens, sessions and links. They keep their roles.
    pub async fn sign_out_everywhere(&self, caller: &Caller, name: &str) -> Result<(), Error> {
        self.require(caller, Permission::Operate).await?;
        let (name, store) = (person_name(name)?, self.store());
        let trail = store.home_team(&name, self.first_team().await?).await?;
        let trail = trail.ok_or_else(|| no_person(&name))?;
        let detail = json!({ "person": name, "everywhere": true });
        let event = Event::new("person.sign_out", &caller.actor, detail);
        store.revoke_tokens_of(&name, trail, &event).await?;
        self.forget_callers().await;
        Ok(())
    }
}
