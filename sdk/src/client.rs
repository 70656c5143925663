//! Where the server is, and how a REST call is built, sent and read.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Body, Method, RequestBuilder, Response, StatusCode, Upgraded, Url};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;
use tonic::transport::Channel;

use crate::{Error, Result};

pub(crate) const CONNECT_WAIT: Duration = Duration::from_secs(10);
/// Long enough for a create that has to boot. Commands and transfers have no such limit.
const ANSWER_WAIT: Duration = Duration::from_secs(300);
const HOW_TO_CONFIGURE: &str =
    "run `berth login URL`, or on the server: eval \"$(sudo berth env)\"";
const TEAM_HEADER: HeaderName = HeaderName::from_static("berth-team");

/// A connection to one Berth installation, as one caller. Clones share their connections.
#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    /// For upgrades, which HTTP/2 does not have.
    http1: Arc<OnceCell<reqwest::Client>>,
    pub(crate) url: Url,
    /// Who is calling, and in which team.
    pub(crate) credentials: HeaderMap,
    pub(crate) channel: Arc<OnceCell<Channel>>,
}

impl Client {
    /// Takes an `http` or `https` origin, and a key or a person's token. Nothing is sent yet.
    ///
    /// Certificates are checked against the system's roots, or those in `SSL_CERT_FILE`.
    pub fn new(url: &str, token: &str) -> Result<Self> {
        let url = parse_origin(url.trim())?;
        let mut authorization = HeaderValue::try_from(format!("Bearer {}", token.trim()))
            .map_err(|_| Error::Invalid("the token holds a character that no token has".into()))?;
        authorization.set_sensitive(true);
        Ok(Self {
            http: http_builder(&url).build().map_err(Error::from_http)?,
            http1: Arc::default(),
            url,
            credentials: HeaderMap::from_iter([(AUTHORIZATION, authorization)]),
            channel: Arc::default(),
        })
    }

    /// Reads `BERTH_URL` and `BERTH_TOKEN`, which `berth env` prints.
    pub fn from_env() -> Result<Self> {
        let variable = |name| match std::env::var(name) {
            Ok(value) if !value.trim().is_empty() => Ok(value),
            _ => Err(Error::Invalid(format!(
                "{name} is not set; {HOW_TO_CONFIGURE}"
            ))),
        };
        Self::new(&variable("BERTH_URL")?, &variable("BERTH_TOKEN")?)
    }

    /// The same caller, acting in another of their teams: by its name or ID.
    #[must_use]
    pub fn with_team(&self, team: &str) -> Self {
        // No team has a name that a header cannot hold, and the server says so.
        let team = HeaderValue::try_from(team).unwrap_or(HeaderValue::from_static("?"));
        let mut client = self.clone();
        client.credentials.insert(TEAM_HEADER, team);
        client
    }

    /// The server's origin, such as `http://127.0.0.1:7070`.
    pub fn url(&self) -> String {
        self.url.origin().ascii_serialization()
    }

    /// Begins a call to a path under `/berth/v1/`. Each segment stays one segment.
    pub(crate) fn call(&self, method: Method, path: &[&str]) -> Result<Call> {
        // URLs have no way to spell these, so they would lead to another route.
        let unspellable =
            |name: &str| matches!(name, "" | "." | "..") || name.contains(char::is_control);
        if let Some(segment) = path.iter().find(|name| unspellable(name)) {
            return Err(Error::Invalid(format!(
                "{segment:?} is not an ID or a name"
            )));
        }
        let mut url = self.url.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.clear().extend(["berth", "v1"]).extend(path);
        }
        let request = self.http.request(method, url);
        Ok(Call {
            request: request.headers(self.credentials.clone()),
            wait: Some(ANSWER_WAIT),
        })
    }

    /// Sends a call that switches protocols, and gives its connection.
    pub(crate) async fn upgrade(&self, call: Call) -> Result<Upgraded> {
        let build = || async { http_builder(&self.url).http1_only().build() };
        let http = self.http1.get_or_try_init(build).await;
        let http = http.map_err(Error::from_http)?;
        let request = call.request.timeout(ANSWER_WAIT).build();
        let response = http.execute(request.map_err(Error::from_http)?).await;
        let response = response.map_err(Error::from_http)?;
        match response.status() {
            StatusCode::SWITCHING_PROTOCOLS => response.upgrade().await.map_err(Error::from_http),
            _ => Err(refusal(response).await),
        }
    }

    /// Gathers every page of a list.
    pub(crate) async fn list_all<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &impl Serialize,
    ) -> Result<Vec<T>> {
        let (mut items, mut cursor) = (Vec::new(), None);
        loop {
            let call = self.call(Method::GET, path)?.query(query);
            let page: Page<T> = call.query(&[("cursor", cursor)]).json().await?;
            items.extend(page.items);
            cursor = page.next_cursor;
            if cursor.is_none() {
                return Ok(items);
            }
        }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Client({})", self.url())
    }
}

