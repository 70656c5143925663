//! Hides secrets in what a server sends back. Best effort: a server can encode one as it likes.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use memchr::memmem::Finder;

/// Shorter values would turn up by chance, and damage downloads.
const MIN_MASKED_BYTES: usize = 6;
/// A mask is as long as what it hides, so that `Content-Length` stays true.
const MASK: u8 = b'*';

#[derive(Clone, Default)]
pub struct Masker {
    secrets: Vec<Arc<Finder<'static>>>,
    /// The end of the stream so far, which may be the start of a secret.
    withheld: Vec<u8>,
}

impl Masker {
    pub fn add(&mut self, secret: &[u8]) {
        if secret.len() >= MIN_MASKED_BYTES {
            self.secrets
                .push(Arc::new(Finder::new(secret).into_owned()));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.secrets.is_empty()
    }

    pub fn longest(&self) -> usize {
        let lengths = self.secrets.iter().map(|secret| secret.needle().len());
        lengths.max().unwrap_or(0)
    }

    /// `None` if there is nothing to hide.
    pub fn masked(&self, bytes: &[u8]) -> Option<Vec<u8>> {
        let mut masked = None;
        for secret in &self.secrets {
            for start in secret.find_iter(bytes) {
                let copy = masked.get_or_insert_with(|| bytes.to_vec());
                copy[start..start + secret.needle().len()].fill(MASK);
            }
        }
        masked
    }

    pub fn text(&self, bytes: &[u8]) -> String {
        String::from_utf8_lossy(self.masked(bytes).as_deref().unwrap_or(bytes)).into_owned()
    }

    pub fn headers(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut() {
            if let Some(masked) = self.masked(value.as_bytes()) {
                *value = HeaderValue::from_bytes(&masked).unwrap_or(HeaderValue::from_static("*"));
            }
        }
    }

    /// Returns all that is safe to send now, so a stream of events is not held up.
    pub fn feed(&mut self, mut chunk: Bytes) -> Bytes {
        if !self.withheld.is_empty() {
            chunk = [&std::mem::take(&mut self.withheld), &chunk[..]]
                .concat()
                .into();
        }
        let mut chunk = self.masked(&chunk).map_or(chunk, Bytes::from);
        let starts = self
            .secrets
            .iter()
            .filter_map(|secret| unfinished_at(&chunk, secret.needle()));
        if let Some(start) = starts.min() {
            self.withheld = chunk.split_off(start).into();
        }
        chunk
    }

    pub fn is_withholding(&self) -> bool {
        !self.withheld.is_empty()
    }

    /// What was withheld, once the stream has ended.
    pub fn finish(&mut self) -> Bytes {
        std::mem::take(&mut self.withheld).into()
    }
}

/// Where the longest end of `chunk` begins that is a start of `secret`.
fn unfinished_at(chunk: &[u8], secret: &[u8]) -> Option<usize> {
    let earliest = chunk.len().saturating_sub(secret.len() - 1);
    (earliest..chunk.len()).find(|start| secret.starts_with(&chunk[*start..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn masker() -> Masker {
        let mut masker = Masker::default();
        masker.add(b"sk-sk-12345");
        masker
    }

    #[test]
    fn a_secret_is_masked_wherever_the_stream_is_cut() {
        let stream = b"a sk-sk-sk-12345 b sk-sk-12345 sk-s";
        for size in 1..=stream.len() {
            let mut masker = masker();
            let fed = stream
                .chunks(size)
                .map(|chunk| masker.feed(Bytes::copy_from_slice(chunk)));
            let mut sent = fed.collect::<Vec<_>>().concat();
            sent.extend(masker.finish());
            assert_eq!(
                sent, b"a sk-*********** b *********** sk-s",
                "chunks of {size}"
            );
        }
    }

    #[test]
    fn a_whole_event_is_not_held_back() {
        let event = Bytes::from_static(b"data: sk-\n\n");
        assert_eq!(masker().feed(event.clone()), event);
    }
}
