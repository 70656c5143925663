//! Telling an agent of its sandbox's MCP servers, in the agent's own file of settings.

use anyhow::{Context, Result};
use berth_sdk::Sandbox;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// Where a guest finds a server, by its name.
const SERVERS_URL: &str = "http://mcp.berth.internal/";

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct McpSettings {
    /// TOML if its name says so, and otherwise JSON.
    file: String,
    /// The table in it that holds servers by name.
    key: String,
    /// One server's entry. `{url}` in a value stands for its address.
    server: Map<String, Value>,
}

impl McpSettings {
    pub async fn add(&self, sandbox: &Sandbox, servers: &[String]) -> Result<()> {
        let old = match sandbox.read(&self.file).await {
            Err(error) if error.is_not_found() => None,
            read => Some(String::from_utf8(read?.into())?),
        };
        let new = self.with_servers(old.as_deref(), servers);
        let new = new.with_context(|| format!("cannot add MCP servers to {}", self.file))?;
        sandbox.write(&self.file, new).await?;
        Ok(())
    }

    fn with_servers(&self, old: Option<&str>, servers: &[String]) -> Result<String> {
        let is_toml = self.file.ends_with(".toml");
        let mut settings: Map<String, Value> = match old {
            None => Map::new(),
            Some(text) if is_toml => toml::from_str(text)?,
            Some(text) => serde_json::from_str(text)?,
        };
        let table = settings.entry(&self.key).or_insert(Map::new().into());
        let table = table
            .as_object_mut()
            .context("its servers are not a table")?;
        for name in servers.iter().map(|name| name.to_lowercase()) {
            let mut entry = self.server.clone();
            for value in entry.values_mut() {
                if let Value::String(text) = value {
                    *text = text.replace("{url}", &format!("{SERVERS_URL}{name}"));
                }
            }
            table.insert(name, entry.into());
        }
        Ok(match is_toml {
            true => toml::to_string(&settings)?,
            false => serde_json::to_string_pretty(&settings)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn servers_join_the_settings_that_are_there() {
        let text = "file = 'a.toml'\nkey = 'servers'\nserver = { url = '{url}', wait = 9 }";
        let settings: McpSettings = toml::from_str(text).unwrap();
        let old = "quiet = true\n[servers.own]\nurl = 'b'";
        let new = settings.with_servers(Some(old), &["Git".into()]).unwrap();
        let expected = format!("{old}\n[servers.git]\nurl = '{SERVERS_URL}git'\nwait = 9");
        assert_eq!(new.parse::<toml::Table>(), expected.parse());
    }
}
