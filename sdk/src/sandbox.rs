//! Making, finding and ending sandboxes.

use std::collections::BTreeMap;
use std::time::Duration;

use chrono::{DateTime, Utc};
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::client::Call;
use crate::{Client, Result, VolumeMount};

/// What to create. The default is the template `base` at its own size.
#[derive(Clone, Debug, Default, Serialize)]
pub struct NewSandbox {
    /// The template's name.
    pub template: Option<String>,
    /// A name that serves wherever the ID does, unique among the team's live sandboxes.
    pub name: Option<String>,
    /// How long it lives, unless [`Sandbox::set_timeout`] changes that.
    pub timeout_seconds: Option<u64>,
    /// A size other than the template's has no pool, so it starts more slowly.
    pub cpus: Option<u32>,
    /// Like `cpus`.
    pub memory_mib: Option<u32>,
    /// `firecracker` or `gvisor`. A demand that cannot be met is an error.
    pub isolation: Option<String>,
    /// `kill`, which is the default, `pause` or `pause_files`.
    pub on_timeout: Option<String>,
    /// A command, a file call or traffic to a port resumes it from a pause.
    pub auto_resume: bool,
    /// Where commands start. `~` and relative paths start at the user's home.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workdir: Option<String>,
    /// Variables for every command.
    pub env: BTreeMap<String, String>,
    /// The caller's own labels, by which [`Client::list`] can filter.
    pub metadata: BTreeMap<String, String>,
    /// Each secret's placeholder is put in the variable of that name.
    pub secrets: Vec<String>,
    /// The MCP servers that it may call.
    pub mcp: Vec<String>,
    /// Volumes to mount.
    pub volumes: Vec<VolumeMount>,
    /// What it may reach, in the fields of E2B's `network`. The default is the team's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<serde_json::Value>,
    /// Creates with the same key make one sandbox, so they are safe to retry.
    #[serde(skip)]
    pub idempotency_key: Option<String>,
}

/// Which sandboxes to list. The default is all of the team's.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// Only those of this template.
    pub template: Option<String>,
    /// Only those that have all of these labels.
    pub metadata: BTreeMap<String, String>,
}

/// What the server knows of a sandbox.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SandboxInfo {
    /// Twenty letters and digits.
    pub id: String,
    /// The name that it was created with.
    pub name: Option<String>,
    /// Its template's ID.
    pub template: String,
    /// What that template was called when the sandbox was made, if it had a name.
    pub template_name: Option<String>,
    /// Such as `running`.
    pub state: String,
    /// `firecracker` or `gvisor`.
    pub isolation: String,
    /// `pool`, `restore` or `boot`, once it has started.
    pub started_from: Option<String>,
    /// Its CPU limit.
    pub cpus: u32,
    /// Its memory limit.
    pub memory_mib: u32,
    /// Its limit on written files.
    pub disk_mib: u32,
    /// When it was asked for.
    pub created_at: DateTime<Utc>,
    /// When it will be ended.
    pub expires_at: DateTime<Utc>,
    /// The labels that it was created with.
    pub metadata: BTreeMap<String, String>,
    /// The volumes that it mounts.
    pub volumes: Vec<VolumeMount>,
}

impl SandboxInfo {
    /// Its template as people know it: by name, or else by ID.
    pub fn template_label(&self) -> &str {
        self.template_name.as_ref().unwrap_or(&self.template)
    }
}

/// A handle on one sandbox. Dropping it leaves the sandbox running.
#[derive(Clone, Debug)]
pub struct Sandbox {
    pub(crate) client: Client,
    pub(crate) user: Option<String>,
    info: SandboxInfo,
}

impl Client {
    /// Creates a sandbox, which is ready for commands when this returns.
    pub async fn create(&self, new: &NewSandbox) -> Result<Sandbox> {
        let mut call = self.call(Method::POST, &["sandboxes"])?.json_body(new);
        if let Some(key) = &new.idempotency_key {
            call = call.header("idempotency-key", key);
        }
        Ok(self.handle(call.json().await?))
    }

    /// Finds a sandbox by its ID or its name.
    pub async fn get(&self, id_or_name: &str) -> Result<Sandbox> {
        let call = self.call(Method::GET, &["sandboxes", id_or_name])?;
        Ok(self.handle(call.json().await?))
    }

    /// The team's sandboxes, newest first.
    pub async fn list(&self, filter: &Filter) -> Result<Vec<Sandbox>> {
        let labels = filter.metadata.iter();
        let query: Vec<_> = labels
            .map(|(key, value)| (format!("metadata.{key}"), value))
            .chain(filter.template.iter().map(|name| ("template".into(), name)))
            .collect();
        let infos = self.list_all(&["sandboxes"], &query).await?;
        Ok(infos.into_iter().map(|info| self.handle(info)).collect())
    }

    pub(crate) fn handle(&self, info: SandboxInfo) -> Sandbox {
        let (client, user) = (self.clone(), None);
        Sandbox { client, user, info }
    }
}

impl Sandbox {
    /// Its ID.
    pub fn id(&self) -> &str {
        &self.info.id
    }

    /// What the server said when this handle was made. [`Client::get`] asks again.
    pub fn info(&self) -> &SandboxInfo {
        &self.info
    }

    /// A handle whose commands and file calls act for another account in the sandbox.
    pub fn as_user(&self, user: impl Into<String>) -> Self {
        let user = Some(user.into());
        Self {
            user,
            ..self.clone()
        }
    }

    /// Moves the sandbox's end to that long from now, earlier or later.
    pub async fn set_timeout(&self, timeout: Duration) -> Result<SandboxInfo> {
        let body = json!({ "timeout_seconds": whole_seconds(timeout) });
        let call = self.call(Method::PUT, &["timeout"])?;
        call.json_body(&body).json().await
    }

    /// Ends the sandbox and discards its files.
    pub async fn kill(&self) -> Result<()> {
        self.call(Method::DELETE, &[])?.done().await
    }

    pub(crate) fn call(&self, method: Method, path: &[&str]) -> Result<Call> {
        let path = [&["sandboxes", self.id()], path].concat();
        self.client.call(method, &path)
    }
}

/// Rounds up, so that a short wait never becomes none.
pub(crate) fn whole_seconds(duration: Duration) -> u64 {
    let part = u64::from(duration.subsec_nanos() > 0);
    duration.as_secs().saturating_add(part)
}
