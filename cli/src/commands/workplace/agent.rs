//! Agents' files: the built-in ones, and the user's own. The folder being copied is never searched
//! for one, since it could choose the sandbox's secrets and hosts.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Result, anyhow, bail};
use clap::Args;

pub use super::agent_file::Agent;
use crate::commands::input;
use crate::output::Output;

const BUILT_IN: [(&str, &str); 7] = [
    ("claude", include_str!("../../../agents/claude.toml")),
    ("codex", include_str!("../../../agents/codex.toml")),
    ("copilot", include_str!("../../../agents/copilot.toml")),
    ("droid", include_str!("../../../agents/droid.toml")),
    ("gemini", include_str!("../../../agents/gemini.toml")),
    ("opencode", include_str!("../../../agents/opencode.toml")),
    ("shell", include_str!("../../../agents/shell.toml")),
];

impl Agent {
    /// By name, or by the path of its file.
    pub fn find(name: &str) -> Result<Self> {
        if name.contains('/') || name.ends_with(".toml") {
            return Self::read(Path::new(name));
        }
        let own = own_folder().map(|folder| folder.join(format!("{name}.toml")));
        if let Some(path) = own.filter(|path| path.exists()) {
            return Self::read(&path);
        }
        match BUILT_IN.iter().find(|(known, _)| *known == name) {
            Some((name, text)) => Self::parse(name, text),
            None => bail!(
                "there is no agent {name:?}; choose one of {}, or give the path of its file",
                Vec::from_iter(names()).join(", ")
            ),
        }
    }

    fn read(path: &Path) -> Result<Self> {
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        let agent = Self::parse(&name, &input::read_text(path)?);
        agent.map_err(|error| anyhow!("{}: {error}", path.display()))
    }
}

fn own_folder() -> Option<PathBuf> {
    let settings = env::var_os("XDG_CONFIG_HOME").map(PathBuf::from);
    let settings = settings.filter(|path| path.is_absolute());
    let settings = settings.or_else(|| Some(env::home_dir()?.join(".config")))?;
    Some(settings.join("berth/agents"))
}

fn names() -> BTreeSet<String> {
    let files = own_folder()
        .into_iter()
        .flat_map(fs::read_dir)
        .flatten()
        .flatten();
    let own =
        files.filter_map(|file| Some(file.file_name().to_str()?.strip_suffix(".toml")?.to_owned()));
    own.chain(BUILT_IN.map(|(name, _)| name.to_owned()))
        .collect()
}

#[derive(Args)]
pub struct Agents {
    /// Only this one, by its name or the path of its file
    agent: Option<String>,
}

impl Agents {
    pub fn run(self, output: Output) -> Result<()> {
        let names = self.agent.map_or_else(names, |name| [name].into());
        let agents = names.iter().map(|name| Agent::find(name));
        let agents = agents.collect::<Result<Vec<_>>>()?;
        output.table(&agents, ["NAME", "COMMAND", "SECRETS", "HOSTS"], |agent| {
            [
                agent.name.clone(),
                agent.command.join(" "),
                Vec::from_iter(agent.credentials.keys().cloned()).join(" "),
                agent.hosts.join(" "),
            ]
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_built_in_agent_may_reach_the_hosts_of_its_credentials() {
        for (name, text) in BUILT_IN {
            let agent = Agent::parse(name, text).unwrap();
            assert_eq!(agent.name, name);
            assert!(
                agent
                    .credentials
                    .values()
                    .flatten()
                    .all(|host| agent.hosts.contains(host))
            );
        }
    }

    #[test]
    fn a_file_from_windows_reads_the_same_and_a_mistake_names_its_line() {
        let text = "command = ['a']\ninstall = '''\nb\nc\n'''\n";
        let agent = Agent::parse("My Agent.v2", &text.replace('\n', "\r\n")).unwrap();
        assert_eq!(
            (agent.name.as_str(), agent.install.unwrap().as_str()),
            ("my-agent-v2", "b\nc\n")
        );
        for (text, expected) in [
            (
                "command = ['a']\n\nhost = ['b']",
                "line 3: unknown field `host`",
            ),
            ("command = 'a b'", "line 1: invalid type"),
            ("command = []", "must begin with a program"),
        ] {
            let error = Agent::parse("a", text).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
