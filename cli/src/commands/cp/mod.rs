//! `cp`: which side is which, where a copy goes, and its progress bar.

mod pack;
mod unpack;
mod volume;

use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use berth_sdk::{Client, Download, FileKind, Sandbox};
use clap::Args;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;
use tokio_util::io::InspectReader;

use self::unpack::Target;
pub use self::volume::VolumeCopy;
use super::values::parse_mib;
use crate::output::{self, Output};

const HOW_PATHS_WORK: &str = "\
As with `cp -r`, a copy goes inside DESTINATION if that is a directory or ends in a slash,
and `DIR/.` stands for the contents of DIR. Write a local name that has a colon as ./NAME.";

#[derive(Args)]
#[command(after_help = HOW_PATHS_WORK)]
pub struct Copy {
    /// A local path, or SANDBOX:PATH
    source: String,
    /// SANDBOX:PATH, or a local path
    destination: String,
    /// Act for this account in the sandbox
    #[arg(short, long)]
    user: Option<String>,
    /// The most to take from a sandbox, which could otherwise fill the disk
    #[arg(long, value_name = "SIZE", value_parser = parse_mib, default_value = "32G")]
    max_size: u32,
}

impl Copy {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let progress = new_progress()?;
        let path = match (remote(&self.source), remote(&self.destination)) {
            (None, Some((name, path))) => {
                let sandbox = self.sandbox(client, name).await?;
                upload(&self.source, &sandbox, path, &progress).await?
            }
            (Some((name, path)), None) => {
                let fetched = fetch(&self.sandbox(client, name).await?, path).await?;
                save(fetched, path, &self.destination, self.max_size, &progress).await?
            }
            _ => bail!("write exactly one of the two paths as SANDBOX:PATH"),
        };
        finish(&progress, &path, output)
    }

    async fn sandbox(&self, client: &Client, name: &str) -> Result<Sandbox> {
        let sandbox = client.get(name).await?;
        Ok(match &self.user {
            Some(user) => sandbox.as_user(user),
            None => sandbox,
        })
    }
}

/// A download that has begun.
enum Fetched {
    File {
        download: Download,
        size: u64,
        mode: u32,
    },
    /// Its contents, as a tar.
    Directory(Download),
}

async fn fetch(from: &Sandbox, path: &str) -> Result<Fetched> {
    let info = from.stat(path).await?;
    Ok(match info.kind {
        FileKind::Directory => Fetched::Directory(from.download_archive(path).await?),
        _ => Fetched::File {
            download: from.download(path).await?,
            size: info.size,
            mode: info.mode,
        },
    })
}

/// Every local name comes from the command line, or is checked by [`Target`].
async fn save(
    fetched: Fetched,
    path: &str,
    destination: &str,
    max_mib: u32,
    progress: &ProgressBar,
) -> Result<String> {
    let inside = Path::new(destination).is_dir() || destination.ends_with('/');
    let local = match last_name(path) {
        Some(name) if inside => Path::new(destination).join(name),
        _ => PathBuf::from(destination),
    };
    let shown = local.display().to_string();
    let (download, file_mode) = match fetched {
        Fetched::Directory(download) => (download, None),
        Fetched::File {
            download,
            size,
            mode,
        } => {
            show_total(progress, size)?;
            (download, Some(mode))
        }
    };
    let content = Incoming {
        download,
        runtime: Handle::current(),
        progress: progress.clone(),
        max_mib,
    };
    let is_named_by_user = inside && last_name(path).is_none();
    let saving = spawn_blocking(move || match file_mode {
        None if is_named_by_user => Target::open(&local)?.unpack(content),
        None => Target::make(&local)?.unpack(content),
        Some(mode) => unpack::save_file(&local, mode, content).map(|()| Vec::new()),
    });
    let skipped = saving
        .await?
        .with_context(|| format!("cannot copy to {shown}"))?;
    progress.finish_and_clear();
    skipped.iter().for_each(|line| output::note(line));
    Ok(shown)
}

