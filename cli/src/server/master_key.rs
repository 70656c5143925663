//! `D/master.key`: one key in hex on each line, the current one first.
//!
//! The others are retired. They stay until the database has been encrypted anew, so a crash at any
//! step of a rotation leaves every key that is still needed.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, bail};

use super::installation::{DataDir, make_private_dir};
use super::say;

pub const FILE: &str = "master.key";

type Key = [u8; 32];

pub struct MasterKeys {
    pub current: Key,
    pub retired: Vec<Key>,
}

pub fn read(dir: &DataDir) -> Result<MasterKeys> {
    read_from(&dir.join(FILE))
}

pub fn read_from(path: &Path) -> Result<MasterKeys> {
    let lost = || {
        format!(
            "{} is missing or damaged; restore it from a backup",
            path.display()
        )
    };
    let parse = |line| hex::decode(line).ok()?.try_into().ok();
    let text = match std::fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            bail!("this user may not read {}", path.display())
        }
        read => read.ok().with_context(lost)?,
    };
    let text = text.trim_start_matches('\u{feff}');
    let keys: Option<Vec<Key>> = text.split_whitespace().map(parse).collect();
    let (current, retired) = keys
        .as_deref()
        .and_then(<[_]>::split_first)
        .with_context(lost)?;
    Ok(MasterKeys {
        current: *current,
        retired: retired.to_vec(),
    })
}

fn write(dir: &DataDir, keys: impl IntoIterator<Item = Key>) -> Result<()> {
    let lines: String = keys
        .into_iter()
        .map(|key| hex::encode(key) + "\n")
        .collect();
    dir.write(FILE, &lines)
}

pub fn create_if_missing(dir: &DataDir) -> Result<()> {
    match dir.read(FILE)? {
        Some(_) => Ok(()),
        None => write(dir, [rand::random()]),
    }
}

pub fn create_at(path: &Path) -> Result<()> {
    write_at(path, &(hex::encode(rand::random::<Key>()) + "\n"))
}

pub fn write_at(path: &Path, text: &str) -> Result<()> {
    let name = path.file_name().and_then(|name| name.to_str());
    let name = name.with_context(|| format!("{} is not a file's name", path.display()))?;
    let dir = DataDir::new(&std::path::absolute(path)?.with_file_name(""))?;
    make_private_dir(dir.path())?;
    dir.write(name, text)
}

pub fn rotate(dir: &DataDir) -> Result<()> {
    let old = read(dir)?;
    write(
        dir,
        [rand::random(), old.current].into_iter().chain(old.retired),
    )?;
    say(format!(
        "{} has a new key. Restart `berth up` to finish the rotation, then back the file up.",
        dir.join(FILE).display()
    ));
    Ok(())
}

/// For once nothing is encrypted under `retired` any more.
pub fn forget(dir: &DataDir, retired: &[Key]) -> Result<()> {
    if retired.is_empty() {
        return Ok(());
    }
    // Read again, since another rotation may have begun meanwhile.
    let keys = read(dir)?;
    let needed = keys
        .retired
        .into_iter()
        .filter(|key| !retired.contains(key));
    write(dir, [keys.current].into_iter().chain(needed))?;
    say("The master key has been rotated; the old one no longer opens the database.");
    Ok(())
}
