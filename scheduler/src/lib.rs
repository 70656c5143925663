//! Placement, lifecycle operations and reconciliation.
//!
//! Every front end is a translation onto the methods of [`Scheduler`], so each rule is written
//! once. Intent goes to Postgres before a host hears of it, and hosts' reports drive the repair of
//! whatever was cut short.

mod access;
mod admission;
mod approvals;
mod audit;
mod auth;
pub mod builds;
mod cache;
mod carriers;
mod changes;
mod control;
mod create;
mod deadline;
mod destination;
mod error;
mod fleet;
#[doc(hidden)]
pub mod fuzz;
mod guest;
mod hosts;
mod identity;
mod inspect;
mod keyring;
mod launch;
mod lifecycle;
mod mcp;
mod members;
mod metrics;
mod policy;
mod pools;
mod quotas;
mod reconcile;
mod routes;
mod rules;
mod secrets;
mod snapshots;
mod tally;
mod templates;
mod tenancy;
mod turns;
mod types;
mod upkeep;
mod volumes;
mod watchers;
mod webhooks;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use berth_model::{SandboxId, SnapshotId, TeamId};
use berth_proto::host::PoolLevel;
use berth_store::Store;
use chrono::{DateTime, SubsecRound, Utc};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

pub use approvals::Webhook;
pub use audit::{MAX_AUDIT_ROWS, MAX_AUDIT_WAIT, Verification};
pub use changes::ChangesEvent;
pub use error::{Error, ErrorKind};
pub use guest::{GuestCall, GuestFrames, GuestSender};
pub use hosts::{FleetTerms, Host, HostState};
pub use mcp::{McpAuthorization, McpTool, NewMcpAuthorization};
pub use policy::{Policy, PolicyChange};
pub use secrets::SecretChange;
pub use snapshots::{FORK_COUNT, Resume, SnapshotFilter};
pub use tenancy::{
    Me, NewKey, Oidc, OidcOutcome, OidcPurpose, OidcSettings, OidcStart, SignInLink,
};
pub use types::{
    Bootstrap, Connected, Metrics, NewSandbox, Page, PageRequest, Pool, Route, SchedulerConfig,
    Tokens,
};
pub use volumes::{VolumeBytes, VolumeContent};

/// Creates, kills and changes that may be under way at once.
const MAX_OPERATIONS: usize = 4096;
/// Queries at once for callers who have proved nothing yet, so that they cannot starve the rest.
const ANONYMOUS_LOOKUPS: usize = 4;
const ANONYMOUS_LOOKUP_WAIT: Duration = Duration::from_secs(30);

/// Cheap to clone.
#[derive(Clone)]
pub struct Scheduler(Arc<Shared>);

struct Shared {
    store: Store,
    config: SchedulerConfig,
    shutdown: CancellationToken,
    keys: auth::Keys,
    keyring: keyring::Keyring,
    checkpoints: audit::Checkpoints,
    authorities: hosts::Authorities,
    fleet: members::Fleet,
    admissions: admission::Admissions,
    platforms: cache::Cache<SnapshotId, Option<String>>,
    pool_orders: cache::Cache<(), Vec<PoolLevel>>,
    /// When each may be tried again.
    failed_moves: cache::Cache<SandboxId, DateTime<Utc>>,
    database_is_down: AtomicBool,
    callers: cache::Cache<auth::Presented, berth_store::Holder>,
    routes: cache::Cache<SandboxId, Route>,
    failed_pauses: cache::Cache<SandboxId, ()>,
    in_hand: snapshots::InHand,
    turns: turns::Turns,
    doubts: reconcile::Doubts,
    reports: control::Reports,
    hearings: hosts::Hearings,
    rates: quotas::Rates,
    courier: webhooks::Courier,
    /// By team. Repairs count as a team of their own.
    operations: tally::Tally<Option<TeamId>>,
    guest_calls: tally::Tally<guest::Holder>,
    mcp: mcp::Broker,
    anonymous_lookups: Semaphore,
}

