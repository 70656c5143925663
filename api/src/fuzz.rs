//! This crate's parsers, for the fuzz targets.

use std::io;
use std::ops::Range;

use berth_model::SandboxId;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use http::Request;

use crate::e2b::envd::files::download;
use crate::e2b::envd::files::multipart::Form;
use crate::e2b::envd::signature::Signed;
pub use crate::public::changes::fuzz::changes;
use crate::target::Target;

/// The sandbox and port that a request goes to, and whether it has an origin of its own.
pub fn target(request: &Request<()>, domain: Option<&str>) -> Option<(SandboxId, u16, bool)> {
    let target = Target::of(request, domain).ok()??;
    Some((target.sandbox, target.port, target.own_origin))
}

/// `request` is a path, an operation and a user.
pub fn is_signed(signature: &str, request: [&str; 3], until: Option<i64>, token: &str) -> bool {
    let [path, operation, user] = request;
    let signed = Signed::parse(signature, path, operation, user, until);
    signed.is_ok_and(|signed| signed.made_with(token))
}

/// The name and content of each file in a form whose boundary is `b`.
pub async fn uploaded_files(body: Vec<Bytes>) -> io::Result<Vec<(Option<String>, Vec<u8>)>> {
    let body = stream::iter(body).map(Ok).boxed();
    let mut form = Form::new("multipart/form-data; boundary=b", body)?;
    let mut files = Vec::new();
    while let Some(part) = form.next_file().await? {
        let name = part.file_name().map(String::from);
        let content: Vec<Bytes> = form.content(part).try_collect().await?;
        files.push((name, content.concat()));
    }
    Ok(files)
}

pub fn byte_range(header: &str, size: u64) -> Option<Range<u64>> {
    download::byte_range(header, size)
}

pub fn csv_cell(text: &str) -> String {
    crate::rest::audit::csv_cell(text)
}
