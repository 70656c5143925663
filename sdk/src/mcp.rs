//! The team's MCP servers. Adding, authorizing and removing them is for administrators.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::client::Page;
use crate::{Client, Result, Sandbox, VolumeMount};

/// A registered or built-in server. It has either `stdio` or `remote`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct McpServer {
    /// What sandboxes and rules know it by.
    pub name: String,
    /// How it is started.
    pub stdio: Option<McpProgram>,
    /// Where it is.
    pub remote: Option<McpRemote>,
    /// The person whose OAuth grant it is used with.
    pub authorized_by: Option<String>,
    /// `None` for a built-in server.
    pub created_at: Option<DateTime<Utc>>,
}

/// A server that speaks on its standard input and output.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct McpProgram {
    /// The program and its arguments.
    pub command: Vec<String>,
    /// Its variables, which the whole team can read.
    pub env: BTreeMap<String, String>,
    /// It runs in the sandbox that calls it, and not in one of its own.
    pub in_caller: bool,
    /// What its sandbox starts from. The default is `base`.
    pub template: Option<String>,
    /// All that its sandbox may reach.
    pub allow_out: Vec<String>,
    /// Each secret's placeholder is put in the variable of that name.
    pub secrets: Vec<String>,
    /// Volumes to mount in its sandbox.
    pub volumes: Vec<VolumeMount>,
    /// Its sandbox's memory. The default is the template's.
    pub memory_mib: Option<u32>,
}

/// A server that speaks streamable HTTP.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct McpRemote {
    /// Its endpoint.
    pub url: String,
    /// `${e2b.secrets.NAME}` in a value stands for that secret.
    pub headers: BTreeMap<String, String>,
}

/// How a new server is reached.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum McpTransport {
    /// It is started in a sandbox.
    Stdio(McpProgram),
    /// It runs elsewhere.
    Remote(McpRemote),
}

/// A tool as its server describes it, which is untrusted text.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct McpTool {
    /// What it is called by.
    pub name: String,
    /// What it says that it does.
    pub description: String,
    /// The JSON Schema of its arguments.
    pub input_schema: Value,
    /// What policy makes of a call: `allow`, `ask` or `deny`.
    pub action: String,
    /// The rule that says so, if one does.
    pub rule: Option<String>,
}

/// How to ask for an OAuth grant.
#[derive(Clone, Default, Serialize)]
pub struct NewMcpAuthorization {
    /// Where the person's browser is to bring the answer.
    pub redirect_uri: String,
    /// The default is what the server asks for.
    pub scope: Option<String>,
    /// Without one, Berth registers a client.
    pub client_id: Option<String>,
    /// That client's, if it has one.
    pub client_secret: Option<String>,
}

/// An OAuth flow under way.
#[derive(Clone, Debug, Deserialize)]
pub struct McpAuthorization {
    /// For the person to open.
    pub url: String,
    attempt: String,
}

impl Client {
    /// Registers a server, without starting or calling it.
    pub async fn add_mcp_server(&self, name: &str, transport: &McpTransport) -> Result<McpServer> {
        let mut body = json!(transport);
        body["name"] = json!(name);
        let call = self.call(Method::POST, &["mcp", "servers"])?;
        call.json_body(&body).json().await
    }

    /// The team's servers and the built-in ones.
    pub async fn mcp_servers(&self) -> Result<Vec<McpServer>> {
        let call = self.call(Method::GET, &["mcp", "servers"])?;
        call.json().await.map(|page: Page<_>| page.items)
    }

    /// One server, as it was registered.
    pub async fn mcp_server(&self, name: &str) -> Result<McpServer> {
        let call = self.call(Method::GET, &["mcp", "servers", name])?;
        call.json().await
    }

    /// Sandboxes lose it at once.
    pub async fn remove_mcp_server(&self, name: &str) -> Result<()> {
        let call = self.call(Method::DELETE, &["mcp", "servers", name])?;
        call.done().await
    }

    /// Asks a server for its tools. A stdio server is started for that.
    pub async fn inspect_mcp_server(&self, name: &str) -> Result<Vec<McpTool>> {
        let call = self.call(Method::POST, &["mcp", "servers", name, "inspect"])?;
        let page: Page<_> = call.without_deadline().json().await?;
        Ok(page.items)
    }

    /// Begins OAuth with a remote server.
    pub async fn begin_mcp_authorization(
        &self,
        name: &str,
        request: &NewMcpAuthorization,
    ) -> Result<McpAuthorization> {
        let call = self.call(Method::POST, &["mcp", "servers", name, "authorization"])?;
        call.json_body(request).json().await
    }

    /// Takes the query that the person's browser brought to the redirect URI.
    pub async fn finish_mcp_authorization(
        &self,
        name: &str,
        begun: &McpAuthorization,
        query: &str,
    ) -> Result<McpServer> {
        let call = self.call(Method::PUT, &["mcp", "servers", name, "authorization"])?;
        let body = json!({ "attempt": begun.attempt, "query": query });
        call.json_body(&body).json().await
    }
}

impl Sandbox {
    /// Gives the JSON-RPC response of one of its servers to a request such as `tools/call`. The
    /// team's rules apply, so it may wait for a person.
    pub async fn mcp_request(&self, server: &str, method: &str, params: &Value) -> Result<Value> {
        let call = self
            .call(Method::POST, &["mcp", server])?
            .without_deadline();
        let request = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
        call.json_body(&request).json().await
    }
}
