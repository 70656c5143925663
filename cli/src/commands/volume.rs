//! `volume`, and the `--volume` of `create`.

use anyhow::Result;
use berth_sdk::{Client, VolumeEntry, VolumeEntryKind, VolumeMount};
use chrono::Utc;
use clap::Subcommand;
use serde_json::json;

use super::cp::VolumeCopy;
use super::values::{parse_mib, show_duration};
use crate::output::Output;

#[derive(Subcommand)]
pub enum Volume {
    /// Create an empty volume and print its ID
    Create {
        /// Letters, digits, '_' and '-'
        name: String,
        /// Its cap, such as 512M or 20G [default: 10G]
        #[arg(long, value_name = "SIZE", value_parser = parse_mib)]
        size: Option<u32>,
    },
    /// List volumes, or a directory in one
    Ls {
        #[arg(value_name = "VOLUME[:PATH]")]
        place: Option<String>,
    },
    /// Copy a file or a directory into or out of a volume
    Cp(VolumeCopy),
    /// Delete a volume that no sandbox mounts, or a file or a directory in one
    Rm {
        #[arg(value_name = "VOLUME[:PATH]")]
        place: String,
    },
}

impl Volume {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        match self {
            Self::Create { name, size } => {
                let volume = client.create_volume(&name, size).await?;
                output.item(volume.info(), &volume.info().id)
            }
            Self::Ls { place: None } => list_volumes(client, output).await,
            Self::Ls { place: Some(place) } => list_files(client, &place, output).await,
            Self::Cp(copy) => copy.run(client, output).await,
            Self::Rm { place } => remove(client, &place, output).await,
        }
    }
}

async fn list_volumes(client: &Client, output: Output) -> Result<()> {
    let (volumes, now) = (client.volumes().await?, Utc::now());
    output.table(&volumes, ["ID", "NAME", "SIZE", "AGE"], |volume| {
        [
            volume.id.clone(),
            volume.name.clone(),
            format!("{}M", volume.size_mib),
            show_duration(now - volume.created_at),
        ]
    })
}

async fn list_files(client: &Client, place: &str, output: Output) -> Result<()> {
    let (name, path) = place.split_once(':').unwrap_or((place, ""));
    let volume = client.volume(name).await?;
    let entries = volume.list_directory(&format!("/{path}"), 1).await?;
    output.table(&entries, ["MODE", "OWNER", "BYTES", "NAME"], |entry| {
        [
            format!("{:o}", entry.mode),
            format!("{}:{}", entry.uid, entry.gid),
            entry.size.to_string(),
            marked_name(entry),
        ]
    })
}

fn marked_name(entry: &VolumeEntry) -> String {
    match (&entry.symlink_target, entry.kind) {
        (Some(target), _) => format!("{} -> {target}", entry.name),
        (None, VolumeEntryKind::Directory) => format!("{}/", entry.name),
        (None, _) => entry.name.clone(),
    }
}

async fn remove(client: &Client, place: &str, output: Output) -> Result<()> {
    let Some((name, path)) = place.split_once(':') else {
        let volume = client.volume(place).await?;
        volume.delete().await?;
        return output.item(volume.info(), &volume.info().id);
    };
    client.volume(name).await?.remove(path).await?;
    output.item(&json!({ "path": path }), path)
}

/// `NAME:PATH`, with `:ro` or `:rw` after it or not.
pub fn parse_mount(text: &str) -> Result<VolumeMount, String> {
    let (name, path, read_only) = match text.split(':').collect::<Vec<_>>()[..] {
        [name, path] | [name, path, "rw"] => (name, path, false),
        [name, path, "ro"] => (name, path, true),
        _ => return Err("write it as NAME:PATH or NAME:PATH:ro".into()),
    };
    Ok(VolumeMount {
        name: name.into(),
        path: path.into(),
        read_only,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_misspelt_option_is_not_taken_for_a_writable_mount() {
        let read_only = |text| parse_mount(text).map(|mount| mount.read_only).ok();
        assert_eq!(read_only("data:/data"), Some(false));
        assert_eq!(read_only("data:/data:ro"), Some(true));
        for text in ["data", "data:/data:RO", "data:/data:readonly", "a:/b:ro:"] {
            assert_eq!(read_only(text), None, "{text}");
        }
    }
}
