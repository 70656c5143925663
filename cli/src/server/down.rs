//! `berth down`: ends everything that an installation runs, whether or not its server still does.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use berth_snapshotter::ObjectsConfig;
use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use tokio::time::{Instant, sleep};

use super::config::Config;
use super::installation::{DataDir, Installation};
use super::{Location, say};

/// Tells the next start to end the sandboxes that a Ctrl-C had paused, and not to resume them.
pub const MARKER: &str = "down";
/// How long the server gets to obey each signal.
const STOP_WAIT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub async fn run(location: Location) -> Result<()> {
    let dir = location.data_dir.resolve()?;
    stop_server(&dir).await?;
    if !dir.is_installation() {
        say(format!(
            "{} holds no installation; there is nothing to stop.",
            dir.path().display()
        ));
        return Ok(());
    }
    let installation = Installation::open(dir)?;
    installation.dir.write(MARKER, "")?;
    // Neither a typo nor an object store that cannot be opened may keep sandboxes alive.
    let mut config = location
        .load()
        .map(|(_, config)| config)
        .unwrap_or_else(|error| {
            say(format!("Going on without the configuration: {error:#}"));
            Config::default()
        });
    config.objects = ObjectsConfig::default();
    let removed = berth_host_agent::remove_all(&installation.host_config(&config)?).await;
    removed.context("cannot end every sandbox")?;
    let run_dir = installation.run_dir();
    std::fs::remove_dir_all(&run_dir)
        .with_context(|| format!("cannot remove {}", run_dir.display()))?;
    let kept = installation.dir.path().display();
    say(format!(
        "Berth and its sandboxes have stopped. Its data is kept in {kept}."
    ));
    Ok(())
}

async fn stop_server(dir: &DataDir) -> Result<()> {
    for signal in [Signal::SIGQUIT, Signal::SIGKILL] {
        let Some(server) = dir.server()? else {
            return Ok(());
        };
        match kill(server, signal) {
            Ok(()) | Err(Errno::ESRCH) => {}
            Err(error) => bail!("cannot stop process {server}: {error}"),
        }
        let deadline = Instant::now() + STOP_WAIT;
        while dir.server()? == Some(server) && Instant::now() < deadline {
            sleep(POLL_INTERVAL).await;
        }
    }
    Ok(())
}
