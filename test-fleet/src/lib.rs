//! A whole fleet on one machine: two replicas, three real hosts, Postgres, Redis and SeaweedFS.
//!
//! Each replica and host has a network namespace of its own, and replicas run as `nobody`. A
//! balancer over both listens on the machine's loopback. It needs root, and must stay on the runtime
//! that started it.

mod base;
pub mod chaos;
mod network;
mod node;
mod process;
mod seaweed;
mod store_front;

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_sdk::Client;
use berth_store::local::{LocalPostgres, LocalRedis};
use nix::sys::signal::Signal;
use object_store::ObjectStore;

pub use self::base::OTHER_BASE_MARK;
pub use self::network::{Machine, SERVICES};
use self::network::{Network, Relay};
pub use self::node::Node;
pub use self::process::Process;
use self::process::{User, until};
pub use self::seaweed::Seaweed;
pub use self::store_front::{StoreFront, StoreTrouble};

const REPLICAS: u8 = 2;
const HOSTS: u8 = 3;
const NOBODY: Option<u32> = Some(65534);
const API_PORT: u16 = 7070;
const POSTGRES_PORT: u16 = 5432;
const STORE_PORT: u16 = 8333;
/// Runs when its input closes, which also happens if this process is killed.
const JANITOR: &str = r#"read -r _; status=0
for host in "$0"/host-*; do "$0/berth" down --data-dir "$host" || status=1; done
[ $status = 0 ] && rm -rf "$0""#;

pub struct Options {
    /// The program under test.
    pub berth: PathBuf,
    /// The balancer's, on loopback. Zero picks a free one.
    pub port: u16,
    pub lease: Duration,
    pub margin: Duration,
    pub pool_target: u32,
    /// Gives the last host a `base` that holds [`OTHER_BASE_MARK`].
    pub other_base: bool,
    /// More tables for every host's configuration.
    pub host_config: String,
}

impl Options {
    pub fn new(berth: impl Into<PathBuf>) -> Self {
        Self {
            berth: berth.into(),
            port: 0,
            lease: Duration::from_secs(30),
            margin: Duration::from_secs(90),
            pool_target: 1,
            other_base: false,
            host_config: String::new(),
        }
    }
}

pub struct Fleet {
    pub replicas: Vec<Node>,
    pub hosts: Vec<Node>,
    /// Take one and stop it to have it fail. [`Self::settle`] starts it again.
    pub postgres: Option<LocalPostgres>,
    pub redis: Option<LocalRedis>,
    pub objects: Seaweed,
    /// Replicas and hosts reach the object store through this.
    pub store_front: StoreFront,
    /// Those that `berth env` prints, for the balancer.
    pub variables: BTreeMap<String, String>,
    /// Each leads to one replica.
    pub replica_urls: Vec<String>,
    options: Options,
    network: Network,
    relays: Vec<Relay>,
    scratch: Scratch,
}

/// A folder that is removed, along with its hosts' sandboxes, when this is dropped.
struct Scratch {
    path: PathBuf,
    janitor: Child,
}

impl Scratch {
    fn new(berth: &Path) -> Result<Self> {
        let path = tempfile::Builder::new()
            .prefix("berth-fleet-")
            .tempdir()?
            .keep();
        fs::set_permissions(&path, Permissions::from_mode(0o755))?;
        // A copy, which `nobody` can reach and a new build does not replace.
        fs::copy(berth, path.join("berth"))
            .with_context(|| format!("cannot copy {}", berth.display()))?;
        let mut janitor = Command::new("sh");
        janitor.args(["-c", JANITOR]).arg(&path).process_group(0);
        janitor.stdin(Stdio::piped()).stdout(Stdio::null());
        Ok(Self {
            janitor: janitor.spawn()?,
            path,
        })
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // Waiting closes its input.
        self.janitor.wait().ok();
    }
}

