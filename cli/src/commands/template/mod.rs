//! The `template` commands.

mod build;
mod context;
mod progress;

use anyhow::{Context, Result};
use berth_sdk::{BuildLine, Client, NewSandbox, Sandbox};
use chrono::Utc;
use clap::Subcommand;
use serde_json::json;

use super::values::show_duration;
use crate::output::Output;

#[derive(Subcommand)]
pub enum Template {
    /// Build a template from the Dockerfile in a folder
    Build(Box<build::Build>),
    /// List the team's templates
    Ls,
    /// Make tags stand for what NAME or NAME:TAG stands for
    Tag {
        template: String,
        #[arg(required = true, value_name = "TAG")]
        tags: Vec<String>,
    },
    /// List the newest builds
    Builds { template: Option<String> },
    /// Show the log of a build, or of a template's newest build
    Logs {
        /// A build's ID, NAME or NAME:TAG
        #[arg(value_name = "BUILD")]
        name: String,
        /// Go on until the build ends, and fail if it does
        #[arg(short, long)]
        follow: bool,
    },
    /// Remove a tag, or without one the whole template, which also cancels its builds
    Rm { template: String },
    /// Forget the team's cached steps, images and uploads
    Prune,
}

impl Template {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        match self {
            Self::Build(build) => build.run(client, output).await,
            Self::Ls => list(&client.templates().await?, output),
            Self::Tag { template, tags } => {
                list(&client.tag_template(&template, &tags).await?, output)
            }
            Self::Builds { template } => {
                let builds = client.builds(template.as_deref()).await?;
                let headings = ["BUILD", "TEMPLATE", "TAGS", "STATUS", "AGE"];
                output.table(&builds, headings, |build| {
                    [
                        build.id.clone(),
                        build.name.clone(),
                        build.tags.join(","),
                        build.status.clone(),
                        show_duration(Utc::now() - build.created_at),
                    ]
                })
            }
            Self::Logs { name, follow } => {
                let id = find_build(client, name).await?;
                let show = |line: &BuildLine| output.item(line, progress::text_of(line));
                match follow {
                    true => progress::follow(client, &id, show).await.map(drop),
                    false => show_log(client, &id, output).await,
                }
            }
            Self::Prune => {
                client.clear_build_cache().await?;
                output.item(&json!({ "cleared": true }), "the build cache is empty")
            }
            Self::Rm { template } => {
                client.remove_template(&template).await?;
                output.item(&json!({ "id": template }), &template)
            }
        }
    }
}

fn list(templates: &[berth_sdk::Template], output: Output) -> Result<()> {
    let headings = ["TEMPLATE", "CPUS", "MEMORY", "AGE"];
    output.table(templates, headings, |template| {
        [
            template.id.clone(),
            template.cpus.to_string(),
            format!("{}M", template.memory_mib),
            show_duration(Utc::now() - template.created_at),
        ]
    })
}

async fn find_build(client: &Client, name: String) -> Result<String> {
    match client.build(&name, 0).await {
        Err(error) if error.is_not_found() => {
            let newest = client.builds(Some(&name)).await?.into_iter().next();
            let absent = || format!("no build has the ID or the template {name:?}");
            Ok(newest.with_context(absent)?.id)
        }
        found => Ok(found?.id),
    }
}

async fn show_log(client: &Client, id: &str, output: Output) -> Result<()> {
    let mut log = Vec::new();
    loop {
        let lines = client.build(id, log.len()).await?.log;
        if lines.is_empty() {
            return output.lines(&log, log.iter().map(progress::text_of));
        }
        log.extend(lines);
    }
}

/// Creates a sandbox. If its template is still being built, shows that build and waits for it.
pub async fn create_once_built(client: &Client, new: &NewSandbox) -> Result<Sandbox> {
    let refusal = match client.create(new).await {
        Err(error) if error.code() == Some("unavailable") && new.template.is_some() => error,
        outcome => return Ok(outcome?),
    };
    let builds = client.builds(new.template.as_deref()).await;
    let mut builds = builds.into_iter().flatten();
    let Some(build) = builds.find(|build| build.status == "building") else {
        return Err(refusal.into());
    };
    progress::follow(client, &build.id, progress::to_stderr).await?;
    Ok(client.create(new).await?)
}
