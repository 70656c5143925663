//! `diff`: what an agent changed, as text in which nothing can steer the terminal.

use std::io::{self, IsTerminal};

use anyhow::Result;
use berth_sdk::{Changes, Client, FileChange, Folder, Mode, Sandbox, Selection};
use clap::Args;

use super::{FOLDER_LABEL, counted};
use crate::output::{self, Output, printable};

/// Which changes, for `diff` and `apply` alike.
#[derive(Args)]
pub struct Choice {
    /// Its ID or name
    pub sandbox: String,
    /// Only these files and folders, from the top of the copy
    #[arg(value_name = "PATH")]
    paths: Vec<String>,
    /// Leave this file or folder out
    #[arg(long, value_name = "PATH")]
    exclude: Vec<String>,
    /// Also the changes that were applied before
    #[arg(long)]
    all: bool,
}

impl Choice {
    pub fn selection(&self, commits: bool) -> Selection {
        Selection {
            paths: self.paths.clone(),
            exclude: self.exclude.clone(),
            commits,
            all: self.all,
            id: None,
        }
    }

    pub fn say_there_is_nothing(&self, commits: bool) {
        output::note(match (commits, self.all, self.paths.is_empty()) {
            (true, _, _) => "the agent has made no commit",
            (_, _, false) => "nothing has changed under those paths",
            (_, true, _) => "nothing has changed",
            _ => "nothing has changed; --all includes what was applied before",
        });
    }
}

#[derive(Args)]
pub struct Diff {
    #[command(flatten)]
    choice: Choice,
    /// List the files without their patches
    #[arg(long)]
    stat: bool,
    /// Show the agent's commits, in place of its files as they are now
    #[arg(long, conflicts_with = "all")]
    commits: bool,
}

impl Diff {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let sandbox = client.get(&self.choice.sandbox).await?;
        let mut changes = sandbox
            .changes(&self.choice.selection(self.commits))
            .await?;
        if let Some(folder) = Folder::open(".")
            .ok()
            .filter(|folder| came_from(&sandbox, folder))
        {
            folder.flag(&mut changes);
        }
        if output.is_json() {
            return output.item(&changes, "");
        }
        if changes.is_empty() {
            self.choice.say_there_is_nothing(self.commits);
            return Ok(());
        }
        let in_colour = io::stdout().is_terminal() && console::colors_enabled();
        let text = match self.stat {
            true => summary(&changes),
            false => patches(&changes, in_colour),
        };
        output::write_bytes(text.as_bytes())?;
        output::note(&format!(
            "to take exactly this, give `berth apply` --id {}",
            changes.id
        ));
        Ok(())
    }
}

pub fn came_from(sandbox: &Sandbox, folder: &Folder) -> bool {
    let copied = sandbox.info().metadata.get(FOLDER_LABEL);
    copied.is_some_and(|copied| *copied == folder.path().to_string_lossy())
}

/// A line for each file, and one for each warning about it.
pub fn summary(changes: &Changes) -> String {
    render(changes, |file| {
        let renamed = file.old_path.iter().map(|old| format!("{old} -> "));
        let path = renamed.chain([file.path.clone()]).collect::<String>();
        let mut facts = vec![match &file.patch {
            Some(_) => format!("+{} -{}", file.additions, file.deletions),
            None => unshown(file),
        }];
        match (file.old_mode, file.mode) {
            (_, Some(Mode::Symlink)) => facts.push("symlink".into()),
            (Some(old), Some(new)) if old != new => facts.push(format!("mode {}", new.octal())),
            _ => {}
        }
        let line = format!("{:9}{path} ({})", file.status, facts.join(", "));
        [line]
            .into_iter()
            .chain(warnings(file).map(|warning| format!("  {warning}")))
            .collect()
    })
}

/// As git shows them.
fn patches(changes: &Changes, in_colour: bool) -> String {
    let text = render(changes, |file| {
        let (old, new) = (file.old_path.as_ref().unwrap_or(&file.path), &file.path);
        let mut lines: Vec<_> = warnings(file).collect();
        lines.push(format!("diff --git a/{old} b/{new}"));
        match (file.old_mode.map(Mode::octal), file.mode.map(Mode::octal)) {
            (None, Some(mode)) => lines.push(format!("new file mode {mode}")),
            (Some(mode), None) => lines.push(format!("deleted file mode {mode}")),
            (Some(old), Some(new)) if old != new => {
                lines.extend([format!("old mode {old}"), format!("new mode {new}")]);
            }
            _ => {}
        }
        if old != new {
            lines.extend([format!("rename from {old}"), format!("rename to {new}")]);
        }
        let side = |mode: Option<Mode>, name| mode.map_or("/dev/null".into(), |_| name);
        match file.patch.as_deref() {
            None => lines.push(format!("Not shown: {}", unshown(file))),
            Some("") => {}
            Some(patch) => {
                lines.push(format!("--- {}", side(file.old_mode, format!("a/{old}"))));
                lines.push(format!("+++ {}", side(file.mode, format!("b/{new}"))));
                lines.extend(patch.split_terminator('\n').map(str::to_owned));
            }
        }
        lines
    });
    match in_colour {
        true => text
            .lines()
            .map(|line| format!("{}\n", paint(line)))
            .collect(),
        false => text,
    }
}

fn paint(line: &str) -> console::StyledObject<&str> {
    let styled = console::style(line);
    match line.chars().next() {
        Some('+') => styled.green(),
        Some('-') => styled.red(),
        Some('@') => styled.cyan(),
        Some('!') => styled.yellow().bold(),
        Some(' ') => styled,
        _ => styled.bold(),
    }
}

fn unshown(file: &FileChange) -> String {
    let kind = if file.binary { "binary" } else { "large" };
    format!("{kind}, {}", counted(file.size, "byte"))
}

fn warnings(file: &FileChange) -> impl Iterator<Item = String> {
    let path = &file.path;
    let refusal = file
        .refusal
        .iter()
        .map(move |why| format!("! {path} cannot be applied: {why}"));
    let runs = file.runs_later.iter();
    refusal.chain(runs.map(move |why| format!("! {path} may run on your machine: {why}")))
}

/// The one place where the sandbox's text becomes output.
fn render(changes: &Changes, lines_of: impl Fn(&FileChange) -> Vec<String>) -> String {
    let mut lines: Vec<_> = changes.files.iter().flat_map(&lines_of).collect();
    for commit in &changes.commits {
        lines.push(format!(
            "commit by {} <{}> at {}",
            commit.author, commit.email, commit.time
        ));
        lines.extend(commit.message.lines().map(|line| format!("    | {line}")));
        lines.extend(commit.files.iter().flat_map(&lines_of));
    }
    let keeping_tabs =
        |line: &String| Vec::from_iter(line.split('\t').map(printable)).join("\t") + "\n";
    lines.iter().map(keeping_tabs).collect()
}
