//! A `berth up` in a folder of its own, which is removed with all its sandboxes on drop.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use berth_host_agent::driver::MachineSpec;
use berth_model::Isolation;
use berth_sdk::Client;
use serde::Deserialize;
use tempfile::TempDir;

use crate::e2b::E2b;

/// The first start on a machine builds the `base` template.
const START_WAIT: Duration = Duration::from_secs(20 * 60);
const REFILL_WAIT: Duration = Duration::from_secs(120);
/// Where in its data the host agent keeps a record of each machine.
const RECORDS: &str = "host/machines";
const POLL_INTERVAL: Duration = Duration::from_millis(100);

static ISOLATION_SEEN: OnceLock<Isolation> = OnceLock::new();

/// The driver that this run's servers chose, if any has been looked at.
pub fn isolation_seen() -> Option<Isolation> {
    ISOLATION_SEEN.get().copied()
}

/// What to start.
#[derive(clap::Args)]
pub struct Berth {
    /// The berth binary to measure
    #[arg(long = "berth", env = "BERTH_BIN", default_value = "berth")]
    pub path: PathBuf,
    /// The driver to measure
    #[arg(long, default_value = "auto", value_parser = ["auto", "gvisor", "firecracker"])]
    isolation: String,
}

/// One of a server's machines, as its host agent recorded it.
#[derive(Deserialize)]
pub struct HostedMachine {
    pub isolation: Isolation,
    pub spec: MachineSpec,
    /// `None` while it waits in a pool.
    #[serde(skip)]
    pub sandbox: Option<String>,
}

pub struct Server {
    process: Process,
    /// With the administrator's token.
    pub client: Client,
    pub e2b: E2b,
    http: reqwest::Client,
    url: String,
    token: String,
}

struct Process {
    binary: PathBuf,
    child: Child,
    folder: TempDir,
}

impl Server {
    pub async fn start(berth: &Berth, config: &str) -> Result<Self> {
        let mut process = Process::spawn(berth, config)?;
        let exports = process.exports().await?;
        let variable = |name: &str| {
            let prefix = format!("export {name}=");
            let value = exports.lines().find_map(|line| line.strip_prefix(&prefix));
            value.with_context(|| format!("berth up did not export {name}"))
        };
        Ok(Self {
            client: Client::new(variable("BERTH_URL")?, variable("BERTH_TOKEN")?)?,
            e2b: E2b::new(variable("E2B_API_URL")?, variable("E2B_API_KEY")?)?,
            http: reqwest::Client::builder()
                .no_proxy()
                .tls_certs_only([])
                .build()?,
            url: variable("BERTH_URL")?.to_owned(),
            token: variable("BERTH_TOKEN")?.to_owned(),
            process,
        })
    }

    /// The body of a REST route, asked for as the administrator.
    pub async fn get(&self, path: &str) -> Result<bytes::Bytes> {
        let request = self.http.get(format!("{}/berth/v1/{path}", self.url));
        let response = request.bearer_auth(&self.token).send().await?;
        Ok(response.error_for_status()?.bytes().await?)
    }

    pub fn pid(&self) -> u32 {
        self.process.child.id()
    }

    pub fn data_dir(&self) -> PathBuf {
        self.process.data_dir()
    }

    /// What marks this installation's namespaces.
    pub fn installation(&self) -> Result<String> {
        let text = fs::read(self.process.data_dir().join("installation.json"))?;
        let identity: serde_json::Value = serde_json::from_slice(&text)?;
        let id = identity["id"]
            .as_str()
            .context("the installation has no ID")?;
        Ok(id.to_owned())
    }

    /// Only while no machine is being made or removed.
    pub fn machines(&self) -> Result<Vec<HostedMachine>> {
        let mut machines = Vec::new();
        for entry in fs::read_dir(self.data_dir().join(RECORDS))? {
            let path = entry?.path();
            if path.extension().is_none_or(|kind| kind != "machine-v1") {
                continue;
            }
            let mut machine: HostedMachine = serde_json::from_slice(&fs::read(&path)?)?;
            if let Ok(claim) = fs::read(path.with_extension("sandbox-v1")) {
                let claim: serde_json::Value = serde_json::from_slice(&claim)?;
                machine.sandbox = claim["id"].as_str().map(str::to_owned);
            }
            ISOLATION_SEEN.get_or_init(|| machine.isolation);
            machines.push(machine);
        }
        Ok(machines)
    }

    pub fn machine_of(&self, sandbox: &str) -> Result<HostedMachine> {
        let mut machines = self.machines()?.into_iter();
        let found = machines.find(|machine| machine.sandbox.as_deref() == Some(sandbox));
        found.with_context(|| format!("the host has no record of {sandbox}"))
    }

    /// `pool`, `restore` or `boot`.
    pub async fn started_from(&self, sandbox: &str) -> Result<String> {
        let sandbox = self.client.get(sandbox).await?;
        Ok(sandbox.info().started_from.clone().unwrap_or_default())
    }

    /// A kill is answered before its machine has been removed.
    pub async fn machines_are_gone(&self) -> Result<()> {
        let deadline = Instant::now() + REFILL_WAIT;
        while fs::read_dir(self.data_dir().join(RECORDS))?
            .next()
            .is_some()
        {
            ensure!(Instant::now() < deadline, "machines were not removed");
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    pub async fn pools_are_full(&self) -> Result<()> {
        let deadline = Instant::now() + REFILL_WAIT;
        while self
            .client
            .pools()
            .await?
            .iter()
            .any(|pool| pool.ready < pool.target)
        {
            ensure!(Instant::now() < deadline, "the pool did not refill");
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }
}

impl Process {
    fn spawn(berth: &Berth, config: &str) -> Result<Self> {
        let binary = &berth.path;
        // Not /tmp, which may be memory, since sandboxes' disks go here.
        let folder = TempDir::with_prefix_in("berth-bench-", "/var/tmp")?;
        let path = |name| folder.path().join(name);
        fs::write(path("config.toml"), config)?;
        let log = File::create(path("log"))?;
        let child = Command::new(binary)
            .args(["up", "--listen", "127.0.0.1:0", "--data-dir"])
            .arg(path("data"))
            .arg("--config")
            .arg(path("config.toml"))
            .env("BERTH_HOST_ISOLATION", &berth.isolation)
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .spawn()
            .with_context(|| format!("cannot run {}", binary.display()))?;
        let binary = binary.to_owned();
        Ok(Self {
            binary,
            child,
            folder,
        })
    }

    fn data_dir(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    /// Waits for the file that `berth up` writes once it is ready.
    async fn exports(&mut self) -> Result<String> {
        let deadline = Instant::now() + START_WAIT;
        while self.child.try_wait()?.is_none() && Instant::now() < deadline {
            if let Ok(exports) = fs::read_to_string(self.data_dir().join("env")) {
                return Ok(exports);
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        let log = fs::read_to_string(self.folder.path().join("log"))?;
        bail!(
            "berth up did not start: {}",
            log.lines().last().unwrap_or_default()
        )
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let mut down = Command::new(&self.binary);
        down.args(["down", "--data-dir"]).arg(self.data_dir());
        if !down.output().is_ok_and(|output| output.status.success()) {
            self.folder.disable_cleanup(true);
            eprintln!(
                "cleaning up failed; run: berth down --data-dir {}",
                self.data_dir().display()
            );
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
