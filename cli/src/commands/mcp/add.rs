//! `mcp add`.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use berth_sdk::{Client, McpProgram, McpRemote, McpTransport, VolumeMount};
use clap::Args;

use crate::commands::exec::ending_signals;
use crate::commands::values::{parse_mib, parse_pair};
use crate::commands::volume::parse_mount;
use crate::commands::workplace::Installation;
use crate::output::Output;

#[derive(Args)]
pub struct Add {
    /// What sandboxes and rules know it by
    name: String,
    /// The URL of a remote server that speaks streamable HTTP
    #[arg(long, conflicts_with = "Program", required_unless_present = "command")]
    url: Option<String>,
    /// Send this secret to the remote server as a bearer token
    #[arg(long, value_name = "SECRET", conflicts_with = "Program")]
    bearer: Option<String>,
    /// Send the remote server a header, in which ${e2b.secrets.NAME} stands for a secret
    #[arg(long = "header", value_name = "NAME: VALUE", value_parser = parse_header, conflicts_with = "Program")]
    headers: Vec<(String, String)>,
    #[command(flatten)]
    program: Program,
}

#[derive(Args)]
struct Program {
    /// Run this script once, without secrets, and start the server from a snapshot of the result
    #[arg(long, value_name = "SCRIPT")]
    install: Option<String>,
    /// The template of its sandbox [default: base]
    #[arg(long)]
    template: Option<String>,
    /// Let it reach this host. It reaches no other, but for @registries if it has neither
    /// --install nor --template
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    allow: Vec<String>,
    /// Put this secret's placeholder in the variable NAME
    #[arg(long = "secret", value_name = "NAME")]
    secrets: Vec<String>,
    /// Set a variable, which the whole team can read
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_pair)]
    env: Vec<(String, String)>,
    /// Mount a volume, read-only with :ro
    #[arg(short, long = "volume", value_name = "NAME:PATH[:ro]", value_parser = parse_mount)]
    volumes: Vec<VolumeMount>,
    /// Its memory limit, such as 1G [default: the template's]
    #[arg(long, value_name = "SIZE", value_parser = parse_mib)]
    memory: Option<u32>,
    /// Run it in the sandbox that calls it, and not in one of its own
    #[arg(long, conflicts_with_all = ["install", "allow", "secrets", "volumes", "memory"])]
    in_caller: bool,
    /// The server's program and its arguments
    #[arg(value_name = "COMMAND", last = true)]
    command: Vec<String>,
}

impl Add {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let transport = match self.url {
            Some(url) => {
                let mut headers = BTreeMap::from_iter(self.headers);
                let bearer = self
                    .bearer
                    .map(|name| format!("Bearer ${{e2b.secrets.{name}}}"));
                headers.extend(bearer.map(|value| ("Authorization".to_owned(), value)));
                McpTransport::Remote(McpRemote { url, headers })
            }
            None => McpTransport::Stdio(self.program.prepare(client, &self.name).await?),
        };
        let server = client.add_mcp_server(&self.name, &transport).await?;
        output.item(&server, &server.name)
    }
}

impl Program {
    async fn prepare(mut self, client: &Client, name: &str) -> Result<McpProgram> {
        if let Some(script) = &self.install {
            refuse_early(client, name).await?;
            let installation = Installation {
                name: format!("mcp-{}", name.to_lowercase()),
                script,
                template: self.template.clone(),
                cpus: None,
                memory_mib: self.memory,
            };
            installation.run(client, &mut ending_signals()?).await?;
            self.template = Some(installation.snapshot_name());
        }
        // Then the command has to fetch the server itself, as `npx` does.
        if self.template.is_none() && !self.in_caller {
            self.allow.push("@registries".to_owned());
        }
        Ok(McpProgram {
            command: self.command,
            env: self.env.into_iter().collect(),
            in_caller: self.in_caller,
            template: self.template,
            allow_out: self.allow,
            secrets: self.secrets,
            volumes: self.volumes,
            memory_mib: self.memory,
        })
    }
}

/// Berth would refuse these too, but only after the installation had taken its time.
async fn refuse_early(client: &Client, name: &str) -> Result<()> {
    let may_add = client
        .me()
        .await?
        .permissions
        .iter()
        .any(|one| one == "administer");
    ensure!(may_add, "only an administrator can add an MCP server");
    let is_taken = |server: &berth_sdk::McpServer| server.created_at.is_some();
    let known = client.mcp_server(name).await;
    ensure!(
        !known.as_ref().is_ok_and(is_taken),
        "an MCP server named {name:?} already exists"
    );
    Ok(())
}

fn parse_header(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once(':').ok_or("write it as 'NAME: VALUE'")?;
    Ok((name.trim().to_owned(), value.trim().to_owned()))
}
