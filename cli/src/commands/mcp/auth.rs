//! `mcp auth`: brings an OAuth code from the browser to Berth, which alone sees the tokens.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use anyhow::{Context, Result};
use berth_sdk::{Client, NewMcpAuthorization};
use clap::Args;
use tokio::net::TcpListener;
use tokio::time::timeout;

use crate::commands::input;
use crate::commands::login::browser;
use crate::output::{self, Output};

#[derive(Args)]
pub struct Auth {
    name: String,
    /// What to ask for, separated by spaces [default: what the server names]
    #[arg(long)]
    scope: Option<String>,
    /// The ID of a client that you registered, for a server that registers none by itself
    #[arg(long, value_name = "ID")]
    client_id: Option<String>,
    /// A file that holds that client's secret
    #[arg(long, value_name = "FILE", requires = "client_id")]
    client_secret_file: Option<PathBuf>,
    /// The port in the redirect URI, http://127.0.0.1:PORT/ [default: any]
    #[arg(long)]
    port: Option<u16>,
    /// Open no browser here, and take the address at which one elsewhere ends up
    #[arg(long)]
    no_browser: bool,
}

impl Auth {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, self.port.unwrap_or(0))).await;
        let listener = listener.context("cannot listen for the browser")?;
        let secret = self.client_secret_file.as_deref().map(input::read_text);
        let request = NewMcpAuthorization {
            redirect_uri: format!("http://{}/", listener.local_addr()?),
            scope: self.scope,
            client_id: self.client_id,
            client_secret: secret.transpose()?.map(|text| text.trim().to_owned()),
        };
        let begun = client.begin_mcp_authorization(&self.name, &request).await?;
        output::note(&format!("authorize {} at {}", self.name, begun.url));
        let opener = browser::opener().filter(|_| !self.no_browser);
        let has_browser = opener.is_some_and(|opener| browser::open(&opener, &begun.url));
        let query = async {
            let redirected = browser::first_query(&listener);
            if has_browser {
                return redirected.await;
            }
            output::note("if the browser then cannot connect, paste its address here");
            tokio::select! {
                query = redirected => query,
                Some(query) = pasted_query() => Ok(query),
            }
        };
        let query = timeout(browser::SIGN_IN_WAIT, query).await;
        let query = query.ok().context("no answer came within ten minutes")??;
        let server = client.finish_mcp_authorization(&self.name, &begun, &query);
        let server = server.await?;
        output.item(&server, format!("{} is authorized", server.name))
    }
}

async fn pasted_query() -> Option<String> {
    let address = browser::read_line().await.ok()?;
    let query = address.trim().rsplit('?').next()?;
    (!query.is_empty()).then(|| query.to_owned())
}
