//! A server elsewhere, spoken to by streamable HTTP. Its credentials are added here, and taken out
//! of what it answers.

use berth_model::audit::Event;
use berth_model::limits::quoted;
use berth_model::mcp::{Remote, Server};
use berth_model::policy::{Action, Endpoint, HeaderTemplate, HostPattern, NetworkRequest, Piece};
use berth_model::{SandboxId, TeamId};
use berth_store::{McpSession, Place};
use reqwest::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use reqwest::{RequestBuilder, Response, StatusCode, Url};
use serde_json::value::RawValue;

use super::homes::actor_of;
use super::lines::{Events, check_size};
use super::rpc::{Answer, Heard, Request};
use super::{Broker, failure};
use crate::{Error, ErrorKind, Scheduler, now};

const SESSION_HEADER: &str = "mcp-session-id";
const VERSION_HEADER: &str = "mcp-protocol-version";
const MAX_SESSION_ID_BYTES: usize = 1024;
/// Of one response, or a server could have the replica send it requests without end.
const MAX_QUESTIONS: usize = 32;

pub struct Connection {
    scheduler: Scheduler,
    team: TeamId,
    server: Server,
    url: Url,
    headers: HeaderMap,
    token: Option<String>,
    /// Every credential that it has been sent.
    credentials: Vec<String>,
    /// The names of the secrets in its headers, until their use is recorded.
    secrets: Vec<String>,
}

impl Connection {
    pub async fn open(
        scheduler: &Scheduler,
        team: TeamId,
        server: &Server,
        remote: &Remote,
    ) -> Result<Self, Error> {
        let url = scheduler.admit_remote(team, remote).await?;
        let mut connection = Self {
            scheduler: scheduler.clone(),
            team,
            server: server.clone(),
            url,
            headers: HeaderMap::new(),
            token: None,
            credentials: Vec::new(),
            secrets: Vec::new(),
        };
        for (name, value) in &remote.headers {
            connection.set_header(name, value).await?;
        }
        if server.authorized_by.is_some() {
            connection.take_token().await?;
        }
        Ok(connection)
    }

    async fn set_header(&mut self, name: &str, value: &str) -> Result<(), Error> {
        let (template, mut text) = (HeaderTemplate(value.to_owned()), String::new());
        for piece in template.pieces().unwrap_or_default() {
            match piece {
                Piece::Text(part) => text.push_str(part),
                Piece::Secret(secret) => {
                    self.secrets.push(secret.clone());
                    let value = self.scheduler.secret_for(self.team, secret, &self.url);
                    let value = value.await?;
                    text.push_str(&value);
                    self.credentials.push(value);
                }
                Piece::IdentityToken(_) => {}
            }
        }
        let invalid = || Error::invalid(format!("the header {} is not valid HTTP", quoted(name)));
        let name = HeaderName::try_from(name).map_err(|_| invalid())?;
        let mut value = HeaderValue::try_from(text).map_err(|_| invalid())?;
        value.set_sensitive(true);
        self.headers.insert(name, value);
        Ok(())
    }

    pub async fn record_secrets(&mut self, caller: &SandboxId) -> Result<(), Error> {
        let (host, port) = (self.url.host_str(), self.url.port_or_known_default());
        for secret in std::mem::take(&mut self.secrets) {
            let detail = serde_json::json!({ "secret": secret, "host": host, "port": port });
            let event = Event::new("secret.use", &actor_of(&self.server), detail);
            let event = event.of_sandbox(caller).with_outcome("allowed");
            self.scheduler.store().record(self.team, &event).await?;
        }
        Ok(())
    }

    /// Takes one that differs from the token it has, if it has one.
    async fn take_token(&mut self) -> Result<(), Error> {
        let refused = self.token.take();
        let token = self
            .scheduler
            .access_token(self.team, &self.server, refused);
        let token = token.await?;
        self.headers.remove(AUTHORIZATION);
        self.credentials.push(token.clone());
        self.token = Some(token);
        Ok(())
    }

    pub async fn notify(&mut self, session: &McpSession, json: &str) -> Result<(), Error> {
        let response = self.post(session, json).await?;
        self.check_status(response.status())
    }

