//! Turns machines into stored snapshots, and stored snapshots into machines.
//!
//! Every snapshot holds the guest's changed files apart from its memory, so that it still boots
//! when no host can restore that memory.

mod changes;
mod cpu;
mod delta;
mod image;
mod ledger;
mod load;
mod save;

use std::collections::VecDeque;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use berth_model::SnapshotId;
use berth_snapshotter::{Cache, Lease, Snapshotter};
use tokio::sync::{Mutex, Semaphore};

pub use self::changes::import;
use self::cpu::Cpu;
pub use self::image::DraftImage;
pub use self::ledger::Ledger;
use crate::control::Control;
use crate::machines::Machines;
use crate::{HostConfig, lock};

/// Each holds some 50 MiB of the host agent's memory and keeps a CPU busy.
const UPLOADS_AT_ONCE: usize = 4;
const RECENT_SNAPSHOTS: usize = 32;
const CHANGES_FILE: &str = "changes.tar";
const IMAGE_FILE: &str = "root.erofs";

/// The read-only image under a machine.
#[derive(Clone)]
pub struct Root {
    pub id: SnapshotId,
    /// Hosts build these, and store one when a snapshot first needs it.
    pub built_in: bool,
    pub path: PathBuf,
    pub _lease: Option<Lease>,
}

impl Root {
    /// Its ID follows from its content, so hosts with the same build agree on it.
    pub fn built_in(path: &Path, digest: &str) -> Self {
        let mut bytes = [0; 16];
        blake3::Hasher::new()
            .update(digest.as_bytes())
            .finalize_xof()
            .fill(&mut bytes);
        Self {
            id: SnapshotId(uuid::Builder::from_custom_bytes(bytes).into_uuid()),
            built_in: true,
            path: path.to_owned(),
            _lease: None,
        }
    }
}

pub struct Storage {
    pub base: Root,
    machines: Arc<Machines>,
    snapshotter: Snapshotter,
    ledger: Ledger,
    cache: Cache,
    cpu: Cpu,
    uploads: Semaphore,
    storing_image: Mutex<()>,
    recent: std::sync::Mutex<VecDeque<SnapshotId>>,
}

impl Storage {
    pub fn open(
        config: &HostConfig,
        control: Control,
        base: Root,
        machines: Arc<Machines>,
    ) -> io::Result<Self> {
        let cache_bytes = config.settings.snapshot_cache_mib.saturating_mul(1 << 20);
        Ok(Self {
            base,
            machines,
            snapshotter: Snapshotter::new(config.objects.clone()),
            ledger: Ledger::new(config.id, control),
            cache: Cache::open(&config.state_dir.join("snapshot-cache"), cache_bytes)?,
            cpu: Cpu::parse(&std::fs::read_to_string("/proc/cpuinfo")?),
            uploads: Semaphore::new(UPLOADS_AT_ONCE),
            storing_image: Mutex::default(),
            recent: std::sync::Mutex::default(),
        })
    }

    /// Hosts that give the same can restore each other's memory.
    pub fn platform(&self) -> String {
        let driver = &self.machines.driver;
        let cpu = blake3::hash(format!("{} {:?}", self.cpu.model, self.cpu.features).as_bytes());
        format!(
            "{} {} {}",
            driver.isolation(),
            driver.runtime_version(),
            &cpu.to_hex()[..16]
        )
    }

    /// The snapshots that were last stored or started from, which the cache evicts last.
    pub fn recent(&self) -> Vec<String> {
        lock(&self.recent).iter().map(ToString::to_string).collect()
    }

    fn note_use(&self, snapshot: SnapshotId) {
        let mut recent = lock(&self.recent);
        recent.retain(|other| *other != snapshot);
        recent.push_front(snapshot);
        recent.truncate(RECENT_SNAPSHOTS);
    }

    /// Frees the cache of a snapshot that will not be started again.
    pub fn forget(&self, snapshot: SnapshotId) {
        lock(&self.recent).retain(|other| *other != snapshot);
        for part in [Part::Changes, Part::Memory] {
            self.cache.forget(&part.key(snapshot));
        }
    }
}

/// What is cached, each in a folder of its own.
#[derive(Clone, Copy, Debug)]
enum Part {
    Image,
    Changes,
    Memory,
}

impl Part {
    fn key(self, snapshot: SnapshotId) -> String {
        format!("{self:?} {snapshot}")
    }
}
