//! A person's OAuth grant for a remote server. Its tokens are stored as secrets are, and never
//! leave the control plane but for that server.
//!
//! The person carries the flow, sealed, and hands its code in with their own credential. So no
//! route is open to strangers, and a link that is sent to somebody else grants nothing.

pub(crate) mod discovery;

use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use berth_model::audit::{Event, SYSTEM};
use berth_model::limits::{self, quoted};
use berth_model::mcp::{Server, Transport};
use berth_model::{Caller, Permission, TeamId, secret};
use berth_store::{Place, TeamFilter};
use chrono::{DateTime, TimeDelta, Utc};
use reqwest::Url;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use url::form_urlencoded::{self, byte_serialize};

use self::discovery::{Client, fetch};
use super::{Broker, failure};
use crate::{Error, ErrorKind, Scheduler, now};

const ATTEMPT_TIME: TimeDelta = TimeDelta::minutes(10);
/// A token is renewed this long before its end, so that it does not run out on the way.
const RENEWAL_MARGIN: TimeDelta = TimeDelta::seconds(30);
const MAX_FIELD_BYTES: usize = 2048;

#[derive(Clone, Default)]
pub struct NewMcpAuthorization {
    /// Where the person's browser brings the answer.
    pub redirect_uri: String,
    /// The default is what the server asks for.
    pub scope: Option<String>,
    /// Without one, a client is registered.
    pub client_id: Option<String>,
    pub client_secret: Option<String>,
}

pub struct McpAuthorization {
    /// For the person to open.
    pub url: String,
    /// To be handed back with the answer.
    pub attempt: String,
}

/// Where tokens come from.
#[derive(Serialize, Deserialize)]
struct Source {
    token_endpoint: String,
    client: Client,
    resource: String,
}

#[derive(Serialize, Deserialize)]
struct Attempt {
    source: Source,
    issuer: String,
    issuer_is_sent: bool,
    redirect_uri: String,
    state: String,
    verifier: String,
    expires_at: DateTime<Utc>,
}

/// Stored as JSON, so a new field needs a default.
#[derive(Serialize, Deserialize)]
struct Grant {
    source: Source,
    tokens: Tokens,
    issued_at: DateTime<Utc>,
}

#[derive(Serialize, Deserialize)]
struct Tokens {
    access_token: String,
    refresh_token: Option<String>,
    expires_in: Option<u32>,
}

impl Grant {
    fn is_usable(&self, refused: Option<&str>) -> bool {
        let life = self
            .tokens
            .expires_in
            .map(|seconds| TimeDelta::seconds(seconds.into()));
        let is_fresh =
            |life: TimeDelta| now() < self.issued_at + life - RENEWAL_MARGIN.min(life / 2);
        life.is_none_or(is_fresh) && refused != Some(self.tokens.access_token.as_str())
    }
}

