//! The one way into a guest. Each call is checked against policy and recorded before it is made.

mod inspect;
mod watchers;

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use berth_proto::guest::{Exit, Frame, Request, frame::Body};
use berth_proto::host::{GuestInput, GuestOpen, guest_input::Input};
use berth_proto::wire::{self, Reader};
use berth_telemetry::Span;
use futures::stream::{BoxStream, StreamExt, TryStreamExt};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tonic::{Status, Streaming};

use self::inspect::{Flow, inspect};
pub use self::watchers::{Watchers, create_watcher};
use crate::guest::{Connection, GuestError};
use crate::journal::JournalError;
use crate::machines::Instance;
use crate::metrics::GUEST_CALLS;
use crate::registry::Registry;
use crate::sandbox::Sandbox;

const OPEN_WAIT: Duration = Duration::from_secs(10);
/// The longest silence in a call that owes a prompt answer. Removing a large tree can take minutes.
const ANSWER_WAIT: Duration = Duration::from_secs(300);
/// A dying machine cuts its connections a little before the host learns why it died.
const CAUSE_WAIT: Duration = Duration::from_secs(3);
const QUEUED_FRAMES: usize = 2;
/// Under the journal's limit on one text, so that recorded input is never cut.
const RECORDED_INPUT_BYTES: usize = 4 << 10;

type Answer = Result<Frame, Status>;
/// Its end is the caller hanging up.
type Inputs = BoxStream<'static, Result<GuestInput, Status>>;

pub async fn open(
    registry: &Registry,
    mut input: Streaming<GuestInput>,
) -> Result<mpsc::Receiver<Answer>, Status> {
    let first = timeout(OPEN_WAIT, input.message())
        .await
        .unwrap_or(Ok(None))?;
    let Some(Input::Open(open)) = first.and_then(|first| first.input) else {
        return Err(Status::invalid_argument("a guest call begins with `open`"));
    };
    begin(registry, open, input.boxed()).await
}

async fn begin(
    registry: &Registry,
    open: GuestOpen,
    input: Inputs,
) -> Result<mpsc::Receiver<Answer>, Status> {
    let sandbox = registry.find(open.sandbox.as_ref())?;
    let request = open.request.unwrap_or_default();
    let inspection = inspect(&request, &sandbox.known_rules().await?.policy);
    let place = sandbox.take_place(inspection.flow == Flow::Tunnel)?;
    let kind = inspection
        .event
        .as_ref()
        .map_or("guest.call", |(kind, _)| kind);
    let outcome = inspection.refusal.as_ref().map_or("allowed", |_| "denied");
    GUEST_CALLS.add([kind, outcome], 1);
    let call = format!("{:016x}", rand::random::<u64>());
    if let Some((_, mut detail)) = inspection.event {
        if inspection.input_to.is_some() {
            detail["call"] = json!(call);
        }
        sandbox.record(kind, &open.actor, outcome, detail)?;
    }
    if let Some(reason) = inspection.refusal {
        return Err(Status::permission_denied(reason));
    }

    let span = Span::start("call guest");
    span.set("berth.guest.call", kind);
    span.set("berth.sandbox.id", &sandbox.id);
    let (answers, receiver) = mpsc::channel(QUEUED_FRAMES);
    let relay = Relay {
        sandbox,
        actor: open.actor,
        call,
        flow: inspection.flow,
        input_to: inspection.input_to,
        answers,
    };
    tokio::spawn(async move {
        let outcome = tokio::select! {
            biased;
            outcome = span.over(relay.run(request, input)) => outcome,
            status = relay.sandbox.gone() => Err(status),
            () = relay.answers.closed() => Ok(()),
        };
        drop(place);
        if let Err(status) = outcome {
            span.fail(status.code());
            // If the caller has gone there is nobody to tell.
            let _ = relay.answers.send(Err(status)).await;
        }
    });
    Ok(receiver)
}

struct Relay {
    sandbox: Arc<Sandbox>,
    actor: String,
    /// Joins the record of a command's exit to that of its start, which is made before it has a PID.
    call: String,
    flow: Flow,
    input_to: Option<Value>,
    answers: mpsc::Sender<Answer>,
}

impl Relay {
    async fn run(&self, request: Request, input: Inputs) -> Result<(), Status> {
        let (instance, _) = self.sandbox.running().await?;
        self.sandbox.unheld().await;
        tokio::select! {
            outcome = self.converse(&instance, request, input) => return outcome,
            () = self.sandbox.cut.notified() => {}
        }
        self.sandbox.unheld().await;
        let message = "a snapshot of the sandbox cut this connection; its processes run on";
        Err(Status::unavailable(message))
    }

