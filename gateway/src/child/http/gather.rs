//! Gathers what HTTP/2 writes to a guest, so that TLS can fill its records.
//!
//! HTTP/2 flushes each frame, and a full one is nine bytes too long for a record. The guest would
//! get a packet and two records for each, and pays system calls for every record. Nothing here waits
//! for more: what was written goes out as soon as the writer pauses.

use std::io;

use tokio::io::{AsyncWriteExt, BufReader};

use crate::child::hop::Stream;

/// Four records, which is as much as TLS takes at once.
const GATHERED_BYTES: usize = 64 << 10;

/// Gives the stream to use in place of `guest`, and the work that sends what is written to it. That
/// ends once the stream has been shut down or dropped, and all is sent.
pub fn gather(guest: impl Stream) -> (impl Stream, impl Future<Output = io::Result<()>>) {
    let (from_guest, mut to_guest) = tokio::io::split(guest);
    let (input, output) = tokio::io::duplex(GATHERED_BYTES);
    let send = async move {
        let mut output = BufReader::with_capacity(GATHERED_BYTES, output);
        tokio::io::copy_buf(&mut output, &mut to_guest).await?;
        to_guest.shutdown().await
    };
    (tokio::io::join(from_guest, input), send)
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;

    use super::*;

    #[tokio::test]
    async fn nothing_waits_for_more_and_nothing_is_lost_at_the_end() {
        let (near, mut guest) = tokio::io::duplex(1024);
        let (mut stream, sending) = gather(tokio::io::BufWriter::new(near));
        let sending = tokio::spawn(sending);
        stream.write_all(b"!").await.unwrap();
        assert_eq!(guest.read_u8().await.unwrap(), b'!');

        let last = vec![7; GATHERED_BYTES];
        stream.write_all(&last).await.unwrap();
        drop(stream);
        let mut received = Vec::new();
        guest.read_to_end(&mut received).await.unwrap();
        assert_eq!(received, last);
        sending.await.unwrap().unwrap();
    }
}
