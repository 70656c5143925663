//! MCP's streamable HTTP transport, at the one name that the gateway answers itself.
//!
//! A guest needs no credential here, since its connection says which sandbox it is. What it may
//! call is for the control plane to decide, which is handed each request.

use std::collections::HashMap;
use std::convert::Infallible;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use berth_model::mcp::{GUEST_HOST, MAX_NAME_BYTES, MAX_REQUEST_BYTES, SERVER_WAIT};
use berth_model::policy::Host;
use bytes::Bytes;
use futures::{FutureExt, StreamExt, stream};
use http::header::{ACCEPT, ALLOW, CONTENT_TYPE, ORIGIN};
use http::request::Parts;
use http::{HeaderValue, Method, Response, StatusCode};
use http_body::Frame;
use http_body_util::{BodyExt, Either, Full, Limited, StreamBody};
use hyper::body::Incoming;
use serde::de::Visitor;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::body::ResponseBody;
use super::{Session, hold};
use crate::channel::Call;
use crate::child::limits::{Counted, Counter, Pacer};
use crate::child::refusal::Refusal;
use crate::child::sandbox::Sandbox;
use crate::lock;

const MAX_OPEN_REQUESTS: u32 = 16;
/// Each may cost the control plane two audit rows.
const REQUESTS_PER_SECOND: u64 = 20;
const BODY_WAIT: Duration = Duration::from_secs(30);
/// Clients give up on a silent response long before a person decides.
const KEEP_ALIVE: Duration = Duration::from_secs(5);
/// How often one request may wait for its server: to be free, to start, and to answer.
const SERVER_WAITS: u32 = 3;
/// It holds no state, and only keeps apart the request IDs of a sandbox's clients.
const SESSION_HEADER: &str = "mcp-session-id";
const EVENT_STREAM: &str = "text/event-stream";
const SERVER_ERROR: i32 = -32000;

/// A sandbox's requests that await their answers.
pub struct Requests {
    open: Counter,
    pacer: Pacer,
    cancellable: Mutex<HashMap<String, CancellationToken>>,
}

impl Default for Requests {
    fn default() -> Self {
        Self {
            open: Counter::default(),
            pacer: Pacer::new(Some(REQUESTS_PER_SECOND)),
            cancellable: Mutex::default(),
        }
    }
}

/// What the transport needs to know of a message.
#[derive(Deserialize)]
struct Envelope {
    id: Option<Id>,
    method: Option<String>,
}

#[derive(Deserialize)]
struct Cancellation {
    params: Cancelled,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Cancelled {
    request_id: Id,
}

/// Read by hand, since an untagged enum would first build a tree of whatever stands in its place.
struct Id(Value);

impl<'de> Deserialize<'de> for Id {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(IdVisitor)
    }
}

struct IdVisitor;

impl Visitor<'_> for IdVisitor {
    type Value = Id;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a whole number or a string")
    }

    fn visit_i64<E>(self, number: i64) -> Result<Id, E> {
        Ok(Id(number.into()))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Id, E> {
        Ok(Id(number.into()))
    }

    fn visit_str<E>(self, text: &str) -> Result<Id, E> {
        Ok(Id(text.into()))
    }
}

pub fn is_own(host: &Host) -> bool {
    matches!(host, Host::Name(name) if name == GUEST_HOST)
}

pub(super) async fn answer(
    session: &Arc<Session>,
    head: Parts,
    body: Incoming,
) -> Result<Response<ResponseBody>, Refusal> {
    let sandbox = &session.connection.sandbox;
    // Or any page that a browser in the sandbox shows could call the sandbox's tools.
    if head.headers.contains_key(ORIGIN) {
        return Err(Refusal::denied("a web page cannot call MCP servers"));
    }
    let server = head.uri.path().trim_matches('/');
    // Clients look for OAuth's documents, of which there are none.
    if server.len() > MAX_NAME_BYTES || server.contains('/') {
        return Ok(empty(StatusCode::NOT_FOUND));
    }
    if head.method != Method::POST {
        let mut response = empty(StatusCode::METHOD_NOT_ALLOWED);
        let post = HeaderValue::from_static("POST");
        response.headers_mut().insert(ALLOW, post);
        return Ok(response);
    }
    let counted = sandbox.mcp.open.take(MAX_OPEN_REQUESTS).ok_or_else(|| {
        let reason = format!("{MAX_OPEN_REQUESTS} MCP requests of this sandbox await an answer");
        Refusal::denied(reason).with_status(StatusCode::TOO_MANY_REQUESTS)
    })?;
    let (json, envelope) = read(body).await?;
    let client = head.headers.get(SESSION_HEADER);
    let key = |id: &Value| format!("{server} {client:?} {id}");
    let (id, method) = match (envelope.id, envelope.method) {
        (Some(Id(id)), Some(method)) => (id, method),
        (None, Some(method)) if method == "notifications/cancelled" => {
            if let Ok(Cancellation { params }) = serde_json::from_str(&json) {
                let open = lock(&sandbox.mcp.cancellable);
                let meant = open.get(&key(&params.request_id.0));
                meant.into_iter().for_each(CancellationToken::cancel);
            }
            return Ok(empty(StatusCode::ACCEPTED));
        }
        _ => return Ok(empty(StatusCode::ACCEPTED)),
    };

    let request = OpenRequest::new(sandbox, key(&id), id);
    let answering = request.answer(session.clone(), server.to_owned(), json, counted);
    let accepted = head.headers.get(ACCEPT).map(HeaderValue::to_str);
    let may_stream = matches!(accepted, Some(Ok(types)) if types.contains(EVENT_STREAM));
    let mut response = respond(answering, may_stream).await;
    if method == "initialize" {
        let client = HeaderValue::from(rand::random::<u64>());
        response.headers_mut().insert(SESSION_HEADER, client);
    }
    Ok(response)
}