fn http_builder(url: &Url) -> reqwest::ClientBuilder {
    let mut http = reqwest::Client::builder()
        .user_agent(concat!("berth-sdk/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(CONNECT_WAIT)
        .redirect(reqwest::redirect::Policy::none())
        // gRPC could not follow through a proxy, and half a client is worse than none.
        .no_proxy();
    if url.scheme() == "http" {
        // Reading the system's roots would take longer than most calls.
        http = http.tls_certs_only([]);
    }
    http
}

fn parse_origin(text: &str) -> Result<Url> {
    let is_origin = |url: &Url| {
        matches!(url.scheme(), "http" | "https")
            && url.as_str().strip_suffix('/') == Some(&url.origin().ascii_serialization())
    };
    Url::parse(text).ok().filter(is_origin).ok_or_else(|| {
        let example = "http://127.0.0.1:7070";
        Error::Invalid(format!(
            "BERTH_URL must be an origin such as {example}, with no path"
        ))
    })
}

/// The shape of every list.
#[derive(Deserialize)]
pub(crate) struct Page<T> {
    pub items: Vec<T>,
    pub next_cursor: Option<String>,
}

/// One REST call. A status other than 2xx becomes an [`Error`].
pub(crate) struct Call {
    request: RequestBuilder,
    wait: Option<Duration>,
}

impl Call {
    /// Adds to the query; a `None` is left out.
    pub fn query(self, query: &impl Serialize) -> Self {
        self.with(|request| request.query(query))
    }

    pub fn header(self, name: &'static str, value: &str) -> Self {
        self.with(|request| request.header(name, value))
    }

    pub fn json_body(self, body: &impl Serialize) -> Self {
        self.with(|request| request.json(body))
    }

    pub fn raw_body(self, body: impl Into<Body>) -> Self {
        self.with(|request| request.body(body))
    }

    /// For calls that take as long as their command or their data does.
    pub fn without_deadline(self) -> Self {
        Self { wait: None, ..self }
    }

    fn with(self, change: impl FnOnce(RequestBuilder) -> RequestBuilder) -> Self {
        let request = change(self.request);
        Self { request, ..self }
    }

    pub async fn send(self) -> Result<Response> {
        let request = match self.wait {
            Some(wait) => self.request.timeout(wait),
            None => self.request,
        };
        let response = request.send().await.map_err(Error::from_http)?;
        match response.status().is_success() {
            true => Ok(response),
            false => Err(refusal(response).await),
        }
    }

    /// Sends the call and ignores the answer's body.
    pub async fn done(self) -> Result<()> {
        self.send().await.map(drop)
    }

    pub async fn bytes(self) -> Result<Bytes> {
        self.send().await?.bytes().await.map_err(Error::from_http)
    }

    pub async fn json<T: DeserializeOwned>(self) -> Result<T> {
        serde_json::from_slice(&self.bytes().await?)
            .map_err(|error| Error::Unexpected(error.to_string()))
    }
}

/// The shape of every error.
#[derive(Deserialize)]
pub(crate) struct Refusal {
    code: String,
    message: String,
}

impl From<Refusal> for Error {
    fn from(Refusal { code, message }: Refusal) -> Self {
        Self::Api { code, message }
    }
}

async fn refusal(response: Response) -> Error {
    let status = response.status();
    match response.json::<Refusal>().await {
        Ok(refusal) => refusal.into(),
        Err(_) => Error::Unexpected(format!("HTTP {status}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_http_or_https_origin_is_taken() {
        for url in [
            "http://127.0.0.1:7070",
            "http://[::1]:80/",
            "HTTPS://berth.test",
        ] {
            assert!(parse_origin(url).is_ok(), "{url}");
        }
        for url in [
            "",
            "localhost:7070",
            "ftp://a",
            "http://a/b",
            "http://u:p@a",
            "http://a?b",
        ] {
            assert!(parse_origin(url).is_err(), "{url}");
        }
    }

    #[test]
    fn a_name_cannot_lead_to_another_route() {
        let client = Client::new("http://127.0.0.1:1", "token").unwrap();
        let call = client.call(Method::GET, &["sandboxes", "../pools?%2e#"]);
        let request = call.unwrap().request.build().unwrap();
        assert_eq!(
            request.url().path(),
            "/berth/v1/sandboxes/..%2Fpools%3F%252e%23"
        );
        for name in ["", ".", "..", ".\n.", "\t"] {
            assert!(client.call(Method::GET, &["sandboxes", name]).is_err());
        }
    }
}
