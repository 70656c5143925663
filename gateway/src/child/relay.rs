//! Moves unopened bytes between two sockets, inside the kernel where it can.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Mutex;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use tokio::io::{AsyncWriteExt, Interest, copy_bidirectional};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::time::sleep_until;
use tokio_util::either::Either;

use super::hop::Wire;
use super::limits::{Counted, Counter, Paced};
use super::sandbox::Sandbox;
use crate::lock;

const PIPE_BYTES: usize = 1 << 20;
/// Linux shrinks the pipes of a user whose pipes hold 64 MiB.
const MAX_PIPES: u32 = 48;
/// Used while every pipe is busy.
const COPY_BYTES: usize = 64 << 10;

/// A connection borrows a pipe only while bytes are on their way, so an idle one costs nothing.
#[derive(Default)]
pub struct Pipes {
    empty: Mutex<Vec<Pipe>>,
    count: Counter,
}

struct Pipe {
    output: OwnedFd,
    input: OwnedFd,
    _counted: Counted,
}

impl Pipes {
    fn borrow(&self) -> Option<Pipe> {
        if let Some(pipe) = lock(&self.empty).pop() {
            return Some(pipe);
        }
        let counted = self.count.take(MAX_PIPES)?;
        let (output, input) = nix::unistd::pipe2(OFlag::O_NONBLOCK | OFlag::O_CLOEXEC).ok()?;
        // A pipe that stays small still works.
        let _ = fcntl(&input, FcntlArg::F_SETPIPE_SZ(PIPE_BYTES.try_into().ok()?));
        Some(Pipe {
            output,
            input,
            _counted: counted,
        })
    }

    /// Only for a pipe that is known to be empty: the next borrower may be another tenant.
    fn give_back(&self, pipe: Pipe) {
        lock(&self.empty).push(pipe);
    }
}

/// `seen` are the guest's bytes that were already read. A half-close is passed on.
pub async fn relay(
    sandbox: &Sandbox,
    guest: &mut TcpStream,
    seen: &[u8],
    mut upstream: Wire,
) -> io::Result<()> {
    upstream.write_all(seen).await?;
    upstream.flush().await?;
    if let Some(until) = sandbox.pacer.charge(seen.len()) {
        sleep_until(until).await;
    }
    match upstream {
        Either::Left(mut upstream) => {
            let ((from_guest, to_guest), (from_server, to_server)) =
                (guest.split(), upstream.split());
            let (up, down) = (
                pump(sandbox, from_guest, to_server),
                pump(sandbox, from_server, to_guest),
            );
            // A server may answer and close while the guest still sends. Its answer must arrive.
            tokio::pin!(up, down);
            tokio::select! {
                sent = &mut up => down.await.and(sent),
                received = &mut down => match received {
                    Ok(()) => up.await,
                    failed => failed,
                },
            }
        }
        Either::Right(upstream) => {
            copy_bidirectional(guest, &mut Paced::new(upstream, &sandbox.pacer))
                .await
                .map(drop)
        }
    }
}

async fn pump(sandbox: &Sandbox, source: ReadHalf<'_>, mut sink: WriteHalf<'_>) -> io::Result<()> {
    let ended = loop {
        match move_some(sandbox, source.as_ref(), &mut sink).await {
            Ok(0) => break Ok(()),
            Ok(count) => match sandbox.pacer.charge(count) {
                Some(until) => sleep_until(until).await,
                None => tokio::task::consume_budget().await,
            },
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => break Err(error),
        }
    };
    match ended {
        Ok(()) => sink.shutdown().await,
        Err(error) => {
            // Wakes the other direction, which would wait for ever on a silent peer.
            let _ = socket2::SockRef::from(sink.as_ref()).shutdown(std::net::Shutdown::Read);
            Err(error)
        }
    }
}

async fn move_some(
    sandbox: &Sandbox,
    source: &TcpStream,
    sink: &mut WriteHalf<'_>,
) -> io::Result<usize> {
    source.readable().await?;
    let pipes = &sandbox.services.pipes;
    let Some(pipe) = pipes.borrow() else {
        let mut bytes = Vec::with_capacity(sandbox.pacer.step(COPY_BYTES));
        source.try_read_buf(&mut bytes)?;
        return sink.write_all(&bytes).await.map(|()| bytes.len());
    };
    let step = sandbox.pacer.step(PIPE_BYTES);
    let filled = source.try_io(Interest::READABLE, || splice(source, &pipe.input, step));
    let mut left = *filled.as_ref().unwrap_or(&0);
    let sink = sink.as_ref();
    while left > 0 {
        left -= sink
            .async_io(Interest::WRITABLE, || splice(&pipe.output, sink, left))
            .await?;
    }
    pipes.give_back(pipe);
    filled
}

#[expect(unsafe_code, reason = "splice is called directly")]
fn splice(from: &impl AsRawFd, to: &impl AsRawFd, bytes: usize) -> io::Result<usize> {
    let flags = libc::SPLICE_F_MOVE | libc::SPLICE_F_NONBLOCK;
    let no_offset = std::ptr::null_mut();
    // SAFETY: both descriptors are borrowed for the call, and it is given no memory.
    let moved = unsafe {
        libc::splice(
            from.as_raw_fd(),
            no_offset,
            to.as_raw_fd(),
            no_offset,
            bytes,
            flags,
        )
    };
    usize::try_from(moved).map_err(|_| io::Error::last_os_error())
}
