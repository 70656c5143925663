//! Reads manifests, and rebuilds files from chunks that it has checked.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use berth_model::SnapshotId;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::ObjectStoreExt;

use crate::manifest::{MAX_CHUNK_BYTES, MAX_MANIFEST_BYTES, chunk_path, manifest_path};
use crate::{
    Blob, Chunk, ChunkHash, Manifest, PARALLEL_CHUNKS, SnapshotError, Snapshotter, blocking,
};

/// Bytes that do not compress grow a little.
const MAX_STORED_CHUNK_BYTES: u64 = 2 * MAX_CHUNK_BYTES as u64;

impl Snapshotter {
    pub async fn manifest(&self, snapshot: SnapshotId) -> Result<Manifest, SnapshotError> {
        let path = manifest_path(snapshot);
        let stored = self.get(snapshot, &path, MAX_MANIFEST_BYTES).await?;
        blocking(move || Ok(Manifest::decode(snapshot, &stored))).await?
    }

    /// Writes one of the manifest's blobs to a new, sparse file. After an error it is incomplete.
    pub async fn fetch(
        &self,
        manifest: &Manifest,
        blob: &Blob,
        into: &Path,
    ) -> Result<(), SnapshotError> {
        let file = Arc::new(File::create_new(into)?);
        file.set_len(blob.size)?;
        stream::iter(0..blob.chunks.len())
            .map(|index| self.fetch_chunk(manifest, blob.chunks[index], file.clone()))
            .buffer_unordered(PARALLEL_CHUNKS)
            .try_collect()
            .await
    }

    async fn fetch_chunk(
        &self,
        manifest: &Manifest,
        chunk: Chunk,
        file: Arc<File>,
    ) -> Result<(), SnapshotError> {
        let path = chunk_path(manifest.scope, chunk.hash, chunk.serial);
        let stored = self.get(manifest.id, &path, MAX_STORED_CHUNK_BYTES).await?;
        let write_if_sound =
            move || match zstd::bulk::decompress(&stored, chunk.length.min(MAX_CHUNK_BYTES)) {
                Ok(bytes) if ChunkHash::of(&bytes) == chunk.hash => {
                    file.write_all_at(&bytes, chunk.offset).map(|()| true)
                }
                _ => Ok(false),
            };
        if !blocking(write_if_sound).await? {
            let what = format!("the object {path} does not match its hash");
            return Err(SnapshotError::damaged(manifest.id, what));
        }
        Ok(())
    }

    async fn get(
        &self,
        snapshot: SnapshotId,
        path: &object_store::path::Path,
        max_bytes: u64,
    ) -> Result<Bytes, SnapshotError> {
        let damaged = |how| SnapshotError::damaged(snapshot, format!("the object {path} is {how}"));
        let failed = |source| match source {
            object_store::Error::NotFound { .. } => damaged("missing"),
            source => SnapshotError::Store { snapshot, source },
        };
        let object = self.objects.get(path).await.map_err(failed)?;
        if object.meta.size > max_bytes {
            return Err(damaged("too large"));
        }
        object.bytes().await.map_err(failed)
    }
}
