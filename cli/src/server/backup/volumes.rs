//! Copies volumes' images into a backup and back.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use berth_store::backup::Contents;

use super::folder::{Backup, Flaws, Writer, create_private};
use super::sparse;
use crate::server::installation::make_private_dir;

const FOLDER: &str = "volumes/";
/// A host lets go of a volume half a minute after its last use.
pub const RELEASE_WAIT: Duration = Duration::from_secs(45);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

pub struct Volumes(pub PathBuf);

impl Volumes {
    /// Notes in `flaws` those that are missing, or were still in use after `wait`.
    pub async fn save(
        &self,
        backup: &Writer,
        contents: &Contents,
        wait: Duration,
        flaws: &mut Flaws,
    ) -> Result<()> {
        let give_up = Instant::now() + wait;
        for (id, name) in &contents.volumes {
            let (path, in_backup) = (
                self.0.join(format!("{id}.ext4")),
                format!("{FOLDER}{id}.ext4"),
            );
            let uncopied = || format!("cannot copy {}", path.display());
            let image = match File::open(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    flaws.missing.push(in_backup);
                    continue;
                }
                opened => opened.with_context(uncopied)?,
            };
            if !keep_hosts_off(&image, give_up)
                .await
                .with_context(uncopied)?
            {
                flaws.busy_volumes.push(name.clone());
            }
            sparse::copy(&image, &backup.add(&in_backup)?).with_context(uncopied)?;
            drop(image);
            backup.list(&in_backup)?;
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        let is_image = |path: PathBuf| path.extension().is_some_and(|it| it == "ext4");
        let mut entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        !entries.any(|entry| is_image(entry.path()))
    }

    pub fn load(&self, backup: &Backup) -> Result<()> {
        for name in backup.files_under(FOLDER)? {
            let name = name?;
            make_private_dir(&self.0)?;
            let (from, to) = (backup.path(FOLDER).join(&name), self.0.join(&name));
            let image = create_private(&to)?;
            let copied = sparse::copy(&File::open(from)?, &image).and_then(|()| image.sync_all());
            copied.with_context(|| format!("cannot write {}", to.display()))?;
        }
        Ok(())
    }
}

/// Takes the lock that a host holds while it has the image attached. It lasts as long as `image`.
async fn keep_hosts_off(image: &File, give_up: Instant) -> io::Result<bool> {
    loop {
        match image.try_lock_shared() {
            Ok(()) => return Ok(true),
            Err(TryLockError::WouldBlock) if Instant::now() >= give_up => return Ok(false),
            Err(TryLockError::WouldBlock) => tokio::time::sleep(POLL_INTERVAL).await,
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }
}
