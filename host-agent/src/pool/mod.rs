//! Machines that are ready before anybody asks for them.
//!
//! A machine leaves a pool once and never returns to it.

mod origin;
mod seed;

use std::collections::{HashMap, VecDeque};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use berth_proto::guest::Claim;
use berth_proto::host::{MemoryUse, StartPath};
use tokio::sync::{Notify, OnceCell, Semaphore};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

pub use self::origin::{BASE_TEMPLATE, Origin, Template};
use self::seed::Seed;
use crate::driver::Priority;
use crate::lock;
use crate::machines::{Instance, MachineError, Machines};
use crate::storage::Storage;
use crate::volumes::Mounts;

/// Lets the first command of the sandbox that was just claimed have the host to itself.
const REFILL_DELAY: Duration = Duration::from_millis(100);
const RETRY_PAUSE: Duration = Duration::from_secs(5);
/// More at once would only make every one of them late.
const STARTS_PER_CPU: usize = 2;
const MAX_PREPARED_STARTS: usize = 16;

#[derive(Default)]
struct Pool {
    target: usize,
    ready: VecDeque<Instance>,
    seed: Arc<OnceCell<Seed>>,
    /// Set after a failed refill, so that one broken template does not keep other pools empty.
    rests_until: Option<Instant>,
}

pub struct Pools {
    machines: Arc<Machines>,
    storage: Arc<Storage>,
    seeds_dir: PathBuf,
    pools: Mutex<HashMap<Origin, Pool>>,
    starts: Semaphore,
    /// How many may run at once.
    most_starts: usize,
    to_refill: Notify,
    /// Woken when a level changes.
    changed: Arc<Notify>,
}

impl Pools {
    /// Makes the seed of `base`, which shows that this host can run sandboxes at all.
    pub async fn open(
        machines: Arc<Machines>,
        storage: Arc<Storage>,
        seeds_dir: PathBuf,
        changed: Arc<Notify>,
    ) -> Result<Self, MachineError> {
        if seeds_dir.exists() {
            tokio::fs::remove_dir_all(&seeds_dir).await?;
        }
        tokio::fs::create_dir_all(&seeds_dir).await?;
        let (base, pool) = (Origin::base(), Pool::default());
        let seed = pool.seed.clone();
        let most_starts = std::thread::available_parallelism()?.get() * STARTS_PER_CPU;
        let pools = Self {
            machines,
            storage,
            seeds_dir,
            pools: Mutex::new(HashMap::from([(base, pool)])),
            starts: Semaphore::new(most_starts),
            most_starts,
            to_refill: Notify::new(),
            changed,
        };
        pools.seed(&base, &seed).await?;
        while pools.prepare_ahead().await {}
        Ok(pools)
    }

    /// A running machine that has taken `claim`, by the quickest way there is. It must not be
    /// cancelled.
    pub async fn take(
        &self,
        origin: &Origin,
        memory_use: MemoryUse,
        mounts: &Mounts,
        claim: Claim,
    ) -> Result<(Instance, StartPath), MachineError> {
        let pooled = memory_use == MemoryUse::IfPossible && mounts.fit(&[]);
        if pooled && let Some(instance) = self.take_ready(origin, &claim).await {
            return Ok((instance, StartPath::Pool));
        }
        let turn = self.starts.acquire().await;
        let seed = lock(&self.pools).get(origin).map(|pool| pool.seed.clone());
        let started = match seed.filter(|_| pooled) {
            Some(seed) => {
                let seed = self.seed(origin, &seed).await?;
                let restored = seed.restore(&self.machines, Priority::Normal).await;
                restored.map(|instance| (instance, StartPath::Restore))
            }
            None => self.storage.start(origin, memory_use, mounts).await,
        };
        drop(turn);
        self.to_refill.notify_one();
        let (mut instance, path) = started?;
        let id = instance.spec.id.clone();
        self.machines.or_remove(&id, instance.claim(claim)).await?;
        Ok((instance, path))
    }

