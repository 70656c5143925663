//! `hosts ls`, `drain`, `undrain`, `rm` and `token`.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_sdk::{Client, Host};
use clap::Subcommand;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::values::{parse_duration, show_duration};
use crate::output::{self, Output, printable};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Subcommand)]
pub enum Hosts {
    /// List the hosts
    Ls,
    /// Move a host's sandboxes to other hosts, and give it no new ones
    Drain {
        /// Its ID or name
        host: String,
        /// How long to wait for it to be empty
        #[arg(long, default_value = "30m", value_parser = parse_duration, value_name = "TIME")]
        timeout: Duration,
        /// Return at once
        #[arg(long)]
        no_wait: bool,
    },
    /// Let a host take sandboxes again
    Undrain {
        /// Its ID or name
        host: String,
    },
    /// Remove a host, and refuse its certificate for good
    Rm {
        /// Its ID or name
        host: String,
        /// Even if it holds sandboxes, which are then lost
        #[arg(long)]
        force: bool,
    },
    /// Print a token with which one host can join
    Token {
        /// How long it is valid [default: 1h]
        #[arg(long, value_parser = parse_duration, value_name = "TIME")]
        valid: Option<Duration>,
    },
}

impl Hosts {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        match self {
            Self::Ls => {
                let titles = [
                    "ID",
                    "NAME",
                    "STATE",
                    "ISOLATION",
                    "SANDBOXES",
                    "MEMORY",
                    "POOLED",
                    "SEEN",
                ];
                output.table(&client.hosts().await?, titles, row)
            }
            Self::Drain {
                host,
                timeout,
                no_wait,
            } => {
                let mut host = client.drain_host(&host).await?;
                if !no_wait {
                    host = emptied(client, host, timeout).await?;
                }
                let text = format!(
                    "{} takes no sandboxes, and holds {}",
                    printable(&host.name),
                    host.sandboxes
                );
                output.item(&host, text)
            }
            Self::Undrain { host } => {
                let host = client.undrain_host(&host).await?;
                output.item(
                    &host,
                    format!("{} takes sandboxes again", printable(&host.name)),
                )
            }
            Self::Rm { host, force } => {
                client.remove_host(&host, force).await?;
                output.item(&json!({ "host": host }), printable(&host))
            }
            Self::Token { valid } => {
                let token = client.join_token(valid).await?;
                output.item(&token, &token.token)
            }
        }
    }
}

async fn emptied(client: &Client, mut host: Host, wait: Duration) -> Result<Host> {
    let (began, name) = (Instant::now(), printable(&host.name));
    if host.sandboxes > 0 {
        output::note(&format!("moving {} sandboxes off {name}", host.sandboxes));
    }
    while host.sandboxes > 0 {
        ensure!(host.draining, "the drain of {name} was called off");
        ensure!(
            began.elapsed() < wait,
            "{name} still holds {} sandboxes, which run on, and the drain goes on; does another host have room for them?",
            host.sandboxes
        );
        sleep(POLL_INTERVAL).await;
        let found = client
            .hosts()
            .await?
            .into_iter()
            .find(|other| other.id == host.id);
        host = found.with_context(|| format!("{name} was removed"))?;
    }
    ensure!(
        host.state != "lost",
        "{name} is lost, and so is whatever it held"
    );
    Ok(host)
}

fn row(host: &Host) -> [String; 8] {
    let draining = if host.draining { ", draining" } else { "" };
    let ago = |at| format!("{} ago", show_duration(chrono::Utc::now() - at));
    [
        host.id.clone(),
        host.name.clone(),
        format!("{}{draining}", host.state),
        host.isolation.clone().unwrap_or_default(),
        format!("{}/{}", host.sandboxes, host.max_sandboxes),
        format!("{}/{} MiB", host.memory_claimed_mib, host.memory_mib),
        host.pooled.to_string(),
        host.seen_at.map(ago).unwrap_or_default(),
    ]
}
