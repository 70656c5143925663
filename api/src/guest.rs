//! Typed calls into a guest, for every front end.
//!
//! The guest is hostile: whatever is gathered here has a limit, and a call that stops without its
//! `end` is an error, never a short answer.

use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use berth_proto::guest::frame::Body;
use berth_proto::guest::request::Call;
use berth_proto::guest::{
    Dial, Entry, ErrorCode, FileEvent, Frame, GetEnvironment, ListProcesses, Process, ReadFile,
    Request, Selector, SendInput,
};
use berth_proto::host::WatcherResponse;
use berth_proto::wire::CHUNK_BYTES;
use berth_scheduler::{ErrorKind, GuestFrames, GuestSender, Route, Scheduler};
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::timeout;
use tokio_util::io::{ReaderStream, StreamReader};

/// For a call that does one thing. Removing a large tree is the slowest of them.
const ANSWER_WAIT: Duration = Duration::from_secs(300);
const MAX_GATHERED_ITEMS: usize = 100_000;
const MAX_GATHERED_BYTES: usize = 32 << 20;
const MAX_ERROR_CHARS: usize = 8192;
const TUNNEL_BUFFER_BYTES: usize = 64 << 10;

#[derive(Debug, thiserror::Error)]
pub(crate) enum GuestError {
    #[error(transparent)]
    Scheduler(#[from] berth_scheduler::Error),
    #[error("{message}")]
    Guest { code: ErrorCode, message: String },
    #[error("the connection to the sandbox was cut")]
    Cut,
    #[error("the sandbox gave an answer that does not fit the call")]
    Unexpected,
    #[error("cannot read the request's body: {0}")]
    Upload(io::Error),
}

#[derive(Clone)]
pub(crate) struct Guest {
    scheduler: Scheduler,
    route: Route,
    actor: String,
    user: String,
}

impl Guest {
    /// Acts as the sandbox's default user. `actor` is for the audit trail.
    pub fn new(scheduler: &Scheduler, route: Route, actor: impl Into<String>) -> Self {
        Self {
            scheduler: scheduler.clone(),
            route,
            actor: actor.into(),
            user: String::new(),
        }
    }

    /// An empty name means the default user.
    pub fn for_user(self, user: impl Into<String>) -> Self {
        let user = user.into();
        Self { user, ..self }
    }

    pub fn route(&self) -> &Route {
        &self.route
    }

    pub async fn open(&self, call: Call) -> Result<(Input, Answers), GuestError> {
        let (user, call) = (self.user.clone(), Some(call));
        let request = Request { user, call };
        let call = self.scheduler.guest(&self.route, &self.actor, request);
        let call = call.await?;
        let answers = Answers {
            frames: call.frames,
            early: None,
            over: false,
        };
        Ok((Input(call.sender), answers))
    }

    /// Opens a call that takes no input.
    pub async fn ask(&self, call: Call) -> Result<Answers, GuestError> {
        Ok(self.open(call).await?.1)
    }

    pub async fn done(&self, call: Call) -> Result<(), GuestError> {
        self.ask(call).await?.done().await
    }

    pub async fn entry(&self, call: Call) -> Result<Entry, GuestError> {
        self.ask(call).await?.entry().await
    }

    pub async fn entries(&self, call: Call) -> Result<Vec<Entry>, GuestError> {
        self.ask(call).await?.gather(as_entry).await
    }

    pub async fn processes(&self) -> Result<Vec<Process>, GuestError> {
        let answers = self.ask(Call::ListProcesses(ListProcesses {})).await?;
        let as_process = |body| match body {
            Body::Process(process) => Some(process),
            _ => None,
        };
        answers.gather(as_process).await
    }

    pub async fn environment(&self) -> Result<berth_model::Pairs, GuestError> {
        let answers = self.ask(Call::GetEnvironment(GetEnvironment {})).await?;
        let as_variables = |body| match body {
            Body::Environment(environment) => Some(environment.env),
            _ => None,
        };
        let variables = answers.gather(as_variables).await?;
        Ok(variables.into_iter().flatten().collect())
    }