    async fn converse(
        &self,
        instance: &Instance,
        request: Request,
        input: Inputs,
    ) -> Result<(), Status> {
        let Connection { reader, mut writer } = match instance.guest().open(request).await {
            Ok(connection) => connection,
            Err(error) => return Err(self.explain(error).await),
        };
        tokio::select! {
            outcome = self.pass_answers(reader) => outcome,
            outcome = self.pass_input(input, &mut writer) => outcome,
        }
    }

    /// Returns only when the caller hangs up or sends what it may not.
    async fn pass_input(
        &self,
        mut input: Inputs,
        writer: &mut OwnedWriteHalf,
    ) -> Result<(), Status> {
        let mut encoded = Vec::new();
        while let Some(message) = input.try_next().await? {
            let Some(Input::Frame(frame)) = message.input else {
                return Err(Status::invalid_argument("the call is already open"));
            };
            match &frame.body {
                Some(Body::Data(data)) => self.record_input(data)?,
                Some(Body::End(_)) => {}
                _ => return Err(Status::invalid_argument("a caller sends only data and end")),
            }
            encoded.clear();
            if wire::encode(&frame, &mut encoded).is_err()
                || writer.write_all(&encoded).await.is_err()
            {
                // The guest has stopped reading, and its answer will say why.
                return pending().await;
            }
        }
        Ok(())
    }

    async fn pass_answers(&self, mut reader: Reader<OwnedReadHalf>) -> Result<(), Status> {
        let (mut pid, mut ended) = (None, false);
        loop {
            let frame = match self.next_answer(&mut reader).await {
                Ok(frame) => frame,
                Err(GuestError::Cut) if ended => return Ok(()),
                Err(error) => return Err(self.explain(error).await),
            };
            self.sandbox.unheld().await;
            let mut last = false;
            match &frame.body {
                Some(Body::Started(started)) => pid = Some(started.pid),
                // Taking the ID keeps a guest to one such record for each call.
                Some(Body::Exit(exit)) => {
                    if let Some(pid) = pid.take() {
                        self.record_exit(pid, exit);
                    }
                }
                Some(Body::End(_)) => (ended, last) = (true, self.flow != Flow::Tunnel),
                Some(Body::Error(_)) => last = true,
                _ => {}
            }
            if self.answers.send(Ok(frame)).await.is_err() || last {
                return Ok(());
            }
        }
    }

    async fn next_answer(&self, reader: &mut Reader<OwnedReadHalf>) -> Result<Frame, GuestError> {
        let frame = match self.flow {
            Flow::Lasting | Flow::Tunnel => reader.read().await,
            Flow::Prompt => timeout(ANSWER_WAIT, reader.read())
                .await
                .map_err(|_| GuestError::Silent(ANSWER_WAIT))?,
        };
        frame?.ok_or(GuestError::Cut)
    }

    async fn explain(&self, error: GuestError) -> Status {
        self.sandbox.unheld().await;
        let cause = timeout(CAUSE_WAIT, self.sandbox.gone()).await;
        cause.unwrap_or_else(|_| Status::unavailable(error.to_string()))
    }

    fn record_input(&self, data: &[u8]) -> Result<(), JournalError> {
        let rules = self.sandbox.rules();
        let wanted = rules.is_some_and(|rules| rules.policy.records_keystrokes());
        let Some(process) = self.input_to.as_ref().filter(|_| wanted) else {
            return Ok(());
        };
        data.chunks(RECORDED_INPUT_BYTES).try_for_each(|piece| {
            let mut detail = process.clone();
            detail["input"] = json!(String::from_utf8_lossy(piece));
            self.sandbox
                .record("command.input", &self.actor, "allowed", detail)
        })
    }

    fn record_exit(&self, pid: u32, exit: &Exit) {
        let mut detail = json!({ "pid": pid, "code": exit.code, "reported_by": "guest" });
        detail["call"] = json!(self.call);
        if exit.signal != 0 {
            detail["signal"] = json!(exit.signal);
        }
        for (flag, set) in [
            ("timed_out", exit.timed_out),
            ("out_of_memory", exit.out_of_memory),
        ] {
            if set {
                detail[flag] = json!(true);
            }
        }
        let outcome = if exit.code == 0 { "ok" } else { "failed" };
        // The command has already run, so there is nothing left to refuse.
        if let Err(error) = self
            .sandbox
            .record("command.exit", &self.actor, outcome, detail)
        {
            tracing::debug!(sandbox = %self.sandbox.id, %error, "an exit went unrecorded");
        }
    }
}

impl From<JournalError> for Status {
    fn from(error: JournalError) -> Self {
        Self::unavailable(error.to_string())
    }
}