impl Fleet {
    /// Returns once every host is ready.
    pub async fn start(options: Options) -> Result<Self> {
        ensure!(
            nix::unistd::geteuid().is_root(),
            "the test fleet needs root"
        );
        let (scratch, network) = (Scratch::new(&options.berth)?, Network::new()?);
        let sockets = scratch.path.join("run");
        let front = network.listen(STORE_PORT)?;
        let objects = Seaweed::start(&scratch.path, network.switch.clone(), SERVICES).await?;
        let mut fleet = Self {
            store_front: StoreFront::start(front, network.switch.clone(), objects.address),
            objects,
            relays: vec![
                network.offer_socket(POSTGRES_PORT, sockets.join("postgres/.s.PGSQL.5432"))?,
                network.offer_socket(6379, sockets.join("redis/redis.sock"))?,
            ],
            replicas: Vec::new(),
            hosts: Vec::new(),
            postgres: None,
            redis: None,
            variables: BTreeMap::new(),
            replica_urls: Vec::new(),
            options,
            network,
            scratch,
        };
        fleet.start_databases().await?;
        fleet.add_replicas().await?;
        fleet.settle().await?;
        let usual = base::usual().await?;
        for number in 1..=HOSTS {
            let base = match fleet.options.other_base && number == HOSTS {
                true => base::other(&usual, &fleet.scratch.path)?,
                false => usual.path.with_file_name(""),
            };
            let mut host = fleet.new_host(number, &base)?;
            host.start(&[
                "--join-token",
                &fleet.admin()?.join_token(None).await?.token,
            ])?;
            fleet.hosts.push(host);
        }
        fleet.settle().await?;
        Ok(fleet)
    }

    /// Mends every fault, starts whatever is stopped, and waits until every replica sees every host.
    pub async fn settle(&mut self) -> Result<()> {
        self.store_front.set(None);
        self.start_databases().await?;
        for node in self.replicas.iter_mut().chain(&mut self.hosts) {
            node.machine.cut_from(&[])?;
            node.signal(Signal::SIGCONT);
            if !node.is_running() {
                node.start(&[])?;
            }
        }
        for url in &self.replica_urls {
            let admin = Client::new(url, &self.variables["BERTH_TOKEN"])?;
            let all_ready = async || {
                for node in self.replicas.iter().chain(&self.hosts) {
                    ensure!(
                        node.is_running(),
                        "{} has ended:\n{}",
                        node.name,
                        node.log()
                    );
                }
                let ready = |host: &&berth_sdk::Host| host.state == "ready";
                match admin.hosts().await {
                    Ok(hosts) => Ok(hosts.iter().filter(ready).count() == self.hosts.len()),
                    Err(error) if matches!(error.code(), None | Some("unavailable")) => Ok(false),
                    Err(error) => Err(error.into()),
                }
            };
            until("the hosts to be ready", all_ready).await?;
        }
        Ok(())
    }

    /// Parts a host from both replicas. It still reaches [`SERVICES`].
    pub fn partition(&self, host: usize) -> Result<()> {
        let replicas: Vec<Ipv4Addr> = self
            .replicas
            .iter()
            .map(|node| node.machine.address)
            .collect();
        self.hosts[host].machine.cut_from(&replicas)
    }

    /// Lets hosts reach a port of the machine's loopback, at `port` of [`SERVICES`].
    pub fn offer(&mut self, port: u16, own_port: u16) -> Result<()> {
        self.relays
            .push(self.network.offer_loopback(port, own_port)?);
        Ok(())
    }

    /// Gives an address on the machine's loopback that leads to one inside the fleet.
    pub async fn reach(&mut self, inside: SocketAddr) -> Result<String> {
        let (address, relay) = self.network.balance(0, vec![inside]).await?;
        self.relays.push(relay);
        Ok(address.to_string())
    }

    /// The bucket, past its front.
    pub async fn open_objects(&mut self) -> Result<Arc<dyn ObjectStore>> {
        Seaweed::open_at(&self.reach(self.objects.address).await?)
    }

    /// Copies every node's log to a new folder, which outlasts the fleet.
    pub fn keep_logs(&self) -> Result<PathBuf> {
        let folder = tempfile::Builder::new()
            .prefix("berth-fleet-logs-")
            .tempdir()?
            .keep();
        for node in self.replicas.iter().chain(&self.hosts) {
            fs::write(folder.join(&node.name), node.log())?;
        }
        Ok(folder)
    }

    /// The operator, through the balancer.
    pub fn admin(&self) -> Result<Client> {
        Ok(Client::new(
            &self.variables["BERTH_URL"],
            &self.variables["BERTH_TOKEN"],
        )?)
    }