    pub async fn send_input(&self, process: Selector, data: Bytes) -> Result<(), GuestError> {
        let process = Some(process);
        let call = Call::SendInput(SendInput { process });
        self.send(call, stream::iter([Ok(data)]))
            .await?
            .done()
            .await
    }

    pub async fn read_file(
        &self,
        file: ReadFile,
    ) -> Result<(Entry, impl Stream<Item = Result<Bytes, GuestError>> + use<>), GuestError> {
        let mut answers = self.ask(Call::ReadFile(file)).await?;
        let entry = as_entry(answers.first().await?).ok_or(GuestError::Unexpected)?;
        Ok((entry, answers.data()))
    }

    /// Sends `content` and then `end`, unless the guest refuses first. If `content` fails, the call
    /// is cut, so that the guest cannot take a part for the whole.
    pub async fn send(
        &self,
        call: Call,
        content: impl Stream<Item = io::Result<Bytes>>,
    ) -> Result<Answers, GuestError> {
        let (input, mut answers) = self.open(call).await?;
        tokio::select! {
            sent = input.send_all(content) => {
                // Any other failure means that the call is over, and the answers say why.
                if let Err(error @ GuestError::Upload(_)) = sent {
                    return Err(error);
                }
            }
            answer = answers.next() => answers.early = answer?,
        }
        Ok(answers)
    }

    /// Starts a watch whose events wait on the host, and gives its ID.
    pub async fn create_watcher(&self, watch: Call) -> Result<String, GuestError> {
        let (user, call) = (self.user.clone(), Some(watch));
        let created =
            self.scheduler
                .create_watcher(&self.route, &self.actor, Request { user, call });
        Ok(unless_refused(created.await?)?.watcher)
    }

    pub async fn watcher_events(&self, id: &str) -> Result<Vec<FileEvent>, GuestError> {
        let polled = self.scheduler.poll_watcher(&self.route, id, false).await?;
        Ok(unless_refused(polled)?.events)
    }

    pub async fn remove_watcher(&self, id: &str) -> Result<(), GuestError> {
        unless_refused(self.scheduler.poll_watcher(&self.route, id, true).await?).map(drop)
    }

    /// Connects to a port in the guest. Dropping the connection ends the call.
    pub async fn dial(
        &self,
        port: u16,
    ) -> Result<impl AsyncRead + AsyncWrite + Send + Unpin + use<>, GuestError> {
        let port = port.into();
        let (input, mut answers) = self.open(Call::Dial(Dial { port })).await?;
        answers.ready().await?;
        let (writer, written) = tokio::io::duplex(TUNNEL_BUFFER_BYTES);
        let written = ReaderStream::with_capacity(written, TUNNEL_BUFFER_BYTES);
        tokio::spawn(async move { input.send_all(written).await });
        let reader = StreamReader::new(answers.data().map_err(io::Error::other));
        Ok(tokio::io::join(reader, writer))
    }
}

/// What the host sends in a call. Dropping it tells the guest nothing.
#[derive(Clone)]
pub(crate) struct Input(GuestSender);

impl Input {
    pub async fn data(&self, mut bytes: Bytes) -> Result<(), GuestError> {
        while !bytes.is_empty() {
            let chunk = bytes.split_to(bytes.len().min(CHUNK_BYTES));
            self.0.send(Frame::data(chunk)).await?;
        }
        Ok(())
    }

    pub async fn end(&self) -> Result<(), GuestError> {
        Ok(self.0.send(Frame::end()).await?)
    }

    async fn send_all(
        &self,
        content: impl Stream<Item = io::Result<Bytes>>,
    ) -> Result<(), GuestError> {
        let mut content = pin!(content);
        while let Some(bytes) = content.try_next().await.map_err(GuestError::Upload)? {
            self.data(bytes).await?;
        }
        self.end().await
    }
}

/// What the guest sends in a call, up to its `end` or first error. Dropping it ends the call.
pub(crate) struct Answers {
    frames: GuestFrames,
    /// An answer that came while input was still being sent.
    early: Option<Body>,
    over: bool,
}

impl Answers {
    /// May be cancelled without losing an answer.
    pub async fn next(&mut self) -> Result<Option<Body>, GuestError> {
        self.try_next().await
    }

