//! What our APIs show of sandboxes and what is in them. These fields are permanent.

use std::collections::BTreeMap;

use berth_proto::{guest, host};
use chrono::{DateTime, Utc};
use serde::Serialize;
use utoipa::ToSchema;

use super::volumes::VolumeMount;

#[derive(Serialize, ToSchema)]
pub(crate) struct Sandbox {
    pub id: String,
    pub name: Option<String>,
    /// Its template's ID.
    pub template: String,
    /// What that template was called when the sandbox was made, if it had a name.
    pub template_name: Option<String>,
    /// `starting`, `running`, `paused` or `ended`.
    pub state: &'static str,
    /// `firecracker` or `gvisor`.
    pub isolation: &'static str,
    /// `pool`, `restore` or `boot`, once it has started.
    pub started_from: Option<&'static str>,
    pub cpus: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
    pub created_at: DateTime<Utc>,
    pub expires_at: DateTime<Utc>,
    pub metadata: BTreeMap<String, String>,
    pub volumes: Vec<VolumeMount>,
    /// As the audit trail names actors.
    pub created_by: String,
    pub end: Option<SandboxEnd>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct SandboxEnd {
    pub at: DateTime<Utc>,
    /// Such as `killed`, `expired`, `out_of_memory`, `crashed` or `lost`.
    pub cause: &'static str,
    /// For people.
    pub reason: String,
}

impl From<berth_model::Sandbox> for Sandbox {
    fn from(sandbox: berth_model::Sandbox) -> Self {
        Self {
            id: sandbox.id.to_string(),
            state: sandbox.state().as_str(),
            name: sandbox.name,
            template: sandbox.template,
            template_name: sandbox.settings.template_name,
            isolation: sandbox.isolation.as_str(),
            started_from: sandbox.start_path.map(|path| path.as_str()),
            cpus: sandbox.resources.cpus,
            memory_mib: sandbox.resources.memory_mib,
            disk_mib: sandbox.resources.disk_mib,
            created_at: sandbox.started_at,
            expires_at: sandbox.deadline,
            metadata: sandbox.metadata,
            created_by: sandbox.created_by,
            end: sandbox.end.map(|end| SandboxEnd {
                at: end.at,
                cause: end.cause.as_str(),
                reason: end.reason,
            }),
            volumes: Vec::from_iter(sandbox.settings.volumes.into_iter().map(Into::into)),
        }
    }
}

/// A command that was started through an API and still runs.
#[derive(Serialize, ToSchema)]
pub(crate) struct Process {
    pub pid: u32,
    pub argv: Vec<String>,
}

impl Process {
    pub fn new(pid: u32, command: guest::Command) -> Self {
        let argv = [command.program].into_iter().chain(command.args).collect();
        Self { pid, argv }
    }
}

impl From<guest::Process> for Process {
    fn from(process: guest::Process) -> Self {
        Self::new(process.pid, process.command.unwrap_or_default())
    }
}

#[derive(Clone, Copy, Serialize, ToSchema)]
pub(crate) struct ExitStatus {
    /// As a shell gives it: 128 plus the signal's number, if a signal ended the command.
    pub exit_code: i32,
    pub signal: Option<i32>,
    pub timed_out: bool,
    pub out_of_memory: bool,
}

impl From<guest::Exit> for ExitStatus {
    fn from(exit: guest::Exit) -> Self {
        let signal = (exit.signal != 0).then_some(exit.signal);
        Self {
            exit_code: signal.map_or(exit.code, |signal| signal.saturating_add(128)),
            signal,
            timed_out: exit.timed_out,
            out_of_memory: exit.out_of_memory,
        }
    }
}

/// The sandbox's own report of a file.
#[derive(Serialize, ToSchema)]
pub(crate) struct FileInfo {
    pub name: String,
    pub path: String,
    /// `file`, `directory` or `other`. A symlink has its target's kind.
    pub kind: &'static str,
    pub size: u64,
    /// Permission bits.
    pub mode: u32,
    pub owner: String,
    pub group: String,
    pub modified_at: DateTime<Utc>,
    pub symlink_target: Option<String>,
}

impl From<guest::Entry> for FileInfo {
    fn from(entry: guest::Entry) -> Self {
        Self {
            kind: match entry.kind() {
                guest::FileKind::File => "file",
                guest::FileKind::Directory => "directory",
                guest::FileKind::Other => "other",
            },
            name: entry.name,
            path: entry.path,
            size: entry.size,
            mode: entry.mode,
            owner: entry.owner,
            group: entry.group,
            modified_at: DateTime::from_timestamp_nanos(entry.modified_unix_nanos),
            symlink_target: entry.symlink_target,
        }
    }
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Port {
    pub port: u32,
    /// The address in the sandbox to which it is bound.
    pub address: String,
    /// The host name that leads to it, if the installation has a sandbox domain.
    pub host: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct LogLine {
    pub time: DateTime<Utc>,
    /// `debug`, `info`, `warn` or `error`.
    pub level: String,
    pub message: String,
}

impl From<host::LogLine> for LogLine {
    fn from(line: host::LogLine) -> Self {
        Self {
            time: DateTime::from_timestamp_millis(line.unix_ms).unwrap_or_default(),
            level: line.level,
            message: line.message,
        }
    }
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Sample {
    pub time: DateTime<Utc>,
    /// Of the sandbox's own CPUs together.
    pub cpu_percent: f32,
    pub memory_used_bytes: u64,
    pub memory_cached_bytes: u64,
    pub disk_used_bytes: u64,
}

impl From<host::Sample> for Sample {
    fn from(sample: host::Sample) -> Self {
        Self {
            time: DateTime::from_timestamp_millis(sample.unix_ms).unwrap_or_default(),
            cpu_percent: sample.cpu_percent,
            memory_used_bytes: sample.memory_used_bytes,
            memory_cached_bytes: sample.memory_cached_bytes,
            disk_used_bytes: sample.disk_used_bytes,
        }
    }
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Pool {
    pub template: String,
    /// On all hosts together.
    pub ready: u32,
    /// For each host.
    pub target: u32,
}

impl From<berth_scheduler::Pool> for Pool {
    fn from(pool: berth_scheduler::Pool) -> Self {
        Self {
            template: pool.template,
            ready: pool.ready,
            target: pool.target,
        }
    }
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Snapshot {
    /// Serves as the `template` of a create.
    pub id: String,
    /// The ID of the sandbox that it was taken of.
    pub sandbox: Option<String>,
    pub has_memory: bool,
    /// What it added to the store, beyond what it shares with others.
    pub bytes_stored: u64,
    pub created_at: DateTime<Utc>,
}

impl From<berth_model::template::Version> for Snapshot {
    fn from(version: berth_model::template::Version) -> Self {
        Self {
            id: version.reference(),
            sandbox: version.source_sandbox.map(|id| id.to_string()),
            has_memory: version.has_memory,
            bytes_stored: version.bytes_stored,
            created_at: version.created_at,
        }
    }
}