impl Scheduler {
    pub async fn begin_mcp_authorization(
        &self,
        caller: &Caller,
        name: &str,
        request: NewMcpAuthorization,
    ) -> Result<McpAuthorization, Error> {
        self.require(caller, Permission::Administer).await?;
        let server = self.find_server(caller.team, name).await?;
        let Transport::Remote(remote) = &server.transport else {
            return Err(Error::invalid("only a remote MCP server takes OAuth"));
        };
        let optional = [&request.scope, &request.client_id, &request.client_secret];
        for field in optional.into_iter().flatten() {
            limits::check_label("a scope, client's ID or secret", field, MAX_FIELD_BYTES)?;
        }
        web_page(&request.redirect_uri)?;
        let (broker, url) = (&self.0.mcp, self.admit_remote(caller.team, remote).await?);
        let found = broker.discover(&url).await?;
        let authority = found.authority;
        let mut url = web_page(&authority.authorization_endpoint)?;
        let client = match request.client_id {
            Some(id) => Client::given(id, request.client_secret, &authority),
            None => broker.register(&authority, &request.redirect_uri).await?,
        };
        let attempt = Attempt {
            source: Source {
                token_endpoint: authority.token_endpoint,
                client,
                resource: found.resource,
            },
            issuer: authority.issuer,
            issuer_is_sent: authority.authorization_response_iss_parameter_supported,
            redirect_uri: request.redirect_uri,
            state: random_text(),
            verifier: random_text(),
            expires_at: now() + ATTEMPT_TIME,
        };
        let challenge = BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, attempt.verifier.as_bytes()));
        url.query_pairs_mut()
            .append_pair("response_type", "code")
            .append_pair("client_id", &attempt.source.client.client_id)
            .append_pair("redirect_uri", &attempt.redirect_uri)
            .append_pair("state", &attempt.state)
            .append_pair("code_challenge", &challenge)
            .append_pair("code_challenge_method", "S256")
            .append_pair("resource", &attempt.source.resource)
            .extend_pairs(request.scope.or(found.scope).map(|scope| ("scope", scope)));
        let sealed = self.seal_json(Place::McpAttempt(server.id, &caller.actor), &attempt)?;
        Ok(McpAuthorization {
            url: url.into(),
            attempt: BASE64_URL_SAFE_NO_PAD.encode(sealed),
        })
    }

    /// `query` is what the browser brought to the redirect URI.
    pub async fn finish_mcp_authorization(
        &self,
        caller: &Caller,
        name: &str,
        attempt: &str,
        query: &str,
    ) -> Result<Server, Error> {
        self.require(caller, Permission::Administer).await?;
        let server = self.find_server(caller.team, name).await?;
        let place = Place::McpAttempt(server.id, &caller.actor);
        let sealed = BASE64_URL_SAFE_NO_PAD.decode(attempt).unwrap_or_default();
        let attempt = self.open_json::<Attempt>(place, &sealed);
        let attempt = (attempt.filter(|attempt| now() < attempt.expires_at))
            .ok_or_else(|| refused("you did not begin it, or too long ago; begin again"))?;
        let code = attempt.code_in(query)?;
        let form = vec![
            ("grant_type", "authorization_code"),
            ("code", code.as_str()),
            ("redirect_uri", attempt.redirect_uri.as_str()),
            ("code_verifier", attempt.verifier.as_str()),
        ];
        let tokens = self.0.mcp.tokens(&attempt.source, form).await?;
        let grant = Grant {
            tokens: tokens.map_err(|cause| refused(format!("the code got {cause}")))?,
            source: attempt.source,
            issued_at: now(),
        };
        let detail = json!({ "server": server.name, "issuer": attempt.issuer });
        let event = Event::new("mcp.authorize", &caller.actor, detail);
        let server = Server {
            authorized_by: Some(caller.actor.clone()),
            ..server
        };
        // A renewal that is under way would put the old grant back.
        let _turn = self.mcp_turn(server.id, None).await?;
        self.keep_grant(caller.team, &server, &grant, &event)
            .await?;
        Ok(server)
    }

    /// Renews the token if it has run out, or is the one that the server has `refused`.
    pub(super) async fn access_token(
        &self,
        team: TeamId,
        server: &Server,
        refused: Option<String>,
    ) -> Result<String, Error> {
        let grant = self.grant(team, server).await?;
        if !self.granter_remains(team, server).await? {
            return Err(lapsed(server));
        }
        if grant.is_usable(refused.as_deref()) {
            return Ok(grant.tokens.access_token);
        }
        // A refresh token may work only once, so what it brings must be stored whoever hangs up.
        let server = server.clone();
        self.operation(team, |scheduler| async move {
            let _turn = scheduler.mcp_turn(server.id, None).await?;
            let mut grant = scheduler.grant(team, &server).await?;
            if !grant.is_usable(refused.as_deref()) {
                scheduler.renew(team, &server, &mut grant).await?;
            }
            Ok(grant.tokens.access_token)
        })
        .await
    }

    /// A team must not go on acting as a person who has left it.
    async fn granter_remains(&self, team: TeamId, server: &Server) -> Result<bool, Error> {
        let actor = server.authorized_by.as_deref().unwrap_or_default();
        let (person, team) = (actor.trim_start_matches("person:"), team.to_string());
        let filter = TeamFilter {
            person: Some(person),
            only_theirs: true,
            named: Some(team.as_str()),
            after: "",
        };
        if !self.store().teams(filter, 1).await?.is_empty() {
            return Ok(true);
        }
        let operators = self.store().operators("", u32::MAX).await?;
        Ok(operators.iter().any(|operator| operator.name == person))
    }

    async fn renew(&self, team: TeamId, server: &Server, grant: &mut Grant) -> Result<(), Error> {
        let mut detail = json!({ "server": server.name });
        let old = grant.tokens.refresh_token.clone();
        let renewed = match &old {
            Some(token) => {
                let form = vec![
                    ("grant_type", "refresh_token"),
                    ("refresh_token", token.as_str()),
                ];
                self.0.mcp.tokens(&grant.source, form).await?
            }
            None => Err("no refresh token".to_owned()),
        };
        match renewed {
            Ok(tokens) => {
                (grant.tokens, grant.issued_at) = (tokens, now());
                grant.tokens.refresh_token = grant.tokens.refresh_token.take().or(old);
                let event = Event::new("mcp.refresh", SYSTEM, detail);
                self.keep_grant(team, server, grant, &event).await
            }
            Err(cause) => {
                detail["reason"] = json!(cause);
                let event = Event::new("mcp.refresh", SYSTEM, detail).with_outcome("failed");
                (self.store().set_mcp_grant(team, server.id, None, &event)).await?;
                Err(lapsed(server))
            }
        }
    }

    async fn grant(&self, team: TeamId, server: &Server) -> Result<Grant, Error> {
        let sealed = self.store().sealed_mcp_grant(team, server.id).await?;
        let grant = sealed.and_then(|sealed| self.open_json(Place::McpGrant(server.id), &sealed));
        grant.ok_or_else(|| lapsed(server))
    }

    async fn keep_grant(
        &self,
        team: TeamId,
        server: &Server,
        grant: &Grant,
        event: &Event,
    ) -> Result<(), Error> {
        let sealed = self.seal_json(Place::McpGrant(server.id), grant)?;
        let grant = Some(sealed.as_slice()).zip(server.authorized_by.as_deref());
        Ok((self.store().set_mcp_grant(team, server.id, grant, event)).await?)
    }

    fn seal_json(&self, place: Place<'_>, value: &impl Serialize) -> Result<Vec<u8>, Error> {
        let json = serde_json::to_vec(value).map_err(Error::internal)?;
        Ok(self.0.keyring.vault.seal(place, &json)?)
    }

    fn open_json<T: DeserializeOwned>(&self, place: Place<'_>, sealed: &[u8]) -> Option<T> {
        serde_json::from_slice(&self.0.keyring.vault.open(place, sealed).ok()?).ok()
    }
}

