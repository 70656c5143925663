//! Keeps sandboxes from filling the disk that also holds the audit journal, and often Postgres.
//!
//! Their disks are capped one by one but grow as they are written, so together they can need more
//! than the host has.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::statvfs::statvfs;
use tonic::Status;

use crate::registry::Registry;

const DEFAULT_RESERVE_BYTES: u64 = 2 << 30;
const INTERVAL: Duration = Duration::from_millis(500);
/// Ending a sandbox that holds less would not help; something else has filled the disk.
const SMALLEST_CULPRIT_BYTES: u64 = 64 << 20;
/// For a removed sandbox's blocks to show as free.
const SETTLE_PAUSE: Duration = Duration::from_secs(2);

pub struct DiskGuard {
    dir: PathBuf,
    reserve_bytes: u64,
}

impl DiskGuard {
    pub fn new(dir: &Path, reserve_mib: Option<u64>) -> io::Result<Self> {
        let disk = statvfs(dir)?;
        let default = DEFAULT_RESERVE_BYTES.min(disk.blocks() * disk.fragment_size() / 10);
        Ok(Self {
            dir: dir.to_owned(),
            reserve_bytes: reserve_mib.map_or(default, |mib| mib.saturating_mul(1 << 20)),
        })
    }

    pub fn headroom_bytes(&self) -> u64 {
        self.free_bytes().saturating_sub(self.reserve_bytes)
    }

    pub fn reserve_bytes(&self) -> u64 {
        self.reserve_bytes
    }

    /// For whatever is about to take more of the disk.
    pub fn check(&self) -> Result<(), Status> {
        if self.free_bytes() >= self.reserve_bytes {
            return Ok(());
        }
        Err(Status::resource_exhausted(format!(
            "the host is full: its disk has less than its reserve of {} MiB free",
            self.reserve_bytes >> 20
        )))
    }

    /// Never returns. Once half the reserve is gone, it ends the sandbox that holds the most.
    pub async fn keep_watch(&self, registry: &Registry) {
        loop {
            tokio::time::sleep(INTERVAL).await;
            if self.free_bytes() >= self.reserve_bytes / 2 {
                continue;
            }
            let sandboxes = registry.all().into_iter();
            let held = sandboxes.map(|sandbox| (sandbox.disk_bytes(), sandbox));
            let largest = held.max_by_key(|(bytes, _)| *bytes);
            if let Some((bytes @ SMALLEST_CULPRIT_BYTES.., sandbox)) = largest {
                tracing::warn!(sandbox = %sandbox.id, bytes, "the disk is nearly full");
                let held_mib = bytes >> 20;
                sandbox.evict(format!(
                    "its host's disk was nearly full, and it held the most ({held_mib} MiB)"
                ));
                tokio::time::sleep(SETTLE_PAUSE).await;
            }
        }
    }

    /// A disk that cannot be asked counts as full.
    fn free_bytes(&self) -> u64 {
        statvfs(&self.dir).map_or(0, |disk| disk.blocks_available() * disk.fragment_size())
    }
}
