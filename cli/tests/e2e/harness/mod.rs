//! Starts `berth up` for tests, and removes every trace of it afterwards.

mod cli;
#[path = "../../../../gateway/tests/gateway/mock.rs"]
mod mock;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use berth_sdk::{Client, Sandbox};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::sync::OnceCell;

pub use self::cli::{Cli, berth};
pub use self::mock::Mock;

const DATA_DIR: &str = "data dir";
/// A machine's first start builds the `base` image, and an installation's first pause stores it.
const IMAGE_WAIT: Duration = Duration::from_secs(20 * 60);
/// Far more than anything needs, so that a loaded machine fails no test.
pub const PATIENCE: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// One installation, with its server.
pub struct Berth {
    scratch: PathBuf,
    server: Option<Child>,
    variables: BTreeMap<String, String>,
    janitor: Child,
    /// `BERTH_LOG` for the next start.
    pub log_filter: Option<&'static str>,
}

impl Berth {
    /// The installation for tests that change nothing but their own sandboxes.
    pub async fn shared() -> &'static Self {
        static SHARED: OnceCell<Berth> = OnceCell::const_new();
        SHARED.get_or_init(|| Self::private("")).await
    }

    /// An installation for one test, with `config` as its configuration file.
    pub async fn private(config: &str) -> Self {
        let mut berth = Self::unstarted(config);
        berth.start().await;
        berth
    }

    pub fn unstarted(config: &str) -> Self {
        let scratch = tempfile::Builder::new().prefix("berth-test-").tempdir();
        let scratch = scratch.unwrap().keep();
        fs::write(scratch.join("config.toml"), config).unwrap();
        Self {
            janitor: spawn_janitor(&scratch),
            scratch,
            server: None,
            log_filter: None,
            variables: BTreeMap::new(),
        }
    }

    /// Starts the server and waits until it is ready. A restart keeps the port.
    pub async fn start(&mut self) {
        assert!(self.server.is_none(), "the server is already running");
        let env_file = self.data_dir().join("env");
        fs::remove_file(&env_file).ok();
        let url = self.variables.get("BERTH_URL");
        let listen = url.map_or("127.0.0.1:0", |url| url.trim_start_matches("http://"));
        let mut log = File::options();
        let log = log.create(true).append(true).open(self.scratch.join("log"));
        let log = log.unwrap();
        let server = Command::new(binary())
            .args(["up", "--listen", listen, "--data-dir"])
            .arg(self.data_dir())
            .arg("--config")
            .arg(self.config_file())
            .envs(self.log_filter.map(|filter| ("BERTH_LOG", filter)))
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn();
        self.server = Some(server.unwrap());

        let deadline = Instant::now() + IMAGE_WAIT;
        while !env_file.exists() {
            let alive = self.server.as_mut().unwrap().try_wait().unwrap().is_none();
            assert!(
                alive && Instant::now() < deadline,
                "no start:\n{}",
                self.log()
            );
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        let text = fs::read_to_string(env_file).unwrap();
        let pairs = text
            .lines()
            .filter_map(|line| line.strip_prefix("export ")?.split_once('='));
        self.variables = pairs
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
    }

    /// Sends the server a signal, such as SIGKILL or SIGTERM, and waits for it to end.
    pub async fn stop(&mut self, signal: Signal) -> ExitStatus {
        kill(self.pid(), signal).unwrap();
        self.ended().await
    }

    pub async fn ended(&mut self) -> ExitStatus {
        let mut server = self.server.take().expect("the server is not running");
        let ended = async || server.try_wait().unwrap();
        within(IMAGE_WAIT, "the server to end", ended).await
    }

    pub fn pid(&self) -> Pid {
        let server = self.server.as_ref().expect("the server is not running");
        Pid::from_raw(server.id().cast_signed())
    }

    /// Has a space in it and lies in a folder closed to other users, as real ones may.
    pub fn data_dir(&self) -> PathBuf {
        self.scratch.join(DATA_DIR)
    }

    pub fn config_file(&self) -> PathBuf {
        self.scratch.join("config.toml")
    }

    /// The part of the names of namespaces, cgroups and sockets that marks them as this one's.
    pub fn installation(&self) -> String {
        let text = fs::read(self.data_dir().join("installation.json")).unwrap();
        let identity: serde_json::Value = serde_json::from_slice(&text).unwrap();
        identity["id"].as_str().unwrap().to_owned()
    }

    /// All that the server has printed, over every start.
    pub fn log(&self) -> String {
        let bytes = fs::read(self.scratch.join("log")).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    pub fn url(&self) -> &str {
        &self.variables["BERTH_URL"]
    }

    pub fn program_key(&self) -> &str {
        &self.variables["E2B_API_KEY"]
    }

    pub fn admin_token(&self) -> &str {
        &self.variables["BERTH_TOKEN"]
    }

    /// A client with the program's key.
    pub fn client(&self) -> Client {
        Client::new(self.url(), self.program_key()).unwrap()
    }

    /// `berth ARGS…`, as the administrator.
    pub fn cli(&self, args: &[&str]) -> Cli {
        let variables = self.variables.iter();
        variables.fold(berth(args), |cli, (name, value)| cli.env(name, value))
    }
}

/// Cleans up when its input closes, which also happens if the tests are killed or never drop us.
fn spawn_janitor(scratch: &Path) -> Child {
    Command::new("sh")
        .args([
            "-c",
            r#"read -r _; "$0" down --data-dir "$1/$2" && rm -rf "$1""#,
            &binary(),
        ])
        .arg(scratch)
        .arg(DATA_DIR)
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap()
}

impl Drop for Berth {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("The server's log:\n{}", self.log());
        }
        // Waiting closes its input.
        self.janitor.wait().ok();
        if let Some(mut server) = self.server.take() {
            server.kill().ok();
            server.wait().ok();
        }
    }
}

/// Polls until `probe` finds something.
pub async fn eventually<T>(what: &str, probe: impl AsyncFnMut() -> Option<T>) -> T {
    within(PATIENCE, what, probe).await
}

async fn within<T>(wait: Duration, what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + wait;
    loop {
        if let Some(found) = probe().await {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// The program under test: `BERTH_BIN`, such as an installed one, or else this build's.
pub fn binary() -> String {
    std::env::var("BERTH_BIN").unwrap_or_else(|_| env!("CARGO_BIN_EXE_berth").to_owned())
}

/// Runs a script that must succeed, and gives its output.
pub async fn run(sandbox: &Sandbox, script: &str) -> String {
    let output = sandbox
        .exec(berth_sdk::Command::shell(script))
        .await
        .unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
    output.stdout
}
