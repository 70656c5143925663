//! `berth restore`. It checks the whole backup first, and replaces nothing that an installation has.

use anyhow::{Context, Result, ensure};

use super::folder::Backup;
use super::keys::Keys;
use super::objects::Objects;
use super::postgres::Database;
use super::volumes::Volumes;
use super::{DATABASE, RestoreOptions};
use crate::output::Output;
use crate::server::config::Config;
use crate::server::installation::{DataDir, HOST, make_private_dir};

/// In the data folder while a restore is unfinished. It holds the backup's digest.
const MARKER: &str = "restoring";

pub async fn restore(options: RestoreOptions, output: Output) -> Result<()> {
    let backup = Backup::open(&options.folder)?;
    if !options.incomplete {
        let whole = backup.summary.flaws.require_nothing_missing();
        whole.context("the backup is incomplete; --incomplete restores the rest")?;
    }
    let (files, taken_at) = (backup.summary.files, backup.summary.taken_at);
    let described = format!("backup of {} ({files} files)", taken_at.format("%F %T UTC"));
    if options.check {
        return output.item(&backup.summary, format!("The {described} can be restored."));
    }
    let (dir, config) = options.location.load()?;
    make_private_dir(dir.path())?;
    let objects = Objects(config.objects.open(&dir.join("objects"))?);
    let volumes = Volumes(config.host.volume_dir(&dir.join(HOST)));
    let keys = Keys::of(&dir, &config);
    let digest = &backup.summary.index_digest;
    if dir.read(MARKER)?.as_ref() != Some(digest) {
        let empty = require_empty(&dir, &config, &objects, &volumes).await;
        let empty = empty.and_then(|()| keys.require_no_other(&backup));
        empty.context("a restore needs an empty installation")?;
        dir.write(MARKER, digest)?;
    }

    objects.load(&backup).await?;
    volumes.load(&backup)?;
    keys.load(&backup)?;
    let database = Database::open(&dir, config.database.postgres_url.as_ref()).await?;
    let loaded = load_database(&backup, &database).await;
    database.close().await;
    loaded?;
    dir.remove(MARKER)?;
    output.item(&backup.summary, format!("Restored the {described}."))
}

/// Starting on half a restore would make a new, empty installation among the old one's objects.
pub fn refuse_unfinished_restore(dir: &DataDir) -> Result<()> {
    ensure!(
        !dir.join(MARKER).exists(),
        "a restore into {} did not finish; run `berth restore` again",
        dir.path().display()
    );
    Ok(())
}

async fn require_empty(
    dir: &DataDir,
    config: &Config,
    objects: &Objects,
    volumes: &Volumes,
) -> Result<()> {
    ensure!(
        !dir.is_installation() && !dir.join("postgres").exists(),
        "{} already holds one",
        dir.path().display()
    );
    if let Some(url) = &config.database.postgres_url {
        let empty = berth_store::backup::is_empty(url).await?;
        ensure!(empty, "the database has tables");
    }
    ensure!(objects.is_empty().await?, "the object store has objects");
    ensure!(volumes.is_empty(), "{} has volumes", volumes.0.display());
    Ok(())
}

async fn load_database(backup: &Backup, database: &Database) -> Result<()> {
    ensure!(
        berth_store::backup::is_empty(&database.url).await?,
        "the database has got tables since this restore began; stop whatever made them, empty it and restore again"
    );
    database.load(&backup.path(DATABASE)).await
}
