//! Waiting for a descriptor without the three system calls that tokio adds to each read.

use std::io::{self, ErrorKind::WouldBlock};

use tokio::net::unix::pipe::Receiver;

/// Repeats `read` until it does not block. It may be cancelled.
pub async fn when_readable<T>(
    source: &Receiver,
    mut read: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    loop {
        // A source that is never idle must not keep the main thread from other work.
        tokio::task::coop::consume_budget().await;
        source.readable().await?;
        match read_now(source, &mut read) {
            Err(error) if error.kind() == WouldBlock => {}
            outcome => return outcome,
        }
    }
}

/// Only an attempt that fails in tokio's sight makes it wait for the next event.
pub fn read_now<T>(source: &Receiver, mut read: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    match read() {
        Err(error) if error.kind() == WouldBlock => source.try_io(read),
        outcome => outcome,
    }
}
