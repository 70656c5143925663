//! The audit trail: one ordered chain of events for each team.

mod chain;

use chrono::{DateTime, SubsecRound, Utc};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub use self::chain::{ChainKey, Fault, Link, Walk};
use crate::SandboxId;

/// The actor of what nobody asked for, such as an expiry.
pub const SYSTEM: &str = "system";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    /// An event that arrives twice is known by this.
    pub id: Uuid,
    /// In whole microseconds, as Postgres keeps it.
    pub time: DateTime<Utc>,
    pub kind: String,
    pub actor: String,
    pub sandbox: Option<String>,
    pub outcome: String,
    /// A JSON object.
    pub detail: String,
}

impl Event {
    /// Something that `actor` has just done, with the outcome `ok`.
    pub fn new(kind: &str, actor: &str, detail: serde_json::Value) -> Self {
        Self {
            id: Uuid::now_v7(),
            time: Utc::now().trunc_subsecs(6),
            kind: kind.to_owned(),
            actor: actor.to_owned(),
            sandbox: None,
            outcome: "ok".to_owned(),
            detail: detail.to_string(),
        }
    }

    pub fn of_sandbox(self, sandbox: &SandboxId) -> Self {
        let sandbox = Some(sandbox.to_string());
        Self { sandbox, ..self }
    }

    pub fn with_outcome(self, outcome: &str) -> Self {
        let outcome = outcome.to_owned();
        Self { outcome, ..self }
    }
}

/// An event with its place in the chain, as it was read back. Nothing about it is trusted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    /// Counts from 1, without gaps.
    pub seq: i64,
    pub event: Event,
    pub hash: Vec<u8>,
}

/// Which rows a listing holds. Every field that is set must match.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub sandbox: Option<String>,
    /// A kind such as `egress.request`, or a family such as `egress`.
    pub kind: Option<String>,
    pub actor: Option<String>,
    pub outcome: Option<String>,
    pub since: Option<DateTime<Utc>>,
    pub until: Option<DateTime<Utc>>,
    pub after_seq: Option<i64>,
    pub before_seq: Option<i64>,
    pub newest_first: bool,
}
