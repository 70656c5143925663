//! The host's side of the control plane's record of chunks.

use berth_model::{HostId, SnapshotId};
use berth_proto::host::ledger_client::LedgerClient;
use berth_proto::host::{ImageRequest, PinChunksRequest, PinnedChunk};
use berth_snapshotter::{ChunkHash, Pin, SnapshotError};
use bytes::Bytes;
use tonic::Status;
use tonic::transport::Channel;

use crate::control::{Control, bounded};

pub struct Ledger {
    host: HostId,
    control: Control,
}

impl Ledger {
    pub fn new(host: HostId, control: Control) -> Self {
        Self { host, control }
    }

    fn client(&self) -> LedgerClient<Channel> {
        LedgerClient::new(self.control.channel())
    }

    /// True if the image is already stored.
    pub async fn begin_image(&self, image: SnapshotId) -> Result<bool, SnapshotError> {
        let answer = bounded(self.client().begin_image(self.about(image))).await;
        Ok(answer.map_err(|status| refusal(image, &status))?.stored)
    }

    pub async fn commit_image(&self, image: SnapshotId) -> Result<(), SnapshotError> {
        let answer = bounded(self.client().commit_image(self.about(image))).await;
        answer.map(drop).map_err(|status| refusal(image, &status))
    }

    fn about(&self, image: SnapshotId) -> ImageRequest {
        ImageRequest {
            host: self.host.to_string(),
            image: image.to_string(),
        }
    }
}

impl berth_snapshotter::Ledger for Ledger {
    async fn pin(
        &self,
        snapshot: SnapshotId,
        chunks: Vec<(ChunkHash, usize)>,
    ) -> Result<Vec<Pin>, String> {
        let lengths = chunks.iter().map(|(_, length)| u32::try_from(*length));
        let lengths: Result<_, _> = lengths.collect();
        let request = PinChunksRequest {
            host: self.host.to_string(),
            snapshot: snapshot.to_string(),
            hashes: chunks
                .iter()
                .map(|(hash, _)| Bytes::copy_from_slice(&hash.0))
                .collect(),
            lengths: lengths.map_err(|_| "a chunk is too long")?,
        };
        let answer = bounded(self.client().pin_chunks(request)).await;
        let chunks = answer.map_err(|status| status.message().to_owned())?.chunks;
        let pin = |PinnedChunk { serial, stored }| Pin { serial, stored };
        Ok(chunks.into_iter().map(pin).collect())
    }
}

fn refusal(snapshot: SnapshotId, status: &Status) -> SnapshotError {
    let reason = status.message().to_owned();
    SnapshotError::Ledger { snapshot, reason }
}
