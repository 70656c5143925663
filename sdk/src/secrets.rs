//! The team's secrets, whose values go in and never come back.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use reqwest::Method;
use serde::{Deserialize, Serialize};

use crate::{Client, Result};

/// Everything about a secret but its value.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Secret {
    /// Starts with `sec_`.
    pub id: String,
    /// Case does not tell two names apart.
    pub name: String,
    /// Counts the values that it has had.
    pub version: u32,
    /// The hosts that may receive it. With none, any key of the team can read it.
    pub hosts: Vec<String>,
    /// Labels for people.
    pub metadata: BTreeMap<String, String>,
    /// When its value stops being sent.
    pub expires_at: Option<DateTime<Utc>>,
    /// When it was first set.
    pub created_at: DateTime<Utc>,
    /// When it last changed.
    pub updated_at: DateTime<Utc>,
}

/// A change to a secret. What is `None` stays as it is.
#[derive(Clone, Default, Serialize)]
pub struct SecretChange {
    /// Makes a new version.
    pub value: Option<String>,
    /// Of that value, which otherwise never expires.
    pub expires_at: Option<DateTime<Utc>>,
    /// Only an administrator can change these.
    pub hosts: Option<Vec<String>>,
    /// Replaces all labels.
    pub metadata: Option<BTreeMap<String, String>>,
}

impl Client {
    /// Every secret, by name.
    pub async fn secrets(&self) -> Result<Vec<Secret>> {
        self.list_all(&["secrets"], &()).await
    }

    /// Creates or changes a secret, also for running sandboxes.
    pub async fn set_secret(&self, name: &str, change: &SecretChange) -> Result<Secret> {
        let call = self.call(Method::PUT, &["secrets", name])?;
        call.json_body(change).json().await
    }

    /// Removes a secret, also from running sandboxes.
    pub async fn remove_secret(&self, name: &str) -> Result<()> {
        self.call(Method::DELETE, &["secrets", name])?.done().await
    }
}
