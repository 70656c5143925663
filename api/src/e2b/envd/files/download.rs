//! Sending a file, whole or in part, without holding more than a chunk or two of it.

use std::future::ready;
use std::io;
use std::ops::Range;

use async_compression::Level;
use async_compression::tokio::bufread::GzipEncoder;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use berth_proto::guest::request::Call;
use berth_proto::guest::{ReadFile, Stat};
use berth_proto::wire::CHUNK_BYTES;
use bytes::{Bytes, BytesMut};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use http::{HeaderMap, StatusCode, header};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use tokio_util::io::{ReaderStream, StreamReader};

use super::Transfer;
use crate::e2b::ApiError;
use crate::guest::GuestError;

const ESCAPED_IN_NAMES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

pub(super) async fn download(
    Transfer { guest, path }: Transfer,
    headers: HeaderMap,
) -> Result<Response, ApiError> {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let mut part = None;
    // We send no validator, so no `If-Range` can match, and the whole file is the right answer.
    if let Some(asked) = text(header::RANGE).filter(|_| !headers.contains_key(header::IF_RANGE)) {
        let path = path.clone();
        let size = guest.entry(Call::Stat(Stat { path })).await?.size;
        part = match byte_range(asked, size) {
            Some(range) if range.is_empty() => return Ok(unsatisfiable(size)),
            range => range.map(|range| (range, size)),
        };
    }
    let file = ReadFile {
        path,
        offset: part.as_ref().map_or(0, |(range, _)| range.start),
        length: part.as_ref().map(|(range, _)| range.end - range.start),
    };
    let length = file.length;
    let (entry, content) = guest.read_file(file).await?;

    let name = utf8_percent_encode(&entry.name, ESCAPED_IN_NAMES);
    let described = [
        (header::CONTENT_TYPE, media_type(&entry.name).to_owned()),
        (
            header::CONTENT_DISPOSITION,
            format!("inline; filename*=UTF-8''{name}"),
        ),
        (header::ACCEPT_RANGES, "bytes".to_owned()),
    ];
    let content = match part {
        Some((Range { start, end }, size)) => {
            let range = [(
                header::CONTENT_RANGE,
                format!("bytes {start}-{}/{size}", end - 1),
            )];
            let content = plain(content, length.unwrap_or(size)).await?;
            (StatusCode::PARTIAL_CONTENT, range, content).into_response()
        }
        // Clients list gzip among others by habit, and compressing would only slow them down.
        // Those that want it ask for it alone.
        None if text(header::ACCEPT_ENCODING) == Some("gzip") => compressed(content),
        None => plain(content, entry.size).await?,
    };
    Ok((described, content).into_response())
}

/// Files in `/proc` and `/sys` misstate their size, so it is believed only once the content has
/// outgrown a chunk. A file that grows meanwhile is sent as long as it was.
async fn plain(
    content: impl Stream<Item = Result<Bytes, GuestError>> + Send + 'static,
    size: u64,
) -> Result<Response, GuestError> {
    let (mut content, mut head) = (content.boxed(), BytesMut::new());
    while head.len() < CHUNK_BYTES {
        match content.try_next().await? {
            Some(bytes) => head.extend_from_slice(&bytes),
            None => return Ok(Response::new(Body::from(head.freeze()))),
        }
    }
    let believable = size >= head.len() as u64;
    let whole = stream::iter([Ok(head.freeze())]).chain(content);
    if !believable {
        return Ok(Response::new(Body::from_stream(whole)));
    }
    let exact = whole.scan(
        usize::try_from(size).unwrap_or(usize::MAX),
        |left, chunk| {
            let is_wanted = *left > 0;
            let chunk = chunk.map(|bytes| bytes.slice(..bytes.len().min(*left)));
            *left -= chunk.as_ref().map_or(0, Bytes::len);
            ready(is_wanted.then_some(chunk))
        },
    );
    let body = Body::from_stream(exact);
    Ok(([(header::CONTENT_LENGTH, size)], body).into_response())
}

fn compressed(content: impl Stream<Item = Result<Bytes, GuestError>> + Send + 'static) -> Response {
    let content = StreamReader::new(content.map_err(io::Error::other));
    let packed = GzipEncoder::with_quality(content, Level::Fastest);
    let body = Body::from_stream(ReaderStream::with_capacity(packed, CHUNK_BYTES));
    ([(header::CONTENT_ENCODING, "gzip")], body).into_response()
}

/// `None` for a header that is to be ignored: a malformed one, or one with several ranges. An
/// empty range cannot be satisfied.
pub(crate) fn byte_range(header: &str, size: u64) -> Option<Range<u64>> {
    match header.strip_prefix("bytes=")?.trim().split_once('-')? {
        ("", last) => Some(size.saturating_sub(last.parse().ok()?)..size),
        (first, "") => Some(first.parse().ok()?..size),
        (first, last) => {
            let (first, last): (u64, u64) = (first.parse().ok()?, last.parse().ok()?);
            (first <= last).then(|| first..last.saturating_add(1).min(size))
        }
    }
}

fn unsatisfiable(size: u64) -> Response {
    let message = format!("the range is outside the file's {size} bytes");
    let error = ApiError::new(StatusCode::RANGE_NOT_SATISFIABLE, message);
    ([(header::CONTENT_RANGE, format!("bytes */{size}"))], error).into_response()
}

/// Only types that a browser shows and never runs. A script here would pass as the console's own.
fn media_type(name: &str) -> &'static str {
    let extension = name.rsplit_once('.').map_or("", |(_, extension)| extension);
    match extension.to_ascii_lowercase().as_str() {
        "txt" | "log" | "md" | "csv" => "text/plain; charset=utf-8",
        "json" => "application/json",
        "png" => "image/png",
        "jpg" | "jpeg" => "image/jpeg",
        "gif" => "image/gif",
        "webp" => "image/webp",
        "mp4" => "video/mp4",
        _ => "application/octet-stream",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_cut_to_the_file_and_odd_ones_are_ignored() {
        assert_eq!(byte_range("bytes=2-4", 10), Some(2..5));
        assert_eq!(byte_range("bytes=2-", 10), Some(2..10));
        assert_eq!(byte_range("bytes=-3", 10), Some(7..10));
        assert_eq!(byte_range("bytes=-30", 10), Some(0..10));
        assert_eq!(byte_range("bytes=0-18446744073709551615", 10), Some(0..10));
        for outside in ["bytes=10-", "bytes=11-12", "bytes=-0"] {
            assert!(byte_range(outside, 10).unwrap().is_empty());
        }
        for ignored in ["bytes=4-2", "bytes=0-1,3-4", "lines=1-2", "bytes=-", ""] {
            assert_eq!(byte_range(ignored, 10), None);
        }
    }
}
