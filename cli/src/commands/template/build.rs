//! `template build`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use berth_sdk::{Client, NewBuild, NewSandbox, RegistryLogin};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;

use super::{context, progress};
use crate::commands::values::{parse_mib, parse_pair};
use crate::output::{Output, note};

const BASE: &str = "base";
const PASSWORD_VARIABLE: &str = "BERTH_REGISTRY_PASSWORD";

#[derive(Args)]
pub struct Build {
    /// NAME or NAME:TAG
    name: String,
    /// The folder that COPY reads [default: none, for a built-in template]
    #[arg(value_name = "DIR")]
    folder: Option<PathBuf>,
    /// The Dockerfile [default: DIR/Dockerfile]
    #[arg(short, long, requires = "folder")]
    file: Option<PathBuf>,
    /// Set this tag too
    #[arg(short, long = "tag", value_name = "TAG", requires = "folder")]
    tags: Vec<String>,
    /// Give an ARG its value
    #[arg(long = "build-arg", value_name = "NAME=VALUE", value_parser = parse_pair, requires = "folder")]
    args: Vec<(String, String)>,
    /// The CPU limit of the build and of the template's sandboxes [default: 2]
    #[arg(long, value_name = "N", requires = "folder")]
    cpus: Option<u32>,
    /// Their memory limit, such as 512M or 2G [default: 512M]
    #[arg(long, value_name = "SIZE", value_parser = parse_mib, requires = "folder")]
    memory: Option<u32>,
    /// Their writable disk, which also holds what the steps wrote [default: 10G]
    #[arg(long, value_name = "SIZE", value_parser = parse_mib, requires = "folder")]
    disk: Option<u32>,
    /// What is running in every sandbox [default: ENTRYPOINT and CMD]
    #[arg(long, value_name = "COMMAND", requires = "folder")]
    start: Option<String>,
    /// What must succeed before the template is captured [default: HEALTHCHECK]
    #[arg(long, value_name = "COMMAND", requires = "folder")]
    ready: Option<String>,
    /// Run every step, cached or not
    #[arg(long)]
    no_cache: bool,
    /// Log in to the registry that FROM names, with the password in BERTH_REGISTRY_PASSWORD
    #[arg(long, value_name = "NAME", requires = "folder")]
    registry_user: Option<String>,
}

impl Build {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let Some(folder) = self.folder else {
            return built_in(&self.name, self.no_cache, client, output).await;
        };
        let file = self.file.unwrap_or_else(|| folder.join("Dockerfile"));
        let dockerfile = std::fs::read_to_string(&file);
        let dockerfile = dockerfile.with_context(|| format!("cannot read {}", file.display()))?;
        let login = |username| {
            let password = std::env::var(PASSWORD_VARIABLE);
            let password = password.with_context(|| format!("set {PASSWORD_VARIABLE}"))?;
            anyhow::Ok(RegistryLogin { username, password })
        };
        let new = NewBuild {
            name: self.name,
            dockerfile,
            registry_login: self.registry_user.map(login).transpose()?,
            context: Some(upload(client, context::pack(&folder)?).await?),
            tags: self.tags,
            args: self.args.into_iter().collect(),
            cpus: self.cpus,
            memory_mib: self.memory,
            disk_mib: self.disk,
            start_command: self.start,
            ready_command: self.ready,
            no_cache: self.no_cache,
        };
        finish(&client.start_build(&new).await?.id, client, output).await
    }
}

async fn finish(id: &str, client: &Client, output: Output) -> Result<()> {
    let build = progress::follow(client, id, progress::to_stderr).await?;
    let names = build.tags.iter().map(|tag| format!("{}:{tag}", build.name));
    output.item(&build, Vec::from_iter(names).join(" "))
}

async fn built_in(name: &str, no_cache: bool, client: &Client, output: Output) -> Result<()> {
    if name != BASE {
        let started = client.build_built_in(name, no_cache).await?;
        return finish(&started.id, client, output).await;
    }
    // A host offers `base` only once it has built it.
    let trial = client.create(&NewSandbox::default()).await;
    trial.context("base is not ready")?.kill().await?;
    note("each host builds base when it starts, so there is nothing to do");
    output.item(&json!({ "name": BASE, "status": "ready" }), BASE)
}

/// Gives the digest.
async fn upload(client: &Client, packed: context::Packed) -> Result<String> {
    if !client.has_context(&packed.digest).await? {
        let style = ProgressStyle::with_template("uploading {wide_bar} {bytes}/{total_bytes}")?;
        let progress = ProgressBar::new(packed.file.metadata()?.len()).with_style(style);
        let counter = progress.clone();
        let file = tokio::fs::File::from_std(packed.file);
        let count = move |bytes: &[u8]| counter.inc(bytes.len() as u64);
        let content = tokio_util::io::InspectReader::new(file, count);
        let sent = client.upload_context(&packed.digest, content).await;
        progress.finish_and_clear();
        sent?;
    }
    Ok(packed.digest)
}
