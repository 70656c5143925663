//! A sandbox's caps on connections and bandwidth. Both can change while it runs.

use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep_until};

use crate::lock;

/// How much unused time a sandbox may catch up on.
const BURST: Duration = Duration::from_millis(100);
/// Under a cap, one read or write moves at most this fraction of a second's bytes.
const STEPS_PER_SECOND: u64 = 20;

#[derive(Default)]
pub struct Counter(Arc<AtomicU32>);

/// Counts until it is dropped.
pub struct Counted(Arc<AtomicU32>);

impl Counter {
    pub fn take(&self, limit: u32) -> Option<Counted> {
        let taken = self.0.fetch_add(1, Ordering::Relaxed);
        Some(Counted(self.0.clone())).filter(|_| taken < limit)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Shares one rate between all of a sandbox's connections, in both directions together.
pub struct Pacer {
    /// Zero means no cap.
    bytes_per_second: AtomicU64,
    /// When the bytes so far will have been paid for.
    paid_until: Mutex<Instant>,
}

impl Pacer {
    pub fn new(rate: Option<u64>) -> Self {
        Self {
            bytes_per_second: AtomicU64::new(rate.unwrap_or(0)),
            paid_until: Mutex::new(Instant::now()),
        }
    }

    pub fn set_rate(&self, rate: Option<u64>) {
        self.bytes_per_second
            .store(rate.unwrap_or(0), Ordering::Relaxed);
    }

    fn rate(&self) -> Option<u64> {
        Some(self.bytes_per_second.load(Ordering::Relaxed)).filter(|rate| *rate > 0)
    }

    /// How many of `wanted` bytes may move at once.
    pub fn step(&self, wanted: usize) -> usize {
        let step = self
            .rate()
            .and_then(|rate| usize::try_from(rate / STEPS_PER_SECOND).ok());
        step.map_or(wanted, |step| step.min(wanted))
    }

    /// Accounts for bytes that have moved. Their connection must rest until the returned time.
    pub fn charge(&self, bytes: usize) -> Option<Instant> {
        let cost = Duration::from_secs_f64(bytes as f64 / self.rate()? as f64);
        let now = Instant::now();
        let mut paid_until = lock(&self.paid_until);
        *paid_until = (*paid_until).max(now.checked_sub(BURST).unwrap_or(now)) + cost;
        Some(*paid_until).filter(|until| *until > now)
    }
}

/// A stream whose reads and writes keep to a [`Pacer`].
pub struct Paced<T> {
    stream: T,
    reading: Rest,
    writing: Rest,
}

struct Rest {
    pacer: Arc<Pacer>,
    timer: Option<Pin<Box<Sleep>>>,
}

impl Rest {
    /// Starts with the sandbox's debt, or new connections would be a way round the cap.
    fn new(pacer: Arc<Pacer>) -> Self {
        let mut rest = Self { pacer, timer: None };
        rest.charge(0);
        rest
    }

    fn charge(&mut self, bytes: usize) {
        self.timer = self
            .pacer
            .charge(bytes)
            .map(|until| Box::pin(sleep_until(until)));
    }

    fn poll_step(&mut self, context: &mut Context<'_>, wanted: usize) -> Poll<usize> {
        if let Some(timer) = &mut self.timer {
            ready!(timer.as_mut().poll(context));
        }
        Poll::Ready(self.pacer.step(wanted))
    }
}

impl<T> Paced<T> {
    pub fn new(stream: T, pacer: &Arc<Pacer>) -> Self {
        let (reading, writing) = (Rest::new(pacer.clone()), Rest::new(pacer.clone()));
        Self {
            stream,
            reading,
            writing,
        }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Paced<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let step = ready!(self.reading.poll_step(context, buffer.remaining()));
        let before = buffer.filled().len();
        if step == buffer.remaining() {
            ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
        } else {
            let mut part = ReadBuf::new(buffer.initialize_unfilled_to(step));
            ready!(Pin::new(&mut self.stream).poll_read(context, &mut part))?;
            let count = part.filled().len();
            buffer.advance(count);
        }
        self.reading.charge(buffer.filled().len() - before);
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Paced<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let step = ready!(self.writing.poll_step(context, bytes.len()));
        let count = ready!(Pin::new(&mut self.stream).poll_write(context, &bytes[..step]))?;
        self.writing.charge(count);
        Poll::Ready(Ok(count))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
