//! Copies the object store into a backup and back.

use std::io::Write;
use std::pin::pin;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use berth_snapshotter::{ChunkHash, Scope, chunk_path, manifest_path};
use berth_store::backup::Contents;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::buffered::BufWriter;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use tokio::io::AsyncWriteExt;

use super::folder::{Backup, Writer};

const FOLDER: &str = "objects/";
const PARALLEL_OBJECTS: usize = 16;
/// The folders whose objects the database lists.
const LISTED: [&str; 2] = ["chunks", "manifests"];
const CHECKPOINT_ATTEMPTS: usize = 10;
const UNREACHABLE: &str = "cannot read the object store";

pub struct Objects(pub Arc<dyn ObjectStore>);

impl Objects {
    /// Call it before taking the database's instant: a checkpoint of a row that the dump lacks would
    /// read as a cut trail.
    pub async fn save_checkpoints(&self, backup: &Writer) -> Result<()> {
        let teams = self.0.list_with_delimiter(Some(&"audit".into())).await;
        'teams: for team in teams.context(UNREACHABLE)?.common_prefixes {
            let (folder, mut saved) = (team.join("checkpoints"), Vec::<Path>::new());
            // The newest is replaced every few seconds, and may go between the list and the read.
            for _ in 0..CHECKPOINT_ATTEMPTS {
                let mut listed = self.list(&folder).await?;
                listed.retain(|path| !saved.contains(path));
                let mut whole = true;
                for path in listed.into_iter().rev() {
                    whole &= self.save(backup, &path).await?;
                    saved.push(path);
                }
                if whole {
                    continue 'teams;
                }
            }
            bail!("the objects in {folder} change faster than they can be read");
        }
        Ok(())
    }

    /// Just what the database lists, since nothing would ever collect any other chunk. Gives those
    /// that the store lacks.
    pub async fn save_snapshots(
        &self,
        backup: &Writer,
        contents: &Contents,
    ) -> Result<Vec<String>> {
        let manifests = contents.snapshots.iter().copied().map(manifest_path);
        let chunks = contents.chunks.iter().map(|chunk| {
            let scope = chunk.team.map_or(Scope::BuiltIn, Scope::Team);
            chunk_path(scope, ChunkHash(chunk.hash), chunk.serial)
        });
        let saves = stream::iter(manifests.chain(chunks)).map(|path| async move {
            let found = self.save(backup, &path).await?;
            anyhow::Ok((path, found))
        });
        let mut saves = pin!(saves.buffer_unordered(PARALLEL_OBJECTS));
        let mut missing = Vec::new();
        while let Some((path, found)) = saves.try_next().await? {
            if !found {
                missing.push(format!("{FOLDER}{path}"));
            }
        }
        Ok(missing)
    }

    /// Call it after taking the instant: retention writes its statement before it removes rows.
    pub async fn save_others(&self, backup: &Writer) -> Result<()> {
        let top = self.0.list_with_delimiter(None).await;
        for folder in top.context(UNREACHABLE)?.common_prefixes {
            if LISTED.contains(&folder.as_ref()) {
                continue;
            }
            for path in self.list(&folder).await? {
                let name = path.to_string();
                let parts: Vec<&str> = name.split('/').collect();
                if !matches!(parts[..], ["audit", _, "checkpoints", _]) {
                    self.save(backup, &path).await?;
                }
            }
        }
        Ok(())
    }

    async fn list(&self, folder: &Path) -> Result<Vec<Path>> {
        let paths = self.0.list(Some(folder)).map_ok(|object| object.location);
        paths.try_collect().await.context(UNREACHABLE)
    }

    /// Gives false if there is no such object.
    async fn save(&self, backup: &Writer, path: &Path) -> Result<bool> {
        let mut pieces = match self.0.get(path).await {
            Err(object_store::Error::NotFound { .. }) => return Ok(false),
            found => found.context(UNREACHABLE)?.into_stream(),
        };
        let name = format!("{FOLDER}{path}");
        let mut file = backup.add(&name)?;
        while let Some(piece) = pieces.try_next().await.context(UNREACHABLE)? {
            file.write_all(&piece).context("cannot write the backup")?;
        }
        backup.list(&name)?;
        Ok(true)
    }

    pub async fn is_empty(&self) -> Result<bool> {
        let first = self.0.list(None).try_next().await;
        Ok(first.context(UNREACHABLE)?.is_none())
    }

    pub async fn load(&self, backup: &Backup) -> Result<()> {
        let names = stream::iter(backup.files_under(FOLDER)?);
        let load = |name| self.load_one(backup, name);
        let loaded = names.try_for_each_concurrent(PARALLEL_OBJECTS, load).await;
        loaded.context("cannot fill the object store")
    }

    async fn load_one(&self, backup: &Backup, name: String) -> Result<()> {
        let mut file = tokio::fs::File::open(backup.path(FOLDER).join(&name)).await?;
        let mut object = BufWriter::new(self.0.clone(), Path::parse(&name)?);
        tokio::io::copy(&mut file, &mut object).await?;
        Ok(object.shutdown().await?)
    }
}