    /// `None` if the server has forgotten the session, and so has done nothing.
    pub async fn ask(
        &mut self,
        session: &mut McpSession,
        request: &Request,
    ) -> Result<Option<Answer>, Error> {
        let response = self.post(session, &request.json).await?;
        if session.remote_id.is_some() && self.is_forgotten(session, response.status()).await? {
            return Ok(None);
        }
        self.check_status(response.status())?;
        if session.protocol_version.is_none() {
            let id = header(&response, SESSION_HEADER);
            let id = id.filter(|id| id.len() <= MAX_SESSION_ID_BYTES);
            session.remote_id = id.map(str::to_owned);
        }
        let kind = header(&response, CONTENT_TYPE.as_str());
        let answer = match kind.is_some_and(|kind| kind.starts_with("text/event-stream")) {
            true => self.read_events(session, response, request).await?,
            false => match Heard::parse(&read_body(response).await?, &request.id) {
                Heard::Answer(answer) => Some(answer),
                _ => None,
            },
        };
        let answer = answer.ok_or_else(|| failure("sent a response that holds no answer"))?;
        self.masked(answer).map(Some)
    }

    /// The protocol says 404, but many servers say 400, which may also be about the request alone.
    async fn is_forgotten(
        &mut self,
        session: &McpSession,
        mut status: StatusCode,
    ) -> Result<bool, Error> {
        if status == StatusCode::BAD_REQUEST {
            let ping = Request::new("ping", &serde_json::json!({}));
            status = self.post(session, &ping.json).await?.status();
        }
        Ok([StatusCode::BAD_REQUEST, StatusCode::NOT_FOUND].contains(&status))
    }

    async fn read_events(
        &mut self,
        session: &McpSession,
        mut response: Response,
        request: &Request,
    ) -> Result<Option<Answer>, Error> {
        let (mut events, mut questions) = (Events::default(), 0);
        while let Some(bytes) = response.chunk().await.map_err(unreachable)? {
            events.lines.feed(&bytes);
            while let Some(data) = events.take()? {
                match Heard::parse(&data, &request.id) {
                    Heard::Answer(answer) => return Ok(Some(answer)),
                    Heard::Question(response) if questions < MAX_QUESTIONS => {
                        questions += 1;
                        self.post(session, &response).await?;
                    }
                    _ => {}
                }
            }
        }
        Ok(None)
    }

    async fn post(&mut self, session: &McpSession, json: &str) -> Result<Response, Error> {
        let response = self.send(session, json).await?;
        if response.status() != StatusCode::UNAUTHORIZED || self.token.is_none() {
            return Ok(response);
        }
        self.take_token().await?;
        self.send(session, json).await
    }

    async fn send(&self, session: &McpSession, json: &str) -> Result<Response, Error> {
        let mut request = self.scheduler.0.mcp.message_to(&self.url, json);
        request = request.headers(self.headers.clone());
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        if let Some(version) = &session.protocol_version {
            request = request.header(VERSION_HEADER, version);
        }
        if let Some(id) = &session.remote_id {
            request = request.header(SESSION_HEADER, id);
        }
        request.send().await.map_err(unreachable)
    }

    /// The body of a refusal is not shown, since it may be a page that is not the tenant's to read.
    fn check_status(&self, status: StatusCode) -> Result<(), Error> {
        let name = &self.server.name;
        match status {
            _ if status.is_success() => Ok(()),
            StatusCode::UNAUTHORIZED => Err(failure(format!(
                "wants credentials (401); run `berth mcp auth {name}`, or check the secret in its \
                 headers"
            ))),
            _ if status.is_redirection() => Err(failure(format!(
                "answered {status}, and redirects are not followed; register the URL it leads to"
            ))),
            _ => Err(failure(format!("answered {status}"))),
        }
    }

    fn masked(&self, answer: Answer) -> Result<Answer, Error> {
        let mut json = answer.json().to_owned();
        for credential in &self.credentials {
            let spelled = serde_json::Value::from(credential.as_str()).to_string();
            let within_quotes = &spelled[1..spelled.len() - 1];
            json = json.replace(within_quotes, &"*".repeat(within_quotes.len()));
        }
        let json = RawValue::from_string(json);
        let json = json.map_err(|_| failure("sent an answer that holds its credential"))?;
        Ok(match answer {
            Answer::Result(_) => Answer::Result(json),
            Answer::Error(_) => Answer::Error(json),
        })
    }
}

