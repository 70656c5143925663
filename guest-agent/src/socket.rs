//! A connection from the host, which makes as few system calls as it can.
//!
//! Under gVisor each one takes tens of microseconds, and with `poll` tokio adds three to every
//! registration, read and write. So a socket is tried first, and tokio hears of it only once it has
//! to wait. For a command that is after the process has started.

use std::io::{self, ErrorKind::WouldBlock};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{MsgFlags, Shutdown, send, setsockopt, shutdown, sockopt};
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;
use tokio::task::coop;

use crate::agent::lock;

/// A call whose host has vanished ends after about a minute of unanswered probes.
const KEEPALIVE_IDLE_SECONDS: u32 = 30;
const KEEPALIVE_INTERVAL_SECONDS: u32 = 10;
const KEEPALIVE_PROBES: u32 = 3;
/// Short, since a thread that waits by itself does not see its call being revoked.
const OWN_WAIT_MILLISECONDS: u8 = 20;

/// Clones share the connection, which closes with the last. One task or thread uses them at a time.
#[derive(Clone)]
pub struct Socket(Arc<Mutex<State>>);

struct State {
    stream: Stream,
    may_block: bool,
}

enum Stream {
    Unwatched(OwnedFd),
    Watched(TcpStream),
    /// Tokio could not take it.
    Closed,
}

impl Socket {
    /// `connection` must not block.
    pub fn new(connection: OwnedFd) -> io::Result<Self> {
        setsockopt(&connection, sockopt::TcpNoDelay, &true)?;
        Ok(Self(Arc::new(Mutex::new(State {
            stream: Stream::Unwatched(connection),
            may_block: false,
        }))))
    }

    /// Lets a thread that has nothing else to do wait by itself, without waking the main one.
    pub fn set_may_block(&self, may_block: bool) {
        lock(&self.0).may_block = may_block;
    }

    pub fn close_for_writing(&self) -> io::Result<()> {
        let state = lock(&self.0);
        Ok(shutdown(state.stream.fd()?.as_raw_fd(), Shutdown::Write)?)
    }

    fn poll_io(
        &self,
        context: &mut Context<'_>,
        interest: Interest,
        mut operation: impl FnMut(BorrowedFd) -> nix::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        // A peer that is never idle must not keep the main thread from other calls.
        let budget = ready!(coop::poll_proceed(context));
        let mut state = lock(&self.0);
        loop {
            match operation(state.stream.fd()?).map_err(io::Error::from) {
                Err(error) if error.kind() == WouldBlock => {}
                outcome => {
                    budget.made_progress();
                    return Poll::Ready(outcome);
                }
            }
            if state.may_block && becomes_ready(state.stream.fd()?, interest) {
                continue;
            }
            let stream = state.stream.watched()?;
            ready!(match interest.is_readable() {
                true => stream.poll_read_ready(context),
                false => stream.poll_write_ready(context),
            })?;
            // Only an attempt that fails in tokio's sight makes it wait for the next event.
            match stream.try_io(interest, || Ok(operation(stream.as_fd())?)) {
                Err(error) if error.kind() == WouldBlock => {}
                outcome => {
                    budget.made_progress();
                    return Poll::Ready(outcome);
                }
            }
        }
    }
}

impl Stream {
    fn fd(&self) -> io::Result<BorrowedFd<'_>> {
        match self {
            Self::Unwatched(fd) => Ok(fd.as_fd()),
            Self::Watched(stream) => Ok(stream.as_fd()),
            Self::Closed => Err(io::ErrorKind::NotConnected.into()),
        }
    }

    fn watched(&mut self) -> io::Result<&TcpStream> {
        *self = match std::mem::replace(self, Self::Closed) {
            Self::Unwatched(fd) => {
                keep_alive(&fd)?;
                Self::Watched(TcpStream::from_std(fd.into())?)
            }
            other => other,
        };
        match self {
            Self::Watched(stream) => Ok(stream),
            _ => Err(io::ErrorKind::NotConnected.into()),
        }
    }
}

fn keep_alive(socket: &OwnedFd) -> nix::Result<()> {
    setsockopt(socket, sockopt::TcpKeepIdle, &KEEPALIVE_IDLE_SECONDS)?;
    setsockopt(
        socket,
        sockopt::TcpKeepInterval,
        &KEEPALIVE_INTERVAL_SECONDS,
    )?;
    setsockopt(socket, sockopt::TcpKeepCount, &KEEPALIVE_PROBES)?;
    setsockopt(socket, sockopt::KeepAlive, &true)
}

fn becomes_ready(socket: BorrowedFd, interest: Interest) -> bool {
    let event = match interest.is_readable() {
        true => PollFlags::POLLIN,
        false => PollFlags::POLLOUT,
    };
    poll(&mut [PollFd::new(socket, event)], OWN_WAIT_MILLISECONDS) == Ok(1)
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = |socket: BorrowedFd| crate::sys::read_into(socket, buffer);
        self.poll_io(context, Interest::READABLE, read).map_ok(drop)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let write = |socket: BorrowedFd| send(socket.as_raw_fd(), bytes, MsgFlags::MSG_NOSIGNAL);
        self.poll_io(context, Interest::WRITABLE, write)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.close_for_writing())
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn more_than_the_kernel_buffers_passes_each_way_and_then_the_end() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let host = TcpStream::connect(listener.local_addr().unwrap());
        let (mut host, (accepted, _)) = (host.await.unwrap(), listener.accept().unwrap());
        accepted.set_nonblocking(true).unwrap();
        let mut writer = Socket::new(accepted.into()).unwrap();
        let mut reader = writer.clone();

        let sent: Vec<u8> = (0..=250).cycle().take(16 << 20).collect();
        let (mut from_host, mut to_host) = host.split();
        let mut echoed = Vec::new();
        let echo = async {
            tokio::io::copy(&mut reader, &mut writer).await?;
            writer.shutdown().await
        };
        let send = async {
            to_host.write_all(&sent).await?;
            to_host.shutdown().await
        };
        tokio::try_join!(echo, send, from_host.read_to_end(&mut echoed)).unwrap();
        assert!(echoed == sent);
    }
}
