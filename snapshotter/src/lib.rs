//! Snapshots in object storage: manifests, chunks and a host's cache of them.
//!
//! A snapshot is a manifest that lists compressed chunks by their hashes. A writer pins chunks in
//! the control plane's [`Ledger`] before it relies on them, so garbage can be collected at any time.

mod cache;
mod chunker;
mod error;
#[doc(hidden)]
pub mod fuzz;
pub mod layers;
mod manifest;
mod objects;
mod reader;
mod writer;

use std::sync::Arc;

use object_store::ObjectStore;

pub use cache::{Cache, Lease};
pub use chunker::{Chunking, is_zeros};
pub use error::SnapshotError;
pub use manifest::{
    Blob, Chunk, ChunkHash, Contents, MANIFEST_VERSION, Manifest, Memory, Scope, chunk_path,
    manifest_path,
};
pub use objects::{ObjectsConfig, ObjectsError};
pub use writer::{Ledger, Pin, Writer};

/// Chunks that one snapshot moves at a time.
const PARALLEL_CHUNKS: usize = 16;

#[derive(Clone)]
pub struct Snapshotter {
    objects: Arc<dyn ObjectStore>,
}

impl Snapshotter {
    pub fn new(objects: Arc<dyn ObjectStore>) -> Self {
        Self { objects }
    }
}

/// Runs hashing, compression and file I/O away from the tasks that serve requests.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> std::io::Result<T> + Send + 'static,
) -> std::io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

#[cfg(test)]
mod tests;
