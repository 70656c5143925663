//! What a team may use, and what it has used.

use chrono::{DateTime, Utc};
use serde::Serialize;

use crate::TeamId;

/// `None` means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Quota {
    pub sandboxes: Option<u32>,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
    pub stored_mib: Option<u32>,
    pub requests_per_second: Option<u32>,
}

/// What counts against a quota at this moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct InUse {
    pub sandboxes: u64,
    pub cpus: u64,
    pub memory_mib: u64,
    pub stored_mib: u64,
}

crate::word_enum! {
    /// The length of a period, in UTC. Postgres knows the same words.
    Step, "step" {
        Hour = "hour",
        Day = "day",
        Month = "month",
    }
}

/// One team's use in one period.
#[derive(Clone, Debug, PartialEq)]
pub struct Usage {
    pub team: TeamId,
    pub team_name: String,
    pub start: DateTime<Utc>,
    pub sandboxes_created: u64,
    pub sandbox_hours: f64,
    pub cpu_hours: f64,
    pub memory_gib_hours: f64,
    pub stored_gib_hours: f64,
}

/// Hours that start in `since..until`, gathered into periods of `step`.
#[derive(Clone, Copy, Debug)]
pub struct UsageFilter {
    pub since: Option<DateTime<Utc>>,
    pub until: Option<DateTime<Utc>>,
    pub step: Step,
    pub all_teams: bool,
}
