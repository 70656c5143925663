//! `run`: a new sandbox with an agent, a copy of the current folder, and placeholders for its keys.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use berth_sdk::{COPY_DIRECTORY, Client, Copied, CopyOptions, Folder, NewSandbox, Sandbox};
use clap::Args;
use futures::Stream;
use serde_json::json;

use super::agent::Agent;
use super::{
    AGENT_LABEL, COMMIT_LABEL, FOLDER_LABEL, branch_of, counted, install, name_of, session,
};
use crate::commands::exec::{Exec, ending_signals};
use crate::commands::values::{parse_duration, parse_mib, parse_pair};
use crate::output::{self, Output};

const DEFAULT_LIFETIME: Duration = Duration::from_secs(8 * 3600);
const NAME_SUFFIX_BITS: u32 = 24;

#[derive(Args)]
pub struct Run {
    /// Such as claude, codex or shell, or the path of an agent's file; see `berth agents`
    agent: String,
    /// A name for the sandbox [default: the agent's, and a suffix]
    #[arg(long)]
    name: Option<String>,
    /// Leave the agent running and print the sandbox's name
    #[arg(short, long)]
    detach: bool,
    /// How long it runs before it is paused [default: 8h]
    #[arg(long, value_name = "TIME", value_parser = parse_duration, allow_hyphen_values = true)]
    timeout: Option<Duration>,
    /// Its CPU limit [default: the agent's]
    #[arg(long, value_name = "N")]
    cpus: Option<u32>,
    /// Its memory limit, such as 4G [default: the agent's]
    #[arg(long, value_name = "SIZE", value_parser = parse_mib)]
    memory: Option<u32>,
    /// Set a variable
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_pair)]
    env: Vec<(String, String)>,
    /// Put this secret's placeholder in the variable NAME, beside the agent's own
    #[arg(long = "secret", value_name = "NAME")]
    secrets: Vec<String>,
    /// Let it call this MCP server; see `berth mcp ls`
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    mcp: Vec<String>,
    /// Let it reach this host too, within the team's ceiling
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    allow: Vec<String>,
    /// Copy only this many commits
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    depth: Option<u32>,
    /// Copy this file or folder as it is, though it looks like credentials
    #[arg(long = "trust", value_name = "PATH")]
    trusted: Vec<PathBuf>,
    /// Install the agent again, to get its latest release
    #[arg(long)]
    reinstall: bool,
    /// Added to the agent's command
    #[arg(value_name = "ARGUMENT", last = true)]
    arguments: Vec<String>,
}

impl Run {
    pub async fn run(self, client: &Client, output: Output) -> Result<ExitCode> {
        let (agent, folder) = (Agent::find(&self.agent)?, Folder::open(".")?);
        let home = std::env::home_dir().and_then(|home| home.canonicalize().ok());
        ensure!(
            !home.is_some_and(|home| home.starts_with(folder.path())),
            "this would copy your whole home; run it in a project's folder"
        );
        let mut signals = ending_signals()?;
        let sandbox = self.create(client, &agent, &folder, &mut signals).await?;
        let argv = [agent.command.as_slice(), &self.arguments].concat();
        let on_terminal =
            io::stdin().is_terminal() && io::stdout().is_terminal() && !output.is_json();
        let prepare = async {
            let copied = self.furnish(&sandbox, &agent, &folder).await?;
            let process = match self.detach || on_terminal {
                true => Some(session::start(&sandbox, &argv).await?),
                false => None,
            };
            Ok((copied, process))
        };
        let (copied, process) = match install::unless_interrupted(prepare, &mut signals).await {
            Ok(prepared) => prepared,
            Err(error) => {
                sandbox.kill().await.ok();
                return Err(error);
            }
        };
        match process {
            Some(_) if self.detach => {
                let mut shown = json!(sandbox.info());
                shown["branch"] = json!(branch_of(&sandbox));
                shown["copy"] = json!(copied);
                output.item(&shown, name_of(&sandbox))?;
                Ok(ExitCode::SUCCESS)
            }
            Some(process) => session::join(&sandbox, process, signals, false).await,
            None => {
                let status = Exec::piped(&sandbox, argv).run(client, output).await;
                session::say_what_next(&sandbox);
                status
            }
        }
    }

