//! Starts a machine from a template: by restoring its memory, or by booting on its files.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use berth_model::{Resources, SnapshotId};
use berth_proto::host::{MemoryUse, StartPath};
use berth_snapshotter::{Blob, Contents, Lease, Manifest, Memory, Scope, SnapshotError};

use super::{CHANGES_FILE, IMAGE_FILE, Part, Root, Storage, delta};
use crate::driver::{Priority, blocking};
use crate::guest::GuestKey;
use crate::machines::{Instance, MachineError};
use crate::pool::{Origin, Template};
use crate::volumes::Mounts;

impl Storage {
    pub async fn start(
        &self,
        origin: &Origin,
        memory_use: MemoryUse,
        mounts: &Mounts,
    ) -> Result<(Instance, StartPath), MachineError> {
        let (machines, resources) = (&self.machines, origin.resources);
        let binds = &mounts.binds;
        let booted = |instance| (instance, StartPath::Boot);
        let Template::Stored(snapshot) = origin.template else {
            return machines
                .boot(self.base.clone(), resources, None, binds)
                .await
                .map(booted);
        };
        let manifest = self.snapshotter.manifest(snapshot).await?;
        self.note_use(snapshot);
        let Contents::Sandbox {
            root,
            changes,
            memory,
        } = &manifest.contents
        else {
            let root = self.root(snapshot).await?;
            return machines
                .boot(root, resources, None, binds)
                .await
                .map(booted);
        };
        let memory = memory.as_ref().filter(|_| memory_use != MemoryUse::Never);
        let misfit = memory.and_then(|memory| self.misfit(memory, resources, mounts));
        if let (Some(reason), MemoryUse::Required) = (&misfit, memory_use) {
            let reason = reason.clone();
            return Err(MachineError::Misfit { snapshot, reason });
        }
        let root = self.root(*root).await?;
        if let Some(memory) = memory.filter(|_| misfit.is_none()) {
            let files = memory
                .files
                .iter()
                .map(|(name, blob)| (name.as_str(), blob));
            let checkpoint = self
                .cached(&manifest, Part::Memory, files.collect())
                .await?;
            let key = GuestKey(memory.guest_key.clone().into());
            let restore = machines.restore(
                root,
                resources,
                checkpoint.path(),
                key,
                Priority::Normal,
                binds,
            );
            return Ok((restore.await?, StartPath::Restore));
        }
        let folder = self
            .cached(&manifest, Part::Changes, vec![(CHANGES_FILE, changes)])
            .await?;
        let archive = folder.path().join(CHANGES_FILE);
        machines
            .boot(root, resources, Some(&archive), binds)
            .await
            .map(booted)
    }

    fn misfit(&self, memory: &Memory, resources: Resources, mounts: &Mounts) -> Option<String> {
        let driver = &self.machines.driver;
        if memory.isolation != driver.isolation() || !driver.can_restore(&memory.runtime_version) {
            return Some(format!(
                "it needs {} {}",
                memory.isolation, memory.runtime_version
            ));
        }
        if memory.resources != resources {
            return Some("it was taken at another size".into());
        }
        if !mounts.fit(&memory.volumes) {
            return Some("it was taken with other volumes mounted".into());
        }
        self.cpu.misfit(memory)
    }

    pub(super) async fn root(&self, id: SnapshotId) -> Result<Root, SnapshotError> {
        if id == self.base.id {
            return Ok(self.base.clone());
        }
        let manifest = self.snapshotter.manifest(id).await?;
        let Contents::Image { image } = &manifest.contents else {
            let (snapshot, what) = (id, "it is used as an image and is not one".into());
            return Err(SnapshotError::Damaged { snapshot, what });
        };
        let lease = self
            .cached(&manifest, Part::Image, vec![(IMAGE_FILE, image)])
            .await?;
        Ok(Root {
            id,
            built_in: manifest.scope == Scope::BuiltIn,
            path: lease.path().join(IMAGE_FILE),
            _lease: Some(lease),
        })
    }

    pub(super) async fn cached(
        &self,
        manifest: &Manifest,
        part: Part,
        files: Vec<(&str, &Blob)>,
    ) -> Result<Lease, SnapshotError> {
        let fetch = async {
            let folder = self.cache.scratch()?;
            for (name, blob) in files {
                let path = folder.path().join(name);
                self.snapshotter.fetch(manifest, blob, &path).await?;
                // Runtimes use these as other users, and one is the guest agent. Only root can
                // enter the folders above.
                fs::set_permissions(path, Permissions::from_mode(0o555))?;
            }
            let path = folder.path().to_owned();
            blocking(move || delta::join(&path)).await?;
            Ok(folder)
        };
        self.cache.get_or_fill(&part.key(manifest.id), fetch).await
    }
}
