//! Cuts what a server sends into messages, each of a bounded size.

use berth_model::mcp::MAX_ANSWER_BYTES;
use bytes::BytesMut;

use super::failure;
use crate::Error;

#[derive(Default)]
pub struct Lines {
    unread: BytesMut,
    /// So much of it is known to hold no end of a line.
    searched: usize,
}

impl Lines {
    pub fn feed(&mut self, bytes: &[u8]) {
        self.unread.extend_from_slice(bytes);
    }

    /// The next whole line, with its end.
    pub fn take(&mut self) -> Result<Option<BytesMut>, Error> {
        let mut fresh = self.unread[self.searched..].iter();
        let end = fresh.position(|byte| *byte == b'\n');
        let length = end.map_or(self.unread.len(), |end| self.searched + end + 1);
        check_size(length)?;
        self.searched = if end.is_some() { 0 } else { length };
        Ok(end.map(|_| self.unread.split_to(length)))
    }
}

/// Reads a stream of server-sent events.
#[derive(Default)]
pub struct Events {
    pub lines: Lines,
    data: Vec<u8>,
}

impl Events {
    /// The data of the next whole event.
    pub fn take(&mut self) -> Result<Option<Vec<u8>>, Error> {
        while let Some(line) = self.lines.take()? {
            if line.trim_ascii().is_empty() {
                return Ok(Some(std::mem::take(&mut self.data)));
            }
            let data = line.strip_prefix(b"data:").unwrap_or_default();
            check_size(self.data.len() + data.len())?;
            self.data.extend_from_slice(data);
        }
        Ok(None)
    }
}

pub fn check_size(bytes: usize) -> Result<(), Error> {
    if bytes > MAX_ANSWER_BYTES {
        let mib = MAX_ANSWER_BYTES >> 20;
        return Err(failure(format!("sent an answer of over {mib} MiB")));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_survive_being_split_anywhere() {
        let stream = b": hello\r\n\r\nid: 1\ndata: {\"a\":\r\ndata:1}\n\ndata: cut";
        for size in 1..stream.len() {
            let (mut events, mut seen) = (Events::default(), Vec::new());
            for piece in stream.chunks(size) {
                events.lines.feed(piece);
                seen.extend(std::iter::from_fn(|| events.take().unwrap()));
            }
            assert_eq!(seen, [&b""[..], b" {\"a\":\r\n1}\n"], "{size}");
        }
    }

    #[test]
    fn neither_a_line_nor_an_event_grows_without_end() {
        let mut lines = Lines::default();
        lines.feed(&vec![b'a'; MAX_ANSWER_BYTES + 1]);
        assert!(lines.take().is_err());

        let (mut events, line) = (Events::default(), format!("data:{}\n", "a".repeat(1 << 20)));
        events.lines.feed(line.repeat(9).as_bytes());
        assert!(events.take().is_err());
    }
}
