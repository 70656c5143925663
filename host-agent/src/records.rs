//! What a host agent writes down so that its successor can adopt or remove every machine.
//!
//! A machine is recorded before it is made and forgotten after it is gone. Nothing is synced,
//! since no machine outlives the host's kernel.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use berth_model::volume::VolumeMount;
use berth_model::{Isolation, SandboxId, SnapshotId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::driver::{MachineId, MachineSpec};

const MACHINE: &str = "machine-v1";
const SANDBOX: &str = "sandbox-v1";
const PARTIAL: &str = "partial";

#[derive(Debug, Serialize, Deserialize)]
pub struct MachineRecord {
    pub isolation: Isolation,
    pub root: SnapshotId,
    pub root_is_built_in: bool,
    pub spec: MachineSpec,
}

/// Written once a machine has been claimed. It holds no rules, since those carry credentials.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SandboxRecord {
    pub id: SandboxId,
    pub generation: u64,
    pub team: String,
    pub deadline_unix_ms: i64,
    pub guest_key: Vec<u8>,
    pub env: HashMap<String, String>,
    pub default_user: String,
    pub default_workdir: String,
    /// What the guest was last told.
    pub root_denied: bool,
    #[serde(default)]
    pub volumes: Vec<VolumeMount>,
    #[serde(default)]
    pub audit_grant: Vec<u8>,
    /// The snapshot of the last pause that was begun.
    #[serde(default)]
    pub last_pause: Option<SnapshotId>,
}

/// A record that cannot be read is missing here, so its machine is removed and not adopted.
pub struct Leftover {
    pub id: MachineId,
    pub machine: Option<MachineRecord>,
    pub sandbox: Option<SandboxRecord>,
}

impl Leftover {
    pub fn isolation(&self) -> Option<Isolation> {
        self.machine.as_ref().map(|machine| machine.isolation)
    }
}

pub struct Records {
    dir: PathBuf,
}

impl Records {
    pub fn open(dir: &Path) -> io::Result<Self> {
        fs::create_dir_all(dir)?;
        let dir = dir.to_owned();
        Ok(Self { dir })
    }

    pub fn save_machine(&self, record: &MachineRecord) -> io::Result<()> {
        self.write(&record.spec.id, MACHINE, record)
    }

    pub fn save_sandbox(&self, machine: &MachineId, record: &SandboxRecord) -> io::Result<()> {
        self.write(machine, SANDBOX, record)
    }

    pub fn forget(&self, machine: &MachineId) -> io::Result<()> {
        for kind in [PARTIAL, SANDBOX, MACHINE] {
            match fs::remove_file(self.path(machine, kind)) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    pub fn leftovers(&self) -> io::Result<Vec<Leftover>> {
        let mut found = Vec::new();
        for entry in fs::read_dir(&self.dir)? {
            let name = entry?.file_name();
            let stem = name.to_str().and_then(|name| name.strip_suffix(MACHINE));
            if let Some(id) = stem.and_then(|stem| MachineId::parse(stem.trim_end_matches('.'))) {
                found.push(Leftover {
                    machine: self.read(&id, MACHINE),
                    sandbox: self.read(&id, SANDBOX),
                    id,
                });
            }
        }
        Ok(found)
    }

    fn path(&self, machine: &MachineId, kind: &str) -> PathBuf {
        self.dir.join(format!("{machine}.{kind}"))
    }

    fn read<T: DeserializeOwned>(&self, machine: &MachineId, kind: &str) -> Option<T> {
        serde_json::from_slice(&fs::read(self.path(machine, kind)).ok()?).ok()
    }

    fn write(&self, machine: &MachineId, kind: &str, record: &impl Serialize) -> io::Result<()> {
        let partial = self.path(machine, PARTIAL);
        let mut options = File::options();
        options.write(true).create(true).truncate(true).mode(0o600);
        let bytes = serde_json::to_vec(record)?;
        options.open(&partial)?.write_all(&bytes)?;
        fs::rename(partial, self.path(machine, kind))
    }
}
