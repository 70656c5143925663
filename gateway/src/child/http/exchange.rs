//! One request: decided, perhaps held, given its credentials, recorded, and only then sent.

use std::sync::Arc;

use berth_model::policy::{Action, Decision, Endpoint, Host, SandboxPolicy};
use http::header::{ACCEPT_ENCODING, CONNECTION, CONTENT_TYPE, UPGRADE};
use http::request::Parts;
use http::{HeaderValue, Method, Request, Response, StatusCode, Uri, Version};
use http_body_util::{BodyExt, Either, Full};
use hyper::body::Incoming;
use hyper::ext::ReasonPhrase;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};

use super::body::{Masked, ResponseBody};
use super::upstream::Upstream;
use super::{Session, headers, hold, mcp};
use crate::channel::{Kind, Outcome};
use crate::child::credentials::{self, Injection};
use crate::child::destination::Destination;
use crate::child::mask::Masker;
use crate::child::refusal::Refusal;
use crate::child::route::{Route, Sight};
use crate::child::sandbox::Grant;
use crate::lock;

/// Marks a response as the gateway's own. Its value is the audit row's outcome.
const OUTCOME_HEADER: &str = "x-berth-egress";
const MAX_OPEN_REQUESTS: u32 = 1024;
const MAX_TARGET_BYTES: usize = 16 * 1024;
const RECORDED_PATH_CHARS: usize = 1024;
const MAX_METHOD_BYTES: usize = 32;

pub async fn answer(session: &Arc<Session>, request: Request<Incoming>) -> Response<ResponseBody> {
    let sandbox = &session.connection.sandbox;
    let Some(_counted) = sandbox.open_requests.take(MAX_OPEN_REQUESTS) else {
        // Not recorded, since a row would be more of the work that this bounds.
        let reason =
            format!("{MAX_OPEN_REQUESTS} requests of this sandbox already await an answer");
        let refusal = Refusal::denied(reason).with_status(StatusCode::TOO_MANY_REQUESTS);
        return explain(&refusal, session.is_http2);
    };
    let secrets = credentials::masker(&sandbox.rules(), None);
    // The query is left out of the record: signed URLs carry their credentials there.
    let path: String = secrets
        .text(request.uri().path().as_bytes())
        .chars()
        .take(RECORDED_PATH_CHARS)
        .collect();
    let method: String = request
        .method()
        .as_str()
        .chars()
        .take(MAX_METHOD_BYTES)
        .collect();
    let mut detail = json!({
        "host": session.name.get().cloned().unwrap_or_else(|| session.connection.unnamed().endpoint.host),
        "port": session.connection.dialled.port(),
        "protocol": session.scheme(),
        "method": method,
        "path": path,
    });
    match forward(session, request, &mut detail).await {
        Ok(response) => response,
        Err(mut refusal) => {
            refusal.reason = secrets.text(refusal.reason.as_bytes());
            sandbox
                .record_refusal(Kind::Request, detail, &refusal)
                .await;
            explain(&refusal, session.is_http2)
        }
    }
}

/// What policy is asked about a request, now and at every update while it lasts.
struct Question {
    endpoint: Endpoint,
    methods: Vec<String>,
    target: String,
}

impl Question {
    fn decide(&self, policy: &SandboxPolicy) -> Decision {
        let decide = |method: &String| policy.decide_request(&self.endpoint, method, &self.target);
        let strictest = self.methods.iter().map(decide).reduce(|one, other| {
            // An approval for the sandbox's life covers one rule, and must not pass a second.
            if (one.action, other.action) == (Action::Ask, Action::Ask) && one.rule != other.rule {
                let reason = "the request's method and its override fall under different rules";
                return Decision {
                    action: Action::Deny,
                    rule: None,
                    reason: reason.into(),
                };
            }
            std::cmp::max_by_key(one, other, |decision| decision.action)
        });
        strictest.unwrap_or_else(|| policy.decide_unopened(&self.endpoint))
    }
}

async fn forward(
    session: &Arc<Session>,
    request: Request<Incoming>,
    detail: &mut Value,
) -> Result<Response<ResponseBody>, Refusal> {
    let (mut head, body) = request.into_parts();
    let (sandbox, rules) = (
        &session.connection.sandbox,
        session.connection.sandbox.rules(),
    );
    let name = agreed_name(session, &head)?;
    detail["host"] = json!(name);
    if mcp::is_own(name) {
        return mcp::answer(session, head, body).await;
    }
    let destination = Destination::named(sandbox, &rules, session.connection.dialled, name).await?;
    let endpoint = &destination.endpoint;
    head.uri = absolute_url(session, name, &head)?;

    let question = Question {
        endpoint: endpoint.clone(),
        methods: headers::methods(&head)?,
        target: head.uri.path().to_owned(),
    };
    let decision = Refusal::if_denied(question.decide(&rules.policy))?;
    let route = Route::plan(sandbox, &rules, &destination, session.sight).await?;
    let restricted = rules.policy.restriction_on(endpoint).is_some();
    let upgrade = headers::allowed_upgrade(&head.headers, restricted).filter(|_| !session.is_http2);
    let (admitted, is_opaque) = (
        decision.clone(),
        upgrade.is_some() && headers::allowed_upgrade(&head.headers, true).is_none(),
    );
    let grant = sandbox.grant(&session.connection.scope, move |_, rules| {
        let now = question.decide(&rules.policy);
        let same_question = now.action == admitted.action && now.rule == admitted.rule;
        (now.action == Action::Allow || same_question)
            && !(is_opaque && rules.policy.restriction_on(&question.endpoint).is_some())
    })?;
    if let Some(rule) = &decision.rule {
        detail["rule"] = json!(rule);
    }

    let is_held = decision.action == Action::Ask;
    let body = if is_held {
        let (url, rule) = (head.uri.to_string(), decision.rule.unwrap_or_default());
        let approved = hold::hold(session, &head, body, &url, rule).await?;
        detail["approval"] = json!(approved.approval);
        Either::Right(Full::new(approved.body))
    } else {
        Either::Left(body)
    };

    // A secret may have been replaced or removed while the request was held.
    let rules = sandbox.rules();
    headers::prepare_request(&mut head.headers, session.is_http2, upgrade.as_ref());
    // A destination that is allowed by its address proves only the name that the guest chose.
    let is_proven = session.sight == Sight::OpenedTls && endpoint.host == *name;
    let mut injection = Injection::new(sandbox, &rules, endpoint, is_proven);
    if injection.apply(&mut head.headers).await? {
        // An echo of the credential could not be found in a compressed response.
        head.headers
            .insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    }
    sandbox
        .record(Kind::Request, Outcome::Allowed, detail.clone())
        .await?;

    let guest_upgrade = head
        .extensions
        .remove::<OnUpgrade>()
        .filter(|_| upgrade.is_some());
    head.version = Version::HTTP_11;
    let upstream = session
        .upstream
        .get_or_init(|| Upstream::new(session, &route));
    let sending = upstream.send(Request::from_parts(head, body));
    let response = match is_held {
        true => hold::while_client_waits(session, sending).await??,
        false => sending.await?,
    };
    pass_back(session, response, guest_upgrade, injection.masker, grant)
}

