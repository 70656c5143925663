//! Captures a machine on the host's disk, and then stores the capture.

use std::collections::BTreeMap;
use std::io;

use berth_model::{Isolation, SnapshotId, TeamId};
use berth_proto::guest::{self, request::Call};
use berth_snapshotter::{Chunking, Contents, Memory, Scope, SnapshotError, Writer};
use tempfile::TempDir;

use super::{CHANGES_FILE, Ledger, Part, Root, Storage, changes, delta};
use crate::driver::blocking;
use crate::machines::{Instance, MachineError};

pub struct Capture {
    changes: TempDir,
    checkpoint: Option<TempDir>,
}

impl Storage {
    /// Stores a built-in image, unless some host already has.
    pub async fn secure_root(&self, root: &Root) -> Result<(), SnapshotError> {
        if !root.built_in {
            return Ok(());
        }
        let _turn = self.storing_image.lock().await;
        if self.ledger.begin_image(root.id).await? {
            return Ok(());
        }
        let mut writer = self
            .snapshotter
            .writer(&self.ledger, root.id, Scope::BuiltIn);
        let image = writer.add(&root.path, Chunking::LargeBlocks).await?;
        writer.finish(Contents::Image { image }).await?;
        self.ledger.commit_image(root.id).await
    }

    /// The machine runs on afterwards. `before_checkpoint` is awaited only if memory is wanted.
    pub async fn capture(
        &self,
        instance: &Instance,
        memory: bool,
        before_checkpoint: impl Future<Output = ()>,
    ) -> Result<Capture, MachineError> {
        let changes = self.cache.scratch()?;
        changes::export(instance, &changes.path().join(CHANGES_FILE)).await?;
        if !instance.volumes.is_empty() {
            // What a guest still holds for a volume would be lost, or written again by each fork.
            instance.guest().call(Call::Sync(guest::Sync {})).await?;
        }
        let checkpoint = memory.then(|| self.cache.scratch()).transpose()?;
        if let Some(checkpoint) = &checkpoint {
            before_checkpoint.await;
            instance.machine.checkpoint(checkpoint.path()).await?;
        }
        Ok(Capture {
            changes,
            checkpoint,
        })
    }

    /// Gives the bytes that the snapshot added to the store.
    pub async fn store(
        &self,
        instance: &Instance,
        capture: Capture,
        snapshot: SnapshotId,
        team: TeamId,
    ) -> Result<u64, SnapshotError> {
        let _turn = self.uploads.acquire().await;
        let mut writer = self
            .snapshotter
            .writer(&self.ledger, snapshot, Scope::Team(team));
        let archive = capture.changes.path().join(CHANGES_FILE);
        let changes = writer.add(&archive, Chunking::Content).await?;
        let memory = match &capture.checkpoint {
            Some(checkpoint) => Some(self.store_memory(&mut writer, instance, checkpoint).await?),
            None => None,
        };
        let root = instance.root.id;
        let bytes = writer
            .finish(Contents::Sandbox {
                root,
                changes,
                memory,
            })
            .await?;

        // The next start from this snapshot is most likely here, and needs just one of the parts.
        let (part, folder) = match capture.checkpoint {
            Some(checkpoint) => (Part::Memory, checkpoint),
            None => (Part::Changes, capture.changes),
        };
        self.keep_cached(part, snapshot, folder).await;
        Ok(bytes)
    }

    pub(super) async fn keep_cached(&self, part: Part, snapshot: SnapshotId, folder: TempDir) {
        self.note_use(snapshot);
        let filled = async { io::Result::Ok(folder) };
        if let Err(error) = self.cache.get_or_fill(&part.key(snapshot), filled).await {
            tracing::warn!(%snapshot, %error, "could not cache a snapshot");
        }
    }

    async fn store_memory(
        &self,
        writer: &mut Writer<'_, Ledger>,
        instance: &Instance,
        checkpoint: &TempDir,
    ) -> Result<Memory, SnapshotError> {
        let driver = &self.machines.driver;
        let chunking = match driver.isolation() {
            Isolation::Firecracker => Chunking::Blocks,
            // It packs the pages that are in use, so their offsets change from one time to the next.
            Isolation::Gvisor => Chunking::Content,
        };
        let mut files = BTreeMap::new();
        let deltas = self.cache.scratch()?;
        let (folder, scratch) = (checkpoint.path().to_owned(), deltas.path().to_owned());
        for path in blocking(move || delta::split(&folder, &scratch)).await? {
            let name = path.file_name().unwrap_or_default().display().to_string();
            files.insert(name, writer.add(&path, chunking).await?);
        }
        Ok(Memory {
            isolation: driver.isolation(),
            runtime_version: instance
                .machine
                .runtime_version()
                .unwrap_or(driver.runtime_version())
                .into(),
            cpu_model: self.cpu.model.clone(),
            cpu_features: self.cpu.features.clone(),
            resources: instance.spec.resources,
            guest_key: instance.key.0.to_vec(),
            files,
            volumes: instance.volumes.clone(),
        })
    }
}
