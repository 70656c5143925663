//! What a benchmark measures: a Berth of its own, or any server that speaks E2B's API.

use anyhow::Result;

use crate::Options;
use crate::e2b::E2b;
use crate::report::Figure;
use crate::server::Server;

#[derive(clap::Args)]
#[command(next_help_heading = "Another server")]
pub struct Foreign {
    /// Measure the E2B-compatible server at this address. What needs the bare runtime is skipped
    #[arg(long, requires = "api_key")]
    pub api_url: Option<String>,
    /// Its API key
    #[arg(long, env = "E2B_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// Where it serves calls into sandboxes [default: under the domain that a create names, or else
    /// at --api-url]
    #[arg(long, requires = "api_url")]
    sandbox_url: Option<String>,
    /// The template to create from, which needs bash and python3 [default: base]
    #[arg(long, requires = "api_url")]
    template: Option<String>,
}

/// Runs `benchmark` on the server that the options name, or else on a new one with `config`.
pub async fn measure(
    options: &Options,
    config: &str,
    benchmark: impl AsyncFnOnce(&E2b, Option<&Server>) -> Result<Vec<Figure>>,
) -> Result<Vec<Figure>> {
    let foreign = &options.foreign;
    let (Some(url), Some(key)) = (&foreign.api_url, &foreign.api_key) else {
        let server = Server::start(&options.berth, config).await?;
        return benchmark(&server.e2b, Some(&server)).await;
    };
    let mut e2b = E2b::new(url, key)?;
    e2b.sandbox_url.clone_from(&foreign.sandbox_url);
    if let Some(template) = &foreign.template {
        e2b.template.clone_from(template);
    }
    let figures = benchmark(&e2b, None).await;
    let cleared = e2b.kill_all().await;
    figures.and_then(|figures| cleared.map(|()| figures))
}
