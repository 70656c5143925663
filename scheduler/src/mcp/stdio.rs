//! A server's process in a sandbox, spoken to over its standard input and output.
//!
//! The process outlives the connection. Whoever has the session's turn attaches to it by its tag.

use std::time::Duration;

use berth_model::mcp::{Program, Server};
use berth_proto::guest::frame::Body;
use berth_proto::guest::request::Call;
use berth_proto::guest::selector::By;
use berth_proto::guest::{Attach, Command, Exit, Frame, OutputStream, Selector, Signal, Start};
use berth_proto::wire::CHUNK_BYTES;
use bytes::{Buf, Bytes, BytesMut};
use futures::StreamExt;
use serde_json::json;
use tokio::time::timeout;

use super::failure;
use super::homes::actor_of;
use super::lines::Lines;
use super::rpc::{Answer, Heard, Request};
use crate::{Error, GuestCall, Route, Scheduler};

/// A server that takes longer over a ping is stuck, and is started anew.
const PING_WAIT: Duration = Duration::from_secs(30);
const KEPT_COMPLAINT_BYTES: usize = 1024;
/// Of responses to a server that asks and asks, and reads nothing.
const MAX_UNSENT_BYTES: usize = 4 << 20;
const SIGKILL: i32 = 9;

pub struct Process {
    call: GuestCall,
    /// Kept here, so that an exchange that is given up leaves no line half written.
    unsent: BytesMut,
    output: Lines,
    /// The end of its standard error.
    complaint: Vec<u8>,
}

impl Process {
    /// `None` if it is not running, or does not answer.
    pub async fn attach(
        scheduler: &Scheduler,
        route: &Route,
        server: &Server,
    ) -> Result<Option<Self>, Error> {
        let process = selector(server);
        let call = Call::Attach(Attach { process });
        let mut process = Self::open(scheduler, route, server, call).await?;
        Ok(process.ping().await.ok().map(|()| process))
    }

    /// Ends an earlier one first.
    pub async fn start(
        scheduler: &Scheduler,
        route: &Route,
        server: &Server,
        program: &Program,
    ) -> Result<Self, Error> {
        let (process, signal) = (selector(server), SIGKILL);
        let kill = Call::Signal(Signal { process, signal });
        let mut killing = Self::open(scheduler, route, server, kill).await?;
        timeout(PING_WAIT, killing.call.frames.next()).await.ok();

        let mut words = program.command.iter().cloned();
        let command = Command {
            program: words.next().unwrap_or_default(),
            args: words.collect(),
            env: program.env.clone().into_iter().collect(),
            ..Command::default()
        };
        let start = Call::Start(Start {
            command: Some(command),
            tag: tag(server),
            stdin: true,
            ..Start::default()
        });
        Self::open(scheduler, route, server, start).await
    }

    async fn open(
        scheduler: &Scheduler,
        route: &Route,
        server: &Server,
        call: Call,
    ) -> Result<Self, Error> {
        Ok(Self {
            call: scheduler
                .guest(route, &actor_of(server), call.into())
                .await?,
            unsent: BytesMut::new(),
            output: Lines::default(),
            complaint: Vec::new(),
        })
    }

    /// Returns once it has been read, since hanging up sooner could lose it.
    pub async fn notify(&mut self, json: &str) -> Result<(), Error> {
        self.queue(json)?;
        self.ping().await
    }

    async fn ping(&mut self) -> Result<(), Error> {
        let ping = Request::new("ping", &json!({}));
        let answer = timeout(PING_WAIT, self.ask(&ping)).await;
        answer.map_err(|_| failure("does not answer"))?.map(drop)
    }

    pub async fn ask(&mut self, request: &Request) -> Result<Answer, Error> {
        self.queue(&request.json)?;
        loop {
            while let Some(line) = self.output.take()? {
                match Heard::parse(&line, &request.id) {
                    Heard::Answer(answer) => return Ok(answer),
                    Heard::Question(response) => self.queue(&response)?,
                    Heard::Other => {}
                }
            }
            self.advance().await?;
        }
    }

    fn queue(&mut self, json: &str) -> Result<(), Error> {
        if self.unsent.len() > MAX_UNSENT_BYTES {
            return Err(failure("does not read its input"));
        }
        self.unsent.extend_from_slice(json.as_bytes());
        self.unsent.extend_from_slice(b"\n");
        Ok(())
    }

    /// Writes or reads a piece, whichever the server is ready for.
    async fn advance(&mut self) -> Result<(), Error> {
        let length = self.unsent.len().min(CHUNK_BYTES);
        let (sender, piece) = (&self.call.sender, &self.unsent[..length]);
        let send = async {
            sender
                .send(Frame::data(Bytes::copy_from_slice(piece)))
                .await
        };
        // A send fails only once the call is over, and the frames say why.
        let frame = tokio::select! {
            biased;
            Ok(()) = send, if length > 0 => None,
            frame = self.call.frames.next() => Some(frame.transpose()?),
        };
        let Some(frame) = frame else {
            self.unsent.advance(length);
            return Ok(());
        };
        match frame.and_then(|frame| frame.body) {
            Some(Body::Output(output)) if output.stream() == OutputStream::Stderr => {
                self.complaint.extend_from_slice(&output.data);
                let older = self.complaint.len().saturating_sub(KEPT_COMPLAINT_BYTES);
                self.complaint.drain(..older);
            }
            Some(Body::Output(output)) => self.output.feed(&output.data),
            Some(Body::Exit(exit)) => return Err(self.ended(&exit)),
            Some(Body::Error(error)) => {
                let cause = super::start_of(&error.message, KEPT_COMPLAINT_BYTES);
                return Err(failure(format!("cannot be run: {cause}")));
            }
            Some(_) => {}
            None => return Err(failure("was cut off")),
        }
        Ok(())
    }

    fn ended(&self, exit: &Exit) -> Error {
        let how = match exit.signal {
            _ if exit.out_of_memory => "ran out of memory".to_owned(),
            0 => format!("ended with status {}", exit.code),
            signal => format!("was ended by signal {signal}"),
        };
        match String::from_utf8_lossy(&self.complaint).trim() {
            "" => failure(how),
            complaint => failure(format!("{how}; its last words were: {complaint}")),
        }
    }
}

fn tag(server: &Server) -> String {
    format!("berth-mcp-{}", server.name)
}

fn selector(server: &Server) -> Option<Selector> {
    let by = Some(By::Tag(tag(server)));
    Some(Selector { by })
}
