//! What an agent's file says.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

use super::mcp::McpSettings;

const MAX_NAME_CHARS: usize = 32;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Agent {
    /// From its file's name.
    #[serde(skip_deserializing)]
    pub name: String,
    /// A script that runs once for the team, without secrets or the folder.
    pub install: Option<String>,
    /// A script that runs in the copy before each start.
    pub setup: Option<String>,
    pub command: Vec<String>,
    #[serde(default)]
    pub hosts: Vec<String>,
    /// The secrets that it can use, each with the hosts to bind it to.
    #[serde(default)]
    pub credentials: BTreeMap<String, Vec<String>>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    pub template: Option<String>,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
    /// How it is told of MCP servers.
    pub mcp: Option<McpSettings>,
}

impl Agent {
    pub fn parse(name: &str, text: &str) -> Result<Self> {
        // Within a script, bash would take a carriage return for part of a word.
        let text = text.replace("\r\n", "\n");
        let mut agent: Self = toml::from_str(&text).map_err(|error| {
            let before = &text[..error.span().map_or(0, |span| span.start)];
            anyhow!(
                "line {}: {}",
                before.matches('\n').count() + 1,
                error.message()
            )
        })?;
        let has_program = agent
            .command
            .first()
            .is_some_and(|program| !program.is_empty());
        ensure!(has_program, "`command` must begin with a program");
        // It becomes part of the names of a sandbox and a template.
        let name = name.to_lowercase();
        let words = name.split(|letter: char| !letter.is_ascii_alphanumeric());
        agent.name = words
            .filter(|word| !word.is_empty())
            .collect::<Vec<_>>()
            .join("-");
        agent.name.truncate(MAX_NAME_CHARS);
        if agent.name.is_empty() {
            agent.name = "agent".into();
        }
        Ok(agent)
    }
}
