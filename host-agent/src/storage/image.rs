//! Stores a root image that was made on this host for one team.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;

use berth_model::{SnapshotId, TeamId};
use berth_snapshotter::{Chunking, Contents, Scope, SnapshotError};
use tempfile::TempDir;

use super::{CHANGES_FILE, IMAGE_FILE, Part, Storage};
use crate::driver::blocking;

/// Dropping it removes the image.
pub struct DraftImage(TempDir);

impl Storage {
    /// Gives the empty file to write the image into.
    pub fn draft_image(&self) -> io::Result<(DraftImage, File)> {
        let folder = self.cache.scratch()?;
        let file = File::create_new(folder.path().join(IMAGE_FILE))?;
        // Runtimes read it under user IDs of their own.
        file.set_permissions(Permissions::from_mode(0o444))?;
        Ok((DraftImage(folder), file))
    }

    /// Starts an image as a copy of a snapshot's root. Gives the archive of its changes too.
    pub async fn draft_from(
        &self,
        snapshot: SnapshotId,
    ) -> Result<(DraftImage, File, File), SnapshotError> {
        let manifest = self.snapshotter.manifest(snapshot).await?;
        let Contents::Sandbox { root, changes, .. } = &manifest.contents else {
            let what = "it is used as a sandbox's files and is an image".into();
            return Err(SnapshotError::Damaged { snapshot, what });
        };
        let (root, (draft, mut file)) = (self.root(*root).await?, self.draft_image()?);
        let copy = move || io::copy(&mut File::open(&root.path)?, &mut file).map(|_| file);
        let file = blocking(copy).await?;
        let folder = self.cached(&manifest, Part::Changes, vec![(CHANGES_FILE, changes)]);
        let archive = File::open(folder.await?.path().join(CHANGES_FILE))?;
        Ok((draft, file, archive))
    }

    /// Gives the bytes that the image added to the store.
    pub async fn store_image(
        &self,
        DraftImage(folder): DraftImage,
        snapshot: SnapshotId,
        team: TeamId,
    ) -> Result<u64, SnapshotError> {
        let _turn = self.uploads.acquire().await;
        let mut writer = (self.snapshotter).writer(&self.ledger, snapshot, Scope::Team(team));
        let path = folder.path().join(IMAGE_FILE);
        let image = writer.add(&path, Chunking::LargeBlocks).await?;
        let bytes = writer.finish(Contents::Image { image }).await?;
        self.keep_cached(Part::Image, snapshot, folder).await;
        Ok(bytes)
    }
}
