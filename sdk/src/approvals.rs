//! Requests that wait for a person.

use chrono::{DateTime, Utc};
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{Client, Result};

/// A request that an `ask` rule has held.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Approval {
    /// What to approve or deny it by.
    pub id: String,
    /// The ID of the sandbox that sent it.
    pub sandbox: String,
    /// Who created that sandbox.
    pub started_by: String,
    /// The rule that holds it.
    pub rule: String,
    /// Set for a call of an MCP tool, whose body is all of its arguments.
    pub tool: Option<HeldTool>,
    /// Its HTTP method.
    pub method: String,
    /// Where it would go.
    pub url: String,
    /// Names and values, with credentials masked.
    pub headers: Vec<(String, String)>,
    /// The start of its body.
    pub body_start: String,
    /// Whether the body is longer than that.
    pub body_continues: bool,
    /// `waiting`, `approved`, `denied`, `expired` or `withdrawn`.
    pub state: String,
    /// How far an approval reaches.
    pub scope: ApprovalScope,
    /// The person who decided.
    pub decided_by: Option<String>,
    /// When it was held.
    pub created_at: DateTime<Utc>,
    /// When silence becomes a refusal.
    pub expires_at: DateTime<Utc>,
}

/// The tool that a held call is for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeldTool {
    /// The MCP server's name.
    pub server: String,
    /// The tool's.
    pub name: String,
}

/// How far an approval reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ApprovalScope {
    /// This request alone.
    Once,
    /// Every request that the same rule holds, for the life of the sandbox.
    Sandbox,
}

impl Client {
    /// The requests that wait, oldest first.
    pub async fn approvals(&self) -> Result<Vec<Approval>> {
        self.list_all(&["approvals"], &()).await
    }

    /// One request, also once it is decided.
    pub async fn approval(&self, id: &str) -> Result<Approval> {
        self.call(Method::GET, &["approvals", id])?.json().await
    }

    /// Lets a request go. Only a person may.
    pub async fn approve(&self, id: &str, scope: ApprovalScope) -> Result<Approval> {
        let call = self.call(Method::POST, &["approvals", id, "approve"])?;
        call.json_body(&json!({ "scope": scope })).json().await
    }

    /// Refuses a request. Only a person may.
    pub async fn deny(&self, id: &str) -> Result<Approval> {
        self.call(Method::POST, &["approvals", id, "deny"])?
            .json()
            .await
    }
}
