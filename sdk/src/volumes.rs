//! Volumes: files that outlive sandboxes, and that several can mount at once.

use bytes::Bytes;
use chrono::{DateTime, Utc};
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::io::AsyncRead;

use crate::client::{Call, Page};
use crate::files::{receive, streamed};
use crate::{Client, Download, Result};

/// What the server knows of a volume.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct VolumeInfo {
    /// A UUID.
    pub id: String,
    /// Unique in the team.
    pub name: String,
    /// Its cap, which includes the filesystem's own records.
    pub size_mib: u32,
    /// When it was made.
    pub created_at: DateTime<Utc>,
}

/// Where a sandbox has a volume.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolumeMount {
    /// The volume's name. A create also takes its ID.
    pub name: String,
    /// An absolute path in the sandbox.
    pub path: String,
    /// Root in the sandbox cannot undo it.
    pub read_only: bool,
}

/// What is at a path in a volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum VolumeEntryKind {
    /// A regular file.
    File,
    /// A directory.
    Directory,
    /// A symlink, wherever it leads.
    Symlink,
    /// Anything else.
    #[serde(other)]
    Unknown,
}

/// A file in a volume. A sandbox may have chosen any of this.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct VolumeEntry {
    /// The last part of its path.
    pub name: String,
    /// From the volume's root.
    pub path: String,
    /// What it is.
    pub kind: VolumeEntryKind,
    /// Its length in bytes.
    pub size: u64,
    /// Its permission bits.
    pub mode: u32,
    /// The ID of the user that owns it.
    pub uid: u32,
    /// The ID of the group that owns it.
    pub gid: u32,
    /// When its content last changed.
    pub modified_at: DateTime<Utc>,
    /// What it says, if it is a symlink.
    pub symlink_target: Option<String>,
}

/// An owner and a mode. What is `None` stays as it is, or has its default in what is new.
#[derive(Clone, Copy, Debug, Default)]
pub struct FileAttributes {
    /// The default is 1000.
    pub uid: Option<u32>,
    /// The default is 1000.
    pub gid: Option<u32>,
    /// Permission bits. The default is `0o644`, and for a directory `0o755`.
    pub mode: Option<u32>,
}

/// A handle on one volume. Paths start at its root.
#[derive(Clone, Debug)]
pub struct Volume {
    client: Client,
    info: VolumeInfo,
}

impl Client {
    /// Creates an empty volume, of 10 GiB unless `size_mib` says otherwise.
    pub async fn create_volume(&self, name: &str, size_mib: Option<u32>) -> Result<Volume> {
        let body = json!({ "name": name, "size_mib": size_mib });
        let call = self.call(Method::POST, &["volumes"])?.json_body(&body);
        Ok(self.volume_handle(call.json().await?))
    }

    /// Finds a volume by its ID or its name.
    pub async fn volume(&self, id_or_name: &str) -> Result<Volume> {
        let call = self.call(Method::GET, &["volumes", id_or_name])?;
        Ok(self.volume_handle(call.json().await?))
    }

    /// The team's volumes, by name.
    pub async fn volumes(&self) -> Result<Vec<VolumeInfo>> {
        self.list_all(&["volumes"], &()).await
    }

    fn volume_handle(&self, info: VolumeInfo) -> Volume {
        let client = self.clone();
        Volume { client, info }
    }
}

impl Volume {
    /// What the server said when this handle was made.
    pub fn info(&self) -> &VolumeInfo {
        &self.info
    }

    /// Deletes the volume and all that it holds. Refused while a sandbox mounts it.
    pub async fn delete(&self) -> Result<()> {
        let path = ["volumes", &self.info.id];
        self.client.call(Method::DELETE, &path)?.done().await
    }

    /// Reads a whole file into memory. For one of unknown size, use [`Self::download`].
    pub async fn read(&self, path: &str) -> Result<Bytes> {
        self.call(Method::GET, "files", path)?.bytes().await
    }

    /// Writes a file, making missing parents.
    pub async fn write(&self, path: &str, content: impl Into<Bytes>) -> Result<VolumeEntry> {
        let call = self.call(Method::PUT, "files", path)?;
        call.raw_body(content.into()).json().await
    }

    /// Streams a file out.
    pub async fn download(&self, path: &str) -> Result<Download> {
        receive(self.call(Method::GET, "files", path)?).await
    }

    /// Streams a file in, making missing parents. It appears whole or not at all.
    pub async fn upload(
        &self,
        path: &str,
        content: impl AsyncRead + Send + 'static,
        attributes: FileAttributes,
    ) -> Result<VolumeEntry> {
        let call = with(self.call(Method::PUT, "files", path)?, attributes);
        call.raw_body(streamed(content)).json().await
    }

    /// Streams a directory's contents out as a tar archive, which is as hostile as its writers.
    pub async fn download_archive(&self, directory: &str) -> Result<Download> {
        receive(self.call(Method::GET, "archive", directory)?).await
    }

    /// Describes a file, a directory or a symlink.
    pub async fn stat(&self, path: &str) -> Result<VolumeEntry> {
        self.call(Method::GET, "stat", path)?.json().await
    }

    /// Changes the owner or the mode of a file or a directory.
    pub async fn update(&self, path: &str, attributes: FileAttributes) -> Result<VolumeEntry> {
        let call = self.call(Method::PATCH, "stat", path)?;
        with(call, attributes).json().await
    }

    /// Lists a directory to `depth` levels, by path.
    pub async fn list_directory(&self, path: &str, depth: u32) -> Result<Vec<VolumeEntry>> {
        let call = self.call(Method::GET, "directory", path)?;
        let page: Page<_> = call.query(&[("depth", depth)]).json().await?;
        Ok(page.items)
    }

    /// Makes a directory and its missing parents. One that exists is no error.
    pub async fn make_directory(
        &self,
        path: &str,
        attributes: FileAttributes,
    ) -> Result<VolumeEntry> {
        let call = self.call(Method::PUT, "directory", path)?;
        with(call, attributes).json().await
    }

    /// Makes a symlink, in place of any file or symlink.
    pub async fn make_symlink(&self, path: &str, target: &str) -> Result<VolumeEntry> {
        let call = self.call(Method::PUT, "symlink", path)?;
        call.query(&[("target", target)]).json().await
    }

    /// Removes a file, or a directory with all in it.
    pub async fn remove(&self, path: &str) -> Result<()> {
        self.call(Method::DELETE, "files", path)?.done().await
    }

    fn call(&self, method: Method, route: &str, path: &str) -> Result<Call> {
        let call = self
            .client
            .call(method, &["volumes", &self.info.id, route])?;
        Ok(call.query(&[("path", path)]).without_deadline())
    }
}

fn with(call: Call, FileAttributes { uid, gid, mode }: FileAttributes) -> Call {
    call.query(&[("uid", uid), ("gid", gid)])
        .query(&[("mode", mode.map(|mode| format!("{mode:o}")))])
}
