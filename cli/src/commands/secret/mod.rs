//! `secret`: storing credentials that sandboxes use and never see.

mod dotenv;
mod import;

use std::io::{self, IsTerminal};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_sdk::{Client, SecretChange};
use chrono::{TimeDelta, Utc};
use clap::{Args, Subcommand};
use serde_json::json;

use super::input;
use super::values::{parse_duration, show_duration, show_expiry};
use crate::output::{self, Output};

#[derive(Subcommand)]
pub enum Secret {
    /// Store a value from standard input, as a new secret or its next version
    Set {
        name: String,
        #[command(flatten)]
        terms: Terms,
    },
    /// Store values from a .env file or from this shell's variables
    Import {
        /// Names of variables. With a file (any path with a . or /) they are read from it, and
        /// without names all of it is
        #[arg(value_name = "FILE|NAME", required = true)]
        sources: Vec<String>,
        #[command(flatten)]
        terms: Terms,
    },
    /// Change the hosts that may receive a secret, and keep its value
    Bind {
        name: String,
        #[command(flatten)]
        hosts: Hosts,
    },
    /// List secrets, without their values
    Ls,
    /// Remove secrets, also from running sandboxes
    Rm {
        #[arg(value_name = "NAME", required = true)]
        names: Vec<String>,
    },
}

#[derive(Args)]
pub struct Hosts {
    /// A host that may receive it; repeat for more [default: its present hosts]
    #[arg(long = "host", value_name = "HOST", value_delimiter = ',')]
    hosts: Vec<String>,
    /// Let any host receive it, so that any key of the team can read it
    #[arg(long, conflicts_with = "hosts")]
    any_host: bool,
}

impl Hosts {
    fn change(&self) -> Option<Vec<String>> {
        (self.any_host || !self.hosts.is_empty()).then(|| self.hosts.clone())
    }
}

#[derive(Args)]
pub struct Terms {
    #[command(flatten)]
    hosts: Hosts,
    /// Stop sending this value after a time such as 12h or 30d [default: never]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    expires_in: Option<Duration>,
}

impl Terms {
    async fn store(&self, client: &Client, name: &str, value: String) -> Result<berth_sdk::Secret> {
        let expiry = |life| Utc::now().checked_add_signed(TimeDelta::from_std(life).ok()?);
        let expires_at = self
            .expires_in
            .map(|life| expiry(life).context("--expires-in is too long"));
        let change = SecretChange {
            value: Some(value),
            expires_at: expires_at.transpose()?,
            hosts: self.hosts.change(),
            metadata: None,
        };
        let secret = client.set_secret(name, &change).await?;
        if secret.hosts.is_empty() && !self.hosts.any_host {
            output::note(&format!(
                "{name} is bound to no host, so any key of the team can read it; \
                 run `berth secret bind {name} --host HOST`"
            ));
        }
        Ok(secret)
    }
}

impl Secret {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        match self {
            Self::Set { name, terms } => {
                let secret = terms.store(client, &name, read_value(&name)?).await?;
                output.item(&secret, summary(&secret))
            }
            Self::Import { sources, terms } => {
                let mut secrets = Vec::new();
                for (name, value) in import::gather(&sources)? {
                    let stopped = format!("stopped at {name}, with {} imported", secrets.len());
                    secrets.push(terms.store(client, &name, value).await.context(stopped)?);
                }
                output.lines(&secrets, secrets.iter().map(summary).collect::<Vec<_>>())
            }
            Self::Bind { name, hosts } => {
                let change = SecretChange {
                    hosts: hosts.change(),
                    ..SecretChange::default()
                };
                ensure!(change.hosts.is_some(), "give --host HOST or --any-host");
                let secret = client.set_secret(&name, &change).await?;
                output.item(&secret, summary(&secret))
            }
            Self::Ls => list(&client.secrets().await?, output),
            Self::Rm { names } => {
                for name in &names {
                    client.remove_secret(name).await?;
                }
                let rows: Vec<_> = names.iter().map(|name| json!({ "name": name })).collect();
                output.lines(&rows, &names)
            }
        }
    }
}

/// Never from an argument, which other users and the shell's history would see.
fn read_value(name: &str) -> Result<String> {
    let text = match io::stdin().is_terminal() {
        true => {
            let terminal = console::Term::stderr();
            terminal.write_str(&format!(
                "Value of {} (not shown): ",
                output::printable(name)
            ))?;
            terminal.read_secure_line()?
        }
        false => input::read_text(Path::new(input::STDIN))?,
    };
    // A header cannot keep space at its ends, and `echo` adds a newline.
    let value = text.trim();
    ensure!(!value.is_empty(), "no value came on standard input");
    Ok(value.to_owned())
}

fn hosts(secret: &berth_sdk::Secret) -> String {
    match secret.hosts.is_empty() {
        true => "any host".to_owned(),
        false => secret.hosts.join(", "),
    }
}

fn summary(secret: &berth_sdk::Secret) -> String {
    format!(
        "{} (version {}) goes to {}",
        secret.name,
        secret.version,
        hosts(secret)
    )
}

fn list(secrets: &[berth_sdk::Secret], output: Output) -> Result<()> {
    let now = Utc::now();
    output.table(
        secrets,
        ["NAME", "VERSION", "HOSTS", "EXPIRES", "CHANGED"],
        |secret| {
            let expires = show_expiry(secret.expires_at);
            let changed = format!("{} ago", show_duration(now - secret.updated_at));
            [
                secret.name.clone(),
                secret.version.to_string(),
                hosts(secret),
                expires,
                changed,
            ]
        },
    )
}