    /// The answer with which a call that goes on says that it has begun.
    pub async fn first(&mut self) -> Result<Body, GuestError> {
        promptly(self.next()).await?.ok_or(GuestError::Unexpected)
    }

    pub async fn ready(&mut self) -> Result<(), GuestError> {
        match self.first().await? {
            Body::Ready(_) => Ok(()),
            _ => Err(GuestError::Unexpected),
        }
    }

    pub async fn done(self) -> Result<(), GuestError> {
        self.gather(|_| None::<()>).await.map(drop)
    }

    pub async fn entry(self) -> Result<Entry, GuestError> {
        let mut entries = self.gather(as_entry).await?;
        entries.pop().ok_or(GuestError::Unexpected)
    }

    pub fn data(self) -> impl Stream<Item = Result<Bytes, GuestError>> + Unpin + use<> {
        self.map(|answer| match answer? {
            Body::Data(bytes) => Ok(bytes),
            _ => Err(GuestError::Unexpected),
        })
    }

    /// All answers up to the end, each of which `pick` must accept.
    pub async fn gather<T>(mut self, pick: fn(Body) -> Option<T>) -> Result<Vec<T>, GuestError> {
        promptly(async {
            let (mut items, mut bytes) = (Vec::new(), 0);
            while let Some(answer) = self.next().await? {
                bytes += bytes_held(&answer);
                if items.len() == MAX_GATHERED_ITEMS || bytes > MAX_GATHERED_BYTES {
                    let mib = MAX_GATHERED_BYTES >> 20;
                    let message = format!(
                        "the answer has over {MAX_GATHERED_ITEMS} items or {mib} MiB; ask for less"
                    );
                    return Err(berth_scheduler::Error::invalid(message).into());
                }
                items.push(pick(answer).ok_or(GuestError::Unexpected)?);
            }
            Ok(items)
        })
        .await
    }
}

impl Stream for Answers {
    type Item = Result<Body, GuestError>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.early.is_some() || self.over {
            return Poll::Ready(self.early.take().map(Ok));
        }
        let answer = match ready!(self.frames.poll_next_unpin(context)) {
            None => Some(Err(GuestError::Cut)),
            Some(Err(error)) => Some(Err(error.into())),
            Some(Ok(frame)) => match frame.body {
                None => Some(Err(GuestError::Unexpected)),
                Some(Body::End(_)) => None,
                Some(Body::Error(error)) => Some(Err(refusal(&error))),
                Some(body) => Some(Ok(body)),
            },
        };
        self.over = !matches!(answer, Some(Ok(_)));
        Poll::Ready(answer)
    }
}

/// About what an answer takes in memory. An empty string is 2 bytes on the wire and far more here.
fn bytes_held(answer: &Body) -> usize {
    let pairs = |entry: &Entry| entry.metadata.len();
    let items = match answer {
        Body::Entry(entry) => pairs(entry),
        Body::Environment(environment) => environment.env.len(),
        Body::Process(process) => {
            let command = process.command.as_ref();
            command.map_or(0, |command| command.args.len() + command.env.len())
        }
        _ => 0,
    };
    answer.encoded_len() + items * size_of::<(String, String)>()
}

fn refusal(error: &berth_proto::guest::Error) -> GuestError {
    GuestError::Guest {
        code: error.code(),
        message: error.message.chars().take(MAX_ERROR_CHARS).collect(),
    }
}

fn unless_refused(answer: WatcherResponse) -> Result<WatcherResponse, GuestError> {
    match &answer.error {
        Some(error) => Err(refusal(error)),
        None => Ok(answer),
    }
}

fn as_entry(body: Body) -> Option<Entry> {
    match body {
        Body::Entry(entry) => Some(entry),
        _ => None,
    }
}

async fn promptly<T>(answer: impl Future<Output = Result<T, GuestError>>) -> Result<T, GuestError> {
    timeout(ANSWER_WAIT, answer).await.map_err(|_| {
        let message = format!("the sandbox did not answer within {ANSWER_WAIT:?}");
        berth_scheduler::Error::new(ErrorKind::Unavailable, message)
    })?
}
