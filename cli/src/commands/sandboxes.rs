//! `create`, `ls`, `ports` and `rm`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use berth_sdk::{Client, Filter, NewSandbox, Sandbox, VolumeMount};
use chrono::Utc;
use clap::Args;
use serde_json::json;

use super::values::{parse_duration, parse_mib, parse_pair, show_duration};
use super::volume::parse_mount;
use crate::output::{self, Output};

const ABSENT: &str = "-";

#[derive(Args)]
pub struct Create {
    /// The template to start from [default: base]
    template: Option<String>,
    /// A name to use in place of the ID
    #[arg(long)]
    name: Option<String>,
    /// How long it lives, such as 90s, 15m or 2h [default: 5m]
    #[arg(long, value_name = "TIME", value_parser = parse_duration, allow_hyphen_values = true)]
    timeout: Option<Duration>,
    /// Its CPU limit [default: the template's]
    #[arg(long, value_name = "N")]
    cpus: Option<u32>,
    /// Its memory limit, such as 512M or 2G [default: the template's]
    #[arg(long, value_name = "SIZE", value_parser = parse_mib)]
    memory: Option<u32>,
    /// Fail unless it gets this isolation
    #[arg(long, value_parser = ["firecracker", "gvisor"])]
    isolation: Option<String>,
    /// What happens when its time is up [default: kill]
    #[arg(long, value_name = "ACTION", value_parser = ["kill", "pause", "pause_files"])]
    on_timeout: Option<String>,
    /// Let a command, a file call or traffic to a port resume it from a pause
    #[arg(long)]
    auto_resume: bool,
    /// Set a variable for every command
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_pair)]
    env: Vec<(String, String)>,
    /// Attach a label
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_pair)]
    metadata: Vec<(String, String)>,
    /// Put this secret's placeholder in the variable NAME
    #[arg(long = "secret", value_name = "NAME")]
    secrets: Vec<String>,
    /// Let it call this MCP server; see `berth mcp ls`
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    mcp: Vec<String>,
    /// Mount a volume, read-only with :ro
    #[arg(short, long = "volume", value_name = "NAME:PATH[:ro]", value_parser = parse_mount)]
    volumes: Vec<VolumeMount>,
    /// Let it reach this host too, within the team's ceiling
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    allow: Vec<String>,
    /// Let it reach nothing but what --allow names
    #[arg(long)]
    offline: bool,
    /// Creates with the same key make one sandbox
    #[arg(long, value_name = "KEY")]
    idempotency_key: Option<String>,
}

impl Create {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let new = NewSandbox {
            template: self.template,
            name: self.name,
            timeout_seconds: self.timeout.map(|timeout| timeout.as_secs()),
            cpus: self.cpus,
            memory_mib: self.memory,
            isolation: self.isolation,
            on_timeout: self.on_timeout,
            auto_resume: self.auto_resume,
            workdir: None,
            env: self.env.into_iter().collect(),
            metadata: self.metadata.into_iter().collect(),
            secrets: self.secrets,
            mcp: self.mcp,
            volumes: self.volumes,
            network: Some(json!({
                "allowOut": self.allow,
                "allow_internet_access": self.offline.then_some(false),
            })),
            idempotency_key: self.idempotency_key,
        };
        let sandbox = super::template::create_once_built(client, &new).await?;
        output.item(sandbox.info(), sandbox.id())
    }
}

#[derive(Args)]
pub struct List {
    /// Only those of this template
    #[arg(long)]
    template: Option<String>,
    /// Only those with this label
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_pair)]
    metadata: Vec<(String, String)>,
}

impl List {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let filter = Filter {
            template: self.template,
            metadata: self.metadata.into_iter().collect(),
        };
        let sandboxes = client.list(&filter).await?;
        let infos: Vec<_> = sandboxes.iter().map(Sandbox::info).collect();
        let now = Utc::now();
        let headings = [
            "ID",
            "NAME",
            "TEMPLATE",
            "STATE",
            "ISOLATION",
            "FROM",
            "CPUS",
            "MEMORY",
            "AGE",
            "LEFT",
        ];
        output.table(&infos, headings, |info| {
            [
                info.id.clone(),
                info.name.as_deref().unwrap_or(ABSENT).into(),
                info.template_label().into(),
                info.state.clone(),
                info.isolation.clone(),
                info.started_from.as_deref().unwrap_or(ABSENT).into(),
                info.cpus.to_string(),
                format!("{}M", info.memory_mib),
                show_duration(now - info.created_at),
                match info.state.as_str() {
                    "paused" => ABSENT.into(),
                    _ => show_duration(info.expires_at - now),
                },
            ]
        })
    }
}

#[derive(Args)]
pub struct Ports {
    /// Its ID or name
    sandbox: String,
}

impl Ports {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let sandbox = client.get(&self.sandbox).await?;
        let ports = sandbox.ports().await?;
        output.table(&ports, ["PORT", "ADDRESS", "REACH IT AT"], |port| {
            let way_in = port.host.clone().unwrap_or_else(|| {
                let (url, id, port) = (client.url(), sandbox.id(), port.port);
                format!("{url} -H 'E2b-Sandbox-Id: {id}' -H 'E2b-Sandbox-Port: {port}'")
            });
            [port.port.to_string(), port.address.clone(), way_in]
        })
    }
}

#[derive(Args)]
pub struct Remove {
    /// Their IDs or names
    #[arg(value_name = "SANDBOX", required = true)]
    sandboxes: Vec<String>,
}

impl Remove {
    /// Goes on past a failure, so that one mistyped name leaves no other sandbox running.
    pub async fn run(self, client: &Client, output: Output) -> Result<ExitCode> {
        let mut status = ExitCode::SUCCESS;
        let mut removed = Vec::new();
        for name in &self.sandboxes {
            match remove(client, name).await {
                Ok(id) => removed.push(id),
                Err(error) => {
                    output::report(&error);
                    status = ExitCode::FAILURE;
                }
            }
        }
        let rows: Vec<_> = removed.iter().map(|id| json!({ "id": id })).collect();
        output.lines(&rows, &removed)?;
        Ok(status)
    }
}

async fn remove(client: &Client, name: &str) -> Result<String> {
    let sandbox = client.get(name).await?;
    sandbox.kill().await?;
    Ok(sandbox.id().to_owned())
}