    /// A program, at one replica.
    pub fn client_at(&self, replica: usize) -> Result<Client> {
        Ok(Client::new(
            &self.replica_urls[replica],
            &self.variables["E2B_API_KEY"],
        )?)
    }

    /// Holds a data folder for each node.
    pub fn folder(&self) -> &Path {
        &self.scratch.path
    }

    async fn start_databases(&mut self) -> Result<()> {
        let (folder, sockets) = (&self.scratch.path, self.scratch.path.join("run"));
        if self.postgres.is_none() {
            self.postgres = Some(LocalPostgres::start(&folder.join("postgres"), &sockets).await?);
        }
        if self.redis.is_none() {
            self.redis = Some(LocalRedis::start(&folder.join("redis"), &sockets).await?);
        }
        Ok(())
    }

    async fn add_replicas(&mut self) -> Result<()> {
        let Options {
            lease,
            margin,
            pool_target,
            port,
            ..
        } = self.options;
        let config = format!(
            "[api]\nlisten = '0.0.0.0:{API_PORT}'\n\
             [database]\npostgres_url = 'postgres://berth@{SERVICES}/postgres?sslmode=disable'\n\
             redis_url = 'redis://{SERVICES}'\n\
             [scheduler]\npool_target = {pool_target}\n\
             [fleet]\nmaster_key_file = '../replica-1/master.key'\ncertificate_seconds = 240\n\
             lease_seconds = {}\nlease_margin_seconds = {}\n",
            lease.as_secs(),
            margin.as_secs(),
        );
        let mut addresses = Vec::new();
        for number in 1..=REPLICAS {
            let node = self.new_node(
                format!("replica-{number}"),
                10 + number,
                "serve",
                User::Nobody,
                &config,
            )?;
            chown(&node.data_dir, NOBODY, NOBODY)?;
            let address = SocketAddr::from((node.machine.address, API_PORT));
            let url = format!("http://{}", self.reach(address).await?);
            self.replica_urls.push(url);
            self.replicas.push(node);
            addresses.push(address);
        }
        let (front, balancer) = self.network.balance(port, addresses).await?;
        self.relays.push(balancer);
        for name in [
            "E2B_API_URL",
            "E2B_SANDBOX_URL",
            "E2B_VOLUME_API_URL",
            "BERTH_URL",
        ] {
            self.variables
                .insert(name.into(), format!("http://{front}"));
        }
        self.variables
            .insert("E2B_DOMAIN".into(), format!("localhost:{}", front.port()));

        // These wait for Postgres, whose relay needs another of the runtime's threads meanwhile.
        let first = &self.replicas[0];
        let exports = tokio::task::block_in_place(|| {
            first.run("migrate").and_then(|_| first.run("bootstrap"))
        })?;
        let pairs = exports
            .lines()
            .filter_map(|line| line.strip_prefix("export ")?.split_once('='));
        self.variables
            .extend(pairs.map(|(name, value)| (name.into(), value.into())));
        Ok(())
    }

    fn new_host(&self, number: u8, base: &Path) -> Result<Node> {
        let name = format!("host-{number}");
        let servers = self
            .replicas
            .iter()
            .map(|node| format!("{}:7071", node.machine.address));
        let config = format!(
            "[fleet]\nname = '{name}'\nservers = {:?}\n\
             [host]\nisolation = 'gvisor'\nbase_image = {base:?}\nvolume_dir = '../volumes'\nready_timeout_seconds = 120\n{}\n",
            Vec::from_iter(servers),
            self.options.host_config,
        );
        self.new_node(name, 20 + number, "host", User::Root, &config)
    }

    fn new_node(
        &self,
        name: String,
        number: u8,
        role: &'static str,
        user: User,
        config: &str,
    ) -> Result<Node> {
        let data_dir = self.scratch.path.join(&name);
        fs::create_dir(&data_dir)?;
        fs::set_permissions(&data_dir, Permissions::from_mode(0o700))?;
        let objects = Seaweed::config_at((SERVICES, STORE_PORT).into());
        fs::write(data_dir.join("config.toml"), objects + config)?;
        Ok(Node {
            machine: self.network.add(number)?,
            berth: self.scratch.path.join("berth"),
            process: None,
            name,
            data_dir,
            role,
            user,
        })
    }
}
