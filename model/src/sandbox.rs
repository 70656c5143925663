//! The record of a sandbox.

use std::collections::BTreeMap;

use chrono::{DateTime, TimeDelta, Utc};
use serde::{Deserialize, Serialize};

use crate::volume::VolumeMount;
use crate::{HostId, Isolation, Lifecycle, Resources, SandboxId, SnapshotId, State, TeamId};

/// Metadata or environment variables.
pub type Pairs = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sandbox {
    pub id: SandboxId,
    pub team: TeamId,
    /// Unique among the team's sandboxes that have not ended.
    pub name: Option<String>,
    pub template: String,
    /// What it was last started from or paused into. `None` means `base`.
    pub snapshot: Option<SnapshotId>,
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

    pub fn is_due_to_pause(&self, now: DateTime<Utc>) -> bool {
        let pauses = self.settings.on_timeout != OnTimeout::Kill;
        pauses && self.state() == State::Running && self.deadline <= now
    }

    /// When its host ends it. A pause needs the control plane and the store, so one that is due
    /// gets a day in which to succeed.
    pub fn host_deadline(&self) -> DateTime<Utc> {
        match self.settings.on_timeout {
            OnTimeout::Kill => self.deadline,
            OnTimeout::Pause | OnTimeout::PauseFiles => self.deadline + TimeDelta::days(1),
        }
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
    /// From its template, which may be gone when it is resumed.
    pub default_user: String,
    pub default_workdir: String,
    /// What its template was called when it was made. A snapshot need not have a name.
    pub template_name: Option<String>,
    pub volumes: Vec<VolumeMount>,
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
    /// Part of the ID, name, template or creator, or of a label as `KEY=VALUE`, in any case.
    pub search: Option<String>,
    pub started_after: Option<DateTime<Utc>>,
    pub oldest_first: bool,
}
