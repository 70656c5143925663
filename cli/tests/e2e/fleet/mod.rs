//! Two replicas and three real hosts in network namespaces. The tests take turns at one fleet.

mod faults;
mod leases;
mod mcp;
mod moves;
mod volumes;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::Duration;

use berth_sdk::{Client, Command, NewSandbox, Sandbox};
use berth_test_fleet::{Fleet, Options, SERVICES};
use tokio::runtime::Runtime;

use crate::harness::{self, Cli, Mock, eventually};

const LEASE: Duration = Duration::from_secs(15);
const MARGIN: Duration = Duration::from_secs(15);
const OUTSIDE: &str = "api.example.test";

/// Counts in its memory alone, and tells each count to the outside world, over TLS.
const TICKER: &str = r#"
import itertools, os, time, urllib.request
for count in itertools.count():
    url = f"https://api.example.test/{os.environ['E2B_SANDBOX_ID']}/{count}"
    try:
        urllib.request.urlopen(url, timeout=10).read()
    except Exception:
        pass
    time.sleep(0.5)
"#;

struct World {
    fleet: Fleet,
    outside: Mock,
}

/// Runs a test on a fleet that is whole and empty.
fn on_fleet(test: impl AsyncFnOnce(&mut World)) {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
    static WORLD: Mutex<Option<World>> = Mutex::new(None);
    let mut world = WORLD.lock().unwrap_or_else(PoisonError::into_inner);
    let world = world.get_or_insert_with(|| RUNTIME.block_on(World::start()));
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        RUNTIME.block_on(async {
            world.reset().await;
            test(world).await;
        });
    }));
    if let Err(panic) = outcome {
        for node in world.fleet.replicas.iter().chain(&world.fleet.hosts) {
            eprintln!("The log of {}:\n{}", node.name, node.log());
        }
        resume_unwind(panic);
    }
}

impl World {
    async fn start() -> Self {
        let outside = Mock::start(&[OUTSIDE]).await;
        let options = Options {
            lease: LEASE,
            margin: MARGIN,
            pool_target: 0,
            other_base: true,
            host_config: format!(
                "[egress]\nextra_roots = [{:?}]\nhosts = {{ '{OUTSIDE}:443' = '{SERVICES}:8443' }}",
                outside.root.path()
            ),
            ..Options::new(harness::binary())
        };
        let mut fleet = Fleet::start(options).await.unwrap();
        fleet.offer(8443, outside.https.port()).unwrap();
        let world = Self { fleet, outside };
        // A rule has the gateway open TLS, so the guest must trust whichever host it is on.
        let policy = format!(
            "[egress]\ndefault = ['{OUTSIDE}']\n\
             [[egress.rules]]\nhost = '{OUTSIDE}'\npath = '/closed'\naction = 'deny'"
        );
        world
            .cli(&["policy", "apply", "-"])
            .input(policy)
            .ok()
            .await;
        world
    }

    async fn reset(&mut self) {
        self.fleet.settle().await.unwrap();
        let admin = self.admin();
        for sandbox in admin.list(&Default::default()).await.unwrap() {
            sandbox.kill().await.ok();
        }
        for host in &self.fleet.hosts {
            admin.undrain_host(&host.name).await.unwrap();
        }
    }

    fn admin(&self) -> Client {
        self.fleet.admin().unwrap()
    }

    fn cli(&self, args: &[&str]) -> Cli {
        let variables = self.fleet.variables.iter();
        variables.fold(harness::berth(args), |cli, (name, value)| {
            cli.env(name, value)
        })
    }

    /// Drains every host but one. The first replica knows at once, so sandboxes are made there.
    async fn open_only(&self, open: usize) {
        let admin = Client::new(
            &self.fleet.replica_urls[0],
            &self.fleet.variables["BERTH_TOKEN"],
        )
        .unwrap();
        for (index, host) in self.fleet.hosts.iter().enumerate() {
            match index == open {
                true => admin.undrain_host(&host.name).await.unwrap(),
                false => admin.drain_host(&host.name).await.unwrap(),
            };
        }
    }

    async fn create(&self) -> Sandbox {
        let new = NewSandbox {
            timeout_seconds: Some(3600),
            ..NewSandbox::default()
        };
        self.fleet.client_at(0).unwrap().create(&new).await.unwrap()
    }

    /// A sandbox whose ticks have begun to arrive.
    async fn ticker(&self) -> Sandbox {
        let sandbox = self.create().await;
        sandbox
            .start(Command::new("python3").args(["-c", TICKER]))
            .await
            .unwrap();
        self.ticks_on(&sandbox).await;
        sandbox
    }

    /// The same sandbox, through one replica.
    async fn at(&self, replica: usize, sandbox: &Sandbox) -> Sandbox {
        let client = self.fleet.client_at(replica).unwrap();
        eventually("the replica to answer", async || {
            client.get(sandbox.id()).await.ok()
        })
        .await
    }

    fn ticks(&self, sandbox: &Sandbox) -> Vec<u32> {
        let (requests, prefix) = (self.outside.requests(), format!("/{}/", sandbox.id()));
        let count = |path: &str| path.strip_prefix(&prefix)?.parse().ok();
        requests
            .iter()
            .filter_map(|seen| count(&seen.path))
            .collect()
    }

    /// Waits for more ticks. A copy that ran twice, or lost its memory, would repeat a count.
    async fn ticks_on(&self, sandbox: &Sandbox) {
        let before = self.ticks(sandbox).len();
        let more = async || Some(self.ticks(sandbox)).filter(|ticks| ticks.len() > before + 1);
        let ticks = eventually("more ticks", more).await;
        assert!(
            ticks.is_sorted_by(|earlier, later| earlier < later),
            "{ticks:?}"
        );
    }

    /// How many sandboxes each host holds.
    async fn holdings(&self) -> Vec<u64> {
        let hosts = self.admin().hosts().await.unwrap();
        hosts.iter().map(|host| host.sandboxes).collect()
    }

    /// Whether each of a host's machines is frozen, as the kernel has it.
    fn frozen(&self, host: usize) -> Vec<bool> {
        let identity =
            std::fs::read(self.fleet.hosts[host].data_dir.join("installation.json")).unwrap();
        let identity: serde_json::Value = serde_json::from_slice(&identity).unwrap();
        let ours = format!("*berth-{}*", identity["id"].as_str().unwrap());
        let mut find = std::process::Command::new("find");
        find.args(["/sys/fs/cgroup", "-path", &ours]);
        find.args([
            "(",
            "-name",
            "freezer.state",
            "-o",
            "-name",
            "cgroup.freeze",
            ")",
        ]);
        let files = String::from_utf8(find.output().unwrap().stdout).unwrap();
        let read = |path: &std::path::Path| std::fs::read_to_string(path).unwrap_or_default();
        let in_use = files.lines().map(std::path::Path::new);
        let in_use = in_use.filter(|file| !read(&file.with_file_name("cgroup.procs")).is_empty());
        in_use
            .map(|file| matches!(read(file).trim(), "FROZEN" | "1"))
            .collect()
    }
}

/// Runs a script once the sandbox can be reached again. Until then every refusal must be a 503.
async fn run_when_back(sandbox: &Sandbox, script: &str) -> String {
    let attempt = async || match sandbox.exec(Command::shell(script)).await {
        Ok(output) => Some(output.stdout),
        Err(error) => {
            assert!(
                matches!(error.code(), Some("unavailable") | None),
                "{error:?}"
            );
            None
        }
    };
    eventually("the sandbox to answer", attempt).await
}
