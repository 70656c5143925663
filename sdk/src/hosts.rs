//! The fleet's hosts. Only an operator may make these calls.

use std::time::Duration;

use chrono::{DateTime, Utc};
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::client::Page;
use crate::{Client, Result};

/// A machine that runs sandboxes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Host {
    /// Its ID.
    pub id: String,
    /// Its name, which another host may have too.
    pub name: String,
    /// Where replicas reach it.
    pub address: String,
    /// `joining`, `ready`, `silent` or `lost`.
    pub state: String,
    /// Whether its sandboxes are being moved to other hosts, or have been.
    pub draining: bool,
    /// `gvisor` or `firecracker`, once it has reported.
    pub isolation: Option<String>,
    /// The version of that runtime.
    pub runtime_version: String,
    /// How many sandboxes it holds.
    pub sandboxes: u64,
    /// How many it may.
    pub max_sandboxes: u32,
    /// The sum of their memory limits.
    pub memory_claimed_mib: u64,
    /// The most that those may add up to.
    pub memory_mib: u64,
    /// How many sandboxes wait in its pools.
    pub pooled: u32,
    /// When it last reported.
    pub seen_at: Option<DateTime<Utc>>,
}

/// Lets one host join.
#[derive(Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct JoinToken {
    /// For `berth host --join-token`.
    pub token: String,
    /// When it stops working, if it has not been used.
    pub expires_at: DateTime<Utc>,
}

impl Client {
    /// Every host, by name.
    pub async fn hosts(&self) -> Result<Vec<Host>> {
        let call = self.call(Method::GET, &["hosts"])?;
        call.json().await.map(|page: Page<_>| page.items)
    }

    /// Starts to move a host's sandboxes to other hosts. It is done when the host holds none.
    pub async fn drain_host(&self, id_or_name: &str) -> Result<Host> {
        self.call(Method::POST, &["hosts", id_or_name, "drain"])?
            .json()
            .await
    }

    /// Lets a host take sandboxes again.
    pub async fn undrain_host(&self, id_or_name: &str) -> Result<Host> {
        self.call(Method::POST, &["hosts", id_or_name, "undrain"])?
            .json()
            .await
    }

    /// Removes a host for good. One that holds sandboxes needs `force`, and they are lost.
    pub async fn remove_host(&self, id_or_name: &str, force: bool) -> Result<()> {
        let call = self.call(Method::DELETE, &["hosts", id_or_name])?;
        call.query(&[("force", force)]).done().await
    }

    /// Makes a token that is valid for an hour, or for as long as is asked.
    pub async fn join_token(&self, valid: Option<Duration>) -> Result<JoinToken> {
        let body = json!({ "valid_seconds": valid.map(|valid| valid.as_secs()) });
        self.call(Method::POST, &["join-tokens"])?
            .json_body(&body)
            .json()
            .await
    }
}