    async fn create(
        &self,
        client: &Client,
        agent: &Agent,
        folder: &Folder,
        signals: &mut (impl Stream<Item = i32> + Unpin),
    ) -> Result<Sandbox> {
        let lifetime = match self.timeout {
            Some(timeout) => timeout,
            None => default_lifetime(client).await?,
        };
        let mut labels = BTreeMap::from([
            (AGENT_LABEL.to_owned(), agent.name.clone()),
            (
                FOLDER_LABEL.to_owned(),
                folder.path().to_string_lossy().into_owned(),
            ),
        ]);
        labels.extend(
            folder
                .head()
                .map(|head| (COMMIT_LABEL.to_owned(), head.to_owned())),
        );
        let suffix = rand::random::<u32>() >> (u32::BITS - NAME_SUFFIX_BITS);
        let new = NewSandbox {
            template: install::template_of(agent),
            name: Some(
                self.name
                    .clone()
                    .unwrap_or(format!("{}-{suffix:06x}", agent.name)),
            ),
            timeout_seconds: Some(lifetime.as_secs()),
            cpus: self.cpus.or(agent.cpus),
            memory_mib: self.memory.or(agent.memory_mib),
            // Work that nobody has reviewed yet must outlast the deadline.
            on_timeout: Some("pause".into()),
            auto_resume: true,
            workdir: Some(COPY_DIRECTORY.into()),
            env: agent
                .env
                .clone()
                .into_iter()
                .chain(self.env.clone())
                .collect(),
            metadata: labels,
            secrets: self.secrets(client, agent).await?,
            mcp: self.mcp.clone(),
            network: Some(json!({ "allowOut": ([agent.hosts.as_slice(), &self.allow].concat()) })),
            ..NewSandbox::default()
        };
        if !self.reinstall {
            match client.create(&new).await {
                Err(error) if error.is_not_found() && agent.install.is_some() => {}
                created => return Ok(created?),
            }
        }
        install::install(client, agent, signals).await?;
        Ok(client.create(&new).await?)
    }

    /// A key in the user's own environment is never taken: storing it shares it with the team.
    async fn secrets(&self, client: &Client, agent: &Agent) -> Result<Vec<String>> {
        let mut names = self.secrets.clone();
        let Some((first, hosts)) = agent.credentials.first_key_value() else {
            return Ok(names);
        };
        let (stored, mut has_any) = (client.secrets().await?, false);
        for (name, hosts) in &agent.credentials {
            let Some(secret) = stored
                .iter()
                .find(|secret| secret.name.eq_ignore_ascii_case(name))
            else {
                continue;
            };
            ensure!(
                !secret.hosts.is_empty(),
                "the agent could send {name} to any host; run: berth secret bind {name}{}",
                host_flags(hosts)
            );
            has_any = true;
            if !names.contains(name) {
                names.push(name.clone());
            }
        }
        if !has_any {
            let (agent, flags) = (&agent.name, host_flags(hosts));
            output::note(&format!(
                "{agent} has no key; store one with: berth secret set {first}{flags}"
            ));
        }
        Ok(names)
    }

    async fn furnish(&self, sandbox: &Sandbox, agent: &Agent, folder: &Folder) -> Result<Copied> {
        let options = CopyOptions {
            branch: branch_of(sandbox),
            depth: self.depth,
            trusted: self.trusted.clone(),
        };
        let copied = sandbox.copy_in(folder, &options).await?;
        let (files, name) = (counted(copied.files, "file"), name_of(sandbox));
        output::note(&format!(
            "copied {files} into {name}, on the branch {}",
            options.branch
        ));
        for item in &copied.withheld {
            let verb = if item.redacted {
                "withheld part of"
            } else {
                "withheld"
            };
            let place = if item.only_in_history {
                ", in the history"
            } else {
                ""
            };
            output::note(&format!("{verb} {} ({}{place})", item.path, item.reason));
        }
        if copied.history_rewritten {
            output::note("the copy's history was written anew, so its commits may have other IDs");
        }
        if let Some(setup) = &agent.setup {
            install::run_script(sandbox, "setup", setup).await?;
        }
        if let Some(settings) = agent.mcp.as_ref().filter(|_| !self.mcp.is_empty()) {
            settings.add(sandbox, &self.mcp).await?;
        }
        Ok(copied)
    }
}

fn host_flags(hosts: &[String]) -> String {
    hosts
        .iter()
        .map(|host| format!(" --host '{host}'"))
        .collect()
}

/// Asking for more than the policy allows would be refused.
pub async fn default_lifetime(client: &Client) -> Result<Duration> {
    let policy = client
        .policy()
        .await?
        .text
        .parse::<toml::Table>()
        .unwrap_or_default();
    let longest = policy
        .get("sandbox")
        .and_then(|table| table.get("max_lifetime_seconds"));
    let longest = longest.and_then(|seconds| u64::try_from(seconds.as_integer()?).ok());
    Ok(longest
        .map_or(DEFAULT_LIFETIME, Duration::from_secs)
        .min(DEFAULT_LIFETIME))
}
