//! `mcp`: registering the servers that sandboxes may call, and serving sandboxes as tools.

mod add;
mod auth;
mod serve;
mod tools;

use anyhow::Result;
use berth_sdk::{Client, McpServer};
use clap::Subcommand;
use serde_json::json;

use crate::output::Output;

const SHOWN_DESCRIPTION_CHARS: usize = 80;

#[derive(Subcommand)]
pub enum Mcp {
    /// Register a server: a command that runs in a sandbox, or a URL
    Add(Box<add::Add>),
    /// List the team's servers
    Ls,
    /// Remove a server, with its OAuth tokens
    Rm { name: String },
    /// List a server's tools, and what policy makes of each
    Inspect { name: String },
    /// Authorize a remote server by OAuth, in your browser
    Auth(auth::Auth),
    /// Give an MCP client sandboxes as tools, on standard input and output
    Serve(serve::Serve),
}

impl Mcp {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        match self {
            Self::Add(add) => add.run(client, output).await,
            Self::Ls => {
                let headings = ["NAME", "RUNS", "CREDENTIALS", "SERVER"];
                output.table(&client.mcp_servers().await?, headings, cells)
            }
            Self::Rm { name } => {
                client.remove_mcp_server(&name).await?;
                output.item(&json!({ "name": name }), &name)
            }
            Self::Inspect { name } => {
                let tools = client.inspect_mcp_server(&name).await?;
                output.table(&tools, ["TOOL", "ACTION", "DESCRIPTION"], |tool| {
                    let first_line = tool.description.trim().lines().next().unwrap_or_default();
                    let start = first_line.chars().take(SHOWN_DESCRIPTION_CHARS).collect();
                    [tool.name.clone(), tool.action.clone(), start]
                })
            }
            Self::Auth(auth) => auth.run(client, output).await,
            Self::Serve(serve) => serve.run(client).await,
        }
    }
}

fn cells(server: &McpServer) -> [String; 4] {
    let program = server.stdio.clone().unwrap_or_default();
    let (place, mut credentials, what) = match &server.remote {
        Some(remote) => (
            "remote",
            remote.headers.keys().cloned().collect(),
            remote.url.clone(),
        ),
        None if program.in_caller => ("in caller", Vec::new(), program.command.join(" ")),
        None => ("own sandbox", program.secrets, program.command.join(" ")),
    };
    let grant = server.authorized_by.as_ref();
    credentials.extend(grant.map(|person| format!("OAuth of {person}")));
    let credentials = match credentials.is_empty() {
        true => "-".to_owned(),
        false => credentials.join(","),
    };
    [server.name.clone(), place.to_owned(), credentials, what]
}
