//! Makes and stores a root image: from a container image, or from a snapshot's files.
//!
//! This process speaks to the registry and checks digests. Layers pass through it unread, to a
//! confined child that writes the image.

pub(crate) mod http;
pub(crate) mod manifest;
pub(crate) mod repository;
mod unpacker;

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use berth_gateway::{GatewayError, Outbound, OutboundError};
use berth_model::{SnapshotId, TeamId};
use berth_proto::host::{ImageProgress, ImageSource, ResolvedImage};
use berth_snapshotter::SnapshotError;
use futures::TryStreamExt;
use tokio::sync::{Semaphore, mpsc, watch};
use tokio_util::io::ReaderStream;
use tonic::Status;

use self::repository::Repository;
use self::unpacker::Unpacker;
pub use self::unpacker::run_unpacker;
use crate::host::Host;
use crate::storage::DraftImage;
use crate::{HostConfig, lock};

/// Each keeps a CPU busy. Others wait, for as long as their builds do.
const PULLS_AT_ONCE: usize = 4;
const PART_BYTES: usize = 1 << 20;
const REPORT_EVERY: Duration = Duration::from_millis(250);

#[derive(Debug, thiserror::Error)]
pub enum PullError {
    #[error(transparent)]
    Outbound(#[from] OutboundError),
    #[error("{0}")]
    Registry(String),
    #[error("{0}")]
    Image(String),
    #[error("the image's layers come to over the limit of {0} MiB")]
    TooLarge(u64),
    #[error(transparent)]
    Store(#[from] SnapshotError),
    #[error("write to the host's disk: {0}")]
    Disk(#[from] io::Error),
}

impl From<PullError> for Status {
    fn from(error: PullError) -> Self {
        match error {
            PullError::Store(_) | PullError::Disk(_) => Self::unavailable(error.to_string()),
            _ => Self::invalid_argument(error.to_string()),
        }
    }
}

pub enum Material {
    Pull(ImageSource),
    /// A snapshot, whose changes are one more layer over its root.
    Flatten(SnapshotId),
}

pub struct ImageOrder {
    pub material: Material,
    pub snapshot: SnapshotId,
    pub team: TeamId,
}

pub struct Puller {
    outbound: Outbound,
    user_id: u32,
    max_bytes: u64,
    turns: Semaphore,
    /// One for each team, so that a team with a slow registry holds up only itself.
    team_turns: Mutex<HashMap<TeamId, Weak<Semaphore>>>,
}

impl Puller {
    pub fn new(config: &HostConfig) -> Result<Self, GatewayError> {
        Ok(Self {
            outbound: Outbound::new(config.egress.clone())?,
            user_id: config.egress.user_id.get(),
            max_bytes: config.settings.max_image_mib.saturating_mul(1 << 20),
            turns: Semaphore::new(PULLS_AT_ONCE),
            team_turns: Mutex::default(),
        })
    }

    fn turn_of(&self, team: TeamId) -> Arc<Semaphore> {
        let mut turns = lock(&self.team_turns);
        turns.retain(|_, turn| turn.strong_count() > 0);
        let turn = turns.get(&team).and_then(Weak::upgrade);
        let turn = turn.unwrap_or_else(|| Arc::new(Semaphore::new(1)));
        turns.insert(team, Arc::downgrade(&turn));
        turn
    }

    pub async fn resolve(&self, source: ImageSource) -> Result<ResolvedImage, PullError> {
        let mut repository = Repository::open(&self.outbound, source)?;
        let manifest = repository.manifest().await?;
        let settings = repository.settings(&manifest).await?;
        let variables = settings.env.iter().flatten();
        let pairs = variables.filter_map(|variable| variable.split_once('='));
        Ok(ResolvedImage {
            reference: repository.pinned(&manifest),
            env: pairs
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
            user: settings.user.unwrap_or_default(),
            workdir: settings.working_dir.unwrap_or_default(),
            bytes: manifest.bytes(),
        })
    }

    async fn pull(
        &self,
        host: &Host,
        source: ImageSource,
        pulled: &watch::Sender<u64>,
    ) -> Result<DraftImage, PullError> {
        let mut repository = Repository::open(&self.outbound, source)?;
        let manifest = repository.manifest().await?;
        if manifest.bytes() > self.max_bytes {
            return Err(PullError::TooLarge(self.max_bytes >> 20));
        }
        let (draft, file) = host.storage.draft_image()?;
        let mut unpacker = Unpacker::spawn(file, self.user_id, self.max_bytes)?;
        for layer in &manifest.layers {
            let mut blob = repository.blob(layer).await?;
            unpacker.begin_layer(layer.bytes).await?;
            while let Some(part) = blob.next().await? {
                unpacker.send(&part).await?;
                pulled.send_modify(|bytes| *bytes += part.len() as u64);
            }
        }
        unpacker.finish().await?;
        Ok(draft)
    }

    async fn flatten(&self, host: &Host, snapshot: SnapshotId) -> Result<DraftImage, PullError> {
        let (draft, file, archive) = host.storage.draft_from(snapshot).await?;
        let mut unpacker = Unpacker::spawn(file, self.user_id, self.max_bytes)?;
        unpacker.begin_layer(archive.metadata()?.len()).await?;
        let mut parts = ReaderStream::with_capacity(tokio::fs::File::from_std(archive), PART_BYTES);
        while let Some(part) = parts.try_next().await? {
            unpacker.send(&part).await?;
        }
        unpacker.finish().await?;
        Ok(draft)
    }
}

/// Dropping the receiver cancels the pull.
pub fn start(host: Arc<Host>, order: ImageOrder) -> mpsc::Receiver<Result<ImageProgress, Status>> {
    let (reports, receiver) = mpsc::channel(1);
    tokio::spawn(async move {
        let pulled = watch::Sender::new(0);
        let progress = |bytes_stored| ImageProgress {
            bytes_pulled: *pulled.borrow(),
            bytes_stored,
        };
        let pull = async {
            let _team_turn = host.puller.turn_of(order.team).acquire_owned().await;
            let _turn = host.puller.turns.acquire().await;
            let draft = match order.material {
                Material::Pull(source) => host.puller.pull(&host, source, &pulled).await?,
                Material::Flatten(snapshot) => host.puller.flatten(&host, snapshot).await?,
            };
            let stored = host.storage.store_image(draft, order.snapshot, order.team);
            Ok::<_, PullError>(stored.await?)
        };
        let keep_watch = async {
            loop {
                if let Err(full) = host.disk.check() {
                    return full;
                }
                reports.try_send(Ok(progress(None))).ok();
                tokio::time::sleep(REPORT_EVERY).await;
            }
        };
        let outcome = tokio::select! {
            stored = pull => stored.map(|bytes| progress(Some(bytes))).map_err(Status::from),
            full = keep_watch => Err(full),
            () = host.shutdown.cancelled() => Err(Status::unavailable("the host agent is stopping")),
            () = reports.closed() => return,
        };
        reports.send(outcome).await.ok();
    });
    receiver
}
