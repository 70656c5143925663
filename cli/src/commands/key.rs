//! `key`: programs' keys.

use std::time::Duration;

use anyhow::Result;
use berth_sdk::{Client, NewKey};
use chrono::Utc;
use clap::Subcommand;
use serde_json::json;

use super::values::{parse_duration, show_duration, show_expiry};
use crate::output::{self, Output};

#[derive(Subcommand)]
pub enum Key {
    /// Make a key and print it, this once
    Create {
        /// What the audit trail calls it [default: made up]
        #[arg(long)]
        name: Option<String>,
        /// What it may do besides reading [default: all]
        #[arg(
            long = "scope",
            value_name = "SCOPE",
            value_delimiter = ',',
            value_parser = ["read", "sandboxes", "templates", "volumes", "secrets"]
        )]
        scopes: Vec<String>,
        /// How long it works, such as 90d [default: until it is revoked]
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        expires_in: Option<Duration>,
    },
    /// List the team's keys
    Ls,
    /// End a key, and its calls under way
    Revoke {
        /// Its ID or name
        id: String,
    },
}

impl Key {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        match self {
            Self::Create {
                name,
                scopes,
                expires_in,
            } => {
                let request = NewKey {
                    name,
                    scopes: Some(scopes).filter(|scopes| !scopes.is_empty()),
                    expires_in_seconds: expires_in.map(|life| life.as_secs()),
                };
                let created = client.create_key(&request).await?;
                if !output.is_json() {
                    let name = &created.about.name;
                    output::note(&format!("the key {name} is shown only this once"));
                }
                output.item(&created, &created.key)
            }
            Self::Ls => {
                let headings = ["ID", "NAME", "HINT", "SCOPES", "EXPIRES", "LAST USED"];
                output.table(&client.keys().await?, headings, row)
            }
            Self::Revoke { id } => {
                revoke(client, &id).await?;
                output.item(&json!({ "id": id }), format!("Revoked {id}."))
            }
        }
    }
}

/// An ID says which key is meant, so whoever administers several teams need not name its team.
async fn revoke(client: &Client, id: &str) -> Result<()> {
    let absent = match client.revoke_key(id).await {
        Err(error) if error.is_not_found() => error,
        outcome => return Ok(outcome?),
    };
    for team in client.teams().await? {
        let there = client.with_team(&team.name);
        let keys = there.keys().await.unwrap_or_default();
        if keys.iter().any(|key| key.id == id) {
            return Ok(there.revoke_key(id).await?);
        }
    }
    Err(absent.into())
}

fn row(key: &berth_sdk::Key) -> [String; 6] {
    let ago = |at| format!("{} ago", show_duration(Utc::now() - at));
    [
        key.id.clone(),
        key.name.clone(),
        key.hint.clone(),
        key.scopes.join(","),
        show_expiry(key.expires_at),
        key.last_used_at.map_or_else(|| "never".to_owned(), ago),
    ]
}
