//! `apply`: takes an agent's changes into the folder that it was given a copy of.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use berth_sdk::{Changes, Client, Error, Folder, Obstacle, Sandbox};
use clap::Args;
use serde_json::json;

use super::diff::{Choice, came_from, summary};
use super::{COMMIT_LABEL, FOLDER_LABEL, branch_of, counted};
use crate::commands::exec::ending_signals;
use crate::output::{self, Output};

#[derive(Args)]
pub struct Apply {
    #[command(flatten)]
    choice: Choice,
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
    /// Fail unless the changes are still those for which `berth diff` printed this
    #[arg(long)]
    id: Option<String>,
    /// Take the agent's commits as a new branch, and leave your files alone [default: berth/SANDBOX]
    #[arg(long, value_name = "NAME", conflicts_with = "all")]
    branch: Option<Option<String>>,
    /// Apply to this folder, whichever was copied
    #[arg(long, value_name = "DIR")]
    into: Option<PathBuf>,
}

impl Apply {
    pub async fn run(self, client: &Client, output: Output) -> Result<ExitCode> {
        let sandbox = client.get(&self.choice.sandbox).await?;
        let folder = self.folder(&sandbox)?;
        let branch = self
            .branch
            .clone()
            .map(|name| name.unwrap_or_else(|| branch_of(&sandbox)));
        let mut selection = self.choice.selection(branch.is_some());
        selection.id = self.id.clone();
        if !self.yes {
            let mut changes = sandbox.changes(&selection).await?;
            folder.flag(&mut changes);
            if !changes.is_empty() {
                confirm(&changes, &folder)?;
            }
            // The agent may still be at work.
            selection.id.get_or_insert(changes.id);
        }

        // From here on no signal may end us half way. Every call has a deadline.
        let _ignored = ending_signals()?;
        let applied = match &branch {
            None => sandbox.apply(&folder, &selection).await,
            Some(name) => {
                let base = sandbox.info().metadata.get(COMMIT_LABEL);
                let base =
                    base.context("the folder that was copied had no commit to branch from")?;
                sandbox
                    .apply_as_branch(&folder, &selection, name, base)
                    .await
            }
        };
        let mut changes = match applied {
            Err(Error::Conflict(obstacles)) => return report_conflicts(&obstacles, output),
            applied => applied?,
        };
        folder.flag(&mut changes);
        self.report(&changes, branch.as_deref(), output)?;
        Ok(ExitCode::SUCCESS)
    }

    /// Whoever made the sandbox chose its labels, so they never choose where files are written.
    fn folder(&self, sandbox: &Sandbox) -> Result<Folder> {
        if let Some(path) = &self.into {
            return Ok(Folder::open(path)?);
        }
        let folder = Folder::open(".")?;
        let copied = sandbox.info().metadata.get(FOLDER_LABEL);
        let copied =
            copied.context("`berth run` did not make this sandbox; name a folder with --into")?;
        ensure!(
            came_from(sandbox, &folder),
            "the sandbox has a copy of {copied}; run this there, or name a folder with --into"
        );
        Ok(folder)
    }

    fn report(&self, changes: &Changes, branch: Option<&str>, output: Output) -> Result<()> {
        if output.is_json() {
            let mut shown = json!(changes);
            shown["applied"] = json!(true);
            shown["branch"] = json!(branch.filter(|_| !changes.is_empty()));
            return output.item(&shown, "");
        }
        if changes.is_empty() {
            self.choice.say_there_is_nothing(branch.is_some());
            return Ok(());
        }
        if self.yes {
            output::write_bytes(summary(changes).as_bytes())?;
        }
        let (files, commits) = (changes.files.len(), changes.commits.len());
        let result = match branch {
            None => format!("Applied {}.", counted(files, "file")),
            Some(name) => format!("The branch {name} has {}.", counted(commits, "new commit")),
        };
        output.item(&(), result)
    }
}

fn confirm(changes: &Changes, folder: &Folder) -> Result<()> {
    let folder = output::printable(&folder.path().to_string_lossy());
    write!(
        io::stderr(),
        "{}Apply this to {folder}? [y/N] ",
        summary(changes)
    )?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    ensure!(
        matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"),
        "nothing was applied; answer y, or pass --yes"
    );
    Ok(())
}

fn report_conflicts(obstacles: &[Obstacle], output: Output) -> Result<ExitCode> {
    if output.is_json() {
        output.item(&json!({ "applied": false, "conflicts": obstacles }), "")?;
    }
    for Obstacle { path, reason, .. } in obstacles {
        output::note(&format!("conflict in {path}: {reason}"));
    }
    output::note(
        "nothing was applied; --exclude leaves a path out, and --branch takes the commits",
    );
    Ok(ExitCode::FAILURE)
}
