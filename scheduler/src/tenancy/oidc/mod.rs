//! Signing in through an OpenID Connect provider: the authorization code flow, with PKCE.
//!
//! Between its two halves a sign-in lives in a signed cookie. So any replica can finish it, only
//! the browser that began it can, and a stranger who begins one stores nothing.

mod claims;
mod provider;
mod settings;

use std::fmt::Display;
use std::num::NonZeroU16;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use berth_model::limits::quoted;
use berth_model::tenancy::{self, Source};
use berth_model::{Credential, CredentialKind, TeamId, audit};
use berth_store::{RightChange, SignIn, Vouched};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::json;

use self::claims::Person;
pub use self::provider::Oidc;
pub use self::settings::OidcSettings;
use super::people::{operator_event, role_event};
use super::sign_in::sign_in_event;
use crate::auth::FIRST_PERSON;
use crate::{Error, ErrorKind, Scheduler, now};

/// For the provider's pages, and again for `berth login` to use its code.
const STEP_WAIT: Duration = Duration::from_secs(600);
const MAX_RETURN_PATH_BYTES: usize = 1024;
const CALLBACK_PATH: &str = "/berth/v1/oidc/callback";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum OidcPurpose {
    /// A session, and then this path of the console.
    Console { return_to: String },
    /// A code for whoever knows the text with this SHA-256, which is in hex.
    Token {
        challenge: String,
        /// Where on the browser's own machine that program listens.
        port: Option<NonZeroU16>,
    },
}

pub struct OidcStart {
    /// The provider's page.
    pub url: String,
    /// For the browser to keep until it comes back.
    pub cookie: String,
}

pub enum OidcOutcome {
    Session {
        session: Credential,
        return_to: String,
    },
    Code {
        code: Credential,
        port: Option<NonZeroU16>,
    },
}

#[derive(Serialize, Deserialize)]
struct Flow {
    state: String,
    nonce: String,
    verifier: String,
    purpose: OidcPurpose,
    expires_at: DateTime<Utc>,
}

impl Flow {
    fn seal(&self, key: &hmac::Key) -> Result<String, Error> {
        let text = BASE64.encode(serde_json::to_vec(self).map_err(Error::internal)?);
        let signature = BASE64.encode(hmac::sign(key, text.as_bytes()));
        Ok(format!("{text}.{signature}"))
    }

    fn open(cookie: &str, key: &hmac::Key) -> Option<Self> {
        let (text, signature) = cookie.split_once('.')?;
        hmac::verify(key, text.as_bytes(), &BASE64.decode(signature).ok()?).ok()?;
        let flow: Self = serde_json::from_slice(&BASE64.decode(text).ok()?).ok()?;
        (flow.expires_at > now()).then_some(flow)
    }
}

impl OidcPurpose {
    fn check(&self) -> Result<(), Error> {
        match self {
            Self::Console { return_to: path }
                if !path.starts_with('/')
                    || path.len() > MAX_RETURN_PATH_BYTES
                    || !path.bytes().all(|byte| byte.is_ascii_graphic()) =>
            {
                Err(Error::invalid("return_to must be a path of the console"))
            }
            Self::Token { challenge, .. }
                if hex::decode_to_slice(challenge, &mut [0; 32]).is_err() =>
            {
                Err(Error::invalid("the challenge must be a SHA-256, in hex"))
            }
            _ => Ok(()),
        }
    }
}

fn refused(cause: impl Display) -> Error {
    let message = format!("the identity provider did not sign you in: {cause}");
    Error::new(ErrorKind::Unauthenticated, message)
}

impl Scheduler {
    pub fn has_oidc(&self) -> bool {
        self.0.config.oidc.is_some()
    }

    fn oidc(&self) -> Result<&Oidc, Error> {
        let message = "this installation has no identity provider; ask an operator for a link";
        (self.0.config.oidc.as_ref()).ok_or_else(|| Error::new(ErrorKind::NotFound, message))
    }

    fn callback_url(&self) -> String {
        format!("{}{CALLBACK_PATH}", self.public_url())
    }

