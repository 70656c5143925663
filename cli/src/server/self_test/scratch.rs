//! The throwaway installation.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use berth_sdk::Client;

use super::mocks::Mocks;
use crate::server::env;
use crate::server::installation::{DataDir, make_private_dir};

/// Runs the server, and removes it all when its input closes, which happens however we end.
const SUPERVISOR: &str = r#"
    ("$0" up --data-dir "$1" --listen 127.0.0.1:0; touch "$1/ended") </dev/null &
    read -r _
    "$0" down --data-dir "$1" && wait && rm -rf "$1"
"#;
const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub struct Scratch {
    pub dir: PathBuf,
    pub admin: Client,
    pub program: Client,
    _supervisor: Supervisor,
}

struct Supervisor(Child);

impl Drop for Supervisor {
    fn drop(&mut self) {
        // Waiting closes its input.
        self.0.wait().ok();
    }
}

impl Scratch {
    pub async fn start(mocks: &Mocks) -> Result<Self> {
        let name = format!(
            "berth-policy-test-{}",
            hex::encode(rand::random::<[u8; 8]>())
        );
        let dir = DataDir::new(&std::env::temp_dir().join(name))?;
        make_private_dir(dir.path())?;
        dir.write("mock.pem", mocks.certificate())?;
        dir.write(
            "config.toml",
            &(mocks.egress_config("mock.pem") + "[scheduler]\npool_target = 0\n"),
        )?;
        let supervisor = supervise(dir.path()).context("cannot start the installation")?;

        let text = loop {
            if let Some(text) = dir.read(env::FILE)? {
                break text;
            }
            if dir.join("ended").exists() {
                let log = fs::read_to_string(dir.join("log"))?;
                bail!(
                    "the installation did not start: {}",
                    log.lines().next_back().unwrap_or_default()
                );
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        };
        let variables = env::parse(&text);
        let variable = |name| variables.get(name).copied().unwrap_or_default();
        Ok(Self {
            dir: dir.path().to_owned(),
            admin: Client::new(variable("BERTH_URL"), variable("BERTH_TOKEN"))?,
            program: Client::new(variable("BERTH_URL"), variable("E2B_API_KEY"))?,
            _supervisor: supervisor,
        })
    }
}

fn supervise(dir: &Path) -> std::io::Result<Supervisor> {
    let log = File::create(dir.join("log"))?;
    // Any other setting could lead it to the real installation's database or objects.
    let variables = std::env::vars_os().filter(|(name, _)| {
        let name = name.to_string_lossy();
        !name.starts_with("BERTH_") || name.starts_with("BERTH_HOST_")
    });
    let mut command = Command::new("sh");
    command
        .args(["-c", SUPERVISOR])
        .arg(std::env::current_exe()?)
        .arg(dir);
    command.env_clear().envs(variables).process_group(0);
    command
        .stdin(Stdio::piped())
        .stdout(log.try_clone()?)
        .stderr(log);
    command.spawn().map(Supervisor)
}
