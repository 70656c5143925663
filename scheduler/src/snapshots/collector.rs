//! Deletes the snapshots that nothing holds, and the chunks that no snapshot pins.

use berth_snapshotter::{ChunkHash, Scope, Snapshotter};
use berth_store::DeadChunk;
use futures::{TryStreamExt, stream};

use crate::{Error, Scheduler};

const BATCH: u32 = 256;
const PARALLEL_DELETES: usize = 8;

impl Scheduler {
    /// Safe at any time, beside any number of writers and other collectors.
    pub async fn collect_garbage(&self) -> Result<(), Error> {
        let store = self.store();
        while store.collect_snapshot().await? {}

        let objects = &Snapshotter::new(self.0.config.objects.clone());
        let delete_chunk = |chunk: DeadChunk| {
            let scope = chunk.team.map_or(Scope::BuiltIn, Scope::Team);
            objects.delete_chunk(scope, ChunkHash(chunk.hash), chunk.serial)
        };
        loop {
            let (manifests, chunks) = (
                store.dead_manifests(BATCH).await?,
                store.dead_chunks(BATCH).await?,
            );
            if manifests.is_empty() && chunks.is_empty() {
                return Ok(());
            }
            delete_each(&manifests, |id| objects.delete_manifest(id)).await?;
            delete_each(&chunks, delete_chunk).await?;
            store.forget_dead(&manifests, &chunks).await?;
        }
    }
}

async fn delete_each<T: Copy, F>(items: &[T], delete: impl Fn(T) -> F) -> Result<(), Error>
where
    F: Future<Output = object_store::Result<()>>,
{
    let items: Vec<_> = items.iter().copied().map(Ok).collect();
    let deletes = stream::iter(items).try_for_each_concurrent(PARALLEL_DELETES, delete);
    deletes.await.map_err(Error::internal)
}
