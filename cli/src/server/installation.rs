//! The data folder, and the identity and credentials that are kept in it.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use berth_host_agent::{ControlLink, HostConfig};
use berth_model::HostId;
use berth_proto::transport;
use berth_scheduler::Bootstrap;
use nix::unistd::Pid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::config::Config;
use super::lock::Lock;
use super::master_key;

const FORMAT: u32 = 1;
/// Sockets live here, since their paths end at 108 bytes.
const RUN_ROOT: &str = "/run/berth";
const LOCK: &str = "lock";
pub const IDENTITY: &str = "installation.json";
pub const HOST: &str = "host";
pub const CREDENTIALS: &str = "credentials.json";

pub struct DataDir(PathBuf);

impl DataDir {
    pub fn new(path: &Path) -> Result<Self> {
        let absolute = std::path::absolute(path).context("cannot use that data folder")?;
        Ok(Self(absolute))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn is_installation(&self) -> bool {
        self.join(IDENTITY).exists()
    }

    /// The process that runs this installation now.
    pub fn server(&self) -> Result<Option<Pid>> {
        Lock::holder(&self.join(LOCK))
    }

    /// Where the sockets of the process that runs this installation are.
    pub fn run_dir(&self) -> Result<PathBuf> {
        let identity: Option<Identity> = self.read_json(IDENTITY)?;
        Ok(Path::new(RUN_ROOT).join(identity.context("there is no installation")?.id))
    }

    /// Makes this the successor of the installation whose identity is given. It is the same host,
    /// which can so report what it no longer runs, but shares no namespace or cgroup with the other.
    pub fn succeed(&self, identity: &str) -> Result<()> {
        let identity = Identity {
            id: random_id(),
            ..serde_json::from_str(identity)?
        };
        self.write_json(IDENTITY, &identity)
    }

    /// What a command needs to find this folder, ready for a shell.
    pub fn flag(&self) -> String {
        let path = self.0.to_string_lossy();
        let plain = |letter: char| letter.is_ascii_alphanumeric() || "/._-".contains(letter);
        match path.as_ref() {
            super::DEFAULT_DATA_DIR => String::new(),
            path if path.chars().all(plain) => format!(" --data-dir {path}"),
            path => format!(" --data-dir '{}'", path.replace('\'', r"'\''")),
        }
    }

    pub fn read(&self, name: &str) -> Result<Option<String>> {
        let path = self.join(name);
        match fs::read_to_string(&path) {
            Ok(text) => Ok(Some(text)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                bail!("only root may read {}; use sudo", path.display())
            }
            Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
        }
    }

    /// Replaces a file all at once, for its owner's eyes only.
    pub fn write(&self, name: &str, text: &str) -> Result<()> {
        let (path, draft) = (self.join(name), self.join(&format!(".{name}.new")));
        let replace = || -> io::Result<()> {
            remove_if_present(&draft)?;
            let mut options = File::options();
            let mut file = options
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(&draft)?;
            file.write_all(text.as_bytes())?;
            file.sync_all()?;
            fs::rename(&draft, &path)?;
            File::open(&self.0)?.sync_all()
        };
        replace().with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        let path = self.join(name);
        remove_if_present(&path).with_context(|| format!("cannot remove {}", path.display()))
    }

    fn read_json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let parsed = self.read(name)?.map(|text| serde_json::from_str(&text));
        let damaged = || format!("{} is damaged", self.join(name).display());
        parsed.transpose().with_context(damaged)
    }

    fn write_json(&self, name: &str, value: &impl Serialize) -> Result<()> {
        self.write(name, &(serde_json::to_string_pretty(value)? + "\n"))
    }
}

#[derive(Serialize, Deserialize)]
struct Identity {
    format: u32,
    id: String,
    host: HostId,
}

#[derive(Serialize, Deserialize)]
struct Credentials {
    program_key: String,
    admin_token: String,
}

/// A data folder that this process alone is using.
pub struct Installation {
    pub dir: DataDir,
    identity: Identity,
    _locks: [Lock; 2],
}

impl Installation {
    /// Makes the installation if the folder holds none.
    pub fn open(dir: DataDir) -> Result<Self> {
        Self::open_with(dir, master_key::create_if_missing)
    }

