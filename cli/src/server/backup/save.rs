//! `berth backup`. The order of its steps is what makes the parts agree.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_store::backup::Instant;
use chrono::Utc;

use super::folder::{Flaws, Summary, Writer};
use super::keys::Keys;
use super::objects::Objects;
use super::postgres::Database;
use super::volumes::{RELEASE_WAIT, Volumes};
use super::{BackupOptions, DATABASE};
use crate::output::Output;
use crate::server::config::Config;
use crate::server::installation::{DataDir, HOST, IDENTITY};

pub async fn back_up(options: BackupOptions, output: Output) -> Result<()> {
    let (dir, config) = options.location.load()?;
    let configured = config.database.postgres_url.as_ref();
    ensure!(
        configured.is_some() || dir.read(IDENTITY)?.is_some(),
        "{} holds no installation; give --data-dir, or --config for a fleet",
        dir.path().display()
    );
    let backup = Writer::create(&options.folder)?;
    let database = Database::open(&dir, configured).await?;
    let saved = save(backup, &dir, &config, &database, options.busy_volumes).await;
    database.close().await;
    let folder = options.folder.display();
    let summary = saved.with_context(|| format!("the backup in {folder} is unfinished"))?;

    let text = format!(
        "Saved {} files in {folder}. They include the master key, so keep them secret.",
        summary.files
    );
    output.item(&summary, text)?;
    let whole = summary.flaws.require_nothing_missing();
    whole.context("the backup is incomplete; check [objects] and host.volume_dir")?;
    let busy = &summary.flaws.busy_volumes;
    ensure!(
        busy.is_empty() || options.busy_volumes,
        "the copies of volumes that were in use may need repair: {}; pause their sandboxes first, or accept that with --busy-volumes",
        busy.join(", ")
    );
    Ok(())
}

async fn save(
    backup: Writer,
    dir: &DataDir,
    config: &Config,
    database: &Database,
    busy_volumes: bool,
) -> Result<Summary> {
    let objects = Objects(config.objects.open(&dir.join("objects"))?);
    let keys = Keys::of(dir, config);
    let master_key = keys.master_key()?;
    objects.save_checkpoints(&backup).await?;

    let mut instant = Instant::take(&database.url).await?;
    let taken_at = Utc::now();
    keys.save(&backup, &master_key)?;
    let schema = instant.schema().await?;
    database.dump(&instant.name, backup.add(DATABASE)?).await?;
    backup.list(DATABASE)?;
    let contents = instant.contents().await?;

    objects.save_others(&backup).await?;
    let mut flaws = Flaws::default();
    let volumes = Volumes(config.host.volume_dir(&dir.join(HOST)));
    let wait = if busy_volumes {
        Duration::ZERO
    } else {
        RELEASE_WAIT
    };
    volumes.save(&backup, &contents, wait, &mut flaws).await?;
    flaws
        .missing
        .extend(objects.save_snapshots(&backup, &contents).await?);
    drop(instant);
    backup.finish(schema, taken_at, flaws)
}
