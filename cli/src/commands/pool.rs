//! `pool ls` and `pool set`.

use anyhow::Result;
use berth_sdk::Client;
use clap::Subcommand;

use crate::output::Output;

#[derive(Subcommand)]
pub enum Pool {
    /// Show how many sandboxes of each template are ready
    Ls,
    /// Keep N sandboxes of a template ready
    Set {
        template: String,
        #[arg(value_name = "N")]
        target: u32,
    },
}

impl Pool {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        match self {
            Self::Ls => {
                let pools = client.pools().await?;
                output.table(&pools, ["TEMPLATE", "READY", "TARGET"], |pool| {
                    let (ready, target) = (pool.ready.to_string(), pool.target.to_string());
                    [pool.template.clone(), ready, target]
                })
            }
            Self::Set { template, target } => {
                let pool = client.set_pool(&template, target).await?;
                let text = format!("{template}: {} ready, target {}", pool.ready, pool.target);
                output.item(&pool, text)
            }
        }
    }
}