    /// A fleet's host has no master key.
    pub fn open_for_host(dir: DataDir) -> Result<Self> {
        // The fleet would not know that installation's sandboxes, and would have them ended.
        ensure!(
            !dir.join(CREDENTIALS).exists(),
            "{} belongs to `berth up`; give `berth host` another folder with --data-dir",
            dir.path().display()
        );
        Self::open_with(dir, |_| Ok(()))
    }

    fn open_with(dir: DataDir, make_key: fn(&DataDir) -> Result<()>) -> Result<Self> {
        make_private_dir(dir.path())?;
        let (shown, flag) = (dir.path().display(), dir.flag());
        let Some(data_lock) = Lock::take(&dir.join(LOCK))? else {
            bail!("Berth is already running from {shown}; stop it with `berth down{flag}`");
        };
        let identity = match dir.read_json(IDENTITY)? {
            Some(identity) => identity,
            None => make_key(&dir).and_then(|()| create(&dir))?,
        };
        ensure!(
            identity.format <= FORMAT,
            "{shown} was made by a newer Berth; upgrade this one"
        );
        let id = &identity.id;
        ensure!(
            id.len() == 8 && id.bytes().all(|byte| byte.is_ascii_alphanumeric()),
            "{shown}/{IDENTITY} is damaged: the ID is not eight letters and digits"
        );
        let run_dir = Path::new(RUN_ROOT).join(id);
        make_private_dir(&run_dir)?;
        let Some(run_lock) = Lock::take(&run_dir.join(LOCK))? else {
            bail!("a copy of {shown} is running as installation {id}; stop that one first");
        };
        Ok(Self {
            dir,
            identity,
            _locks: [data_lock, run_lock],
        })
    }

    pub fn id(&self) -> &str {
        &self.identity.id
    }

    pub fn run_dir(&self) -> PathBuf {
        Path::new(RUN_ROOT).join(self.id())
    }

    pub fn control_socket(&self) -> PathBuf {
        self.run_dir().join("control.sock")
    }

    pub fn host_config(&self, config: &Config) -> Result<HostConfig> {
        let (state_dir, run_dir) = (self.dir.join(HOST), self.run_dir().join("host"));
        make_private_dir(&state_dir)?;
        make_private_dir(&run_dir)?;
        Ok(HostConfig {
            id: self.identity.host,
            installation: self.id().to_owned(),
            state_dir,
            run_dir,
            link: ControlLink::Local(transport::unix_address(&self.control_socket())),
            objects: config.objects.open(&self.dir.join("objects"))?,
            egress: config.egress.clone(),
            settings: config.host.clone(),
        })
    }

    /// What `D/env` last held. Postgres has only their hashes.
    pub fn credentials(&self) -> Result<Bootstrap> {
        let saved: Option<Credentials> = self.dir.read_json(CREDENTIALS)?;
        Ok(saved.map_or_else(Bootstrap::default, |saved| Bootstrap {
            program_key: saved.program_key,
            admin_token: saved.admin_token,
        }))
    }

    pub fn save_credentials(&self, issued: &Bootstrap) -> Result<()> {
        let credentials = Credentials {
            program_key: issued.program_key.clone(),
            admin_token: issued.admin_token.clone(),
        };
        self.dir.write_json(CREDENTIALS, &credentials)
    }
}

/// The identity is written last, so an installation that has one also has its key.
fn create(dir: &DataDir) -> Result<Identity> {
    let identity = Identity {
        format: FORMAT,
        id: random_id(),
        host: HostId::random(),
    };
    dir.write_json(IDENTITY, &identity)?;
    Ok(identity)
}

fn random_id() -> String {
    hex::encode(rand::random::<[u8; 4]>())
}

/// Folders above it get the usual mode, and one that exists keeps its own.
pub fn make_private_dir(path: &Path) -> Result<()> {
    let make = || {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        DirBuilder::new().recursive(true).mode(0o700).create(path)
    };
    make().with_context(|| format!("cannot create the folder {}", path.display()))
}

fn remove_if_present(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}