    async fn take_ready(&self, origin: &Origin, claim: &Claim) -> Option<Instance> {
        loop {
            let mut instance = lock(&self.pools).get_mut(origin)?.ready.pop_front()?;
            self.to_refill.notify_one();
            self.changed.notify_one();
            let wake = async {
                instance.machine.thaw().await?;
                // A frozen machine is the first that a host short of memory kills.
                instance.claim(claim.clone()).await
            };
            match wake.await {
                Ok(()) => return Some(instance),
                Err(error) => {
                    tracing::warn!(%error, "a pooled machine did not wake");
                    self.machines.remove_in_background(instance.spec.id);
                }
            }
        }
    }

    /// Pools that are not named are emptied and lose their seed.
    pub fn set_targets(&self, targets: HashMap<Origin, usize>) {
        let mut pools = lock(&self.pools);
        for origin in targets.keys() {
            pools.entry(*origin).or_default();
        }
        pools.retain(|origin, pool| {
            let target = targets.get(origin).copied();
            if target.is_some_and(|target| target > pool.target) {
                self.to_refill.notify_one();
            }
            pool.target = target.unwrap_or(0);
            for spare in pool.ready.drain(pool.target.min(pool.ready.len())..) {
                self.machines.remove_in_background(spare.spec.id);
                self.changed.notify_one();
            }
            target.is_some() || *origin == Origin::base()
        });
    }

    pub fn levels(&self) -> Vec<(Origin, usize)> {
        let level = |(origin, pool): (&Origin, &Pool)| (*origin, pool.ready.len());
        lock(&self.pools).iter().map(level).collect()
    }

    /// Keeps every pool at its target until shutdown, and then empties them all.
    pub async fn keep_filled(&self, shutdown: &CancellationToken) {
        while !shutdown.is_cancelled() {
            let Some((origin, seed)) = self.emptiest() else {
                if self.prepare_ahead().await {
                    continue;
                }
                let wanted = timeout(RETRY_PAUSE, self.to_refill.notified());
                shutdown.run_until_cancelled(wanted).await;
                sleep(REFILL_DELAY).await;
                continue;
            };
            if let Err(error) = self.refill(&origin, &seed).await {
                tracing::warn!(template = ?origin.template, %error, "could not refill a pool");
                if let Some(pool) = lock(&self.pools).get_mut(&origin) {
                    pool.rests_until = Some(Instant::now() + RETRY_PAUSE);
                }
            }
        }
        self.set_targets(HashMap::new());
    }

    /// Gives whether there may be more to prepare. It yields to starts, for which somebody waits.
    async fn prepare_ahead(&self) -> bool {
        if self.starts.available_permits() < self.most_starts {
            return false;
        }
        let starts = self.most_starts.min(MAX_PREPARED_STARTS);
        let prepared = self.machines.driver.prepare_ahead(starts).await;
        prepared.unwrap_or_else(|error| {
            tracing::warn!(%error, "could not prepare for a start");
            false
        })
    }

    fn emptiest(&self) -> Option<(Origin, Arc<OnceCell<Seed>>)> {
        let now = Some(Instant::now());
        lock(&self.pools)
            .iter()
            .filter(|(_, pool)| pool.ready.len() < pool.target && pool.rests_until < now)
            .min_by_key(|(_, pool)| pool.ready.len())
            .map(|(origin, pool)| (*origin, pool.seed.clone()))
    }

    async fn refill(&self, origin: &Origin, seed: &OnceCell<Seed>) -> Result<(), MachineError> {
        let seed = self.seed(origin, seed).await?;
        let instance = seed.restore_frozen(&self.machines, origin.template).await?;
        match lock(&self.pools).get_mut(origin) {
            Some(pool) if pool.ready.len() < pool.target => pool.ready.push_back(instance),
            _ => self.machines.remove_in_background(instance.spec.id),
        }
        self.changed.notify_one();
        Ok(())
    }

    async fn seed<'a>(
        &self,
        origin: &Origin,
        cell: &'a OnceCell<Seed>,
    ) -> Result<&'a Seed, MachineError> {
        let make = || async {
            let (source, _) = self
                .storage
                .start(origin, MemoryUse::IfPossible, &Mounts::default())
                .await?;
            Seed::make(&self.machines, &self.seeds_dir, source).await
        };
        cell.get_or_try_init(make).await
    }
}
