//! Why a snapshot could not be written or read.

use std::io;

use berth_model::SnapshotId;

use crate::MANIFEST_VERSION;

#[derive(Debug, thiserror::Error)]
pub enum SnapshotError {
    /// Retrying will not help.
    #[error("snapshot {snapshot} is damaged: {what}")]
    Damaged { snapshot: SnapshotId, what: String },
    #[error(
        "snapshot {snapshot} has format {version}, and this release reads up to {MANIFEST_VERSION}"
    )]
    TooNew { snapshot: SnapshotId, version: u32 },
    #[error("snapshot {snapshot}: the object store failed: {source}")]
    Store {
        snapshot: SnapshotId,
        source: object_store::Error,
    },
    #[error("snapshot {snapshot}: the control plane did not take its chunks: {reason}")]
    Ledger {
        snapshot: SnapshotId,
        reason: String,
    },
    #[error("the host's disk failed while handling a snapshot: {0}")]
    Disk(#[from] io::Error),
}

impl SnapshotError {
    pub(crate) fn damaged(snapshot: SnapshotId, what: impl Into<String>) -> Self {
        let what = what.into();
        Self::Damaged { snapshot, what }
    }
}
