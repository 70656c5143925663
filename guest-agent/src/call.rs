//! One call's connection to the host, for tasks and for threads that block.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use berth_proto::guest::{Claim, ErrorCode, Frame, frame::Body};
use berth_proto::wire::{self, CHUNK_BYTES, Reader};
use bytes::Bytes;
use tokio::io::AsyncWriteExt;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::failure::{Failure, Result};
use crate::socket::Socket;

/// How long a finished call waits for the host to close.
const LINGER: Duration = Duration::from_secs(10);

pub struct Incoming(pub Reader<Socket>);

impl Incoming {
    /// Gives `None` at the host's `end`. It may be cancelled without losing bytes.
    pub async fn data(&mut self) -> Result<Option<Bytes>> {
        let frame: Frame = self.0.read().await?.ok_or_else(Failure::hung_up)?;
        match frame.body {
            Some(Body::Data(bytes)) => Ok(Some(bytes)),
            Some(Body::End(_)) => Ok(None),
            _ => Err(Failure::invalid("expected a data or end frame")),
        }
    }

    /// Discards what the host still sends, until it closes the connection.
    pub async fn closed(&mut self) -> Failure {
        while let Ok(Some(_)) = self.0.read::<Frame>().await {}
        Failure::hung_up()
    }
}

pub struct Outgoing {
    stream: Socket,
    unsent: Vec<u8>,
    ended: bool,
}

impl Outgoing {
    pub fn new(stream: Socket) -> Self {
        Self {
            stream,
            unsent: Vec::new(),
            ended: false,
        }
    }

    /// Holds the frame back until a chunk is full, so that small frames share a write.
    pub async fn queue(&mut self, body: Body) -> Result<()> {
        self.ended |= matches!(body, Body::End(_));
        wire::encode(&Frame::from(body), &mut self.unsent)?;
        if self.unsent.len() >= CHUNK_BYTES {
            self.flush().await?;
        }
        Ok(())
    }

    pub async fn send(&mut self, body: Body) -> Result<()> {
        self.queue(body).await?;
        self.flush().await
    }

    pub async fn flush(&mut self) -> Result<()> {
        let written = self.stream.write_all(&self.unsent).await;
        self.unsent.clear();
        written.map_err(|_| Failure::hung_up())
    }
}

/// Ends when the sandbox gets another key than the one that a call was made with.
#[derive(Clone)]
pub struct Revocation {
    claims: watch::Receiver<Arc<Claim>>,
    key: Bytes,
}

impl Revocation {
    pub fn new(claims: watch::Receiver<Arc<Claim>>) -> Self {
        let key = claims.borrow().new_key.clone();
        Self { claims, key }
    }

    pub async fn guard<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            _ = self.claims.wait_for(|claim| claim.new_key != self.key) => {
                Err(Failure::new(ErrorCode::WrongKey, "the sandbox was claimed anew"))
            }
            outcome = work => outcome,
        }
    }
}

pub struct Call {
    pub incoming: Incoming,
    pub outgoing: Outgoing,
}

impl Call {
    /// Sends the last frame. Closing with input unread would reset the connection and could lose
    /// that frame, so the host gets time to close first.
    pub async fn finish(mut self, outcome: Result<()>) {
        let last = outcome.map_or_else(Frame::from, |()| Frame::end());
        if !self.outgoing.ended && wire::encode(&last, &mut self.outgoing.unsent).is_err() {
            return;
        }
        if self.outgoing.flush().await.is_ok() {
            let _ = self.outgoing.stream.close_for_writing();
            drop(self.outgoing);
            let _ = timeout(LINGER, self.incoming.closed()).await;
        }
    }
}

/// A call as seen from a thread of its own. As a reader and writer it carries `data` frames.
pub struct BlockingCall {
    call: Call,
    revocation: Revocation,
    runtime: Handle,
    unread: Bytes,
    input_ended: bool,
}

impl BlockingCall {
    pub fn new(call: Call, revocation: Revocation) -> Self {
        Self {
            call,
            revocation,
            runtime: Handle::current(),
            unread: Bytes::new(),
            input_ended: false,
        }
    }

    pub fn into_inner(self) -> Call {
        self.call
    }

    pub fn block_on<T>(&mut self, work: impl AsyncFnOnce(&mut Call) -> Result<T>) -> Result<T> {
        let guarded = self.revocation.guard(work(&mut self.call));
        self.runtime.block_on(guarded)
    }

    /// For work that waits on the connection alone.
    fn transfer<T>(&mut self, work: impl AsyncFnOnce(&mut Call) -> Result<T>) -> Result<T> {
        self.call.outgoing.stream.set_may_block(true);
        let outcome = self.block_on(work);
        self.call.outgoing.stream.set_may_block(false);
        outcome
    }

    pub fn queue(&mut self, body: Body) -> Result<()> {
        self.transfer(async |call| call.outgoing.queue(body).await)
    }

    pub fn data(&mut self) -> Result<Option<Bytes>> {
        self.transfer(async |call| call.incoming.data().await)
    }
}

impl io::Read for BlockingCall {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty() && !self.input_ended {
            match self.data().map_err(io::Error::other)? {
                Some(bytes) => self.unread = bytes,
                None => self.input_ended = true,
            }
        }
        let length = buffer.len().min(self.unread.len());
        buffer[..length].copy_from_slice(&self.unread.split_to(length));
        Ok(length)
    }
}

impl io::Write for BlockingCall {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(CHUNK_BYTES)];
        let frame = Body::Data(Bytes::copy_from_slice(chunk));
        self.queue(frame).map_err(io::Error::other)?;
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.block_on(async |call| call.outgoing.flush().await)
            .map_err(io::Error::other)
    }
}
