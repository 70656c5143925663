//! `D/env`: the variables that point clients at an installation.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use berth_scheduler::Bootstrap;

use super::installation::DataDir;
use crate::output::{self, Output};

pub const FILE: &str = "env";
/// A first start builds the `base` template.
const START_WAIT: Duration = Duration::from_secs(30 * 60);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// No value can hold a character that a shell would act on, so none is quoted.
pub fn write(
    dir: &DataDir,
    url: &str,
    port: u16,
    domain: Option<&str>,
    credentials: &Bootstrap,
) -> Result<()> {
    let local_domain = format!("localhost:{port}");
    let variables = [
        ("E2B_API_URL", url),
        // Empty rather than absent, so that it replaces what another installation set.
        ("E2B_SANDBOX_URL", if domain.is_some() { "" } else { url }),
        ("E2B_VOLUME_API_URL", url),
        ("E2B_DOMAIN", domain.unwrap_or(&local_domain)),
        ("E2B_API_KEY", &credentials.program_key),
        ("BERTH_URL", url),
        ("BERTH_TOKEN", &credentials.admin_token),
    ];
    let lines = variables.map(|(name, value)| format!("export {name}={value}\n"));
    dir.write(FILE, &lines.concat())
}

pub fn print(dir: &DataDir, output: Output) -> Result<()> {
    let text = read_once_started(dir)?;
    if dir.server()?.is_none() {
        let flag = dir.flag();
        note(&format!(
            "Berth is not running; start it with `sudo berth up{flag}`"
        ));
    }
    if !output.is_json() {
        return output::write_bytes(text.as_bytes());
    }
    output.item(&parse(&text), "")
}

pub fn parse(text: &str) -> BTreeMap<&str, &str> {
    let assignments = text.lines().filter_map(|line| line.strip_prefix("export "));
    assignments
        .filter_map(|assignment| assignment.split_once('='))
        .collect()
}

fn read_once_started(dir: &DataDir) -> Result<String> {
    let deadline = Instant::now() + START_WAIT;
    let mut told = false;
    loop {
        if let Some(text) = dir.read(FILE)? {
            return Ok(text);
        }
        if dir.server()?.is_none() {
            let (shown, flag) = (dir.path().display(), dir.flag());
            bail!("Berth is not running from {shown}; start it with `sudo berth up{flag}`");
        }
        ensure!(
            Instant::now() < deadline,
            "`berth up` is still not ready; see its output"
        );
        if !std::mem::replace(&mut told, true) {
            note("waiting for `berth up` to be ready");
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// On standard error, since standard output goes to `eval`.
fn note(text: &str) {
    writeln!(io::stderr(), "berth: {text}").ok();
}
