//! What a volume holds. Each transfer and change is recorded before it is tried.

use std::io;
use std::pin::pin;

use berth_model::audit::Event;
use berth_model::limits::{check_label, check_range};
use berth_model::volume::{MAX_DEPTH, MAX_PATH_BYTES, Volume, plain_path};
use berth_model::{Caller, Permission};
use berth_proto::guest::End;
use berth_proto::host::volume_input::Input;
use berth_proto::host::volume_open::{self as call, Call};
use berth_proto::host::volume_output::Output;
use berth_proto::host::{FileAttributes, VolumeEntry};
use berth_proto::wire::CHUNK_BYTES;
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};
use serde_json::json;

use super::hosts::{Exchange, Outputs};
use crate::{Error, Scheduler};

const MAX_LISTED_ENTRIES: usize = 100_000;
/// Of the paths and link targets in one listing.
const MAX_LISTED_BYTES: usize = 16 << 20;

/// A transfer that is cut ends in an error, never early.
pub type VolumeBytes = BoxStream<'static, Result<Bytes, Error>>;

/// The way into one volume, for a caller who may use it.
pub struct VolumeContent {
    scheduler: Scheduler,
    volume: Volume,
    actor: String,
}

impl Scheduler {
    pub async fn open_volume(
        &self,
        caller: &Caller,
        id_or_name: &str,
    ) -> Result<VolumeContent, Error> {
        self.require(caller, Permission::Volumes).await?;
        Ok(VolumeContent {
            volume: self.volume(caller, id_or_name).await?,
            scheduler: self.clone(),
            actor: caller.actor.clone(),
        })
    }
}

impl VolumeContent {
    /// Of a symlink itself, if the path ends in one.
    pub async fn stat(&self, path: &str) -> Result<VolumeEntry, Error> {
        self.entry_from(path, Call::Stat(call::Stat {})).await
    }

    /// In the order of their paths.
    pub async fn list(&self, path: &str, depth: Option<u32>) -> Result<Vec<VolumeEntry>, Error> {
        let depth = check_range("the depth", depth.unwrap_or(1), 1..=MAX_DEPTH)?;
        let mut exchange = self.call(path, Call::List(call::List { depth })).await?;
        let (mut entries, mut bytes) = (Vec::new(), 0);
        while let Some(Output::Entry(entry)) = exchange.outputs.next().await? {
            bytes += entry.path.len() + entry.symlink_target().len();
            if entries.len() == MAX_LISTED_ENTRIES || bytes > MAX_LISTED_BYTES {
                return Err(Error::invalid(format!(
                    "the listing is over the limit of {MAX_LISTED_ENTRIES} entries or {} MiB",
                    MAX_LISTED_BYTES >> 20
                )));
            }
            entries.push(entry);
        }
        entries.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(entries)
    }

    pub async fn read(&self, path: &str) -> Result<VolumeBytes, Error> {
        self.download(path, Call::Read(call::Read {})).await
    }

    /// A directory's contents, as a tar.
    pub async fn read_archive(&self, path: &str) -> Result<VolumeBytes, Error> {
        let call = Call::ReadArchive(call::ReadArchive {});
        self.download(path, call).await
    }

    /// With `force` it replaces a file, and makes missing parents.
    pub async fn write(
        &self,
        path: &str,
        attributes: FileAttributes,
        force: bool,
        content: impl Stream<Item = io::Result<Bytes>>,
    ) -> Result<VolumeEntry, Error> {
        let attributes = Some(checked(attributes)?);
        let call = Call::Write(call::Write { attributes, force });
        let mut exchange = self.call(path, call).await?;
        let Exchange { inputs, outputs } = &mut exchange;
        let upload = async {
            let mut content = pin!(content);
            let cut = |error| Error::invalid(format!("the upload was cut short: {error}"));
            while let Some(mut data) = content.try_next().await.map_err(cut)? {
                while !data.is_empty() {
                    let chunk = data.split_to(data.len().min(CHUNK_BYTES));
                    // If the host has stopped reading, its answer says why.
                    if inputs.send(Input::Data(chunk)).await.is_err() {
                        return Ok(());
                    }
                }
            }
            let _ = inputs.send(Input::End(End {})).await;
            Ok(())
        };
        Ok(tokio::try_join!(upload, first_entry(outputs))?.1)
    }

    /// With `force` it accepts a directory that exists, and makes missing parents.
    pub async fn make_dir(
        &self,
        path: &str,
        attributes: FileAttributes,
        force: bool,
    ) -> Result<VolumeEntry, Error> {
        let attributes = Some(checked(attributes)?);
        let call = Call::MakeDir(call::MakeDir { attributes, force });
        self.entry_from(path, call).await
    }

    pub async fn make_symlink(&self, path: &str, target: String) -> Result<VolumeEntry, Error> {
        check_label("the symlink's target", &target, MAX_PATH_BYTES)?;
        let call = Call::MakeSymlink(call::MakeSymlink { target });
        self.entry_from(path, call).await
    }

    pub async fn update(
        &self,
        path: &str,
        attributes: FileAttributes,
    ) -> Result<VolumeEntry, Error> {
        let call = Call::Update(checked(attributes)?);
        self.entry_from(path, call).await
    }

    /// Recursive.
    pub async fn remove(&self, path: &str) -> Result<(), Error> {
        let mut exchange = self.call(path, Call::Remove(call::Remove {})).await?;
        exchange.outputs.next().await.map(drop)
    }

    async fn download(&self, path: &str, call: Call) -> Result<VolumeBytes, Error> {
        let mut exchange = self.call(path, call).await?;
        // So that a missing file is an error of the call, and not of its first read.
        first_entry(&mut exchange.outputs).await?;
        let chunks = stream::try_unfold(exchange, |mut exchange| async move {
            Ok(match exchange.outputs.next().await? {
                Some(Output::Data(data)) => Some((data, exchange)),
                _ => None,
            })
        });
        Ok(chunks.boxed())
    }

    async fn entry_from(&self, path: &str, call: Call) -> Result<VolumeEntry, Error> {
        first_entry(&mut self.call(path, call).await?.outputs).await
    }

    async fn call(&self, path: &str, call: Call) -> Result<Exchange, Error> {
        let (path, volume) = (plain_path(path)?, &self.volume);
        if let Some(kind) = audit_kind(&call) {
            let detail = json!({ "volume": volume.id, "name": volume.name, "path": path });
            let event = Event::new(kind, &self.actor, detail).with_outcome("allowed");
            self.scheduler.store().record(volume.team, &event).await?;
        }
        self.scheduler.call_holder(volume, &path, call).await
    }
}

fn audit_kind(call: &Call) -> Option<&'static str> {
    match call {
        Call::Read(_) | Call::ReadArchive(_) => Some("volume.read"),
        Call::Write(_) | Call::MakeDir(_) | Call::MakeSymlink(_) | Call::Update(_) => {
            Some("volume.write")
        }
        Call::Remove(_) => Some("volume.remove"),
        _ => None,
    }
}

async fn first_entry(outputs: &mut Outputs) -> Result<VolumeEntry, Error> {
    match outputs.next().await? {
        Some(Output::Entry(entry)) => Ok(entry),
        _ => Err(Error::internal("a host answered without an entry")),
    }
}

fn checked(attributes: FileAttributes) -> Result<FileAttributes, Error> {
    check_range("the mode", attributes.mode(), 0..=0o7777)?;
    // To the kernel, the last one means "no change".
    check_range("the user ID", attributes.uid(), 0..=u32::MAX - 1)?;
    check_range("the group ID", attributes.gid(), 0..=u32::MAX - 1)?;
    Ok(attributes)
}
