//! The `base` images of the fleet's hosts, which have no network to build one.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use berth_host_agent::HostSettings;
use berth_host_agent::image::{BaseImage, Progress};
use serde_json::json;

/// The start of a line in `/etc/os-release`, and what it is in the other build.
const USUAL: &str = "PRETTY_NAME=\"Debian GNU/Linux";
pub const OTHER_BASE_MARK: &str = "PRETTY_NAME=\"Debian odd/build";

pub async fn usual() -> Result<BaseImage> {
    Ok(HostSettings::default().base(Progress::Stderr).await?)
}

/// Makes a build that differs in one file, and gives its folder. Images are not compressed.
pub fn other(usual: &BaseImage, parent: &Path) -> Result<PathBuf> {
    let (folder, name) = (parent.join("other-base"), usual.path.file_name());
    let image = folder.join(name.context("the image has no name")?);
    fs::create_dir(&folder)?;
    fs::copy(&usual.path, &image)?;
    let mut grep = Command::new("grep");
    grep.env("LC_ALL", "C").args(["-aboF", USUAL]).arg(&image);
    let found = String::from_utf8(grep.output()?.stdout)?;
    ensure!(!found.is_empty(), "`base` has no line {USUAL}");
    let file = File::options().write(true).open(&image)?;
    for (offset, _) in found.lines().filter_map(|line| line.split_once(':')) {
        file.write_all_at(OTHER_BASE_MARK.as_bytes(), offset.parse()?)?;
    }
    let digest: String = usual.digest.chars().rev().collect();
    let manifest = json!({ "digest": digest, "registries": usual.registries });
    fs::write(folder.join("image.json"), manifest.to_string())?;
    Ok(folder)
}
