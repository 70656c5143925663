//! E2B's `mcp` option. It gives the sandbox the servers that it names, and the client then starts
//! the program `mcp-gateway` there, which passes requests from its port on to them.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_model::Caller;
use berth_model::limits::quoted;
use berth_scheduler::{Error, ErrorKind, Scheduler};
use serde_json::{Value, json};

pub(super) const TEMPLATE: &str = "mcp-gateway";
/// Its build only copies a file, and clients wait a minute for a create.
pub(super) const BUILD_WAIT: Duration = Duration::from_secs(45);

/// The registered servers that the option names.
pub(super) async fn servers(
    scheduler: &Scheduler,
    caller: &Caller,
    option: BTreeMap<String, Value>,
) -> Result<Vec<String>, Error> {
    // Programs written for E2B look for these words.
    let refuse = |why: &str| Error::invalid(format!("Failed to start MCP gateway: {why}"));
    let names = Vec::from_iter(option.keys().cloned());
    let servers = scheduler.registered_names(caller.team, &names).await;
    let servers = servers.map_err(|error| match error.kind {
        ErrorKind::Invalid => refuse(&error.message),
        _ => error,
    })?;
    // A restriction in them must not pass for granted, and a key would end up in the sandbox.
    let has_settings = |settings: &Value| ![Value::Null, json!({})].contains(settings);
    match option.iter().find(|(_, settings)| has_settings(settings)) {
        Some((name, _)) => Err(refuse(&format!(
            "the settings and keys of {} come from `berth mcp add`; give it {{}} here",
            quoted(name)
        ))),
        None => Ok(servers),
    }
}