async fn read(body: Incoming) -> Result<(String, Envelope), Refusal> {
    let refuse = |status, reason: String| Refusal::denied(reason).with_status(status);
    let reading = timeout(BODY_WAIT, Limited::new(body, MAX_REQUEST_BYTES).collect());
    let Ok(Ok(collected)) = reading.await else {
        let (mib, seconds) = (MAX_REQUEST_BYTES >> 20, BODY_WAIT.as_secs());
        let reason = format!("an MCP request may have {mib} MiB, and {seconds} s to arrive");
        return Err(refuse(StatusCode::PAYLOAD_TOO_LARGE, reason));
    };
    let json = String::from_utf8(collected.to_bytes().into()).unwrap_or_default();
    match serde_json::from_str(&json) {
        Ok(envelope) if json.trim_start().starts_with('{') => Ok((json, envelope)),
        _ => {
            let reason = "the body is not one JSON-RPC message".to_owned();
            Err(refuse(StatusCode::BAD_REQUEST, reason))
        }
    }
}

/// While it exists, its client can cancel it.
struct OpenRequest {
    sandbox: Arc<Sandbox>,
    key: String,
    id: Value,
    cancelled: CancellationToken,
}

/// A response that counts against its sandbox's and the gateway's budgets until it has been sent.
struct Answer {
    json: String,
    _counted: Counted,
    _budget: Option<[OwnedSemaphorePermit; 2]>,
}

impl AsRef<[u8]> for Answer {
    fn as_ref(&self) -> &[u8] {
        self.json.as_bytes()
    }
}

impl OpenRequest {
    fn new(sandbox: &Arc<Sandbox>, key: String, id: Value) -> Self {
        let cancelled = CancellationToken::new();
        lock(&sandbox.mcp.cancellable).insert(key.clone(), cancelled.clone());
        Self {
            sandbox: sandbox.clone(),
            key,
            id,
            cancelled,
        }
    }

    async fn answer(
        self,
        session: Arc<Session>,
        server: String,
        json: String,
        counted: Counted,
    ) -> Bytes {
        let outcome = tokio::select! {
            () = self.cancelled.cancelled() => Err("its client cancelled it".to_owned()),
            outcome = hold::while_client_waits(&session, self.relay(server, json)) => {
                outcome.unwrap_or_else(|refusal| Err(refusal.reason))
            }
        };
        let (json, _budget) = match outcome {
            Ok((json, budget)) => (json, Some(budget)),
            Err(reason) => {
                let message = format!("Berth could not answer this request: {reason}");
                let error = json!({ "code": SERVER_ERROR, "message": message });
                let response = json!({ "jsonrpc": "2.0", "id": self.id, "error": error });
                (response.to_string(), None)
            }
        };
        Bytes::from_owner(Answer {
            json,
            _counted: counted,
            _budget,
        })
    }

    async fn relay(
        &self,
        server: String,
        json: String,
    ) -> Result<(String, [OwnedSemaphorePermit; 2]), String> {
        let sandbox = &self.sandbox;
        if let Some(turn) = sandbox.mcp.pacer.charge(1) {
            sleep_until(turn).await;
        }
        let wait = sandbox.rules().policy.approval_timeout() + SERVER_WAIT * SERVER_WAITS;
        let answer = sandbox.call_within::<String>(wait, Call::Mcp { server, json });
        let json = answer.await.flatten().map_err(|error| error.0)?;
        let bytes = json.len().try_into().unwrap_or(u32::MAX);
        let take = |budget: &Arc<Semaphore>| budget.clone().try_acquire_many_owned(bytes);
        let budget = [
            take(&sandbox.held_bytes).map_err(|_| "the sandbox has left too much unread")?,
            take(&sandbox.services.held_bytes)
                .map_err(|_| "the gateway has no room for the answer")?,
        ];
        // Between JSON's tokens they mean nothing, but they would end an event.
        Ok((json.replace(['\r', '\n'], " "), budget))
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        lock(&self.sandbox.mcp.cancellable).remove(&self.key);
    }
}

/// Plain JSON, unless the answer is slow and the client takes a stream that can be kept alive.
async fn respond(
    answering: impl Future<Output = Bytes> + Send + 'static,
    may_stream: bool,
) -> Response<ResponseBody> {
    let mut answering = answering.boxed();
    let prompt = match may_stream {
        true => timeout(KEEP_ALIVE, &mut answering).await.ok(),
        false => Some((&mut answering).await),
    };
    let (kind, body) = match prompt {
        Some(json) => ("application/json", Full::new(json).boxed_unsync()),
        None => {
            let events = stream::unfold(Some(answering), |answering| async move {
                let mut answering = answering?;
                Some(match timeout(KEEP_ALIVE, &mut answering).await {
                    Ok(json) => (vec!["data: ".into(), json, "\n\n".into()], None),
                    Err(_) => (vec![Bytes::from(": waiting\n\n")], Some(answering)),
                })
            });
            let frame = |bytes: Bytes| Ok::<_, Infallible>(Frame::data(bytes));
            let frames = events.flat_map(stream::iter).map(frame);
            (EVENT_STREAM, StreamBody::new(frames).boxed_unsync())
        }
    };
    let mut response = Response::new(Either::Right(body));
    let kind = HeaderValue::from_static(kind);
    response.headers_mut().insert(CONTENT_TYPE, kind);
    response
}

fn empty(status: StatusCode) -> Response<ResponseBody> {
    let mut response = Response::new(Either::Right(Full::default().boxed_unsync()));
    *response.status_mut() = status;
    response
}
