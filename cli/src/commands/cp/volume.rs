//! `volume cp`. A directory goes in one file at a time, so that no host unpacks an archive.

use std::fs::Metadata;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use berth_sdk::{Client, FileAttributes, Volume, VolumeEntryKind};
use clap::Args;
use futures::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;

use super::unpack::PERMISSION_BITS;
use super::{Fetched, counted, finish, last_name, new_progress, remote, save, show_total};
use crate::commands::values::parse_mib;
use crate::output::{self, Output};

const FILES_AT_ONCE: usize = 8;

#[derive(Args)]
#[command(after_help = super::HOW_PATHS_WORK)]
pub struct VolumeCopy {
    /// A local path, or VOLUME:PATH
    source: String,
    /// VOLUME:PATH, or a local path
    destination: String,
    /// The most to take from a volume, whose sparse files could otherwise fill the disk
    #[arg(long, value_name = "SIZE", value_parser = parse_mib, default_value = "32G")]
    max_size: u32,
}

/// Something local, and its path in the volume.
struct Item {
    local: PathBuf,
    path: String,
    metadata: Metadata,
}

impl VolumeCopy {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let progress = new_progress()?;
        let path = match (remote(&self.source), remote(&self.destination)) {
            (None, Some((name, path))) => {
                let volume = client.volume(name).await?;
                upload(&self.source, &volume, &format!("/{path}"), &progress).await?
            }
            (Some((name, path)), None) => {
                let fetched = fetch(&client.volume(name).await?, path).await?;
                save(fetched, path, &self.destination, self.max_size, &progress).await?
            }
            _ => bail!("write exactly one of the two paths as VOLUME:PATH"),
        };
        finish(&progress, &path, output)
    }
}

async fn fetch(volume: &Volume, path: &str) -> Result<Fetched> {
    let path = format!("/{path}");
    let entry = volume.stat(&path).await?;
    Ok(match entry.kind {
        VolumeEntryKind::Directory => Fetched::Directory(volume.download_archive(&path).await?),
        VolumeEntryKind::File => Fetched::File {
            download: volume.download(&path).await?,
            size: entry.size,
            mode: entry.mode,
        },
        _ => bail!("{} is a symlink; name what it leads to", entry.path),
    })
}

async fn upload(source: &str, to: &Volume, path: &str, progress: &ProgressBar) -> Result<String> {
    let goes_inside = match to.stat(path).await {
        Ok(entry) => entry.kind == VolumeEntryKind::Directory,
        Err(error) if error.is_not_found() => path.ends_with('/'),
        Err(error) => return Err(error.into()),
    };
    let path = match last_name(source).filter(|_| goes_inside) {
        Some(name) => format!("/{}/{name}", path.trim_matches('/')),
        None => path.to_owned(),
    };
    let top = Item {
        metadata: std::fs::metadata(source).with_context(|| format!("cannot read {source}"))?,
        local: source.into(),
        path: path.clone(),
    };
    let is_directory = |item: &Item| item.metadata.is_dir();
    let (directories, files): (Vec<_>, Vec<_>) = gather(top)?.into_iter().partition(is_directory);
    let sizes = files.iter().filter(|item| item.metadata.is_file());
    show_total(progress, sizes.map(|item| item.metadata.len()).sum())?;
    for directory in &directories {
        send(directory, to, progress).await?;
    }
    let sending = stream::iter(&files).map(|file| send(file, to, progress));
    let sending = sending.buffer_unordered(FILES_AT_ONCE);
    sending.try_collect::<()>().await?;
    Ok(format!("/{}", path.trim_start_matches('/')))
}

/// All that is in `top`, each directory before its contents. A symlink stays a link.
fn gather(top: Item) -> Result<Vec<Item>> {
    let (mut found, mut waiting) = (Vec::new(), vec![top]);
    while let Some(item) = waiting.pop() {
        if item.metadata.is_dir() {
            let unreadable = || format!("cannot read {}", item.local.display());
            for entry in item.local.read_dir().with_context(unreadable)? {
                let entry = entry.with_context(unreadable)?;
                waiting.push(Item {
                    path: format!("{}/{}", item.path, text_of(entry.file_name().as_ref())?),
                    metadata: entry.metadata().with_context(unreadable)?,
                    local: entry.path(),
                });
            }
        }
        found.push(item);
    }
    Ok(found)
}

async fn send(item: &Item, to: &Volume, progress: &ProgressBar) -> Result<()> {
    let attributes = FileAttributes {
        mode: Some(item.metadata.permissions().mode() & PERMISSION_BITS),
        ..FileAttributes::default()
    };
    let (path, shown) = (&item.path, item.local.display());
    let sending = async {
        if item.metadata.is_dir() {
            to.make_directory(path, attributes).await?;
        } else if item.metadata.is_symlink() {
            let target = item.local.read_link()?;
            to.make_symlink(path, text_of(&target)?).await?;
        } else if item.metadata.is_file() {
            let file = tokio::fs::File::open(&item.local).await?;
            to.upload(path, counted(file, progress), attributes).await?;
        } else {
            let note = format!("skipped {shown}: not a file, a directory or a link");
            progress.suspend(|| output::note(&note));
        }
        anyhow::Ok(())
    };
    (sending.await).with_context(|| format!("cannot copy {shown}"))
}

fn text_of(name: &Path) -> Result<&str> {
    let not_text = || format!("the name {} is not UTF-8", name.display());
    name.to_str().with_context(not_text)
}
