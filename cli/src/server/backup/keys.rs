//! Copies the master key, and the identity and credentials that `berth up` keeps beside it.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::folder::{Backup, Writer};
use crate::server::config::Config;
use crate::server::installation::{CREDENTIALS, DataDir, IDENTITY};
use crate::server::{master_key, serve};

const FOLDER: &str = "keys/";
const MASTER_KEY: &str = "keys/master.key";

pub struct Keys<'a> {
    dir: &'a DataDir,
    master_key_file: PathBuf,
}

impl<'a> Keys<'a> {
    pub fn of(dir: &'a DataDir, config: &Config) -> Self {
        let master_key_file = serve::key_file(dir, config);
        Self {
            dir,
            master_key_file,
        }
    }

    pub fn master_key(&self) -> Result<String> {
        let path = &self.master_key_file;
        fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
    }

    /// Call it after taking the database's instant, with the master key as it was before.
    pub fn save(&self, backup: &Writer, master_key: &str) -> Result<()> {
        let unchanged = self.master_key()? == master_key;
        ensure!(unchanged, "the master key is being rotated; try again");
        backup.write(MASTER_KEY, master_key.as_bytes())?;
        // An identity without credentials is that of a fleet's host, which must stay the only one.
        if !self.dir.join(CREDENTIALS).exists() {
            return Ok(());
        }
        for name in [IDENTITY, CREDENTIALS] {
            let text = self.dir.read(name)?.unwrap_or_default();
            backup.write(&format!("{FOLDER}{name}"), text.as_bytes())?;
        }
        Ok(())
    }

    pub fn require_no_other(&self, backup: &Backup) -> Result<()> {
        let saved = fs::read_to_string(backup.path(MASTER_KEY))?;
        ensure!(
            !self.master_key_file.exists() || self.master_key()?.trim() == saved.trim(),
            "{} holds another master key",
            self.master_key_file.display()
        );
        Ok(())
    }

    pub fn load(&self, backup: &Backup) -> Result<()> {
        for name in backup.files_under(FOLDER)? {
            let name = name?;
            let text = fs::read_to_string(backup.path(FOLDER).join(&name))?;
            match name.as_str() {
                IDENTITY => self.dir.succeed(&text)?,
                CREDENTIALS => self.dir.write(CREDENTIALS, &text)?,
                // One that is there is the same, and may have an owner that matters.
                master_key::FILE if !self.master_key_file.exists() => {
                    master_key::write_at(&self.master_key_file, &text)?
                }
                _ => {}
            }
        }
        Ok(())
    }
}
