//! The `Ledger` service, through which hosts pin what they write.

use std::time::Duration;

use berth_model::SnapshotId;
use berth_proto::host::ledger_server::Ledger;
use berth_proto::host::{
    BeginImageResponse, CommitImageResponse, ImageRequest, PinChunksRequest, PinChunksResponse,
    PinnedChunk,
};
use berth_store::Written;
use tonic::{Request, Response, Status};

use crate::control::calling_host;
use crate::{Error, Scheduler};

const MAX_HASHES: usize = 256;
const HASH_BYTES: usize = 32;
/// After its last use, so that a host does not store it again for every first pause.
const IMAGE_KEPT: Duration = Duration::from_secs(30 * 24 * 3600);

type Answer<T> = Result<Response<T>, Status>;

pub(crate) struct LedgerService(pub Scheduler);

impl LedgerService {
    /// The snapshot that a request names, if the caller may write it.
    async fn writable<T: Sync>(
        &self,
        request: &Request<T>,
        host: &str,
        snapshot: &str,
    ) -> Result<SnapshotId, Status> {
        let (host, snapshot) = (calling_host(request, host)?, id(snapshot)?);
        let closed = self.0.store().is_closed_to(snapshot, host).await;
        match closed.map_err(Error::from)? {
            true => Err(Status::permission_denied(
                "the snapshot is not this host's to write",
            )),
            false => Ok(snapshot),
        }
    }
}

#[tonic::async_trait]
impl Ledger for LedgerService {
    async fn pin_chunks(&self, request: Request<PinChunksRequest>) -> Answer<PinChunksResponse> {
        let asked = request.get_ref();
        let snapshot = self
            .writable(&request, &asked.host, &asked.snapshot)
            .await?;
        let request = request.into_inner();
        let hashes: Vec<_> = request.hashes.iter().map(|hash| hash.to_vec()).collect();
        if hashes.len() > MAX_HASHES || hashes.iter().any(|hash| hash.len() != HASH_BYTES) {
            let message = format!("pin up to {MAX_HASHES} hashes of {HASH_BYTES} bytes");
            return Err(Status::invalid_argument(message));
        }
        if request.lengths.len() != hashes.len() {
            return Err(Status::invalid_argument("give one length for each hash"));
        }
        let pins = self
            .0
            .store()
            .pin_chunks(snapshot, &hashes, &request.lengths)
            .await;
        let pins = pins.map_err(Error::from)?.ok_or_else(given_up)?.into_iter();
        let chunks = pins.map(|pin| PinnedChunk {
            serial: pin.serial,
            stored: pin.stored,
        });
        let chunks = chunks.collect();
        Ok(Response::new(PinChunksResponse { chunks }))
    }

    async fn begin_image(&self, request: Request<ImageRequest>) -> Answer<BeginImageResponse> {
        let asked = request.get_ref();
        let image = self.writable(&request, &asked.host, &asked.image).await?;
        let stored = self.0.store().begin_image(image, IMAGE_KEPT).await;
        let dying = || Status::unavailable("an old copy of the image is being deleted; try again");
        let stored = stored.map_err(Error::from)?.ok_or_else(dying)?;
        Ok(Response::new(BeginImageResponse { stored }))
    }

    async fn commit_image(&self, request: Request<ImageRequest>) -> Answer<CommitImageResponse> {
        let asked = request.get_ref();
        let image = self.writable(&request, &asked.host, &asked.image).await?;
        let found = self
            .0
            .store()
            .commit_snapshot(image, Written::default())
            .await;
        let response = Response::new(CommitImageResponse {});
        found
            .map_err(Error::from)?
            .then_some(response)
            .ok_or_else(given_up)
    }
}

fn id(text: &str) -> Result<SnapshotId, Error> {
    let invalid = |error: berth_model::IdError| Error::invalid(error.to_string());
    text.parse().map_err(invalid)
}

fn given_up() -> Status {
    Status::not_found("the snapshot has been given up")
}
