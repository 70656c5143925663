//! Puts secrets and identity tokens into request headers: only over TLS, and only for their hosts.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use berth_model::policy::{Endpoint, HeaderTemplate, HostPattern, Piece, header_may_hold_secret};
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue};
use memchr::memmem;
use serde_json::{Value, json};

use super::mask::Masker;
use super::refusal::Refusal;
use super::sandbox::{Rules, Sandbox};
use crate::channel::{Call, Kind, Outcome};
use crate::{IdentityToken, Secret, lock};

/// A token with less life than this is replaced before use.
const TOKEN_MARGIN: Duration = Duration::from_secs(60);
/// A guest can repeat a placeholder, and each repeat grows to the secret's length.
const MAX_FILLED_HEADER_BYTES: usize = 256 * 1024;

pub struct Credential {
    secret: Secret,
    /// `None` means any host. A pattern that cannot be read matches none.
    hosts: Option<Vec<HostPattern>>,
}

impl From<Secret> for Credential {
    fn from(secret: Secret) -> Self {
        let patterns = secret.hosts.iter().filter_map(|host| host.parse().ok());
        let hosts = (!secret.hosts.is_empty()).then(|| patterns.collect());
        Self { secret, hosts }
    }
}

impl Credential {
    fn is_for(&self, endpoint: &Endpoint) -> bool {
        let bound = |hosts: &Vec<HostPattern>| hosts.iter().any(|host| host.concerns(endpoint));
        self.hosts.as_ref().is_none_or(bound)
    }

    fn placeholder(&self) -> Option<&[u8]> {
        Some(self.secret.placeholder.as_bytes()).filter(|text| !text.is_empty())
    }

    fn has_expired(&self) -> bool {
        self.secret.expires_unix_ms != 0
            && comes_within(self.secret.expires_unix_ms, Duration::ZERO)
    }
}

fn comes_within(unix_ms: i64, margin: Duration) -> bool {
    let time = SystemTime::UNIX_EPOCH + Duration::from_millis(unix_ms.try_into().unwrap_or(0));
    time <= SystemTime::now() + margin
}

/// Whether a request to `endpoint` could be given a credential.
pub fn any_for(rules: &Rules, endpoint: &Endpoint) -> bool {
    let usable = |each: &Credential| each.placeholder().is_some() && each.is_for(endpoint);
    rules.credentials.iter().any(usable)
        || rules
            .policy
            .header_rule(endpoint)
            .is_some_and(|rule| !rule.headers.is_empty())
}

/// Hides the secrets that `endpoint` may have been sent, now or earlier; without one, them all.
pub fn masker(rules: &Rules, endpoint: Option<&Endpoint>) -> Masker {
    let mut masker = Masker::default();
    let known_there = |each: &&Credential| endpoint.is_none_or(|endpoint| each.is_for(endpoint));
    for credential in rules.credentials.iter().filter(known_there) {
        masker.add(credential.secret.value.as_bytes());
    }
    masker
}

/// The filling of one request's headers.
pub struct Injection<'a> {
    sandbox: &'a Sandbox,
    rules: &'a Rules,
    endpoint: &'a Endpoint,
    /// The server proves, by TLS, that it is `endpoint`.
    over_tls: bool,
    /// For the response.
    pub masker: Masker,
    /// The kind (`secret` or `identity_token`) and name of what was put in.
    used: BTreeSet<(&'static str, String)>,
    /// Secrets whose placeholders were left as they were.
    withheld: BTreeSet<&'a str>,
    filled_bytes: usize,
}

impl<'a> Injection<'a> {
    pub fn new(
        sandbox: &'a Sandbox,
        rules: &'a Rules,
        endpoint: &'a Endpoint,
        over_tls: bool,
    ) -> Self {
        Self {
            sandbox,
            rules,
            endpoint,
            over_tls,
            masker: masker(rules, Some(endpoint)),
            used: BTreeSet::new(),
            withheld: BTreeSet::new(),
            filled_bytes: 0,
        }
    }

    /// Fills the headers and records each use. Returns whether a credential went in.
    pub async fn apply(&mut self, headers: &mut HeaderMap) -> Result<bool, Refusal> {
        for (name, value) in headers
            .iter_mut()
            .filter(|(name, _)| header_may_hold_secret(name.as_str()))
        {
            let login = (name == AUTHORIZATION)
                .then(|| basic_login(value))
                .flatten();
            let Some(mut filled) = self
                .replace_placeholders(login.as_deref().unwrap_or(value.as_bytes()))
                .await?
            else {
                continue;
            };
            if login.is_some() {
                let encoded = STANDARD.encode(filled);
                self.masker.add(encoded.as_bytes());
                filled = format!("Basic {encoded}").into();
            }
            *value = sensitive(name, &filled)?;
        }
        let rule = self
            .rules
            .policy
            .header_rule(self.endpoint)
            .filter(|_| self.over_tls);
        for (name, template) in rule.map_or(&[][..], |rule| &rule.headers) {
            let invalid = |_| Refusal::denied("a header rule has an invalid name");
            let name = HeaderName::try_from(name).map_err(invalid)?;
            let value = sensitive(&name, self.render(template).await?.as_bytes())?;
            headers.insert(name, value);
        }
        for name in &self.withheld {
            let refusal = Refusal::denied(match self.over_tls {
                true => {
                    "the secret is not bound to this host, so its placeholder was left in place"
                }
                false => "secrets are sent only over TLS, so the placeholder was left in place",
            });
            self.sandbox
                .record_refusal(Kind::SecretUse, self.detail("secret", name), &refusal)
                .await;
        }
        for (kind, name) in &self.used {
            self.sandbox
                .record(Kind::SecretUse, Outcome::Allowed, self.detail(kind, name))
                .await?;
        }
        Ok(!self.used.is_empty())
    }

