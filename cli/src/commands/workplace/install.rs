//! Installs an agent or an MCP server once for a team, into a snapshot that its sandboxes then start from.

use std::time::Duration;

use anyhow::{Result, ensure};
use berth_sdk::{Client, Command, Event, Input, Keep, NewSandbox, Sandbox};
use futures::{Stream, StreamExt};
use sha2::{Digest, Sha256};

use super::agent::Agent;
use super::run::default_lifetime;
use crate::output;

const SCRIPT_WAIT: Duration = Duration::from_secs(30 * 60);
const MAX_LINE_BYTES: usize = 4096;
const HASH_BYTES: usize = 6;

/// A script that runs once, in a sandbox that gets no secret and no folder.
pub struct Installation<'a> {
    /// The start of its snapshot's name.
    pub name: String,
    pub script: &'a str,
    pub template: Option<String>,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
}

impl Installation<'_> {
    /// Named for all that went into it, so that a changed file is installed anew.
    pub fn snapshot_name(&self) -> String {
        let recipe = serde_json::json!([self.script, self.template, self.cpus, self.memory_mib]);
        let hash = Sha256::digest(recipe.to_string());
        let hash: String = hash[..HASH_BYTES]
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect();
        format!("{}-{hash}", self.name)
    }

    pub async fn run(
        &self,
        client: &Client,
        signals: &mut (impl Stream<Item = i32> + Unpin),
    ) -> Result<()> {
        let lifetime = default_lifetime(client).await?;
        let new = NewSandbox {
            template: self.template.clone(),
            cpus: self.cpus,
            memory_mib: self.memory_mib,
            timeout_seconds: Some(lifetime.min(2 * SCRIPT_WAIT).as_secs()),
            ..NewSandbox::default()
        };
        let sandbox = client.create(&new).await?;
        let work = async {
            // A cache of downloads would double the snapshot.
            let script = format!("{}\nrm -rf ~/.npm/_cacache", self.script);
            run_script(&sandbox, "install", &script).await?;
            output::note("storing the snapshot");
            let name = self.snapshot_name();
            Ok(sandbox.snapshot(Some(&name), Keep::Everything).await?)
        };
        let outcome = unless_interrupted(work, signals).await;
        sandbox.kill().await.ok();
        outcome.map(drop)
    }
}

fn installation_of(agent: &Agent) -> Option<Installation<'_>> {
    Some(Installation {
        name: format!("agent-{}", agent.name),
        script: agent.install.as_ref()?,
        template: agent.template.clone(),
        cpus: agent.cpus,
        memory_mib: agent.memory_mib,
    })
}

pub fn template_of(agent: &Agent) -> Option<String> {
    let installed = installation_of(agent).map(|installation| installation.snapshot_name());
    installed.or_else(|| agent.template.clone())
}

pub async fn install(
    client: &Client,
    agent: &Agent,
    signals: &mut (impl Stream<Item = i32> + Unpin),
) -> Result<()> {
    let Some(installation) = installation_of(agent) else {
        return Ok(());
    };
    output::note(&format!(
        "installing {}; later runs start from a snapshot of this",
        agent.name
    ));
    installation.run(client, signals).await
}

/// So that the caller can remove a sandbox that is half made.
pub async fn unless_interrupted<T>(
    work: impl Future<Output = Result<T>>,
    signals: &mut (impl Stream<Item = i32> + Unpin),
) -> Result<T> {
    tokio::select! {
        outcome = work => outcome,
        _ = signals.next() => anyhow::bail!("interrupted"),
    }
}

/// Shows what the script prints as notes, in which no escape reaches the terminal.
pub async fn run_script(sandbox: &Sandbox, what: &str, script: &str) -> Result<()> {
    let command = Command::shell(format!("set -e\n{script}")).timeout(SCRIPT_WAIT);
    let mut process = sandbox.spawn(command, Input::None).await?;
    let mut line = Vec::new();
    let show = |line: &mut Vec<u8>| {
        if !line.is_empty() {
            output::note(&format!("{what}: {}", String::from_utf8_lossy(line)));
        }
        line.clear();
    };
    let status = loop {
        let bytes = match process.next().await? {
            Event::Stdout(bytes) | Event::Stderr(bytes) => bytes,
            Event::Exit(status) => break status,
        };
        for byte in bytes {
            match byte {
                b'\n' | b'\r' => show(&mut line),
                _ => line.push(byte),
            }
            if line.len() == MAX_LINE_BYTES {
                show(&mut line);
            }
        }
    };
    show(&mut line);
    ensure!(
        !status.timed_out,
        "the `{what}` script took over {SCRIPT_WAIT:?}"
    );
    ensure!(
        status.success(),
        "the `{what}` script failed with status {}",
        status.exit_code
    );
    Ok(())
}
