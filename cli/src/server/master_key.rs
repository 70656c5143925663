//! `D/master.key`: one key in hex on each line, the current one first.
//!
//! The others are retired. They stay until the database has been encrypted anew, so a crash at any
//! step of a rotation leaves every key that is still needed.

use anyhow::{Context, Result};

use super::installation::DataDir;
use super::say;

const FILE: &str = "master.key";

type Key = [u8; 32];

pub struct MasterKeys {
    pub current: Key,
    pub retired: Vec<Key>,
}

pub fn read(dir: &DataDir) -> Result<MasterKeys> {
    let path = dir.join(FILE);
    let lost = || {
        format!(
            "{} is missing or damaged; restore it from a backup",
            path.display()
        )
    };
    let parse = |line| hex::decode(line).ok()?.try_into().ok();
    let text = dir.read(FILE)?.with_context(lost)?;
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
