//! Looking at a running sandbox: its ports, its log and its use of resources.

use chrono::{DateTime, Utc};
use reqwest::Method;
use serde::{Deserialize, Serialize};

use crate::client::Page;
use crate::{Result, Sandbox};

/// A TCP port on which something in the sandbox listens.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Port {
    /// Its number.
    pub port: u32,
    /// The address in the sandbox to which it is bound.
    pub address: String,
    /// The host name that leads to it, if the installation has a sandbox domain.
    pub host: Option<String>,
}

/// One line of a sandbox's log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LogLine {
    /// When it was written, to the millisecond.
    pub time: DateTime<Utc>,
    /// `debug`, `info`, `warn` or `error`.
    pub level: String,
    /// It may quote the sandbox, so treat it as untrusted text.
    pub message: String,
}

/// A sandbox's use of resources at one moment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Sample {
    /// When it was taken.
    pub time: DateTime<Utc>,
    /// Of the sandbox's own CPUs together.
    pub cpu_percent: f32,
    /// Memory in use.
    pub memory_used_bytes: u64,
    /// Memory that holds cached files.
    pub memory_cached_bytes: u64,
    /// The size of what it has written.
    pub disk_used_bytes: u64,
}

impl Sandbox {
    /// The ports on which something listens.
    pub async fn ports(&self) -> Result<Vec<Port>> {
        let call = self.call(Method::GET, &["ports"])?;
        call.json().await.map(|page: Page<_>| page.items)
    }

    /// Its log, oldest first, from `since` on.
    pub async fn logs(&self, since: Option<DateTime<Utc>>) -> Result<Vec<LogLine>> {
        let call = self
            .call(Method::GET, &["logs"])?
            .query(&[("since", since)]);
        call.json().await.map(|page: Page<_>| page.items)
    }

    /// Its recent use of resources, oldest first.
    pub async fn metrics(&self) -> Result<Vec<Sample>> {
        let call = self.call(Method::GET, &["metrics"])?;
        call.json().await.map(|page: Page<_>| page.items)
    }
}
