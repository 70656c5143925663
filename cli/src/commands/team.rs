//! `team`, `people` and `operator`: who belongs where.

use anyhow::{Context, Result};
use berth_sdk::Client;
use clap::Subcommand;
use serde_json::json;

use super::{login, quota};
use crate::output::Output;

#[derive(Subcommand)]
pub enum Team {
    /// Make a team, as an operator
    Create {
        name: String,
        #[command(flatten)]
        limits: quota::Limits,
    },
    /// List the teams that you can act in
    Ls,
    /// Have later commands act in this team, after `berth login`
    Use { name: String },
    /// Remove a team with its keys, people and secrets, as an operator
    Rm { name: String },
}

impl Team {
    pub async fn run(self, client: impl Fn() -> Result<Client>, output: Output) -> Result<()> {
        match self {
            Self::Create { name, limits } => {
                let client = client()?;
                let team = client.create_team(&name).await?;
                let limited = limits.apply(&client.with_team(&name)).await;
                limited
                    .context("the team was made, but has no limits yet; run `berth quota set`")?;
                let text = format!("Made the team {name}. Next: berth key create --team {name}");
                output.item(&team, text)
            }
            Self::Ls => output.table(&client()?.teams().await?, ["NAME", "ROLE", "ID"], |team| {
                let role = team.role.clone().unwrap_or_else(|| "-".to_owned());
                [team.name.clone(), role, team.id.clone()]
            }),
            Self::Use { name } => login::use_team(&name, output).await,
            Self::Rm { name } => {
                client()?.remove_team(&name).await?;
                done(&name, format!("Removed the team {name}."), output)
            }
        }
    }
}

#[derive(Subcommand)]
pub enum People {
    /// List the team's people
    Ls,
    /// Add a person to the team, or change their role
    Set {
        /// An email address or a user name, as the identity provider gives it
        name: String,
        #[arg(value_parser = ["viewer", "member", "approver", "administrator"], ignore_case = true)]
        role: String,
    },
    /// Take a person out of the team
    Rm { name: String },
    /// End all of a person's tokens and sessions, as an operator
    SignOut { name: String },
}

impl People {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        match self {
            Self::Ls => output.table(&client.people().await?, ["NAME", "ROLE", "SOURCE"], |one| {
                [one.name.clone(), one.role.clone(), one.source.clone()]
            }),
            Self::Set { name, role } => {
                let person = client.set_role(&name, &role.to_ascii_lowercase()).await?;
                output.item(&person, format!("{}: {}", person.name, person.role))
            }
            Self::Rm { name } => {
                client.remove_person(&name).await?;
                done(&name, format!("{name} is no longer in the team."), output)
            }
            Self::SignOut { name } => {
                client.sign_out_everywhere(&name).await?;
                done(&name, format!("{name} is signed out everywhere."), output)
            }
        }
    }
}

#[derive(Subcommand)]
pub enum Operator {
    /// List the operators
    Ls,
    /// Let a person do everything in every team
    Add { name: String },
    /// Leave an operator only their roles in teams
    Rm { name: String },
}

impl Operator {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        match self {
            Self::Ls => output.table(&client.operators().await?, ["NAME", "SOURCE"], |one| {
                [one.name.clone(), one.source.clone()]
            }),
            Self::Add { name } => {
                let operator = client.add_operator(&name).await?;
                output.item(&operator, format!("{} is an operator.", operator.name))
            }
            Self::Rm { name } => {
                client.remove_operator(&name).await?;
                done(&name, format!("{name} is no longer an operator."), output)
            }
        }
    }
}

fn done(name: &str, text: String, output: Output) -> Result<()> {
    output.item(&json!({ "name": name }), text)
}
