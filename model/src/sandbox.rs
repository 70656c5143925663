//! The record of a sandbox.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use crate::{HostId, Isolation, Lifecycle, Resources, SandboxId, State, TeamId};

/// Metadata or environment variables.
pub type Pairs = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sandbox {
    pub id: SandboxId,
    pub team: TeamId,
    /// Unique among the team's sandboxes that have not ended.
    pub name: Option<String>,
    pub template: String,
    pub resources: Resources,
    pub metadata: Pairs,
    pub settings: Settings,
    pub lifecycle: Lifecycle,
    pub host: HostId,
    pub isolation: Isolation,
    /// Known once it has started.
    pub start_path: Option<StartPath>,
    /// The actor who created it.
    pub created_by: String,
    pub started_at: DateTime<Utc>,
    pub deadline: DateTime<Utc>,
    pub end: Option<End>,
}

impl Sandbox {
    pub fn state(&self) -> State {
        self.lifecycle.state()
    }
}

/// Stored as JSON, so a new field needs a default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub on_timeout: OnTimeout,
    /// Whether traffic wakes it from a pause.
    pub auto_resume: bool,
    pub ingress: Ingress,
    /// The weakest isolation that it may run under.
    pub min_isolation: Option<Isolation>,
}

crate::word_enum! {
    #[derive(Default)]
    OnTimeout, "action on time-out" {
        #[default]
        Kill = "kill",
        Pause = "pause",
        /// Pause, keeping the files but not the memory.
        PauseFiles = "pause_files",
    }
}

/// How traffic that carries no key reaches the sandbox.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ingress {
    /// Ports demand the traffic token.
    pub private_ports: bool,
    /// Replaces the `Host` header; `${PORT}` stands for the port.
    pub mask_host: Option<String>,
    /// Ports on which the guest speaks TLS.
    pub https_ports: Vec<u16>,
}

crate::word_enum! {
    StartPath, "start path" {
        Pool = "pool",
        Restore = "restore",
        Boot = "boot",
    }
}

crate::word_enum! {
    EndCause, "cause" {
        Killed = "killed",
        Expired = "expired",
        OutOfMemory = "out_of_memory",
        Crashed = "crashed",
        /// Its host no longer has it, and did not say why.
        Lost = "lost",
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct End {
    pub cause: EndCause,
    /// For the user, such as "it ran out of memory (limit 256 MiB)".
    pub reason: String,
    pub at: DateTime<Utc>,
}

/// Which sandboxes a listing holds.
#[derive(Clone, Debug, Default)]
pub struct SandboxFilter {
    /// Empty means all but `Ended`.
    pub states: Vec<State>,
    /// Every pair must be present.
    pub metadata: Pairs,
    pub template: Option<String>,
    pub started_after: Option<DateTime<Utc>>,
    pub oldest_first: bool,
}
