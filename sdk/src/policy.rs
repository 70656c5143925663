//! The team's policy, and what a sandbox asks of the network.

use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Client, Result, Sandbox};

/// A team's policy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Policy {
    /// The TOML file, as it was applied.
    pub text: String,
    /// 0 for the built-in policy, and one more with each change.
    pub version: u64,
}

/// What policy makes of a request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Decision {
    /// `allow`, `deny` or `ask`.
    pub action: String,
    /// The rule that decided, if one did.
    pub rule: Option<String>,
    /// Why, and for a refusal how to allow it.
    pub reason: String,
}

impl Client {
    /// The policy in force.
    pub async fn policy(&self) -> Result<Policy> {
        self.call(Method::GET, &["policy"])?.json().await
    }

    /// Replaces the policy, also for running sandboxes. Only an administrator may.
    pub async fn apply_policy(&self, text: &str) -> Result<Policy> {
        let call = self.call(Method::PUT, &["policy"])?;
        call.json_body(&json!({ "text": text })).json().await
    }

    /// The organisation's policy, which caps every team's.
    pub async fn organisation_policy(&self) -> Result<Policy> {
        let call = self.call(Method::GET, &["organisation", "policy"])?;
        call.json().await
    }

    /// Replaces the organisation's policy, also for running sandboxes. Only an operator may.
    pub async fn apply_organisation_policy(&self, text: &str) -> Result<Policy> {
        let call = self.call(Method::PUT, &["organisation", "policy"])?;
        call.json_body(&json!({ "text": text })).json().await
    }

    /// Adds a host to the policy's default. Only an administrator may.
    pub async fn allow_host(&self, host: &str) -> Result<Policy> {
        let call = self.call(Method::POST, &["policy", "allow"])?;
        call.json_body(&json!({ "host": host })).json().await
    }

    /// Closes a host to every sandbox of the team. Only an administrator may.
    pub async fn deny_host(&self, host: &str) -> Result<Policy> {
        let call = self.call(Method::POST, &["policy", "deny"])?;
        call.json_body(&json!({ "host": host })).json().await
    }

    /// What would become of a request from `sandbox`, or from one that asked for nothing.
    pub async fn check_policy(
        &self,
        method: &str,
        url: &str,
        sandbox: Option<&str>,
    ) -> Result<Decision> {
        let question = json!({ "method": method, "url": url, "sandbox": sandbox });
        let call = self.call(Method::POST, &["policy", "check"])?;
        call.json_body(&question).json().await
    }
}

impl Sandbox {
    /// What it has asked of the network, in the fields of E2B's `network`.
    pub async fn network(&self) -> Result<Value> {
        self.call(Method::GET, &["network"])?.json().await
    }

    /// Replaces what it asks of the network, such as with `{"allowOut": ["example.com"]}`.
    pub async fn set_network(&self, network: &Value) -> Result<()> {
        let call = self.call(Method::PUT, &["network"])?;
        call.json_body(network).done().await
    }
}
