//! Keeping a sandbox's state: pause, resume, fork and snapshots.

use std::time::Duration;

use chrono::{DateTime, Utc};
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::client::Refusal;
use crate::sandbox::whole_seconds;
use crate::{Client, Result, Sandbox, SandboxInfo};

/// How much of a sandbox is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    /// Its files, memory and processes.
    Everything,
    /// Its files, from which it boots.
    FilesOnly,
}

/// A sandbox's stored state, from which any number of sandboxes can start.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// Serves as [`NewSandbox::template`](crate::NewSandbox::template).
    pub id: String,
    /// The ID of the sandbox that it was taken of.
    pub sandbox: Option<String>,
    /// Whether it holds memory and processes beside files.
    pub has_memory: bool,
    /// What it added to the store, beyond what it shares with others.
    pub bytes_stored: u64,
    /// When it was taken.
    pub created_at: DateTime<Utc>,
}

impl Sandbox {
    /// Stores the sandbox and frees its place on the host. After a failure it is still running.
    pub async fn pause(&self, keep: Keep) -> Result<SandboxInfo> {
        let body = json!({ "files_only": keep == Keep::FilesOnly });
        self.store_call("pause", &body).await
    }

    /// Makes it run, paused or not, for at least `timeout` from now; the default is five minutes.
    pub async fn resume(&self, keep: Keep, timeout: Option<Duration>) -> Result<SandboxInfo> {
        let body = json!({
            "files_only": keep == Keep::FilesOnly,
            "timeout_seconds": timeout.map(whole_seconds),
        });
        self.store_call("resume", &body).await
    }

    /// Starts copies with its memory and files, each of which starts or fails on its own.
    pub async fn fork(&self, count: u32, timeout: Option<Duration>) -> Result<Vec<Result<Self>>> {
        #[derive(Deserialize)]
        struct Forks {
            sandboxes: Vec<SandboxInfo>,
            errors: Vec<Refusal>,
        }
        let body = json!({ "count": count, "timeout_seconds": timeout.map(whole_seconds) });
        let forks: Forks = self.store_call("fork", &body).await?;
        let started = forks
            .sandboxes
            .into_iter()
            .map(|info| Ok(self.client.handle(info)));
        let failed = forks.errors.into_iter().map(|refusal| Err(refusal.into()));
        Ok(started.chain(failed).collect())
    }

    /// Takes a snapshot, and runs on. A name that is in use moves to the new snapshot.
    pub async fn snapshot(&self, name: Option<&str>, keep: Keep) -> Result<Snapshot> {
        let body = json!({ "name": name, "files_only": keep == Keep::FilesOnly });
        self.store_call("snapshots", &body).await
    }

    /// These take as long as the sandbox's memory and files do to move.
    async fn store_call<T: serde::de::DeserializeOwned>(
        &self,
        route: &str,
        body: &serde_json::Value,
    ) -> Result<T> {
        let call = self.call(Method::POST, &[route])?.without_deadline();
        call.json_body(body).json().await
    }
}

impl Client {
    /// The team's snapshots, newest first, or those taken of the sandbox with that ID.
    pub async fn snapshots(&self, sandbox_id: Option<&str>) -> Result<Vec<Snapshot>> {
        self.list_all(&["snapshots"], &[("sandbox", sandbox_id)])
            .await
    }

    /// Removes a snapshot, by its ID or its name.
    pub async fn remove_snapshot(&self, id_or_name: &str) -> Result<()> {
        self.call(Method::DELETE, &["snapshots", id_or_name])?
            .done()
            .await
    }
}