impl Attempt {
    fn code_in(&self, query: &str) -> Result<String, Error> {
        let field = |name: &str| {
            let mut fields = form_urlencoded::parse(query.trim_start_matches('?').as_bytes());
            fields.find_map(|(key, value)| (key == name).then(|| value.into_owned()))
        };
        if field("state").as_ref() != Some(&self.state) {
            return Err(refused("the answer belongs to another attempt"));
        }
        // RFC 9207: or one authority could be sent the code that another has issued.
        if field("iss").map_or(self.issuer_is_sent, |issuer| issuer != self.issuer) {
            return Err(refused("the answer is from another authorization server"));
        }
        let why = quoted(&field("error").unwrap_or_default());
        field("code").ok_or_else(|| refused(format!("the authorization server said {why}")))
    }
}

impl Broker {
    /// The inner error is a refusal for good, and the outer one is worth another try.
    async fn tokens<'a>(
        &self,
        source: &'a Source,
        mut form: Vec<(&'a str, &'a str)>,
    ) -> Result<Result<Tokens, String>, Error> {
        #[derive(Deserialize)]
        struct Refusal {
            error: String,
        }
        let (client, endpoint) = (&source.client, self.destination(&source.token_endpoint)?);
        let mut request = self.client.post(endpoint);
        form.push(("resource", &source.resource));
        match &client.client_secret {
            Some(secret) if client.uses_basic() => {
                let encoded = |text: &str| String::from_iter(byte_serialize(text.as_bytes()));
                request = request.basic_auth(encoded(&client.client_id), Some(encoded(secret)));
            }
            secret => {
                form.push(("client_id", &client.client_id));
                form.extend(secret.as_deref().map(|secret| ("client_secret", secret)));
            }
        }
        let (status, body) = fetch(request.form(&form)).await?;
        let tokens = serde_json::from_slice::<Tokens>(&body).ok();
        let is_sound = |tokens: &Tokens| secret::check_value(&tokens.access_token).is_ok();
        match (
            tokens.filter(is_sound),
            serde_json::from_slice::<Refusal>(&body),
        ) {
            (Some(tokens), _) if status.is_success() => Ok(Ok(tokens)),
            (_, Ok(refusal)) if matches!(status.as_u16(), 200 | 400 | 401) => {
                Ok(Err(quoted(&refusal.error)))
            }
            _ => Err(failure(format!(
                "has no token: its authorization server answered {status}"
            ))),
        }
    }
}

/// A browser is sent there, so it must not be a script or a file.
fn web_page(text: &str) -> Result<Url, Error> {
    let is_page =
        |url: &Url| matches!(url.scheme(), "http" | "https") && text.len() <= MAX_FIELD_BYTES;
    let url = Url::parse(text).ok().filter(is_page);
    url.ok_or_else(|| Error::invalid(format!("{} is not a web page's URL", quoted(text))))
}

fn random_text() -> String {
    BASE64_URL_SAFE_NO_PAD.encode(rand::random::<[u8; 32]>())
}

fn refused(why: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::Invalid,
        format!("cannot authorize the MCP server: {why}"),
    )
}

fn lapsed(server: &Server) -> Error {
    let name = &server.name;
    failure(format!(
        "is no longer authorized; run `berth mcp auth {name}`"
    ))
}
