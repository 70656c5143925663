//! `policy`: showing, changing and questioning the team's policy.

use std::path::PathBuf;

use anyhow::{Context, Result};
use berth_sdk::Client;
use clap::Subcommand;

use super::input;
use crate::output::{self, Output};

#[derive(Subcommand)]
pub enum Policy {
    /// Print the policy file
    Show {
        /// The one that caps every team's
        #[arg(long)]
        organisation: bool,
    },
    /// Replace the policy, also for running sandboxes
    Apply {
        /// A TOML file, or - for standard input
        file: PathBuf,
        /// The one that caps every team's, as an operator
        #[arg(long)]
        organisation: bool,
    },
    /// Let the team's sandboxes reach these hosts by default
    Allow {
        #[arg(value_name = "HOST", required = true)]
        hosts: Vec<String>,
    },
    /// Close these hosts to every sandbox of the team
    Deny {
        #[arg(value_name = "HOST", required = true)]
        hosts: Vec<String>,
    },
    /// Explain what would become of a request, without sending it
    Check {
        url: String,
        #[arg(short = 'X', long, default_value = "GET")]
        method: String,
        /// Ask for this sandbox [default: one that asked for nothing]
        #[arg(long)]
        sandbox: Option<String>,
    },
    /// Have a sandbox on this machine try what must not work, against mock servers (as root)
    #[cfg(feature = "server")]
    Test {
        /// The policy to test [default: the team's, or without BERTH_URL the built-in one]
        file: Option<PathBuf>,
    },
}

impl Policy {
    pub async fn run(self, client: impl Fn() -> Result<Client>, output: Output) -> Result<()> {
        match self {
            Self::Show { organisation } => match organisation {
                true => show(&client()?.organisation_policy().await?, output),
                false => show(&client()?.policy().await?, output),
            },
            Self::Apply { file, organisation } => {
                let (client, text) = (client()?, input::read_text(&file)?);
                let applied = match organisation {
                    true => client.apply_organisation_policy(&text).await,
                    false => client.apply_policy(&text).await,
                };
                let name = input::name(&file);
                match applied {
                    // The server may have stored it before it failed.
                    Err(error) if error.code() == Some("unavailable") => Err(error.into()),
                    applied => {
                        let kept = format!("{name} was not applied, and the old policy stays");
                        in_force(&applied.context(kept)?, output)
                    }
                }
            }
            Self::Allow { hosts } => {
                let client = client()?;
                edit(&hosts, async |host| client.allow_host(host).await, output).await
            }
            Self::Deny { hosts } => {
                let client = client()?;
                edit(&hosts, async |host| client.deny_host(host).await, output).await
            }
            #[cfg(feature = "server")]
            Self::Test { file } => {
                let text = match file {
                    Some(file) => input::read_text(&file)?,
                    None if std::env::var_os("BERTH_URL").is_some() || client().is_ok() => {
                        client()?.policy().await?.text
                    }
                    None => {
                        output::note("BERTH_URL is not set, so this tests the built-in policy");
                        String::new()
                    }
                };
                crate::server::self_test::run(&text, output).await
            }
            Self::Check {
                url,
                method,
                sandbox,
            } => {
                let decision = client()?
                    .check_policy(&method, &url, sandbox.as_deref())
                    .await?;
                output.item(
                    &decision,
                    format!("{}: {}", decision.action, decision.reason),
                )
            }
        }
    }
}

async fn edit(
    hosts: &[String],
    change: impl AsyncFn(&str) -> berth_sdk::Result<berth_sdk::Policy>,
    output: Output,
) -> Result<()> {
    let mut last = None;
    for host in hosts {
        last = Some(
            change(host)
                .await
                .with_context(|| format!("stopped at {host}"))?,
        );
    }
    last.map_or(Ok(()), |policy| in_force(&policy, output))
}

fn in_force(policy: &berth_sdk::Policy, output: Output) -> Result<()> {
    output.item(
        policy,
        format!("Policy version {} is in force.", policy.version),
    )
}

/// What it prints can be applied again.
fn show(policy: &berth_sdk::Policy, output: Output) -> Result<()> {
    if output.is_json() {
        return output.item(policy, "");
    }
    let printable = |line: &str| {
        line.split('\t')
            .map(output::printable)
            .collect::<Vec<_>>()
            .join("\t")
            + "\n"
    };
    let text: String = policy
        .text
        .trim_start_matches('\u{feff}')
        .lines()
        .map(printable)
        .collect();
    output::write_bytes(text.as_bytes())
}
