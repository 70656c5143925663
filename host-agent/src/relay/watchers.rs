//! Watches that a client polls. Each is an open call into the guest, whose events wait here.
//!
//! No event is dropped in silence: a watcher that overflows or breaks hands over what it holds,
//! and then says why it stopped.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use berth_proto::guest::{self, ErrorCode, FileEvent, Frame, frame::Body, request::Call};
use berth_proto::host::{GuestOpen, WatcherResponse};
use futures::{StreamExt, stream};
use prost::Message;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use super::Answer;
use crate::lock;
use crate::registry::Registry;

const MAX_WATCHERS_PER_SANDBOX: usize = 64;
const MAX_HELD_BYTES: usize = 2 << 20;

/// Those of one sandbox.
#[derive(Default)]
pub struct Watchers(Mutex<HashMap<String, Watcher>>);

struct Watcher {
    held: Arc<Mutex<Held>>,
    _collector: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct Held {
    events: Vec<FileEvent>,
    bytes: usize,
    stopped: Option<Stop>,
}

/// The guest's own reason, or the host's.
type Stop = Result<guest::Error, Status>;

/// Returns once every later change will be seen.
pub async fn create_watcher(
    registry: &Registry,
    open: GuestOpen,
) -> Result<WatcherResponse, Status> {
    let call = open
        .request
        .as_ref()
        .and_then(|request| request.call.as_ref());
    if !matches!(call, Some(Call::Watch(_))) {
        return Err(Status::invalid_argument("only a watch can be polled"));
    }
    let sandbox = registry.find(open.sandbox.as_ref())?;
    let mut answers = super::begin(registry, open, stream::pending().boxed()).await?;
    match answers.recv().await {
        Some(Ok(Frame {
            body: Some(Body::Ready(_)),
        })) => Ok(sandbox.watchers.add(answers)),
        other => why_stopped(other).map(failure),
    }
}

impl Watchers {
    fn add(&self, answers: mpsc::Receiver<Answer>) -> WatcherResponse {
        let mut all = lock(&self.0);
        if all.len() >= MAX_WATCHERS_PER_SANDBOX {
            all.retain(|_, watcher| lock(&watcher.held).stopped.is_none());
        }
        if all.len() >= MAX_WATCHERS_PER_SANDBOX {
            let message =
                format!("the sandbox has {MAX_WATCHERS_PER_SANDBOX} watchers already; stop one");
            return failure(error(ErrorCode::Exhausted, message));
        }
        let (id, held) = (
            uuid::Uuid::new_v4().to_string(),
            Arc::<Mutex<Held>>::default(),
        );
        let _collector = AbortOnDropHandle::new(tokio::spawn(collect(answers, held.clone())));
        all.insert(id.clone(), Watcher { held, _collector });
        WatcherResponse {
            watcher: id,
            ..WatcherResponse::default()
        }
    }

    pub fn poll(&self, id: &str, remove: bool) -> Result<WatcherResponse, Status> {
        let mut all = lock(&self.0);
        let Some(held) = all.get(id).map(|watcher| watcher.held.clone()) else {
            let message = format!("there is no watcher {}", berth_model::limits::quoted(id));
            return Ok(failure(error(ErrorCode::NotFound, message)));
        };
        if remove {
            all.remove(id);
            return Ok(WatcherResponse::default());
        }
        let mut held = lock(&held);
        if let Some(stop) = held.stopped.clone().filter(|_| held.events.is_empty()) {
            return stop.map(failure);
        }
        held.bytes = 0;
        let events = std::mem::take(&mut held.events);
        Ok(WatcherResponse {
            events,
            ..WatcherResponse::default()
        })
    }
}

async fn collect(mut answers: mpsc::Receiver<Answer>, held: Arc<Mutex<Held>>) {
    let stop = loop {
        let event = match answers.recv().await {
            Some(Ok(Frame {
                body: Some(Body::FileEvent(event)),
            })) => event,
            other => break why_stopped(other),
        };
        // An empty string is 2 bytes on the wire and far more here.
        let pairs = event.entry.as_ref().map_or(0, |entry| entry.metadata.len());
        let mut held = lock(&held);
        held.bytes +=
            size_of::<FileEvent>() + event.encoded_len() + pairs * size_of::<(String, String)>();
        if held.bytes > MAX_HELD_BYTES {
            let message =
                "the watcher stopped because too many events were waiting; poll more often";
            break Ok(error(ErrorCode::Exhausted, message.into()));
        }
        held.events.push(event);
    };
    lock(&held).stopped = Some(stop);
}

fn why_stopped(answer: Option<Answer>) -> Stop {
    match answer.transpose()?.and_then(|frame| frame.body) {
        Some(Body::Error(error)) => Ok(error),
        _ => Err(Status::unavailable("the sandbox ended the watch")),
    }
}

fn error(code: ErrorCode, message: String) -> guest::Error {
    let code = code.into();
    guest::Error { code, message }
}

fn failure(error: guest::Error) -> WatcherResponse {
    WatcherResponse {
        error: Some(error),
        ..WatcherResponse::default()
    }
}
