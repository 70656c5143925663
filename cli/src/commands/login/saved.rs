//! The token that `berth login` keeps for later commands, and which credential a command uses.

use std::fs::{self, DirBuilder, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use berth_sdk::Client;
use serde::{Deserialize, Serialize};

const FORMAT_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Saved {
    version: u32,
    pub url: String,
    token: String,
    pub team: String,
}

/// `None` if it is unset or blank.
pub fn variable(name: &str) -> Option<String> {
    let value = std::env::var(name).ok();
    value.filter(|value| !value.trim().is_empty())
}

fn path() -> Option<PathBuf> {
    let chosen = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from);
    let folder = chosen.filter(|folder| folder.is_absolute());
    let folder = folder.or_else(|| Some(std::env::home_dir()?.join(".config")))?;
    Some(folder.join("berth/login.json"))
}

impl Saved {
    pub fn new(login: berth_sdk::Login, team: String) -> Self {
        Self {
            version: FORMAT_VERSION,
            url: login.url,
            token: login.token,
            team,
        }
    }

    pub fn load() -> Result<Option<Self>> {
        let Some(path) = path() else {
            return Ok(None);
        };
        let shown = path.display();
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            bytes => bytes.with_context(|| format!("cannot read {shown}"))?,
        };
        // The parser's message could quote the token.
        let saved = serde_json::from_slice::<Self>(&bytes).ok();
        let saved = saved.filter(|saved| saved.version == FORMAT_VERSION);
        let damaged = || anyhow!("{shown} is not a login that this berth saved; run `berth login`");
        saved.map(Some).ok_or_else(damaged)
    }

    /// Only its owner can read the file, and it is never half written.
    pub fn store(&self) -> Result<()> {
        let path = path().context("there is no folder to save the token in; set HOME")?;
        let draft = path.with_extension(format!("{}.new", std::process::id()));
        let write = || {
            let mut folders = DirBuilder::new();
            (folders.recursive(true).mode(0o700)).create(path.with_file_name(""))?;
            let mut options = File::options();
            let mut file = options
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(&draft)?;
            file.write_all(&serde_json::to_vec_pretty(self)?)?;
            fs::rename(&draft, &path)
        };
        write().with_context(|| format!("cannot save the token in {}", path.display()))
    }

    pub fn remove() -> Result<()> {
        let Some(path) = path() else {
            return Ok(());
        };
        fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))
    }

    /// In the team that the token was issued for.
    pub fn client(&self) -> Result<Client> {
        Ok(Client::new(&self.url, &self.token)?)
    }
}

/// With `BERTH_TOKEN`, or without it with the saved token.
pub fn connect(team: Option<&str>) -> Result<Client> {
    let saved = match variable("BERTH_TOKEN") {
        Some(_) => None,
        None => Saved::load()?,
    };
    let client = match saved {
        None => Client::from_env()?,
        Some(saved) => {
            if let Some(url) = variable("BERTH_URL") {
                let url = Client::new(&url, "")?.url();
                ensure!(
                    url == saved.url,
                    "BERTH_URL is {url}, but you are signed in at {}; run `berth login`, or set BERTH_TOKEN",
                    saved.url
                );
            }
            saved.client()?.with_team(&saved.team)
        }
    };
    Ok(match team.filter(|team| !team.is_empty()) {
        Some(team) => client.with_team(team),
        None => client,
    })
}
