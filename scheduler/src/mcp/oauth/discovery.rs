//! Finding a remote server's authorization server (RFC 9728 and 8414), and registering with it
//! (RFC 7591). The remote server names every one of these URLs, so each passes the guard.

use std::time::Duration;

use berth_model::limits::quoted;
use reqwest::header::{ACCEPT, WWW_AUTHENTICATE};
use reqwest::{RequestBuilder, StatusCode, Url};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::refused;
use crate::Error;
use crate::mcp::Broker;
use crate::mcp::remote::{read_body, unreachable};
use crate::mcp::rpc::Request;

const ANSWER_WAIT: Duration = Duration::from_secs(15);
const MAX_DOCUMENT_BYTES: usize = 64 << 10;
const BASIC: &str = "client_secret_basic";
const IN_FORM: &str = "client_secret_post";

pub struct Discovery {
    /// What the tokens are to be good for.
    pub resource: String,
    pub scope: Option<String>,
    pub authority: Authority,
}

#[derive(Deserialize)]
pub struct Authority {
    pub issuer: String,
    pub authorization_endpoint: String,
    pub token_endpoint: String,
    #[serde(default)]
    pub authorization_response_iss_parameter_supported: bool,
    registration_endpoint: Option<String>,
    #[serde(default)]
    code_challenge_methods_supported: Vec<String>,
    #[serde(default)]
    token_endpoint_auth_methods_supported: Vec<String>,
}

#[derive(Deserialize)]
struct Resource {
    resource: String,
    authorization_servers: Vec<String>,
    #[serde(default)]
    scopes_supported: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Client {
    pub client_id: String,
    pub client_secret: Option<String>,
    token_endpoint_auth_method: Option<String>,
}

impl Client {
    /// One that a person has registered by hand.
    pub fn given(id: String, secret: Option<String>, authority: &Authority) -> Self {
        let methods = &authority.token_endpoint_auth_methods_supported;
        let takes_basic = methods.is_empty() || methods.iter().any(|method| method == BASIC);
        Self {
            client_id: id,
            client_secret: secret,
            token_endpoint_auth_method: Some(if takes_basic { BASIC } else { IN_FORM }.to_owned()),
        }
    }

    pub fn uses_basic(&self) -> bool {
        self.token_endpoint_auth_method.as_deref().unwrap_or(BASIC) == BASIC
    }
}

impl Broker {
    pub(super) async fn discover(&self, server: &Url) -> Result<Discovery, Error> {
        let probe = self.message_to(server, &Request::initialize().json);
        let probe = probe
            .timeout(ANSWER_WAIT)
            .send()
            .await
            .map_err(unreachable)?;
        let challenges = probe.headers().get_all(WWW_AUTHENTICATE).iter();
        let challenge = Vec::from_iter(challenges.flat_map(|value| value.to_str())).join(",");
        let places = match parameter(&challenge, "resource_metadata") {
            Some(url) => vec![url.to_owned()],
            None => vec![
                well_known(server, "oauth-protected-resource", server.path()),
                well_known(server, "oauth-protected-resource", ""),
            ],
        };
        // Servers from before RFC 9728 are their own authority.
        let resource = self
            .first_document(&places)
            .await?
            .unwrap_or_else(|| Resource {
                resource: server.to_string(),
                authorization_servers: vec![server.origin().ascii_serialization()],
                scopes_supported: Vec::new(),
            });
        // Or a server could have itself sent the tokens that are good for another.
        if !covers(&resource.resource, server) {
            let other = quoted(&resource.resource);
            return Err(refused(format!("the server claims to be {other}")));
        }
        let issuer = resource.authorization_servers.first();
        let issuer = issuer.ok_or_else(|| refused("the server names no authorization server"))?;
        let scope = parameter(&challenge, "scope").map(str::to_owned);
        let scope = scope.unwrap_or_else(|| resource.scopes_supported.join(" "));
        Ok(Discovery {
            authority: self.authority(issuer).await?,
            resource: resource.resource,
            scope: Some(scope).filter(|scope| !scope.is_empty()),
        })
    }

