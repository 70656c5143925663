//! What the team may use, and what it has used.

use bytes::Bytes;
use chrono::{DateTime, Utc};
use reqwest::Method;
use serde::{Deserialize, Serialize};

use crate::{Client, Result};

/// The most that a team may use. `None` means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct QuotaLimits {
    /// Sandboxes that run or are starting.
    pub sandboxes: Option<u32>,
    /// Of those sandboxes together.
    pub cpus: Option<u32>,
    /// Of those sandboxes together.
    pub memory_mib: Option<u32>,
    /// Paused sandboxes, snapshots, templates and volumes.
    pub stored_mib: Option<u32>,
    /// For the team's programs together, and again for its people.
    pub requests_per_second: Option<u32>,
}

/// What counts against the limits now.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct InUse {
    /// Sandboxes that run or are starting.
    pub sandboxes: u64,
    /// Of those sandboxes together.
    pub cpus: u64,
    /// Of those sandboxes together.
    pub memory_mib: u64,
    /// Paused sandboxes, snapshots, templates and volumes.
    pub stored_mib: u64,
}

/// A team's limits, and how near it is to them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Quota {
    /// The most that it may use.
    pub limits: QuotaLimits,
    /// What it uses.
    pub in_use: InUse,
}

/// Which usage to read.
#[derive(Clone, Debug, Default, Serialize)]
pub struct UsageFilter {
    /// Counts the hours that start at this time or later.
    pub since: Option<DateTime<Utc>>,
    /// Counts the hours that start before this time.
    pub until: Option<DateTime<Utc>>,
    /// `hour`, `day` (the default) or `month`, in UTC.
    pub step: Option<String>,
    /// Every team's. Only an operator may ask for it.
    pub all_teams: bool,
}

/// What one team held in one period.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// The team's name.
    pub team: String,
    /// When the period starts.
    pub start: DateTime<Utc>,
    /// Sandboxes that ran for the first time.
    pub sandboxes_created: u64,
    /// The time that sandboxes ran, added up.
    pub sandbox_hours: f64,
    /// That time, weighted by their CPUs.
    pub cpu_hours: f64,
    /// That time, weighted by their memory.
    pub memory_gib_hours: f64,
    /// What was stored, times how long.
    pub stored_gib_hours: f64,
}

impl Client {
    /// The team's quota.
    pub async fn quota(&self) -> Result<Quota> {
        self.call(Method::GET, &["quota"])?.json().await
    }

    /// Replaces the team's limits. Only an operator may.
    pub async fn set_quota(&self, limits: QuotaLimits) -> Result<Quota> {
        let call = self.call(Method::PUT, &["quota"])?;
        call.json_body(&limits).json().await
    }

    /// Every period in which something was used, oldest first.
    pub async fn usage(&self, filter: &UsageFilter) -> Result<Vec<Usage>> {
        self.list_all(&["usage"], filter).await
    }

    /// The same periods, as a CSV file.
    pub async fn export_usage(&self, filter: &UsageFilter) -> Result<Bytes> {
        let call = self.call(Method::GET, &["usage", "export"])?;
        call.query(filter).bytes().await
    }
}
