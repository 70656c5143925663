//! Receiving files, raw or as a form, and passing each on as it arrives.

use std::collections::HashMap;
use std::io;

use async_compression::tokio::bufread::GzipDecoder;
use axum::Json;
use axum::body::Body;
use berth_proto::guest::WriteFile;
use berth_proto::guest::request::Call;
use berth_proto::wire::CHUNK_BYTES;
use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt};
use http::{HeaderMap, StatusCode, header};
use serde::Serialize;
use tokio_util::io::{ReaderStream, StreamReader};

use super::Transfer;
use super::multipart::Form;
use crate::e2b::ApiError;
use crate::guest::{Guest, GuestError};

const MAX_FILES_PER_FORM: usize = 10_000;
/// The guest resolves the path that is reported, so its length is checked like any other.
const MAX_REPORTED_PATH_BYTES: usize = 4096;
const METADATA_PREFIX: &str = "x-metadata-";

type Metadata = HashMap<String, String>;

#[derive(Serialize)]
pub(super) struct Written {
    name: String,
    r#type: &'static str,
    path: String,
    #[serde(skip_serializing_if = "HashMap::is_empty")]
    metadata: Metadata,
}

pub(super) async fn upload(
    Transfer { guest, path }: Transfer,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Vec<Written>>, ApiError> {
    let metadata = metadata(&headers)?;
    let content = decoded(&headers, body)?;
    let content_type = headers.get(header::CONTENT_TYPE);
    let content_type = content_type.and_then(|value| value.to_str().ok());
    match content_type.filter(|text| text.to_ascii_lowercase().starts_with("multipart/")) {
        Some(content_type) => {
            let form = Form::new(content_type, content).map_err(GuestError::Upload)?;
            write_form(&guest, &path, &metadata, form).await.map(Json)
        }
        None if path.is_empty() => {
            Err(ApiError::invalid("a raw upload needs the `path` parameter"))
        }
        None => Ok(Json(vec![write(&guest, path, &metadata, content).await?])),
    }
}

/// `path` wins over a part's own name, so that a signed URL writes only the file it was made for.
async fn write_form(
    guest: &Guest,
    path: &str,
    metadata: &Metadata,
    mut form: Form,
) -> Result<Vec<Written>, ApiError> {
    let mut written = Vec::new();
    while let Some(part) = form.next_file().await.map_err(GuestError::Upload)? {
        if written.len() == MAX_FILES_PER_FORM {
            let message = format!("only the first {MAX_FILES_PER_FORM} files were written");
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        let destination = match (path, part.file_name()) {
            ("", None | Some("")) => {
                return Err(ApiError::invalid(
                    "a file needs a filename or the `path` parameter",
                ));
            }
            ("", Some(name)) => name.to_owned(),
            (path, _) if written.is_empty() => path.to_owned(),
            _ => {
                return Err(ApiError::invalid(
                    "with `path`, only the first file is written",
                ));
            }
        };
        written.push(write(guest, destination, metadata, form.content(part)).await?);
    }
    match written.is_empty() {
        true => Err(ApiError::invalid("the form has no part named `file`")),
        false => Ok(written),
    }
}

async fn write(
    guest: &Guest,
    path: String,
    metadata: &Metadata,
    content: impl Stream<Item = io::Result<Bytes>>,
) -> Result<Written, GuestError> {
    let call = Call::WriteFile(WriteFile {
        path,
        metadata: metadata.clone(),
        mode: None,
    });
    let entry = guest.send(call, content).await?.entry().await?;
    if entry.path.len().max(entry.name.len()) > MAX_REPORTED_PATH_BYTES {
        return Err(GuestError::Unexpected);
    }
    Ok(Written {
        name: entry.name,
        r#type: "file",
        path: entry.path,
        metadata: metadata.clone(),
    })
}

fn metadata(headers: &HeaderMap) -> Result<Metadata, ApiError> {
    let mut metadata = Metadata::new();
    for (name, value) in headers {
        if let Some(key) = name.as_str().strip_prefix(METADATA_PREFIX) {
            let not_text = |_| ApiError::invalid(format!("the {name} header must be ASCII"));
            metadata.insert(key.to_owned(), value.to_str().map_err(not_text)?.to_owned());
        }
    }
    Ok(metadata)
}

fn decoded(
    headers: &HeaderMap,
    body: Body,
) -> Result<BoxStream<'static, io::Result<Bytes>>, ApiError> {
    let raw = body.into_data_stream().map_err(io::Error::other);
    let encoding = headers.get(header::CONTENT_ENCODING);
    match encoding
        .map(|value| value.as_bytes().to_ascii_lowercase())
        .as_deref()
    {
        None | Some(b"identity") => Ok(raw.boxed()),
        Some(b"gzip") => {
            let mut unpacked = GzipDecoder::new(StreamReader::new(raw));
            unpacked.multiple_members(true);
            Ok(ReaderStream::with_capacity(unpacked, CHUNK_BYTES).boxed())
        }
        Some(_) => {
            let message = "the only Content-Encoding supported is gzip";
            Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message))
        }
    }
}