    fn detail(&self, kind: &str, name: &str) -> Value {
        json!({kind: name, "host": self.endpoint.host, "port": self.endpoint.port})
    }

    /// `None` if nothing was replaced.
    async fn replace_placeholders(&mut self, text: &[u8]) -> Result<Option<Vec<u8>>, Refusal> {
        let mut found = Vec::new();
        for credential in &self.rules.credentials {
            let Some(placeholder) = credential.placeholder() else {
                continue;
            };
            let places = memmem::find_iter(text, placeholder);
            if self.over_tls && credential.is_for(self.endpoint) {
                found.extend(places.map(|start| (start, start + placeholder.len(), credential)));
            } else if places.count() > 0 {
                self.withheld.insert(&credential.secret.name);
            }
        }
        if found.is_empty() {
            return Ok(None);
        }
        // Where one placeholder begins with another, the longer is meant.
        found.sort_by_key(|(start, end, _)| (*start, std::cmp::Reverse(*end)));
        let (mut filled, mut copied) = (Vec::new(), 0);
        for (start, end, credential) in found {
            if start >= copied {
                filled.extend_from_slice(&text[copied..start]);
                filled.extend_from_slice(self.value_of(credential).await?.as_bytes());
                copied = end;
            }
        }
        filled.extend_from_slice(&text[copied..]);
        Ok(Some(filled))
    }

    async fn render(&mut self, template: &HeaderTemplate) -> Result<String, Refusal> {
        let malformed = || Refusal::denied("a header rule has a malformed reference");
        let mut value = String::new();
        for piece in template.pieces().ok_or_else(malformed)? {
            match piece {
                Piece::Text(text) => value.push_str(text),
                Piece::IdentityToken(name) => value.push_str(&self.identity_token(name).await?),
                Piece::Secret(name) => {
                    let named = |each: &&Credential| each.secret.name.eq_ignore_ascii_case(&name);
                    let Some(credential) = self.rules.credentials.iter().find(named) else {
                        let reason =
                            format!("a header rule uses the secret {name}, which does not exist");
                        return Err(self.refuse(&name, Refusal::denied(reason)).await);
                    };
                    value.push_str(self.value_of(credential).await?);
                }
            }
        }
        Ok(value)
    }

    /// The only way to a secret's value.
    async fn value_of(&mut self, credential: &'a Credential) -> Result<&'a str, Refusal> {
        let Secret { name, value, .. } = &credential.secret;
        self.filled_bytes += value.len();
        let refusal = if !credential.is_for(self.endpoint) {
            Refusal::denied(format!(
                "the secret {name} is not bound to {}",
                self.endpoint.host
            ))
        } else if credential.has_expired() {
            Refusal::expired(format!(
                "the secret {name} has expired; renew it with `berth secret set`"
            ))
        } else if self.filled_bytes > MAX_FILLED_HEADER_BYTES {
            Refusal::denied("the request's headers would hold more than 256 KiB of secrets")
        } else {
            self.used.insert(("secret", name.clone()));
            return Ok(value);
        };
        Err(self.refuse(name, refusal).await)
    }

    async fn refuse(&self, secret: &str, refusal: Refusal) -> Refusal {
        self.sandbox
            .record_refusal(Kind::SecretUse, self.detail("secret", secret), &refusal)
            .await;
        refusal
    }

    async fn identity_token(&mut self, name: &str) -> Result<String, Refusal> {
        let cached = lock(&self.rules.identity_tokens).get(name).cloned();
        let token = match cached.filter(|token| !comes_within(token.expires_unix_ms, TOKEN_MARGIN))
        {
            Some(token) => token,
            None => {
                let issued = self
                    .sandbox
                    .call::<IdentityToken>(Call::IdentityToken(name.into()))
                    .await;
                let token = issued.map_err(|error| {
                    Refusal::failed(format!("cannot issue the identity token {name}: {error}"))
                })?;
                lock(&self.rules.identity_tokens).insert(name.to_owned(), token.clone());
                token
            }
        };
        self.masker.add(token.token.as_bytes());
        self.used.insert(("identity_token", name.to_owned()));
        Ok(token.token)
    }
}

/// The `user:password` of Basic credentials, in which git and pip send their tokens.
fn basic_login(value: &HeaderValue) -> Option<Vec<u8>> {
    let (scheme, encoded) = value.to_str().ok()?.split_once(' ')?;
    scheme
        .eq_ignore_ascii_case("basic")
        .then(|| STANDARD.decode(encoded.trim()).ok())?
}

/// A sensitive value stays out of HTTP/2's compression table, through which it could be guessed.
fn sensitive(name: &HeaderName, bytes: &[u8]) -> Result<HeaderValue, Refusal> {
    let mut value = HeaderValue::from_bytes(bytes).map_err(|_| {
        Refusal::denied(format!(
            "a secret for the header {name} has a line break or a control character"
        ))
    })?;
    value.set_sensitive(true);
    Ok(value)
}
