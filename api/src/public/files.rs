//! File calls. Content passes through chunk by chunk and is never gathered.

use std::io;

use berth_model::limits::check_text;
use berth_proto::guest::frame::Body;
use berth_proto::guest::request::Call;
use berth_proto::guest::{ListDir, ReadArchive, ReadFile, Remove, Stat, WriteArchive, WriteFile};
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};

use super::views::FileInfo;
use super::{ApiError, Result};
use crate::guest::{Guest, GuestError};

const MAX_PATH_BYTES: usize = 4095;
const MAX_MODE: u32 = 0o7777;

/// Ends in an error if the transfer is cut.
pub(crate) type Content = BoxStream<'static, Result<Bytes>>;

pub(super) fn check_path(path: String) -> Result<String> {
    check_text("the path", &path, MAX_PATH_BYTES)?;
    Ok(path)
}

pub(crate) async fn read(guest: &Guest, path: String) -> Result<Content> {
    let file = ReadFile {
        path: check_path(path)?,
        ..ReadFile::default()
    };
    let (_, content) = guest.read_file(file).await?;
    Ok(content.err_into().boxed())
}

pub(crate) async fn write(
    guest: &Guest,
    path: String,
    mode: Option<u32>,
    content: impl Stream<Item = io::Result<Bytes>>,
) -> Result<FileInfo> {
    if let Some(mode) = mode.filter(|mode| *mode > MAX_MODE) {
        return Err(ApiError::invalid(format!(
            "the mode {mode:o} is over {MAX_MODE:o}"
        )));
    }
    let call = Call::WriteFile(WriteFile {
        path: check_path(path)?,
        mode,
        ..WriteFile::default()
    });
    Ok(guest.send(call, content).await?.entry().await?.into())
}

pub(crate) async fn read_archive(guest: &Guest, path: String) -> Result<Content> {
    let path = check_path(path)?;
    let mut answers = guest.ask(Call::ReadArchive(ReadArchive { path })).await?;
    // A refusal must come while the response can still say so.
    let Body::Data(first) = answers.first().await? else {
        return Err(GuestError::Unexpected.into());
    };
    Ok(stream::iter([Ok(first)])
        .chain(answers.data())
        .err_into()
        .boxed())
}

pub(crate) async fn write_archive(
    guest: &Guest,
    path: String,
    archive: impl Stream<Item = io::Result<Bytes>>,
) -> Result<()> {
    let path = check_path(path)?;
    let call = Call::WriteArchive(WriteArchive { path });
    Ok(guest.send(call, archive).await?.done().await?)
}

pub(crate) async fn stat(guest: &Guest, path: String) -> Result<FileInfo> {
    let path = check_path(path)?;
    Ok(guest.entry(Call::Stat(Stat { path })).await?.into())
}

pub(crate) async fn list(guest: &Guest, path: String) -> Result<Vec<FileInfo>> {
    let path = check_path(path)?;
    let entries = guest
        .entries(Call::ListDir(ListDir { path, depth: 1 }))
        .await?;
    Ok(entries.into_iter().map(Into::into).collect())
}

pub(crate) async fn remove(guest: &Guest, path: String) -> Result<()> {
    // Elsewhere it means the working directory, but here it is more likely an unset variable.
    if path.is_empty() {
        return Err(ApiError::invalid("the path must not be empty"));
    }
    let path = check_path(path)?;
    Ok(guest.done(Call::Remove(Remove { path })).await?)
}
