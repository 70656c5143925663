//! `login`, `logout`, `whoami` and `console`.

pub mod browser;
mod saved;

use anyhow::{Context, Result};
use berth_sdk::{Client, Me};
use clap::Args;
use serde_json::json;

pub use self::saved::connect;
use self::saved::{Saved, variable};
use super::values::show_expiry;
use crate::output::{self, Output};

#[derive(Args)]
pub struct Login {
    /// The server, or a sign-in link [default: BERTH_URL, or the server of the last login]
    #[arg(value_name = "URL")]
    target: Option<String>,
    /// Sign in with a browser on any machine, and paste the code that it shows
    #[arg(long)]
    no_browser: bool,
}

impl Login {
    pub async fn run(self, team: Option<&str>, output: Output) -> Result<()> {
        let earlier = Saved::load().ok().flatten();
        let target = (self.target.or_else(|| variable("BERTH_URL")))
            .or_else(|| Some(earlier.as_ref()?.url.clone()))
            .context("name the server, as in `berth login https://berth.example.com`")?;
        let login = match target.contains('#') {
            true => berth_sdk::Login::by_link(&target).await?,
            false => {
                let opener = browser::opener().filter(|_| !self.no_browser);
                browser::sign_in(&target, opener).await?
            }
        };

        let client = Client::new(&login.url, &login.token)?;
        let mut me = client.me().await?;
        let earlier = earlier.filter(|earlier| earlier.url == login.url);
        // The code is used up by now, so a wrong team must not cost the token.
        if let Some(team) = team.or(earlier.as_ref().map(|earlier| earlier.team.as_str())) {
            match client.with_team(team).me().await {
                Ok(there) => me = there,
                Err(error) => output::note(&error.to_string()),
            }
        }
        Saved::new(login, me.team.name.clone()).store()?;
        if let Some(earlier) = earlier {
            // It may well have expired.
            earlier.client()?.sign_out().await.ok();
        }
        warn_if_overridden();
        output.item(&me, describe(&me, &client))
    }
}

fn warn_if_overridden() {
    if variable("BERTH_TOKEN").is_some() {
        output::note("BERTH_TOKEN is set, and commands use it in place of the saved login");
    }
}

/// The saved token stays if the server cannot be told, so that this can be tried again.
pub async fn logout(output: Output) -> Result<()> {
    let Some(saved) = Saved::load()? else {
        return output.item(&json!({ "url": null }), "You were not signed in.");
    };
    let client = saved.client()?;
    let mut outcome = client.with_team(&saved.team).sign_out().await;
    if outcome.as_ref().is_err_and(berth_sdk::Error::is_not_found) {
        outcome = client.sign_out().await;
    }
    match outcome {
        Err(error) if error.code() != Some("unauthenticated") => return Err(error.into()),
        _ => Saved::remove()?,
    }
    warn_if_overridden();
    let text = format!("Signed out of {}.", saved.url);
    output.item(&json!({ "url": saved.url }), text)
}

pub async fn use_team(team: &str, output: Output) -> Result<()> {
    let saved = Saved::load()?;
    let mut saved = saved.context("there is no saved login; give --team, or set BERTH_TEAM")?;
    let client = saved.client()?.with_team(team);
    let me = client.me().await?;
    saved.team.clone_from(&me.team.name);
    saved.store()?;
    warn_if_overridden();
    output.item(&me, describe(&me, &client))
}

pub async fn whoami(client: &Client, output: Output) -> Result<()> {
    let me = client.me().await?;
    output.item(&me, describe(&me, client))
}

fn describe(me: &Me, client: &Client) -> String {
    let rights = match &me.role {
        _ if me.operator => "operator".to_owned(),
        Some(role) => role.clone(),
        None => me.permissions.join(", "),
    };
    format!(
        "{} in the team {} at {} ({rights}; expires: {})",
        me.actor,
        me.team.name,
        client.url(),
        show_expiry(me.expires_at),
    )
}

#[derive(Args)]
pub struct Console {
    /// Make the link for somebody else, as an operator
    #[arg(long, value_name = "NAME")]
    person: Option<String>,
}

impl Console {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let link = client.sign_in_link(self.person.as_deref()).await?;
        output.item(&link, &link.url)
    }
}
