//! Stores a snapshot's files as chunks, and then its manifest.

use std::collections::HashSet;
use std::path::Path;

use berth_model::SnapshotId;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::ObjectStoreExt;
use object_store::path::Path as ObjectPath;

use crate::chunker::{Chunker, Piece};
use crate::manifest::{chunk_path, manifest_path};
use crate::{
    Blob, Chunk, ChunkHash, Chunking, Contents, MANIFEST_VERSION, Manifest, PARALLEL_CHUNKS, Scope,
    SnapshotError, Snapshotter, blocking,
};

/// A pause waits for compression, and higher levels save little on memory images.
const COMPRESSION_LEVEL: i32 = 1;

#[derive(Clone, Copy, Debug)]
pub struct Pin {
    pub serial: u64,
    /// Whether a finished snapshot has already put the chunk in the store.
    pub stored: bool,
}

/// Keeps chunks from being collected.
pub trait Ledger: Sync {
    /// Takes hashes with their chunks' lengths, and gives one pin for each, in order. A hash may
    /// come more than once.
    fn pin(
        &self,
        snapshot: SnapshotId,
        chunks: Vec<(ChunkHash, usize)>,
    ) -> impl Future<Output = Result<Vec<Pin>, String>> + Send;
}

pub struct Writer<'a, L> {
    snapshotter: &'a Snapshotter,
    ledger: &'a L,
    snapshot: SnapshotId,
    scope: Scope,
    uploaded: HashSet<ChunkHash>,
    bytes_stored: u64,
}

impl Snapshotter {
    pub fn writer<'a, L>(
        &'a self,
        ledger: &'a L,
        snapshot: SnapshotId,
        scope: Scope,
    ) -> Writer<'a, L> {
        Writer {
            snapshotter: self,
            ledger,
            snapshot,
            scope,
            uploaded: HashSet::new(),
            bytes_stored: 0,
        }
    }

    /// For the garbage collector. Repeatable.
    pub async fn delete_chunk(
        &self,
        scope: Scope,
        hash: ChunkHash,
        serial: u64,
    ) -> object_store::Result<()> {
        self.delete(&chunk_path(scope, hash, serial)).await
    }

    /// For the garbage collector. Repeatable.
    pub async fn delete_manifest(&self, snapshot: SnapshotId) -> object_store::Result<()> {
        self.delete(&manifest_path(snapshot)).await
    }

    async fn delete(&self, path: &ObjectPath) -> object_store::Result<()> {
        match self.objects.delete(path).await {
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            outcome => outcome,
        }
    }
}

impl<L: Ledger> Writer<'_, L> {
    /// Stores those chunks of a file that the scope does not have yet.
    pub async fn add(&mut self, path: &Path, chunking: Chunking) -> Result<Blob, SnapshotError> {
        let chunker = Chunker::open(path, chunking)?;
        let mut blob = Blob {
            size: chunker.size,
            chunks: Vec::new(),
        };
        let cut = |mut chunker: Chunker| blocking(move || Ok((chunker.next_pieces()?, chunker)));
        let (mut pieces, mut chunker) = cut(chunker).await?;
        while !pieces.is_empty() {
            let (next, chunks) = tokio::join!(cut(chunker), self.store(pieces));
            blob.chunks.extend(chunks?);
            (pieces, chunker) = next?;
        }
        Ok(blob)
    }

    /// Stores the manifest. Gives the bytes that the snapshot has added to the store.
    pub async fn finish(self, contents: Contents) -> Result<u64, SnapshotError> {
        let manifest = Manifest {
            version: MANIFEST_VERSION,
            id: self.snapshot,
            scope: self.scope,
            contents,
        };
        let encoded = blocking(move || manifest.encode()).await?;
        let manifest_bytes = self.put(manifest_path(self.snapshot), encoded).await?;
        Ok(self.bytes_stored + manifest_bytes)
    }

    async fn store(&mut self, pieces: Vec<Piece>) -> Result<Vec<Chunk>, SnapshotError> {
        let snapshot = self.snapshot;
        let refused = |reason| SnapshotError::Ledger { snapshot, reason };
        let wanted = pieces.iter().map(|piece| (piece.hash, piece.bytes.len()));
        let pins = self.ledger.pin(snapshot, wanted.collect());
        let pins = pins.await.map_err(refused)?;
        if pins.len() != pieces.len() {
            return Err(refused("it answered for another number of chunks".into()));
        }
        let (mut chunks, mut uploads) = (Vec::new(), Vec::new());
        for (
            Piece {
                offset,
                hash,
                bytes,
            },
            Pin { serial, stored },
        ) in pieces.into_iter().zip(pins)
        {
            let length = bytes.len();
            chunks.push(Chunk {
                offset,
                length,
                hash,
                serial,
            });
            if !stored && self.uploaded.insert(hash) {
                uploads.push((chunk_path(self.scope, hash, serial), bytes));
            }
        }
        let upload = |(path, bytes)| self.compress_and_put(path, bytes);
        let uploads: Vec<_> = uploads.into_iter().map(upload).collect();
        let sizes = stream::iter(uploads).buffer_unordered(PARALLEL_CHUNKS);
        let sizes: Vec<u64> = sizes.try_collect().await?;
        self.bytes_stored += sizes.iter().sum::<u64>();
        Ok(chunks)
    }

    async fn compress_and_put(
        &self,
        path: ObjectPath,
        bytes: bytes::Bytes,
    ) -> Result<u64, SnapshotError> {
        let compressed = blocking(move || zstd::bulk::compress(&bytes, COMPRESSION_LEVEL));
        self.put(path, compressed.await?).await
    }

    async fn put(&self, path: ObjectPath, bytes: Vec<u8>) -> Result<u64, SnapshotError> {
        let (snapshot, size) = (self.snapshot, bytes.len() as u64);
        match self.snapshotter.objects.put(&path, bytes.into()).await {
            Ok(_) => Ok(size),
            Err(source) => Err(SnapshotError::Store { snapshot, source }),
        }
    }
}
