//! Files and directories in a sandbox. `~` and relative paths start at the user's home.

use std::io;

use bytes::Bytes;
use chrono::{DateTime, Utc};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use reqwest::{Body, Method};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncRead;
use tokio_util::io::{ReaderStream, StreamReader};

use berth_proto::wire::CHUNK_BYTES;

use crate::client::{Call, Page};
use crate::{Error, Result, Sandbox};

/// Bytes that arrive as they are read. A transfer that is cut ends in an error, never early.
pub type Download = StreamReader<BoxStream<'static, io::Result<Bytes>>, Bytes>;

/// What a path leads to. A symlink has its target's kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileKind {
    /// A regular file.
    File,
    /// A directory.
    Directory,
    /// A device, a socket, a pipe or a dangling symlink.
    #[serde(other)]
    Other,
}

/// The sandbox's own report of a file. Code in the sandbox can make it say anything.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FileInfo {
    /// The last part of its path.
    pub name: String,
    /// Its absolute path.
    pub path: String,
    /// What it is.
    pub kind: FileKind,
    /// Its length in bytes.
    pub size: u64,
    /// Its permission bits.
    pub mode: u32,
    /// The account that owns it.
    pub owner: String,
    /// The group that owns it.
    pub group: String,
    /// When its content last changed.
    pub modified_at: DateTime<Utc>,
    /// Where it points, if it is a symlink.
    pub symlink_target: Option<String>,
}

impl Sandbox {
    /// Reads a whole file into memory. For one of unknown size, use [`Self::download`].
    pub async fn read(&self, path: &str) -> Result<Bytes> {
        self.transfer(Method::GET, "files", path)?.bytes().await
    }

    /// Writes a file, making missing parents.
    pub async fn write(&self, path: &str, content: impl Into<Bytes>) -> Result<FileInfo> {
        let call = self.transfer(Method::PUT, "files", path)?;
        call.raw_body(content.into()).json().await
    }

    /// Streams a file out.
    pub async fn download(&self, path: &str) -> Result<Download> {
        receive(self.transfer(Method::GET, "files", path)?).await
    }

    /// Streams a file in, making missing parents, and gives it the permission bits `mode`.
    pub async fn upload(
        &self,
        path: &str,
        content: impl AsyncRead + Send + 'static,
        mode: Option<u32>,
    ) -> Result<FileInfo> {
        let call = self.transfer(Method::PUT, "files", path)?;
        let call = call.query(&[("mode", mode.map(|mode| format!("{mode:o}")))]);
        call.raw_body(streamed(content)).json().await
    }

    /// Streams a directory's contents out as a tar archive, which is as hostile as the sandbox.
    pub async fn download_archive(&self, directory: &str) -> Result<Download> {
        receive(self.transfer(Method::GET, "archive", directory)?).await
    }

    /// Unpacks a tar archive into a directory.
    pub async fn upload_archive(
        &self,
        directory: &str,
        archive: impl AsyncRead + Send + 'static,
    ) -> Result<()> {
        let call = self.transfer(Method::PUT, "archive", directory)?;
        call.raw_body(streamed(archive)).done().await
    }

    /// Describes a file or a directory.
    pub async fn stat(&self, path: &str) -> Result<FileInfo> {
        self.path_call(Method::GET, "stat", path)?.json().await
    }

    /// Lists a directory.
    pub async fn list_directory(&self, path: &str) -> Result<Vec<FileInfo>> {
        let call = self.path_call(Method::GET, "directory", path)?;
        call.json().await.map(|page: Page<_>| page.items)
    }

    /// Removes a file, or a directory with all in it. A missing path is no error.
    pub async fn remove(&self, path: &str) -> Result<()> {
        self.path_call(Method::DELETE, "files", path)?.done().await
    }

    fn path_call(&self, method: Method, route: &str, path: &str) -> Result<Call> {
        let query = [("path", Some(path)), ("user", self.user.as_deref())];
        Ok(self.call(method, &[route])?.query(&query))
    }

    fn transfer(&self, method: Method, route: &str, path: &str) -> Result<Call> {
        Ok(self.path_call(method, route, path)?.without_deadline())
    }
}

pub(crate) fn streamed(content: impl AsyncRead + Send + 'static) -> Body {
    Body::wrap_stream(ReaderStream::with_capacity(content, CHUNK_BYTES))
}

pub(crate) async fn receive(call: Call) -> Result<Download> {
    let chunks = call.send().await?.bytes_stream();
    let chunks = chunks.map_err(|error| io::Error::other(Error::from_http(error)));
    Ok(StreamReader::new(chunks.boxed()))
}