impl Scheduler {
    /// Takes a store that has been migrated. Background work goes on until `shutdown`.
    pub async fn start(
        store: Store,
        config: SchedulerConfig,
        shutdown: CancellationToken,
    ) -> Result<Self, Error> {
        pools::check_target(config.pool_target)?;
        let keyring = keyring::Keyring::open(&store, &config).await?;
        let scheduler = Self(Arc::new(Shared {
            keys: auth::Keys::derive(&keyring.root),
            checkpoints: audit::Checkpoints::new(config.objects.clone(), &keyring.root)?,
            authorities: hosts::Authorities::open(&store, &keyring.vault, config.fleet).await?,
            keyring,
            fleet: members::Fleet::new(config.fleet),
            admissions: admission::Admissions::new(),
            platforms: cache::Cache::new(launch::PLATFORM_CACHE_TIME),
            pool_orders: cache::Cache::new(control::POOL_ORDERS_CACHE_TIME),
            failed_moves: cache::Cache::new(hosts::MISFIT_REST),
            database_is_down: AtomicBool::new(false),
            callers: cache::Cache::new(auth::CALLER_CACHE_TIME),
            routes: cache::Cache::new(routes::ROUTE_CACHE_TIME),
            failed_pauses: cache::Cache::new(snapshots::FAILED_PAUSE_REST),
            in_hand: snapshots::InHand::default(),
            turns: turns::Turns::new(config.fleet.map(|_| store.clone())),
            doubts: reconcile::Doubts::default(),
            reports: control::Reports::default(),
            hearings: hosts::Hearings::default(),
            rates: quotas::Rates::default(),
            courier: webhooks::Courier::new(config.webhook_guard.clone())?,
            operations: tally::Tally::new(),
            guest_calls: tally::Tally::new(),
            mcp: mcp::Broker::new(config.mcp_guard.clone())?,
            anonymous_lookups: Semaphore::new(ANONYMOUS_LOOKUPS),
            store,
            config,
            shutdown,
        }));
        scheduler.refresh_fleet().await?;
        scheduler.start_upkeep();
        Ok(scheduler)
    }

    pub fn store(&self) -> &Store {
        &self.0.store
    }

    /// Whether a host that can start `base` has reported since this scheduler started.
    pub fn ready(&self) -> bool {
        self.0.fleet.has_offered(templates::BASE)
    }

    /// Runs an operation in a task of its own, so that a caller who hangs up cannot cut it short.
    async fn operation<T, F>(&self, team: TeamId, work: impl FnOnce(Self) -> F) -> Result<T, Error>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Error>> + Send + 'static,
    {
        let task = self.spawn(Some(team), work(self.clone()))?;
        task.await.map_err(Error::internal)?
    }

    /// Look in the cache again once this is held: whoever came before may have filled it.
    async fn anonymous_turn(&self) -> Result<SemaphorePermit<'_>, Error> {
        let turn = tokio::time::timeout(ANONYMOUS_LOOKUP_WAIT, self.0.anonymous_lookups.acquire());
        let busy = || Error::new(ErrorKind::Unavailable, "the server is busy; try again");
        let turn = turn.await.ok().and_then(Result::ok).ok_or_else(busy)?;
        // Or each in the queue would wait for a connection in its turn.
        if self.0.database_is_down.load(Ordering::Relaxed) {
            return Err(Error::no_database());
        }
        Ok(turn)
    }

    /// A team gets no more operations than then stay free, so there is room for the next team.
    fn spawn<F>(&self, team: Option<TeamId>, work: F) -> Result<JoinHandle<F::Output>, Error>
    where
        F: Future<Output: Send + 'static> + Send + 'static,
    {
        let has_room = |own, total| own + total < MAX_OPERATIONS;
        let permit = self.0.operations.add_if(team, has_room).ok_or_else(|| {
            let message = "too many of the team's operations are under way; try again";
            Error::new(ErrorKind::Unavailable, message)
        })?;
        Ok(tokio::spawn(berth_telemetry::carry(async move {
            let _permit = permit;
            work.await
        })))
    }
}

/// In whole milliseconds, so that a time is the same here, in Postgres and on a host.
fn now() -> DateTime<Utc> {
    Utc::now().trunc_subsecs(3)
}

/// No lock here guards anything that a panic could leave half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}
