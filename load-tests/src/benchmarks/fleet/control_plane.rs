//! One `berth serve` with a Postgres and a Redis of its own, all of which end on drop.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use berth_sdk::Client;
use berth_store::local::{LocalPostgres, LocalRedis};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::process_tree::Process;

const START_WAIT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// What [`ControlPlane::cpu_seconds`] counts, in its order.
pub const PARTS: [&str; 3] = ["berth serve", "Postgres", "Redis"];

pub struct ControlPlane {
    pub operator: Client,
    pub url: String,
    /// Where hosts report.
    pub control_address: String,
    processes: [Process; 3],
    replica: Child,
    postgres: LocalPostgres,
    redis: LocalRedis,
    folder: TempDir,
}

impl ControlPlane {
    pub async fn start(binary: &Path) -> Result<Self> {
        // Not /tmp, which may be memory, where commits would wait for no disk.
        let folder = TempDir::with_prefix_in("berth-bench-", "/var/tmp")?;
        let path = |name| folder.path().join(name);
        let postgres = LocalPostgres::start(&path("postgres"), &path("run")).await?;
        let redis = LocalRedis::start(&path("redis"), &path("run")).await?;
        let config = format!(
            "[api]\nlisten = '127.0.0.1:0'\n\
             [fleet]\ncontrol_listen = '127.0.0.1:0'\n\
             [telemetry]\nmetrics_listen = '127.0.0.1:0'\n\
             [database]\npostgres_url = {:?}\nredis_url = {:?}\n\
             [objects]\nurl = {:?}\n",
            postgres.url(),
            redis.url(),
            path("objects"),
        );
        fs::create_dir(path("objects"))?;
        fs::write(path("config.toml"), config)?;
        let berth = |subcommand| {
            let mut command = Command::new(binary);
            command.env_clear().stdin(Stdio::null()).kill_on_drop(true);
            command.args([subcommand, "--data-dir"]).arg(folder.path());
            command
        };
        output(&mut berth("migrate")).await?;
        let credentials: HashMap<String, String> =
            serde_json::from_str(&output(berth("bootstrap").arg("--json")).await?)?;
        let token = credentials.get("BERTH_TOKEN").context("no token")?;

        let log = File::create(path("log"))?;
        let mut replica = berth("serve")
            .stdout(log.try_clone()?)
            .stderr(log)
            .spawn()?;
        let (url, control_address) = addresses(&mut replica, &path("log")).await?;
        Ok(Self {
            operator: Client::new(&url, token)?,
            processes: [
                Process(replica.id().context("berth serve has ended")?),
                child_named("postgres")?,
                child_named("redis-server")?,
            ],
            url,
            control_address,
            replica,
            postgres,
            redis,
            folder,
        })
    }

    /// Runs a script, and gives its rows with `|` between the columns.
    pub async fn sql(&self, script: &str, variables: &[(&str, u32)]) -> Result<String> {
        let file = self.folder.path().join("script.sql");
        fs::write(&file, script)?;
        let mut psql = Command::new("psql");
        psql.args(["--no-psqlrc", "--quiet", "--no-align", "--tuples-only"]);
        for (name, value) in variables.iter().chain(&[("ON_ERROR_STOP", 1)]) {
            psql.arg(format!("--set={name}={value}"));
        }
        output(psql.arg("--file").arg(file).arg(self.postgres.url())).await
    }

    /// Of each of [`PARTS`] so far.
    pub fn cpu_seconds(&self) -> Result<[f64; 3]> {
        let [replica, postgres, redis] = self.processes.map(Process::cpu_time_of_tree);
        Ok([replica?, postgres?, redis?].map(|time| time.as_secs_f64()))
    }

    pub fn replica_heap_mib(&self) -> Result<f64> {
        self.processes[0].heap_mib()
    }

    pub async fn stop(mut self) -> Result<()> {
        self.replica.kill().await?;
        self.redis.stop().await;
        self.postgres.stop().await;
        Ok(())
    }
}

async fn output(command: &mut Command) -> Result<String> {
    let program = command.as_std().get_program().display().to_string();
    let output = command.output().await;
    let output = output.with_context(|| format!("cannot run {program}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program} failed: {complaint}");
    Ok(String::from_utf8(output.stdout)?)
}

/// Waits for the line in which a replica says where it serves clients and hosts.
async fn addresses(replica: &mut Child, log: &Path) -> Result<(String, String)> {
    let deadline = Instant::now() + START_WAIT;
    while replica.try_wait()?.is_none() && Instant::now() < deadline {
        if let Some((_, rest)) = fs::read_to_string(log)?.split_once("Serving clients at ")
            && let Some((line, _)) = rest.split_once(".\n")
            && let Some((url, control_address)) = line.split_once(" and hosts at ")
        {
            return Ok((url.to_owned(), control_address.to_owned()));
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    bail!("berth serve did not start: {}", fs::read_to_string(log)?)
}

fn child_named(name: &str) -> Result<Process> {
    let mut children = Process::own().children().into_iter();
    let found = children.find(|child| child.name() == name);
    found.with_context(|| format!("cannot find the process of {name}"))
}