impl Scheduler {
    /// Arguments leave for it, so the team's and the organisation's egress policy have a say.
    pub(super) async fn admit_remote(&self, team: TeamId, remote: &Remote) -> Result<Url, Error> {
        let url = self.0.mcp.destination(&remote.url)?;
        let endpoint = endpoint_of(&url)?;
        let request = NetworkRequest {
            allow_out: vec![endpoint.to_string()],
            ..NetworkRequest::default()
        };
        let policy = self.team_policy(team).await?;
        let policy = policy.for_sandbox(&request, &self.0.fleet.registries(None));
        let decision = policy.decide_request(&endpoint, "POST", url.path());
        if decision.action != Action::Allow {
            let message = format!("egress policy closes the MCP server: {}", decision.reason);
            return Err(Error::new(ErrorKind::Denied, message));
        }
        Ok(url)
    }

    async fn secret_for(&self, team: TeamId, name: String, url: &Url) -> Result<String, Error> {
        let refuse = |why: &str| Error::invalid(format!("the secret {} {why}", quoted(&name)));
        let stored = self
            .store()
            .sealed_secrets(team, std::slice::from_ref(&name))
            .await?
            .pop();
        let stored = stored.ok_or_else(|| refuse("was not found; `berth secret set` makes one"))?;
        let (secret, endpoint) = (stored.secret, endpoint_of(url)?);
        if secret.has_expired(now()) {
            return Err(refuse("has expired; set it again"));
        }
        let mut hosts = secret
            .hosts
            .iter()
            .flat_map(|host| host.parse::<HostPattern>());
        if !secret.hosts.is_empty() && !hosts.any(|host| host.concerns(&endpoint)) {
            return Err(refuse(&format!("is not bound to {}", endpoint.host)));
        }
        let place = Place::Secret(team, &secret.name);
        String::from_utf8(self.0.keyring.vault.open(place, &stored.sealed)?)
            .map_err(Error::internal)
    }
}

impl Broker {
    /// Credentials travel to these, so plain HTTP will do only on the replica's own machine, and
    /// only if the operator has opened that.
    pub(super) fn destination(&self, text: &str) -> Result<Url, Error> {
        let url = self.destinations.check(text).map_err(Error::invalid)?;
        let is_local = matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"));
        if url.scheme() != "https" && !is_local {
            let message = format!("{} is not an https:// URL", quoted(text));
            return Err(Error::invalid(message));
        }
        if !url.username().is_empty() || url.password().is_some() {
            let message = "the URL must hold no login; store that as a secret, for a header";
            return Err(Error::invalid(message));
        }
        Ok(url)
    }

    pub(super) fn message_to(&self, url: &Url, json: &str) -> RequestBuilder {
        (self.client.post(url.clone()))
            .header(ACCEPT, "application/json, text/event-stream")
            .header(CONTENT_TYPE, "application/json")
            .body(json.to_owned())
    }
}

fn endpoint_of(url: &Url) -> Result<Endpoint, Error> {
    let (host, port) = (url.host_str(), url.port_or_known_default());
    let endpoint = Endpoint::with_default_port(host.unwrap_or_default(), port.unwrap_or_default());
    endpoint.map_err(|error| Error::invalid(error.to_string()))
}

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

pub async fn read_body(mut response: Response) -> Result<Vec<u8>, Error> {
    let mut body = Vec::new();
    while let Some(bytes) = response.chunk().await.map_err(unreachable)? {
        check_size(body.len() + bytes.len())?;
        body.extend_from_slice(&bytes);
    }
    Ok(body)
}

pub fn unreachable(error: reqwest::Error) -> Error {
    let error: &dyn std::error::Error = &error.without_url();
    let causes = std::iter::successors(Some(error), |error| error.source());
    let cause = causes.last().unwrap_or(error);
    failure(format!("cannot be reached: {cause}"))
}

#[cfg(test)]
mod tests {
    use berth_model::policy::AddressGuard;

    use super::*;

    #[test]
    fn a_url_is_open_encrypted_and_without_a_login() {
        let broker = Broker::new(AddressGuard::default()).unwrap();
        assert!(broker.destination("https://mcp.example.test/a?b").is_ok());
        for (url, words) in [
            ("https://169.254.169.254/", "mcp.private_ranges_allowed"),
            ("http://127.0.0.1:5432/", "a loopback address"),
            ("http://mcp.example.test/", "not an https:// URL"),
            ("https://a:hunter2@mcp.example.test/", "must hold no login"),
        ] {
            let refusal = broker.destination(url).unwrap_err().message;
            assert!(refusal.contains(words), "{url}: {refusal}");
        }
    }
}
