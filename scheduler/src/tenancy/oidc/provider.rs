//! Talking to the identity provider. Nothing is asked of it until somebody signs in.

use std::sync::Arc;
use std::time::Duration;

use berth_model::limits::quoted;
use berth_model::tenancy::check_team_name;
use jsonwebtoken::jwk::Jwk;
use reqwest::{RequestBuilder, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Semaphore;
use url::form_urlencoded::byte_serialize;

use super::claims::{self, Expected, Person};
use super::{OidcSettings, refused};
use crate::cache::Cache;
use crate::{Error, ErrorKind};

const ANSWER_WAIT: Duration = Duration::from_secs(15);
const MAX_ANSWER_BYTES: usize = 1 << 20;
/// Anybody can start a sign-in, and must not be able to flood the provider through us.
const MAX_CALLS: usize = 32;
const METADATA_CACHE_TIME: Duration = Duration::from_secs(300);
const USUAL_SCOPES: [&str; 3] = ["openid", "email", "profile"];

/// A configured provider. Cheap to clone.
#[derive(Clone)]
pub struct Oidc(Arc<Provider>);

struct Provider {
    settings: OidcSettings,
    issuer: String,
    client: reqwest::Client,
    metadata: Cache<(), Metadata>,
    calls: Semaphore,
}

#[derive(Clone, Deserialize)]
struct Metadata {
    issuer: String,
    authorization_endpoint: String,
    token_endpoint: String,
    jwks_uri: String,
    userinfo_endpoint: Option<String>,
    #[serde(default)]
    scopes_supported: Vec<String>,
    token_endpoint_auth_methods_supported: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Tokens {
    id_token: String,
    access_token: String,
}

#[derive(Deserialize)]
struct KeySet {
    keys: Vec<Value>,
}

/// Codes, secrets and keys travel to and from these, so plain HTTP will do only on this machine.
fn endpoint(text: &str) -> Result<Url, Error> {
    let is_safe = |url: &Url| match url.scheme() {
        "http" => matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]")),
        scheme => scheme == "https",
    };
    let url = Url::parse(text).ok().filter(is_safe);
    url.ok_or_else(|| Error::invalid(format!("{} is not an https:// URL", quoted(text))))
}

impl Oidc {
    /// `None` if the settings name no provider.
    pub fn new(settings: &OidcSettings) -> Result<Option<Self>, Error> {
        let wrong = |key, problem: String| Error::invalid(format!("oidc.{key}: {problem}"));
        let issuer = match (&settings.issuer, settings.client_id.is_empty()) {
            (None, true) if settings.groups.is_empty() => return Ok(None),
            (None, _) => return Err(wrong("issuer", "it is missing".into())),
            (Some(_), true) => return Err(wrong("client_id", "it is missing".into())),
            (Some(issuer), false) => issuer.trim().trim_end_matches('/'),
        };
        let url = endpoint(issuer).map_err(|error| wrong("issuer", error.message))?;
        for mapping in &settings.groups {
            check_team_name(&mapping.team).map_err(|error| wrong("groups", error.to_string()))?;
        }
        let mut client = reqwest::Client::builder()
            .timeout(ANSWER_WAIT)
            .redirect(reqwest::redirect::Policy::none());
        if url.scheme() == "http" {
            client = client.no_proxy();
        }
        Ok(Some(Self(Arc::new(Provider {
            settings: settings.clone(),
            issuer: issuer.to_owned(),
            client: client.build().map_err(Error::internal)?,
            metadata: Cache::new(METADATA_CACHE_TIME),
            calls: Semaphore::new(MAX_CALLS),
        }))))
    }

    pub(super) fn settings(&self) -> &OidcSettings {
        &self.0.settings
    }

    /// Where to send the browser, with `query` added to what every sign-in asks for.
    pub(super) async fn authorization_url(&self, query: &[(&str, &str)]) -> Result<String, Error> {
        let (metadata, settings) = (self.metadata().await?, self.settings());
        let scope = match &settings.scopes {
            Some(scopes) => scopes.join(" "),
            None => {
                let offered = metadata.scopes_supported.iter().map(String::as_str);
                let groups = offered.filter(|scope| *scope == "groups");
                Vec::from_iter(USUAL_SCOPES.into_iter().chain(groups)).join(" ")
            }
        };
        let mut url = endpoint(&metadata.authorization_endpoint)?;
        url.query_pairs_mut()
            .append_pair("response_type", "code")
            .append_pair("client_id", &settings.client_id)
            .append_pair("scope", &scope)
            .extend_pairs(query);
        Ok(url.into())
    }

    /// Exchanges the code in `form`, and says who signed in.
    pub(super) async fn redeem(&self, form: &[(&str, &str)], nonce: &str) -> Result<Person, Error> {
        let (metadata, settings) = (self.metadata().await?, self.settings());
        let tokens: Tokens = self.call(self.token_request(&metadata, form)?).await?;
        // Read anew each time, so that a rotation of keys needs no handling.
        let set: KeySet = self.call(self.get(&metadata.jwks_uri)?).await?;
        let known = |key| serde_json::from_value::<Jwk>(key).ok();
        let keys = Vec::from_iter(set.keys.into_iter().filter_map(known));
        let expected = Expected {
            issuer: &metadata.issuer,
            client_id: &settings.client_id,
            nonce,
        };
        let mut claims = claims::verify(&tokens.id_token, &keys, &expected)?;

        let lacks = |name: &str| claims::claim(&claims, name).is_none();
        if let Some(url) = &metadata.userinfo_endpoint
            && (lacks(&settings.name_claim)
                || lacks(&settings.groups_claim)
                || settings.needs_verified_email() && lacks("email_verified"))
        {
            let request = self.get(url)?.bearer_auth(&tokens.access_token);
            let more: serde_json::Map<_, _> = self.call(request).await?;
            if more.get("sub") != claims.get("sub") {
                return Err(refused("it described somebody else"));
            }
            for (name, value) in more.into_iter().filter(|(name, _)| name != "iss") {
                claims[name] = value;
            }
        }
        claims::person(&claims, settings)
    }

    fn token_request(
        &self,
        metadata: &Metadata,
        form: &[(&str, &str)],
    ) -> Result<RequestBuilder, Error> {
        let settings = self.settings();
        let mut request = self.0.client.post(endpoint(&metadata.token_endpoint)?);
        let mut form = [form, &[("grant_type", "authorization_code")]].concat();
        let methods = metadata.token_endpoint_auth_methods_supported.as_ref();
        let takes_basic =
            methods.is_none_or(|all| all.iter().any(|one| one == "client_secret_basic"));
        match &settings.client_secret {
            Some(secret) if takes_basic => {
                let encoded = |text: &str| String::from_iter(byte_serialize(text.as_bytes()));
                request = request.basic_auth(encoded(&settings.client_id), Some(encoded(secret)));
            }
            secret => {
                form.push(("client_id", &settings.client_id));
                form.extend(secret.as_deref().map(|secret| ("client_secret", secret)));
            }
        }
        Ok(request.form(&form))
    }

    async fn metadata(&self) -> Result<Metadata, Error> {
        let (cache, issuer) = (&self.0.metadata, &self.0.issuer);
        if let Some(metadata) = cache.get(&()) {
            return Ok(metadata);
        }
        let request = self.get(&format!("{issuer}/.well-known/openid-configuration"))?;
        let metadata: Metadata = self.call(request).await?;
        if metadata.issuer.trim_end_matches('/') != issuer {
            let claimed = quoted(&metadata.issuer);
            return Err(refused(format!(
                "it calls itself {claimed}; correct oidc.issuer"
            )));
        }
        cache.insert(cache.ticket(), (), metadata.clone());
        Ok(metadata)
    }

    fn get(&self, url: &str) -> Result<RequestBuilder, Error> {
        Ok(self.0.client.get(endpoint(url)?))
    }

    async fn call<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T, Error> {
        let busy = |_| Error::new(ErrorKind::Unavailable, "too many are signing in; try again");
        let _permit = self.0.calls.try_acquire().map_err(busy)?;
        let unreachable = |error: reqwest::Error| {
            tracing::warn!(?error, "cannot reach the identity provider");
            let message = "the identity provider cannot be reached; try again";
            Error::new(ErrorKind::Unavailable, message)
        };
        let (mut response, mut body) = (request.send().await.map_err(unreachable)?, Vec::new());
        while let Some(chunk) = response.chunk().await.map_err(unreachable)? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_ANSWER_BYTES {
                return Err(refused(format!("it sent over {MAX_ANSWER_BYTES} bytes")));
            }
        }
        let (status, path) = (response.status(), response.url().path());
        if !status.is_success() {
            let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
            let word = answer["error"].as_str().map(quoted).unwrap_or_default();
            return Err(refused(
                format!("{path} answered {status} {word}").trim_end(),
            ));
        }
        // The parser's message could quote a token.
        serde_json::from_slice(&body)
            .map_err(|_| refused(format!("{path} gave an unusable answer")))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn settings_that_cannot_work_are_refused_by_name() {
        let issuer = "https://id.test";
        let groups = json!([{ "group": "a", "team": "Web", "role": "member" }]);
        for (settings, key) in [
            (json!({ "client_id": "berth" }), "oidc.issuer"),
            (json!({ "issuer": issuer }), "oidc.client_id"),
            (
                json!({ "issuer": "http://id.test", "client_id": "berth" }),
                "oidc.issuer",
            ),
            (
                json!({ "issuer": issuer, "client_id": "berth", "groups": groups }),
                "oidc.groups",
            ),
        ] {
            let error = Oidc::new(&serde_json::from_value(settings).unwrap()).err();
            assert!(error.unwrap().message.starts_with(key));
        }
        assert!(Oidc::new(&OidcSettings::default()).unwrap().is_none());
    }
}
