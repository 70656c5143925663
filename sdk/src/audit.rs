//! The team's audit trail.

use bytes::Bytes;
use chrono::{DateTime, Utc};
use futures::{Stream, TryStreamExt};
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::client::{Call, Page};
use crate::{Client, Error, Result};

const PAGE_ROWS: usize = 1000;
const FOLLOW_WAIT_SECONDS: u32 = 25;

/// One thing that happened.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AuditRow {
    /// Its place in the team's trail, from 1.
    pub seq: i64,
    /// When it happened, by the clock of the machine that saw it.
    pub time: DateTime<Utc>,
    /// Such as `command.start` or `egress.request`.
    pub kind: String,
    /// Who did it.
    pub actor: String,
    /// The ID of the sandbox that it concerns.
    pub sandbox: Option<String>,
    /// Such as `ok`, `allowed` or `denied`.
    pub outcome: String,
    /// An object whose fields depend on the kind.
    pub detail: Value,
}

/// Which rows to read. Every field that is set must match.
#[derive(Clone, Debug, Default, Serialize)]
pub struct AuditFilter {
    /// An ID, or the name of a sandbox that is still remembered.
    pub sandbox: Option<String>,
    /// A kind, or a family such as `egress`.
    pub kind: Option<String>,
    /// Such as `key:default`.
    pub actor: Option<String>,
    /// Such as `denied`.
    pub outcome: Option<String>,
    /// From this time on.
    pub since: Option<DateTime<Utc>>,
    /// Before this time.
    pub until: Option<DateTime<Utc>>,
}

/// The form of an export.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum AuditFormat {
    /// One JSON object on each line.
    Jsonl,
    /// For spreadsheets, which read every cell as text.
    Csv,
}

/// What a check of the trail found.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verification {
    /// Whether every row is as it was written, and none is missing.
    pub intact: bool,
    /// What is wrong, for people.
    pub faults: Vec<String>,
    /// Retention has removed the rows up to here.
    pub pruned_through: i64,
    /// The last row that was checked.
    pub last_seq: i64,
    /// Rows up to here are under a signed checkpoint.
    pub checkpointed_through: i64,
    /// Verifies the checkpoints: Ed25519, in hex.
    pub public_key: String,
}

impl Client {
    /// The last `count` rows that match, oldest first.
    pub async fn audit(&self, filter: &AuditFilter, count: usize) -> Result<Vec<AuditRow>> {
        let mut rows: Vec<AuditRow> = Vec::new();
        while rows.len() < count {
            let limit = PAGE_ROWS.min(count - rows.len());
            let call = self.audit_page(filter, rows.last().map(|row| row.seq), limit)?;
            let page: Page<_> = call.query(&[("newest_first", true)]).json().await?;
            rows.extend(page.items);
            if page.next_cursor.is_none() {
                break;
            }
        }
        rows.reverse();
        Ok(rows)
    }

    /// Waits until rows after `seq` match, and gives the first of them. To follow the trail, call
    /// it again with the last one's `seq`.
    pub async fn audit_after(&self, filter: &AuditFilter, seq: i64) -> Result<Vec<AuditRow>> {
        loop {
            let call = self.audit_page(filter, Some(seq), PAGE_ROWS)?;
            let page: Page<_> = call
                .query(&[("wait_seconds", FOLLOW_WAIT_SECONDS)])
                .json()
                .await?;
            if !page.items.is_empty() {
                return Ok(page.items);
            }
        }
    }

    fn audit_page(&self, filter: &AuditFilter, cursor: Option<i64>, limit: usize) -> Result<Call> {
        let call = self.call(Method::GET, &["audit"])?.query(filter);
        Ok(call.query(&[("cursor", cursor)]).query(&[("limit", limit)]))
    }

    /// Every row that matches, as the bytes of a file.
    pub async fn export_audit(
        &self,
        filter: &AuditFilter,
        format: AuditFormat,
    ) -> Result<impl Stream<Item = Result<Bytes>> + use<>> {
        let call = self.call(Method::GET, &["audit", "export"])?.query(filter);
        let response = call
            .query(&[("format", format)])
            .without_deadline()
            .send()
            .await?;
        Ok(response.bytes_stream().map_err(Error::from_http))
    }

    /// Checks the whole trail. Finding a fault is not an error.
    pub async fn verify_audit(&self) -> Result<Verification> {
        let call = self.call(Method::POST, &["audit", "verify"])?;
        call.without_deadline().json().await
    }
}
