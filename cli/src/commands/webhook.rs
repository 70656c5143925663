//! `webhook add`, `ls`, `rm` and `deliveries`.

use anyhow::Result;
use berth_sdk::Client;
use clap::Subcommand;
use serde_json::json;

use crate::output::{self, Output};

#[derive(Subcommand)]
pub enum Webhook {
    /// Have a URL told of sandboxes' lives, and print the secret that signs what it is sent
    Add {
        url: String,
        /// sandbox.started, sandbox.paused, sandbox.resumed or sandbox.ended [default: all]
        #[arg(long = "event", value_name = "EVENT")]
        events: Vec<String>,
    },
    /// List the team's webhooks
    Ls,
    /// Remove a webhook, with whatever was still to be sent to it
    Rm { id: String },
    /// Show how a webhook's last deliveries went
    Deliveries { id: String },
}

impl Webhook {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        match self {
            Self::Add { url, events } => {
                let webhook = client.add_webhook(&url, &events).await?;
                let id = &webhook.id;
                output::note(&format!("added {id}; its secret is not shown again"));
                output.item(&webhook, webhook.secret.as_deref().unwrap_or_default())
            }
            Self::Ls => output.table(&client.webhooks().await?, ["ID", "URL", "EVENTS"], |hook| {
                [hook.id.clone(), hook.url.clone(), hook.events.join(",")]
            }),
            Self::Rm { id } => {
                client.remove_webhook(&id).await?;
                output.item(&json!({ "id": id }), &id)
            }
            Self::Deliveries { id } => {
                let headings = ["TIME", "EVENT", "SANDBOX", "STATE", "ATTEMPTS", "RESULT"];
                output.table(&client.webhook_deliveries(&id).await?, headings, |sent| {
                    [
                        sent.created_at.format("%FT%TZ").to_string(),
                        sent.event.clone(),
                        sent.sandbox.clone(),
                        sent.state.clone(),
                        sent.attempts.to_string(),
                        sent.last_result.clone().unwrap_or_default(),
                    ]
                })
            }
        }
    }
}
