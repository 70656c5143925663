//! A host's folders of files rebuilt from snapshots, of which the least recently used go first.
//!
//! It starts empty, so its files need no syncing and a crash cannot leave a torn one to be trusted.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;
use std::{fs, io};

use tempfile::TempDir;
use tokio::sync::OnceCell;

struct Folder {
    dir: TempDir,
    bytes: u64,
}

type Slot = Arc<OnceCell<Folder>>;

/// Keeps a folder on disk for as long as it is held.
#[derive(Clone)]
pub struct Lease {
    path: PathBuf,
    _slot: Slot,
}

impl Lease {
    pub fn path(&self) -> &Path {
        &self.path
    }
}

pub struct Cache {
    dir: PathBuf,
    max_bytes: u64,
    slots: Mutex<HashMap<String, (Slot, Instant)>>,
}

impl Cache {
    /// Only folders that are leased can take the cache past `max_bytes`.
    pub fn open(dir: &Path, max_bytes: u64) -> io::Result<Self> {
        if dir.exists() {
            fs::remove_dir_all(dir)?;
        }
        fs::create_dir_all(dir)?;
        Ok(Self {
            dir: dir.to_owned(),
            max_bytes,
            slots: Mutex::default(),
        })
    }

    /// An empty folder to fill and then hand to [`Self::get_or_fill`].
    pub fn scratch(&self) -> io::Result<TempDir> {
        fs::create_dir_all(&self.dir)?;
        tempfile::tempdir_in(&self.dir)
    }

    /// Callers of one key share one `fill`. A failed one leaves nothing, so the next tries anew.
    pub async fn get_or_fill<E: From<io::Error>>(
        &self,
        key: &str,
        fill: impl Future<Output = Result<TempDir, E>>,
    ) -> Result<Lease, E> {
        let slot = self.slot(key);
        let measure = || async {
            let dir = fill.await?;
            let bytes = disk_usage(dir.path())?;
            Ok::<_, E>(Folder { dir, bytes })
        };
        let path = slot.get_or_try_init(measure).await?.dir.path().to_owned();
        self.evict();
        Ok(Lease { path, _slot: slot })
    }

    /// Drops a folder that is not expected to be wanted again. Its leases stay good.
    pub fn forget(&self, key: &str) {
        let removed = self.lock().remove(key);
        tokio::task::spawn_blocking(move || drop(removed));
    }

    fn slot(&self, key: &str) -> Slot {
        let mut slots = self.lock();
        let new = || (Slot::default(), Instant::now());
        let (slot, used) = slots.entry(key.to_owned()).or_insert_with(new);
        // An operator may clear the cache at any time.
        if slot.get().is_some_and(|folder| !folder.dir.path().exists()) {
            *slot = Slot::default();
        }
        *used = Instant::now();
        slot.clone()
    }

    fn evict(&self) {
        let mut slots = self.lock();
        let is_idle = |slot: &Slot| Arc::strong_count(slot) == 1;
        let size = |slot: &Slot| slot.get().map_or(0, |folder| folder.bytes);
        slots.retain(|_, (slot, _)| slot.initialized() || !is_idle(slot));
        let mut total: u64 = slots.values().map(|(slot, _)| size(slot)).sum();
        while total > self.max_bytes {
            let idle = slots.iter().filter(|(_, (slot, _))| is_idle(slot));
            let oldest = idle
                .min_by_key(|(_, (_, used))| *used)
                .map(|(key, _)| key.clone());
            let Some((slot, _)) = oldest.and_then(|key| slots.remove(&key)) else {
                return;
            };
            total = total.saturating_sub(size(&slot));
            tokio::task::spawn_blocking(move || drop(slot));
        }
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<String, (Slot, Instant)>> {
        self.slots.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn disk_usage(dir: &Path) -> io::Result<u64> {
    const BLOCK_BYTES: u64 = 512;
    let sizes = fs::read_dir(dir)?.map(|entry| Ok(entry?.metadata()?.blocks() * BLOCK_BYTES));
    // The folder's own block keeps even empty entries from piling up.
    Ok(sizes.sum::<io::Result<u64>>()? + 4096)
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE_BYTES: usize = 1 << 20;

    async fn get(cache: &Cache, key: &str, fills: &mut Vec<String>) -> Lease {
        let fill = async {
            fills.push(key.to_owned());
            let dir = cache.scratch()?;
            fs::write(dir.path().join("file"), vec![1; FILE_BYTES])?;
            io::Result::Ok(dir)
        };
        cache.get_or_fill(key, fill).await.unwrap()
    }

    #[tokio::test]
    async fn the_oldest_folder_that_is_not_leased_goes_first() {
        let dir = tempfile::tempdir().unwrap();
        let cache = Cache::open(dir.path(), FILE_BYTES as u64 * 7 / 2).unwrap();
        let mut fills = Vec::new();
        let leased = get(&cache, "leased", &mut fills).await;
        for key in ["a", "b", "a", "c", "a", "leased", "b"] {
            get(&cache, key, &mut fills).await;
        }
        assert_eq!(fills, ["leased", "a", "b", "c", "b"]);
        assert!(leased.path().join("file").exists());
    }

    #[tokio::test]
    async fn a_failed_or_deleted_folder_is_filled_again() {
        let dir = tempfile::tempdir().unwrap();
        let cache = Cache::open(dir.path(), u64::MAX).unwrap();
        let failure = async { Err(io::Error::other("the store timed out")) };
        assert!(cache.get_or_fill("a", failure).await.is_err());
        let mut fills = Vec::new();
        get(&cache, "a", &mut fills).await;
        fs::remove_dir_all(dir.path()).unwrap();
        assert!(
            get(&cache, "a", &mut fills)
                .await
                .path()
                .join("file")
                .exists()
        );
        assert_eq!(fills, ["a", "a"]);
    }
}
