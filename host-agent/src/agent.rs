//! Starts and stops a host agent.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use berth_gateway::{Authority, Gateway, GatewayConfig, GatewayError};
use berth_model::{HostId, Isolation, MalformedJoinToken};
use berth_proto::host::host_server::HostServer;
use berth_proto::host::{AuditEvent, HostReport, ShipAuditRequest};
use berth_proto::transport::{self, Listener};
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::disk_guard::DiskGuard;
use crate::driver::{self, DriverContext, DriverError};
use crate::egress::{Egress, GatewayEvents};
use crate::host::Host;
use crate::image::{ImageError, Progress};
use crate::journal::Journal;
use crate::lease::Lease;
use crate::link::Link;
use crate::machines::{MachineError, Machines};
use crate::pool::{BASE_TEMPLATE, Pools};
use crate::pull::Puller;
use crate::records::{Leftover, Records};
use crate::registry::Registry;
use crate::service::Service;
use crate::storage::{Root, Storage};
use crate::volumes::Volumes;
use crate::{GUEST_AGENT, HostConfig, IsolationChoice, adoption, metrics, reporter};

/// What is still unfinished after this is left to the next host agent.
const STOP_WAIT: Duration = Duration::from_secs(20);
const LAST_SHIPMENT_WAIT: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
pub enum HostError {
    #[error(transparent)]
    Driver(#[from] DriverError),
    #[error(transparent)]
    Image(#[from] ImageError),
    #[error(transparent)]
    JoinToken(#[from] MalformedJoinToken),
    #[error("{0}")]
    Membership(String),
    #[error("make or read a key: {0}")]
    Key(#[from] rcgen::Error),
    #[error("cannot listen on {0}; choose another address with --listen")]
    Listen(std::net::SocketAddr, #[source] io::Error),
    #[error(transparent)]
    Gateway(#[from] GatewayError),
    #[error("a test sandbox could not be started: {0}; `berth doctor` may show why")]
    Seed(MachineError),
    #[error(
        "sandboxes of this installation still run under {0}; keep that isolation, or end them with `berth down`"
    )]
    OtherIsolation(Isolation),
    #[error("set up the host agent's files: {0}")]
    Io(#[from] io::Error),
}

impl From<tonic::Status> for HostError {
    fn from(status: tonic::Status) -> Self {
        Self::Membership(crate::control::cause(&status))
    }
}

pub struct HostAgent {
    id: HostId,
    isolation: Isolation,
    isolation_reason: String,
    task: JoinHandle<()>,
}

impl HostAgent {
    /// Returns once sandboxes can be started. At `shutdown` the pools go and the sandboxes stay.
    pub async fn start(config: HostConfig, shutdown: CancellationToken) -> Result<Self, HostError> {
        let records = Records::open(&records_dir(&config))?;
        let leftovers = records.leftovers()?;
        let choice = choice(config.settings.isolation, &leftovers)?;
        let link = Link::open(&config).await?;
        let context = driver_context(&config)?;
        let base = config.settings.base(Progress::Stderr).await?;
        let (driver, isolation_reason) = driver::select(
            choice,
            context,
            config.settings.firecracker.clone(),
            &base.path,
        )
        .await?;
        let isolation = driver.isolation();
        let mut report = HostReport {
            host: config.id.to_string(),
            name: link.name.clone(),
            isolation: isolation.to_string(),
            runtime_version: driver.runtime_version().into(),
            templates: vec![BASE_TEMPLATE.into()],
            registries: [base.registries, config.egress.registries.clone()].concat(),
            ..HostReport::default()
        };

        let machines = Arc::new(Machines {
            driver,
            records,
            trust_root_pem: link.root_pem.clone(),
            patience: Duration::from_secs(config.settings.ready_timeout_seconds),
            tasks: TaskTracker::new(),
        });
        let changed = Arc::new(Notify::new());
        let seeds_dir = config.state_dir.join("seeds");
        let root = Root::built_in(&base.path, &base.digest);
        let control = link.control.clone();
        let storage = Arc::new(Storage::open(
            &config,
            control.clone(),
            root,
            machines.clone(),
        )?);
        report.platform = storage.platform();
        let pools = Pools::open(
            machines.clone(),
            storage.clone(),
            seeds_dir,
            changed.clone(),
        );
        let pools = pools.await.map_err(HostError::Seed)?;
        let memory_mib = config
            .settings
            .memory_mib
            .map_or_else(machine_memory_mib, Ok)?;
        let registry = Registry::new(config.settings.max_sandboxes, memory_mib, changed.clone());
        let registry = Arc::new(registry);
        let events = GatewayEvents {
            host: config.id,
            control: control.clone(),
            registry: registry.clone(),
        };
        let gateway = Gateway::start(
            gateway_config(&config, link.authority.clone()),
            Arc::new(events),
        )
        .await?;
        let disk = DiskGuard::new(&config.state_dir, config.settings.disk_reserve_mib)?;
        let volume_dir = config.settings.volume_dir(&config.state_dir);
        let volumes = Volumes::new(config.id, volume_dir, disk.reserve_bytes());
        let host = Arc::new(Host {
            id: config.id,
            control,
            disk,
            egress: Egress(gateway),
            journal: Arc::new(Journal::open(&config.state_dir.join("journal"))?),
            volumes,
            lease: Lease::new(changed.clone()),
            machines,
            pools,
            puller: Puller::new(&config)?,
            registry,
            storage,
            shutdown,
        });

        adoption::adopt_all(&host, leftovers).await;
        let (listener, address) = link.listen(&config).await?;
        report.address = address;
        Ok(Self {
            id: config.id,
            isolation,
            isolation_reason,
            task: tokio::spawn(run(host, link, listener, report, changed)),
        })
    }

    pub fn id(&self) -> HostId {
        self.id
    }

    pub fn isolation(&self) -> Isolation {
        self.isolation
    }

    pub fn isolation_reason(&self) -> &str {
        &self.isolation_reason
    }

    /// Waits for the end of the shutdown that the token began.
    pub async fn stopped(self) {
        if let Err(error) = self.task.await {
            tracing::error!(%error, "the host agent failed");
        }
    }
}

/// Ends every sandbox of an installation whose host agent is not running.
pub async fn remove_all(config: &HostConfig) -> Result<(), HostError> {
    let records = Records::open(&records_dir(config))?;
    let leftovers = records.leftovers()?;
    for isolation in [Isolation::Gvisor, Isolation::Firecracker] {
        let mine =
            |leftover: &&Leftover| leftover.isolation().unwrap_or(Isolation::Gvisor) == isolation;
        let ids: Vec<_> = leftovers
            .iter()
            .filter(mine)
            .map(|leftover| &leftover.id)
            .collect();
        driver::remove_machines(isolation, driver_context(config)?, &ids).await?;
        ids.iter().try_for_each(|id| records.forget(id))?;
    }
    Ok(())
}

async fn run(
    host: Arc<Host>,
    link: Link,
    listener: Listener,
    report: HostReport,
    changed: Arc<Notify>,
) {
    let ship = |events: Vec<AuditEvent>| async {
        let request = ShipAuditRequest {
            host: host.id.to_string(),
            events,
        };
        host.control
            .ship_audit(request)
            .await
            .map_err(io::Error::other)
    };
    let serve = transport::server()
        .layer(berth_telemetry::TraceCalls)
        .add_service(HostServer::new(Service(host.clone())))
        .serve_with_incoming(listener.incoming());
    let work = async {
        tokio::select! {
            () = host.shutdown.cancelled() => {}
            outcome = serve => tracing::error!(?outcome, "the host agent stopped serving"),
            () = reporter::keep_reporting(&host, report, &changed) => {}
            () = link.keep_renewed() => {}
            () = host.disk.keep_watch(&host.registry) => {}
            () = metrics::keep_measuring(&host) => {}
            () = host.volumes.keep_releasing() => {}
            () = host.volumes.keep_watch(&host.registry) => {}
            () = host.journal.keep_synced() => {}
            () = host.journal.keep_shipping(&ship) => {}
        }
        host.shutdown.cancel();
    };
    tokio::join!(work, host.pools.keep_filled(&host.shutdown));
    host.machines.driver.remove_spares().await;

    host.machines.tasks.close();
    if timeout(STOP_WAIT, host.machines.tasks.wait())
        .await
        .is_err()
    {
        tracing::warn!("stopping with machines still being made or removed");
    }
    if !matches!(
        timeout(LAST_SHIPMENT_WAIT, host.journal.ship(&ship)).await,
        Ok(Ok(()))
    ) {
        tracing::warn!("audit events stay in the journal until the next start");
    }
}

/// Machines can be adopted and removed only by the driver that made them.
fn choice(wanted: IsolationChoice, leftovers: &[Leftover]) -> Result<IsolationChoice, HostError> {
    let Some(running) = leftovers.iter().find_map(Leftover::isolation) else {
        return Ok(wanted);
    };
    let needed = match running {
        Isolation::Firecracker => IsolationChoice::Firecracker,
        Isolation::Gvisor => IsolationChoice::Gvisor,
    };
    match wanted {
        IsolationChoice::Auto => Ok(needed),
        _ if wanted == needed => Ok(needed),
        _ => Err(HostError::OtherIsolation(running)),
    }
}

fn records_dir(config: &HostConfig) -> PathBuf {
    config.state_dir.join("machines")
}

fn driver_context(config: &HostConfig) -> io::Result<DriverContext> {
    let state_dir = config.state_dir.join("driver");
    fs::create_dir_all(&state_dir)?;
    Ok(DriverContext {
        installation: config.installation.clone(),
        state_dir,
        run_dir: config.run_dir.clone(),
        cache_dir: config.settings.cache_dir.clone(),
        guest_agent: install_guest_agent(&config.settings.cache_dir)?,
    })
}

fn gateway_config(config: &HostConfig, authority: Authority) -> GatewayConfig {
    GatewayConfig {
        egress: config.egress.clone(),
        authority,
        state_dir: config.state_dir.join("gateway"),
        // Still this program after an upgrade has replaced its file.
        program: "/proc/self/exe".into(),
        arguments: vec!["gateway-child".into()],
    }
}

/// Named by its content, so that running sandboxes keep theirs through an upgrade.
pub fn install_guest_agent(cache_dir: &Path) -> io::Result<PathBuf> {
    let dir = cache_dir.join("guest-agents");
    let path = dir.join(&blake3::hash(GUEST_AGENT).to_hex()[..32]);
    if !path.exists() {
        fs::create_dir_all(&dir)?;
        let mut file = tempfile::NamedTempFile::new_in(&dir)?;
        file.write_all(GUEST_AGENT)?;
        file.as_file()
            .set_permissions(fs::Permissions::from_mode(0o755))?;
        file.as_file().sync_all()?;
        match file.persist_noclobber(&path) {
            Err(failure) if !path.exists() => return Err(failure.error),
            _ => {}
        }
    }
    Ok(path)
}

fn machine_memory_mib() -> io::Result<u64> {
    Ok(nix::sys::sysinfo::sysinfo()?.ram_total() >> 20)
}
