//! The host's end of the guest protocol.
//!
//! The guest is hostile: every message from it is bounded in size, and every wait that the host
//! makes for its own sake is bounded in time.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use berth_proto::guest::{
    Claim, Command, ErrorCode, Exit, Frame, Hello, Ping, Request, Start, frame::Body, request::Call,
};
use berth_proto::wire::{self, Reader, WireError};
use bytes::Bytes;
use socket2::Socket;
use tokio::net::TcpSocket;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::time::{Instant, sleep, timeout};

/// How much of an answer [`Guest::call`] keeps.
const MAX_ANSWER_BYTES: usize = 1 << 20;
const FIRST_DIAL_WAIT: Duration = Duration::from_millis(25);
const REDIAL_PAUSE: Duration = Duration::from_millis(2);

#[derive(Debug, thiserror::Error)]
pub enum GuestError {
    #[error("the guest agent did not answer within {} s", .0.as_secs())]
    Silent(Duration),
    #[error("the connection to the guest agent was cut")]
    Cut,
    #[error("the guest agent's answer is over {MAX_ANSWER_BYTES} bytes")]
    TooLong,
    #[error("the guest agent refused: {message:.200}")]
    Refused { code: ErrorCode, message: String },
    #[error("talk to the guest agent: {0}")]
    Wire(#[from] WireError),
    #[error("reach the guest agent: {0}")]
    Io(#[from] io::Error),
}

/// What proves to a guest agent that the host is calling. The default is that of a fresh boot.
#[derive(Clone, Default)]
pub struct GuestKey(pub Bytes);

impl GuestKey {
    pub fn random() -> Self {
        Self(random_bytes())
    }
}

fn random_bytes() -> Bytes {
    Bytes::copy_from_slice(&rand::random::<[u8; 32]>())
}

/// The way to a guest: makes TCP sockets in its network slot.
pub trait Link: Send + Sync {
    fn tcp_socket(&self) -> io::Result<Socket>;
}

/// One open call. Dropping both halves ends it.
pub struct Connection {
    pub reader: Reader<OwnedReadHalf>,
    pub writer: OwnedWriteHalf,
}

impl Connection {
    pub async fn send(&mut self, frame: &Frame) -> Result<(), GuestError> {
        Ok(wire::write(&mut self.writer, frame).await?)
    }

    /// Gives `None` at the guest's `end`. It may wait for ever.
    pub async fn next(&mut self) -> Result<Option<Body>, GuestError> {
        match self
            .reader
            .read::<Frame>()
            .await?
            .and_then(|frame| frame.body)
        {
            None => Err(GuestError::Cut),
            Some(Body::End(_)) => Ok(None),
            Some(Body::Error(error)) => Err(GuestError::Refused {
                code: error.code(),
                message: error.message,
            }),
            body => Ok(body),
        }
    }
}

/// What a command printed, on all its streams together, and how it ended.
#[derive(Debug)]
pub struct Finished {
    pub output: String,
    pub exit: Exit,
}

pub struct Guest<'a> {
    pub link: &'a dyn Link,
    pub key: GuestKey,
    /// The limit on connecting, and on each whole [`Guest::call`].
    pub patience: Duration,
}

impl Guest<'_> {
    pub async fn open(&self, request: impl Into<Request>) -> Result<Connection, GuestError> {
        let hello = Hello {
            version: wire::VERSION,
            key: self.key.0.clone(),
            request: Some(request.into()),
        };
        self.bounded(async {
            let mut connection = self.dial().await?;
            wire::write(&mut connection.writer, &hello).await?;
            Ok(connection)
        })
        .await
    }

    /// Makes a call that takes no data, and collects its answers.
    pub async fn call(&self, request: impl Into<Request>) -> Result<Vec<Body>, GuestError> {
        self.bounded(async {
            let mut connection = self.open(request).await?;
            let (mut answers, mut size) = (Vec::new(), 0);
            while let Some(body) = connection.next().await? {
                size += size_of::<Body>() + body.encoded_len();
                if size > MAX_ANSWER_BYTES {
                    return Err(GuestError::TooLong);
                }
                answers.push(body);
            }
            Ok(answers)
        })
        .await
    }

    /// Waits for a guest that has just been booted or restored.
    pub async fn ready(&self) -> Result<(), GuestError> {
        self.bounded(async {
            loop {
                match self.call(Call::Ping(Ping {})).await {
                    Err(GuestError::Cut | GuestError::Wire(_)) => sleep(REDIAL_PAUSE).await,
                    result => return result.map(drop),
                }
            }
        })
        .await
    }

    /// Adds the key, the time and entropy to `claim`, sends it, and takes on the new key.
    pub async fn claim(&mut self, new_key: GuestKey, claim: Claim) -> Result<(), GuestError> {
        let claim = Claim {
            new_key: new_key.0.clone(),
            unix_time_nanos: crate::clock::unix_nanos(),
            entropy: random_bytes(),
            ..claim
        };
        self.call(Call::Claim(claim)).await?;
        self.key = new_key;
        Ok(())
    }

    /// Runs a short script in a login shell, as E2B's clients do. An empty user is the default.
    pub async fn run(&self, user: &str, script: &str) -> Result<Finished, GuestError> {
        let start = Start {
            command: Some(Command {
                program: "/bin/bash".into(),
                args: vec!["-l".into(), "-c".into(), script.into()],
                ..Command::default()
            }),
            ..Start::default()
        };
        let (user, call) = (user.to_owned(), Some(Call::Start(start)));
        let mut output = Vec::new();
        for answer in self.call(Request { user, call }).await? {
            match answer {
                Body::Output(chunk) => output.extend(chunk.data),
                Body::Exit(exit) => {
                    let output = String::from_utf8_lossy(&output).into_owned();
                    return Ok(Finished { output, exit });
                }
                _ => {}
            }
        }
        Err(GuestError::Cut)
    }

    async fn dial(&self) -> Result<Connection, GuestError> {
        let address = SocketAddr::from((wire::GUEST_ADDRESS, wire::AGENT_PORT));
        // A starting guest refuses or drops the first dials, and TCP would resend only after 1 s.
        let (began, mut wait) = (Instant::now(), FIRST_DIAL_WAIT);
        loop {
            let socket = self.link.tcp_socket()?;
            socket.set_nonblocking(true)?;
            socket.set_tcp_nodelay(true)?;
            let socket = TcpSocket::from_std_stream(socket.into());
            match timeout(wait, socket.connect(address)).await {
                Ok(Ok(stream)) => {
                    let (reader, writer) = stream.into_split();
                    let reader = Reader::new(reader);
                    return Ok(Connection { reader, writer });
                }
                Ok(Err(_)) => sleep(REDIAL_PAUSE.max(began.elapsed() / 20)).await,
                Err(_) => wait = wait.max(began.elapsed() / 2),
            }
        }
    }

    async fn bounded<T>(
        &self,
        work: impl Future<Output = Result<T, GuestError>>,
    ) -> Result<T, GuestError> {
        let outcome = timeout(self.patience, work).await;
        outcome.map_err(|_| GuestError::Silent(self.patience))?
    }
}
