//! What the gateway and its host agent hand each other.

use std::fmt;

use async_trait::async_trait;
use berth_model::SandboxId;
use serde::{Deserialize, Serialize};

#[async_trait]
pub trait Events: Send + Sync + 'static {
    /// The gateway acts only once this has returned, and refuses the action if it fails.
    async fn record(
        &self,
        sandbox: &SandboxId,
        kind: &'static str,
        outcome: &'static str,
        detail: serde_json::Value,
    ) -> Result<(), EventError>;

    /// Returns when a person has decided. Dropping the future withdraws the request.
    async fn ask(&self, sandbox: &SandboxId, request: HeldRequest) -> Result<Answer, EventError>;

    /// Gives the response to a JSON-RPC request. An empty `server` means all of the sandbox's.
    /// Dropping the future cancels the request.
    async fn mcp(
        &self,
        sandbox: &SandboxId,
        server: String,
        json: String,
    ) -> Result<String, EventError>;

    async fn identity_token(
        &self,
        sandbox: &SandboxId,
        name: &str,
    ) -> Result<IdentityToken, EventError>;
}

/// Its text is shown to the guest.
#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
#[error("{0}")]
pub struct EventError(pub String);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HeldRequest {
    pub method: String,
    pub url: String,
    /// Already masked.
    pub headers: Vec<(String, String)>,
    pub body_start: Vec<u8>,
    pub body_continues: bool,
    pub rule: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Answer {
    /// The approval's ID.
    pub approval: String,
    pub verdict: Verdict,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    Approved,
    Denied,
    Expired,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct IdentityToken {
    pub token: String,
    pub expires_unix_ms: i64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Secret {
    pub name: String,
    pub value: String,
    /// What stands for the value in the guest. Empty if only header rules use it.
    pub placeholder: String,
    /// Host patterns that may receive it. Empty means any.
    pub hosts: Vec<String>,
    /// Zero means never.
    pub expires_unix_ms: i64,
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Secret({})", self.name)
    }
}