    async fn authority(&self, issuer: &str) -> Result<Authority, Error> {
        let (url, issuer) = (self.destination(issuer)?, issuer.trim_end_matches('/'));
        let places = [
            well_known(&url, "oauth-authorization-server", url.path()),
            well_known(&url, "openid-configuration", url.path()),
            format!("{issuer}/.well-known/openid-configuration"),
        ];
        let shown = quoted(issuer);
        let authority: Authority = (self.first_document(&places).await?)
            .ok_or_else(|| refused(format!("{shown} publishes no OAuth metadata")))?;
        if authority.issuer.trim_end_matches('/') != issuer {
            return Err(refused(format!(
                "the metadata of {shown} is another issuer's"
            )));
        }
        let methods = &authority.code_challenge_methods_supported;
        if !methods.iter().any(|method| method == "S256") {
            return Err(refused(format!("{shown} does not offer PKCE with S256")));
        }
        self.destination(&authority.token_endpoint)?;
        Ok(authority)
    }

    async fn first_document<T: DeserializeOwned>(
        &self,
        places: &[String],
    ) -> Result<Option<T>, Error> {
        for place in places {
            let (status, body) = fetch(self.client.get(self.destination(place)?)).await?;
            if status.is_success()
                && let Ok(document) = serde_json::from_slice(&body)
            {
                return Ok(Some(document));
            }
        }
        Ok(None)
    }

    pub(super) async fn register(
        &self,
        authority: &Authority,
        redirect_uri: &str,
    ) -> Result<Client, Error> {
        let endpoint = authority.registration_endpoint.as_ref().ok_or_else(|| {
            refused("its authorization server registers no clients by itself; give a client's ID")
        })?;
        let request = self.client.post(self.destination(endpoint)?).json(&json!({
            "client_name": "Berth",
            "redirect_uris": [redirect_uri],
            "grant_types": ["authorization_code", "refresh_token"],
            "response_types": ["code"],
            "token_endpoint_auth_method": "none",
        }));
        let (status, body) = fetch(request).await?;
        let client = serde_json::from_slice(&body)
            .ok()
            .filter(|_| status.is_success());
        client.ok_or_else(|| refused(format!("registering a client got {status}")))
    }
}

pub async fn fetch(request: RequestBuilder) -> Result<(StatusCode, Vec<u8>), Error> {
    let request = request
        .header(ACCEPT, "application/json")
        .timeout(ANSWER_WAIT);
    let response = request.send().await.map_err(unreachable)?;
    let (status, body) = (response.status(), read_body(response).await?);
    // A long page is no document, but may be how a server says that it has none.
    let fits = body.len() <= MAX_DOCUMENT_BYTES;
    Ok((status, if fits { body } else { Vec::new() }))
}

fn well_known(base: &Url, document: &str, path: &str) -> String {
    let (origin, path) = (
        base.origin().ascii_serialization(),
        path.trim_end_matches('/'),
    );
    format!("{origin}/.well-known/{document}{path}")
}

/// Whether `server` is the resource or lies below it.
fn covers(resource: &str, server: &Url) -> bool {
    let folder = |url: &Url| format!("{}/", url.path().trim_end_matches('/'));
    Url::parse(resource).is_ok_and(|resource| {
        resource.origin() == server.origin() && folder(server).starts_with(&folder(&resource))
    })
}

/// A parameter of a `WWW-Authenticate` header.
pub fn parameter<'a>(challenge: &'a str, name: &str) -> Option<&'a str> {
    let start = format!("{name}=");
    let mut places = challenge.match_indices(&start);
    let (at, _) = places.find(|(at, _)| challenge[..*at].ends_with([' ', ',']))?;
    let value = &challenge[at + start.len()..];
    match value.strip_prefix('"') {
        Some(quoted) => quoted.split('"').next(),
        None => value.split([' ', ',']).next(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_cannot_claim_to_be_another() {
        let server = Url::parse("https://a.test/team/mcp").unwrap();
        for own in [
            "https://a.test",
            "https://A.test:443/team/",
            server.as_str(),
        ] {
            assert!(covers(own, &server), "{own}");
        }
        for other in [
            "https://b.test/team/mcp",
            "https://a.test/te",
            "http://a.test",
            "",
        ] {
            assert!(!covers(other, &server), "{other}");
        }
    }

    #[test]
    fn a_challenge_is_read_with_or_without_quotes() {
        let challenge = r#"Bearer old_scope="x", scope="a b",resource_metadata=https://a.test/m"#;
        assert_eq!(parameter(challenge, "scope"), Some("a b"));
        assert_eq!(
            parameter(challenge, "resource_metadata"),
            Some("https://a.test/m")
        );
        assert_eq!(parameter(challenge, "realm"), None);
    }
}
