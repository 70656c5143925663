//! Holds a request until a person decides.
//!
//! The whole body is read first. Only then can the gateway see the client leave, since a close
//! waits behind unread bytes.

use std::task::Poll;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http::StatusCode;
use http::request::Parts;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{interval, timeout};

use super::Session;
use crate::channel::Call;
use crate::child::credentials;
use crate::child::mask::Masker;
use crate::child::refusal::Refusal;
use crate::child::sandbox::Sandbox;
use crate::{Answer, HeldRequest, Verdict};

const MAX_HELD_REQUESTS: u32 = 32;
const SHOWN_BODY_BYTES: usize = 4096;
const SHOWN_HEADER_CHARS: usize = 512;
const BODY_WAIT: Duration = Duration::from_secs(120);
/// The control plane expires an approval. This is for when it cannot be heard.
const EXPIRY_MARGIN: Duration = Duration::from_secs(10);
const CLIENT_CHECK_PERIOD: Duration = Duration::from_millis(200);
/// A header whose name holds one of these is shown without its value.
const SENSITIVE_WORDS: [&str; 9] = [
    "auth",
    "cookie",
    "credential",
    "jwt",
    "key",
    "password",
    "secret",
    "session",
    "token",
];

pub struct Approved {
    pub approval: String,
    pub body: Bytes,
}

/// A body that counts against the sandbox's and the gateway's budgets until it has been sent.
#[derive(Default)]
struct HeldBody {
    bytes: BytesMut,
    budgets: [Option<OwnedSemaphorePermit>; 2],
}

impl AsRef<[u8]> for HeldBody {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

pub async fn hold(
    session: &Session,
    head: &Parts,
    body: Incoming,
    url: &str,
    rule: String,
) -> Result<Approved, Refusal> {
    let sandbox = &session.connection.sandbox;
    let _counted = sandbox
        .held_requests
        .take(MAX_HELD_REQUESTS)
        .ok_or_else(|| {
            Refusal::denied(format!(
                "{MAX_HELD_REQUESTS} requests of this sandbox already wait for approval"
            ))
            .with_status(StatusCode::TOO_MANY_REQUESTS)
        })?;
    let slow = |_| {
        Refusal::failed("the request's body did not arrive in time")
            .with_status(StatusCode::REQUEST_TIMEOUT)
    };
    let body = timeout(BODY_WAIT, read_body(sandbox, body))
        .await
        .map_err(slow)??;

    let rules = sandbox.rules();
    let request = describe(head, &body, url, rule, &credentials::masker(&rules, None));
    let wait = rules.policy.approval_timeout() + EXPIRY_MARGIN;
    let asking = sandbox.call_within::<Answer>(wait, Call::Ask(request));
    let answer = while_client_waits(session, asking).await?;
    let unanswered = || {
        Refusal::expired(
            "it needs a person's approval, and nobody gave it in time; see `berth approvals ls`",
        )
    };
    let Answer { approval, verdict } = answer.map_err(|_| unanswered())?.map_err(|error| {
        Refusal::denied(format!(
            "it needs a person's approval, which cannot be asked for: {error}"
        ))
    })?;
    match verdict {
        Verdict::Approved => Ok(Approved { approval, body }),
        Verdict::Denied => Err(Refusal::denied(format!(
            "a person denied it (approval {approval})"
        ))),
        Verdict::Expired => Err(unanswered()),
    }
}

/// Runs `work` only while the client is there. It is looked for before each step of the work,
/// so a request whose client left during the dial is not written either.
pub async fn while_client_waits<T>(
    session: &Session,
    work: impl Future<Output = T>,
) -> Result<T, Refusal> {
    let mut work = std::pin::pin!(work);
    let mut checks = interval(CLIENT_CHECK_PERIOD);
    std::future::poll_fn(|context| {
        while checks.poll_tick(context).is_ready() {}
        if session.guest_has_left() {
            return Poll::Ready(Err(client_left()));
        }
        work.as_mut().poll(context).map(Ok)
    })
    .await
}

fn client_left() -> Refusal {
    Refusal::failed("the client left before it had an answer")
}

async fn read_body(sandbox: &Sandbox, mut body: Incoming) -> Result<Bytes, Refusal> {
    let too_large = || {
        Refusal::denied(
            "it needs approval, and a sandbox's held requests may have 64 MiB of bodies in all",
        )
        .with_status(StatusCode::PAYLOAD_TOO_LARGE)
    };
    let mut held = HeldBody::default();
    while let Some(frame) = body.frame().await {
        let Ok(data) = frame.map_err(|_| client_left())?.into_data() else {
            continue;
        };
        let count = u32::try_from(data.len()).map_err(|_| too_large())?;
        let budgets = [&sandbox.held_bytes, &sandbox.services.held_bytes];
        for (budget, taken) in budgets.into_iter().zip(&mut held.budgets) {
            let more = budget
                .clone()
                .try_acquire_many_owned(count)
                .map_err(|_| too_large())?;
            match taken {
                Some(taken) => taken.merge(more),
                None => *taken = Some(more),
            }
        }
        held.bytes.extend_from_slice(&data);
    }
    Ok(Bytes::from_owner(held))
}

fn describe(head: &Parts, body: &[u8], url: &str, rule: String, secrets: &Masker) -> HeldRequest {
    let headers = head.headers.iter().map(|(name, value)| {
        let mut shown = match SENSITIVE_WORDS
            .iter()
            .any(|word| name.as_str().contains(word))
        {
            true => "***".to_owned(),
            false => secrets.text(value.as_bytes()),
        };
        if let Some((cut, _)) = shown.char_indices().nth(SHOWN_HEADER_CHARS) {
            shown.replace_range(cut.., " [cut]");
        }
        (name.to_string(), shown)
    });
    // Only whole secrets are masked, and before the cut. If the start of one changed what is shown,
    // whoever can list approvals could guess it byte by byte.
    let searched = &body[..body.len().min(SHOWN_BODY_BYTES + secrets.longest())];
    let mut body_start = secrets
        .masked(searched)
        .unwrap_or_else(|| searched.to_vec());
    body_start.truncate(SHOWN_BODY_BYTES);
    let body_continues = body.len() > SHOWN_BODY_BYTES;
    HeldRequest {
        method: head.method.to_string(),
        url: secrets.text(url.as_bytes()),
        headers: headers.collect(),
        body_start,
        body_continues,
        rule,
    }
}
