//! The columns of a sandbox, and how they become its record.

use berth_model::{End, HostId, Lifecycle, Resources, Sandbox, SnapshotId, TeamId};
use chrono::{DateTime, Utc};
use serde_json::Value;
use uuid::Uuid;

use crate::StoreError;
use crate::error::{number, parse};

/// A checked query for `SandboxRow`s, whose columns go between the two pieces of SQL.
/// The second may be several, as `["a" + "b"]`.
macro_rules! sandbox_query {
    ($before:tt, [$($after:tt)+] $(, $argument:expr)* $(,)?) => {
        sqlx::query_as!(
            $crate::sandbox_row::SandboxRow,
            $before
                + " id, team, name, template, cpus, memory_mib, disk_mib, metadata, settings, wanted,
                    observed, generation, host, isolation, start_path, created_by, started_at,
                    deadline, ended_at, end_cause, end_reason, snapshot "
                + $($after)+
            $(, $argument)*
        )
    };
    ($before:tt, $after:tt $(, $argument:expr)* $(,)?) => {
        $crate::sandbox_row::sandbox_query!($before, [$after] $(, $argument)*)
    };
}
pub(crate) use sandbox_query;

pub(crate) struct SandboxRow {
    pub id: String,
    pub team: Uuid,
    pub name: Option<String>,
    pub template: String,
    pub cpus: i32,
    pub memory_mib: i32,
    pub disk_mib: i32,
    pub metadata: Value,
    pub settings: Value,
    pub wanted: String,
    pub observed: String,
    pub generation: i64,
    pub host: Uuid,
    pub isolation: String,
    pub start_path: Option<String>,
    pub created_by: String,
    pub started_at: DateTime<Utc>,
    pub deadline: DateTime<Utc>,
    pub ended_at: Option<DateTime<Utc>>,
    pub end_cause: Option<String>,
    pub end_reason: Option<String>,
    pub snapshot: Option<Uuid>,
}

impl TryFrom<SandboxRow> for Sandbox {
    type Error = StoreError;

    fn try_from(row: SandboxRow) -> Result<Self, StoreError> {
        let end = match (row.end_cause, row.end_reason, row.ended_at) {
            (Some(cause), Some(reason), Some(at)) => {
                let cause = parse(&cause)?;
                Some(End { cause, reason, at })
            }
            _ => None,
        };
        Ok(Self {
            id: parse(&row.id)?,
            team: TeamId(row.team),
            name: row.name,
            template: row.template,
            snapshot: row.snapshot.map(SnapshotId),
            resources: Resources {
                cpus: number(row.cpus)?,
                memory_mib: number(row.memory_mib)?,
                disk_mib: number(row.disk_mib)?,
            },
            metadata: serde_json::from_value(row.metadata).map_err(StoreError::value)?,
            settings: serde_json::from_value(row.settings).map_err(StoreError::value)?,
            lifecycle: Lifecycle {
                wanted: parse(&row.wanted)?,
                observed: parse(&row.observed)?,
                generation: number(row.generation)?,
            },
            host: HostId(row.host),
            isolation: parse(&row.isolation)?,
            start_path: row.start_path.as_deref().map(parse).transpose()?,
            created_by: row.created_by,
            started_at: row.started_at,
            deadline: row.deadline,
            end,
        })
    }
}

pub(crate) fn one(row: Option<SandboxRow>) -> Result<Option<Sandbox>, StoreError> {
    row.map(Sandbox::try_from).transpose()
}

pub(crate) fn all(rows: Vec<SandboxRow>) -> Result<Vec<Sandbox>, StoreError> {
    rows.into_iter().map(Sandbox::try_from).collect()
}
