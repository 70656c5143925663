//! A backup's folder. `files.jsonl` lists every file with its digest, and `backup.json`, which is
//! written last, has the digest of that list. So a backup without it was cut short.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::sparse;
use crate::server::installation::{DataDir, make_private_dir};

const FORMAT: u32 = 1;
const SUMMARY: &str = "backup.json";
const INDEX: &str = "files.jsonl";

#[derive(Serialize, Deserialize)]
pub struct Summary {
    format: u32,
    /// Of the program that made it.
    version: String,
    /// The number of the database's last migration.
    schema: i64,
    pub taken_at: DateTime<Utc>,
    pub files: u64,
    #[serde(flatten)]
    pub flaws: Flaws,
    pub index_digest: String,
}

/// What one team's lost object or busy volume must not turn into no backup for anybody.
#[derive(Default, Serialize, Deserialize)]
pub struct Flaws {
    /// Files that the database lists, and that the installation itself lacked.
    pub missing: Vec<String>,
    /// Volumes that were in use while they were copied.
    pub busy_volumes: Vec<String>,
}

impl Flaws {
    pub fn require_nothing_missing(&self) -> Result<()> {
        match self.missing.first() {
            None => Ok(()),
            Some(first) => bail!(
                "the installation lacked {} files that its database lists, such as {first}; {SUMMARY} names them",
                self.missing.len()
            ),
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Entry {
    path: String,
    digest: String,
}

pub struct Writer {
    root: PathBuf,
    index: File,
}

impl Writer {
    pub fn create(root: &Path) -> Result<Self> {
        make_private_dir(root)?;
        ensure!(
            fs::read_dir(root)?.next().is_none(),
            "{} is not empty; give each backup a new folder",
            root.display()
        );
        Ok(Self {
            index: create_private(&root.join(INDEX))?,
            root: root.to_owned(),
        })
    }

    /// A file that is part of the backup once it has been filled and passed to [`Self::list`].
    pub fn add(&self, name: &str) -> Result<File> {
        let path = self.root.join(name);
        make_private_dir(path.parent().unwrap_or(&self.root))?;
        create_private(&path)
    }

    pub fn list(&self, name: &str) -> Result<()> {
        let entry = Entry {
            digest: digest_of(&self.root.join(name))?,
            path: name.to_owned(),
        };
        let line = serde_json::to_string(&entry)? + "\n";
        let written = (&self.index).write_all(line.as_bytes());
        written.context("cannot write the backup")
    }

    pub fn write(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let written = self.add(name)?.write_all(bytes);
        written.with_context(|| format!("cannot write {name} in the backup"))?;
        self.list(name)
    }

    pub fn finish(self, schema: i64, taken_at: DateTime<Utc>, flaws: Flaws) -> Result<Summary> {
        nix::unistd::syncfs(&self.index).context("cannot write the backup")?;
        let index = self.root.join(INDEX);
        let summary = Summary {
            format: FORMAT,
            version: env!("CARGO_PKG_VERSION").to_owned(),
            schema,
            taken_at,
            files: BufReader::new(File::open(&index)?).lines().count() as u64,
            flaws,
            index_digest: digest_of(&index)?,
        };
        let text = serde_json::to_string_pretty(&summary)? + "\n";
        DataDir::new(&self.root)?.write(SUMMARY, &text)?;
        Ok(summary)
    }
}

/// A backup whose every file has been checked.
pub struct Backup {
    root: PathBuf,
    pub summary: Summary,
}

impl Backup {
    pub fn open(root: &Path) -> Result<Self> {
        let unusable = || format!("cannot use the backup in {}", root.display());
        let backup = Self {
            summary: read_summary(root).with_context(unusable)?,
            root: root.to_owned(),
        };
        backup.check().with_context(unusable)?;
        Ok(backup)
    }

    fn check(&self) -> Result<()> {
        let check_file = |name: &str, digest: &str| {
            ensure!(digest_of(&self.path(name))? == digest, "{name} is damaged");
            Ok(())
        };
        check_file(INDEX, &self.summary.index_digest)?;
        self.entries()?.try_for_each(|entry| {
            let Entry { path, digest } = entry?;
            let is_name = |part| matches!(part, Component::Normal(_));
            let inside = Path::new(&path).components().all(is_name);
            ensure!(
                inside,
                "{INDEX} names {path:?}, which is outside the backup"
            );
            check_file(&path, &digest)
        })
    }

    fn entries(&self) -> Result<impl Iterator<Item = Result<Entry>>> {
        let lines = BufReader::new(File::open(self.path(INDEX))?).lines();
        Ok(lines.map(|line| Ok(serde_json::from_str(&line?)?)))
    }

    /// The listed files whose names begin with `prefix`, without it.
    pub fn files_under(&self, prefix: &str) -> Result<impl Iterator<Item = Result<String>>> {
        let below = move |entry: Entry| entry.path.strip_prefix(prefix).map(str::to_owned);
        let entries = self.entries()?;
        Ok(entries.filter_map(move |entry| entry.map(below).transpose()))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }
}

fn read_summary(root: &Path) -> Result<Summary> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u32,
    }
    let text = match fs::read(root.join(SUMMARY)) {
        Err(error) if error.kind() == ErrorKind::NotFound && root.is_dir() => {
            bail!("it has no {SUMMARY}, so it was never finished")
        }
        text => text?,
    };
    let damaged = || format!("{SUMMARY} is damaged");
    let newer = "it was made by a newer Berth; upgrade this one";
    let Versioned { format } = serde_json::from_slice(&text).with_context(damaged)?;
    ensure!(format <= FORMAT, newer);
    let summary: Summary = serde_json::from_slice(&text).with_context(damaged)?;
    ensure!(
        summary.schema <= berth_store::backup::newest_schema(),
        newer
    );
    Ok(summary)
}

fn digest_of(path: &Path) -> Result<String> {
    let digest = File::open(path).and_then(|file| sparse::digest(&file));
    digest.with_context(|| format!("cannot read {}", path.display()))
}

/// Replaces any file at `path`.
pub fn create_private(path: &Path) -> Result<File> {
    let mut options = File::options();
    let file = options.write(true).create(true).truncate(true).mode(0o600);
    let file = file.open(path);
    file.with_context(|| format!("cannot create {}", path.display()))
}