async fn upload(source: &str, to: &Sandbox, path: &str, progress: &ProgressBar) -> Result<String> {
    let unreadable = || format!("cannot read {source}");
    let file = tokio::fs::File::open(source)
        .await
        .with_context(unreadable)?;
    let metadata = file.metadata().await.with_context(unreadable)?;
    let directory = match to.stat(path).await {
        Ok(info) if info.kind == FileKind::Directory => Some(info.path),
        Err(error) if !error.is_not_found() => return Err(error.into()),
        _ => path.ends_with('/').then(|| path.to_owned()),
    };
    let path = match (directory, last_name(source)) {
        (Some(directory), Some(name)) => format!("{}/{name}", directory.trim_end_matches('/')),
        _ => path.to_owned(),
    };
    if metadata.is_dir() {
        let (archive, packing) = pack::directory(source.into());
        let sent = to.upload_archive(&path, counted(archive, progress)).await;
        // If packing failed, that is why sending did.
        packing.await?.with_context(unreadable)?;
        sent?;
    } else {
        show_total(progress, metadata.len())?;
        let mode = metadata.permissions().mode() & unpack::PERMISSION_BITS;
        to.upload(&path, counted(file, progress), Some(mode))
            .await?;
    }
    Ok(path)
}

/// Splits `SANDBOX:PATH`. As with `scp`, a slash before the colon makes a path local.
fn remote(argument: &str) -> Option<(&str, &str)> {
    let (name, path) = argument.split_once(':')?;
    (!name.is_empty() && !name.contains('/')).then_some((name, path))
}

/// The name that a copy takes inside a directory. There is none for "the contents of".
fn last_name(path: &str) -> Option<&str> {
    let name = path.trim_end_matches('/').rsplit('/').next()?;
    (!matches!(name, "" | "." | ".." | "~")).then_some(name)
}

/// It draws on standard error, and only if that is a terminal.
fn new_progress() -> Result<ProgressBar> {
    let progress = ProgressBar::no_length().with_finish(ProgressFinish::AndClear);
    Ok(progress.with_style(ProgressStyle::with_template("{bytes} {bytes_per_sec}")?))
}

fn finish(progress: &ProgressBar, path: &str, output: Output) -> Result<()> {
    progress.finish_and_clear();
    let copied = json!({ "path": path, "transferred_bytes": progress.position() });
    match output.is_json() {
        true => output.item(&copied, ""),
        false => Ok(()),
    }
}

fn show_total(progress: &ProgressBar, bytes: u64) -> Result<()> {
    let template = "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
    progress.set_style(ProgressStyle::with_template(template)?);
    progress.set_length(bytes);
    Ok(())
}

fn counted<R: AsyncRead>(content: R, progress: &ProgressBar) -> impl AsyncRead + use<R> {
    let progress = progress.clone();
    InspectReader::new(content, move |bytes| progress.inc(bytes.len() as u64))
}

/// A download for blocking code to read: counted, and cut off at `--max-size`.
struct Incoming {
    download: Download,
    runtime: Handle,
    progress: ProgressBar,
    max_mib: u32,
}

impl Read for Incoming {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.runtime.block_on(self.download.read(buffer))?;
        self.progress.inc(length as u64);
        if self.progress.position() > u64::from(self.max_mib) << 20 {
            let message = format!("it is over {} MiB; raise --max-size", self.max_mib);
            return Err(io::Error::other(message));
        }
        Ok(length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_colon_after_a_slash_is_part_of_a_local_name() {
        assert_eq!(remote("web:/a:b"), Some(("web", "/a:b")));
        assert_eq!(remote("web:"), Some(("web", "")));
        assert_eq!(["./a:b", "/a:b", ":a", "a"].map(remote), [None; 4]);
    }

    #[test]
    fn a_copy_is_never_named_so_as_to_leave_its_directory() {
        assert_eq!(["a/b", "b/", "/b//"].map(last_name), [Some("b"); 3]);
        assert_eq!(["", "/", "a/.", "a/../", "~"].map(last_name), [None; 5]);
    }
}