    pub async fn start_oidc(&self, purpose: OidcPurpose) -> Result<OidcStart, Error> {
        purpose.check()?;
        let random = || BASE64.encode(rand::random::<[u8; 32]>());
        let flow = Flow {
            state: random(),
            nonce: random(),
            verifier: random(),
            purpose,
            expires_at: now() + STEP_WAIT,
        };
        let challenge = BASE64.encode(digest(&SHA256, flow.verifier.as_bytes()));
        let query: [(&str, &str); 5] = [
            ("redirect_uri", &self.callback_url()),
            ("state", &flow.state),
            ("nonce", &flow.nonce),
            ("code_challenge", &challenge),
            ("code_challenge_method", "S256"),
        ];
        Ok(OidcStart {
            url: self.oidc()?.authorization_url(&query).await?,
            cookie: flow.seal(&self.0.keys.sign_ins)?,
        })
    }

    /// `answer` is the provider's code, or the error that it sent in its place.
    pub async fn finish_oidc(
        &self,
        cookie: &str,
        state: &str,
        answer: Result<&str, &str>,
    ) -> Result<OidcOutcome, Error> {
        let oidc = self.oidc()?;
        let flow = Flow::open(cookie, &self.0.keys.sign_ins).filter(|flow| flow.state == state);
        let flow = flow.ok_or_else(|| {
            let message = format!(
                "this sign-in took too long, or did not begin in this browser at {}; start again",
                self.public_url()
            );
            Error::new(ErrorKind::Unauthenticated, message)
        })?;
        let form = [
            ("code", answer.map_err(|error| refused(quoted(error)))?),
            ("code_verifier", &flow.verifier),
            ("redirect_uri", &self.callback_url()),
        ];
        let person = oidc.redeem(&form, &flow.nonce).await?;
        let sign_in = self.admit_person(&person, oidc.settings()).await?;
        match flow.purpose {
            OidcPurpose::Console { return_to } => {
                let session = Credential::random(CredentialKind::Session);
                let event = sign_in_event(&sign_in, session.kind(), "oidc");
                let store = self.store();
                store.add_token(session.hash(), &sign_in, &event).await?;
                Ok(OidcOutcome::Session { session, return_to })
            }
            OidcPurpose::Token { challenge, port } => {
                let actor = format!("person:{}", sign_in.person);
                let challenge = Some(challenge.to_ascii_lowercase());
                let code = self.issue_code(&actor, sign_in, challenge, now() + STEP_WAIT);
                let code = code.await?;
                Ok(OidcOutcome::Code { code, port })
            }
        }
    }

    async fn admit_person(
        &self,
        person: &Person,
        settings: &OidcSettings,
    ) -> Result<SignIn, Error> {
        let first_team = self.first_team().await?;
        let why = match self.follow_groups(person, settings, first_team).await? {
            None => "that name is another account's; an operator can remove it from its teams",
            Some(name) => match self.store().home_team(&name, first_team).await? {
                None => "none of its groups leads to a team; ask an administrator to add you",
                Some(team) => {
                    let life = Duration::from_hours(settings.session_hours.get().into());
                    return Ok(SignIn {
                        person: name,
                        team,
                        expires_at: Some(now() + life),
                    });
                }
            },
        };
        let detail = json!({ "method": "oidc", "subject": person.subject, "reason": why });
        let event = audit::Event::new("person.sign_in", &format!("person:{}", person.name), detail);
        let event = event.with_outcome("denied");
        self.store().record(first_team, &event).await?;
        let message = format!("{} cannot sign in: {why}", person.name);
        Err(Error::new(ErrorKind::Denied, message))
    }

    /// Gives the person the rights of their groups. `None` if their name is somebody else's.
    async fn follow_groups(
        &self,
        person: &Person,
        settings: &OidcSettings,
        first_team: TeamId,
    ) -> Result<Option<String>, Error> {
        if person.name == FIRST_PERSON {
            return Ok(None);
        }
        let is_in = |group| person.groups.contains(group);
        let vouched = Vouched {
            subject: &person.subject,
            name: &person.name,
            roles: &tenancy::roles_of(&person.groups, &settings.groups),
            is_operator: settings.operator_groups.iter().any(is_in),
        };
        let has_changed = AtomicBool::new(false);
        let event = |name: &str, change| {
            has_changed.store(true, Ordering::Relaxed);
            match change {
                RightChange::Role(team, role) => {
                    (team, role_event(audit::SYSTEM, name, role, Source::Oidc))
                }
                RightChange::Operator(is_one) => {
                    let event = operator_event(audit::SYSTEM, name, is_one, Source::Oidc);
                    (first_team, event)
                }
            }
        };
        let name = self.store().take_vouched(&vouched, event).await?;
        if has_changed.into_inner() {
            self.forget_callers().await;
        }
        Ok(name)
    }
}