/// The one host of this connection. A request that names another is refused.
fn agreed_name<'a>(session: &'a Session, head: &Parts) -> Result<&'a Host, Refusal> {
    if head.method == Method::CONNECT {
        return Err(Refusal::denied(
            "CONNECT is not carried; a sandbox needs no proxy setting",
        ));
    }
    let stated = headers::stated_host(head, session.connection.dialled.port())?;
    let first = || {
        stated
            .clone()
            .unwrap_or_else(|| session.connection.unnamed().endpoint.host)
    };
    match (session.name.get_or_init(first), &stated) {
        (name, Some(stated)) if stated != name => Err(Refusal::denied(format!(
            "the connection is to {name}, but it asks for {stated}"
        ))),
        (name, _) => Ok(name),
    }
}

fn absolute_url(session: &Session, name: &Host, head: &Parts) -> Result<Uri, Refusal> {
    let target = head
        .uri
        .path_and_query()
        .map_or("/", |target| target.as_str());
    if target.len() > MAX_TARGET_BYTES {
        return Err(
            Refusal::denied("the URL is longer than 16 KiB").with_status(StatusCode::URI_TOO_LONG)
        );
    }
    let authority = match (session.scheme(), session.connection.dialled.port()) {
        ("http", 80) | ("https", 443) => name.to_string(),
        (_, port) => format!("{name}:{port}"),
    };
    let url = Uri::builder()
        .scheme(session.scheme())
        .authority(authority)
        .path_and_query(target);
    url.build()
        .map_err(|_| Refusal::denied("the URL is invalid").with_status(StatusCode::BAD_REQUEST))
}

fn pass_back(
    session: &Session,
    mut response: Response<Incoming>,
    guest_upgrade: Option<OnUpgrade>,
    masker: Masker,
    grant: Arc<Grant>,
) -> Result<Response<ResponseBody>, Refusal> {
    let protocol = response.headers().get(UPGRADE).cloned();
    headers::remove_hop_headers(response.headers_mut());
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let unasked = || Refusal::failed("the server switched protocols unasked");
        let (guest, protocol) = guest_upgrade.zip(protocol).ok_or_else(unasked)?;
        headers::set_upgrade(response.headers_mut(), protocol);
        let (server, grant) = (hyper::upgrade::on(&mut response), grant.clone());
        *lock(&session.tunnel) = Some(Box::pin(async move {
            let _grant = grant;
            if let Ok((guest, server)) = tokio::try_join!(guest, server) {
                let (mut guest, mut server) = (TokioIo::new(guest), TokioIo::new(server));
                let _ = tokio::io::copy_bidirectional(&mut guest, &mut server).await;
            }
        }));
    }
    if !masker.is_empty() {
        masker.headers(response.headers_mut());
        response.extensions_mut().remove::<ReasonPhrase>();
    }
    *response.version_mut() = Version::HTTP_11;
    Ok(response.map(|body| Either::Left(Masked::new(body, masker, grant))))
}

fn explain(refusal: &Refusal, is_http2: bool) -> Response<ResponseBody> {
    let verb = if refusal.outcome == Outcome::Failed {
        "could not send"
    } else {
        "refused"
    };
    let text = format!("Berth {verb} this request: {}.\n", refusal.reason);
    // Many clients show a response's status line and not its body.
    let phrase = format!(
        "{} (Berth: {})",
        refusal.status.canonical_reason().unwrap_or(""),
        refusal.reason
    );
    let mut response = Response::new(Either::Right(Full::from(text).boxed_unsync()));
    *response.status_mut() = refusal.status;
    if let Ok(phrase) = ReasonPhrase::try_from(phrase) {
        response.extensions_mut().insert(phrase);
    }
    let headers = response.headers_mut();
    headers.insert(
        CONTENT_TYPE,
        HeaderValue::from_static("text/plain; charset=utf-8"),
    );
    headers.insert(
        OUTCOME_HEADER,
        HeaderValue::from_static(refusal.outcome.as_str()),
    );
    if !is_http2 {
        headers.insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}
