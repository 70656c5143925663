//! Turns the fuzzer's bytes into what a target needs.

use std::io;
use std::sync::LazyLock;

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{HeaderMap, HeaderName, HeaderValue, Request};
use tokio::io::AsyncRead;
use tokio::runtime::{Builder, Runtime};
use tokio_util::io::StreamReader;

/// A line of its own between the parts of an input, so that seeds stay readable.
const SEPARATOR: &[u8] = b"\n%%\n";

pub fn text(input: &[u8]) -> Option<&str> {
    str::from_utf8(input).ok()
}

pub fn parts(mut input: &[u8]) -> Vec<&[u8]> {
    let mut parts = Vec::new();
    while let Some(end) = find(input, SEPARATOR) {
        parts.push(&input[..end]);
        input = &input[end + SEPARATOR.len()..];
    }
    parts.push(input);
    parts
}

pub fn texts<const COUNT: usize>(input: &[u8]) -> Option<[&str; COUNT]> {
    let texts: Option<Vec<_>> = parts(input).into_iter().map(text).collect();
    texts?.try_into().ok()
}

fn find(haystack: &[u8], needle: &[u8]) -> Option<usize> {
    let mut windows = haystack.windows(needle.len());
    windows.position(|window| window == needle)
}

pub fn holds(haystack: &[u8], needle: &[u8]) -> bool {
    find(haystack, needle).is_some()
}

/// The input in pieces, as a network may deliver it. Their size changes with its length.
pub fn pieces(input: &[u8]) -> Vec<Bytes> {
    let size = 1 + input.len() % 13;
    input.chunks(size).map(Bytes::copy_from_slice).collect()
}

pub fn in_one_piece(input: &[u8]) -> Vec<Bytes> {
    vec![Bytes::copy_from_slice(input)]
}

pub fn reader(pieces: Vec<Bytes>) -> impl AsyncRead + Unpin {
    StreamReader::new(stream::iter(pieces).map(io::Result::Ok))
}

/// Lines of the form `name: value`.
pub fn headers(lines: &str) -> Option<HeaderMap> {
    let header = |line: &str| {
        let (name, value) = line.split_once(": ")?;
        let name = HeaderName::try_from(name).ok()?;
        Some((name, HeaderValue::try_from(value).ok()?))
    };
    lines.lines().map(header).collect()
}

/// A line of the form `METHOD TARGET`, and then headers.
pub fn request(input: &[u8]) -> Option<Request<()>> {
    let (first, rest) = text(input)?.split_once('\n')?;
    let (method, target) = first.split_once(' ')?;
    let request = Request::builder().method(method).uri(target);
    let mut request = request.body(()).ok()?;
    *request.headers_mut() = headers(rest)?;
    Some(request)
}

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
        let runtime = Builder::new_current_thread().enable_all().build();
        runtime.expect("start a runtime")
    });
    RUNTIME.block_on(work)
}
