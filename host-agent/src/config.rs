//! What the operator and `berth up` or `berth host` tell a host agent.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use berth_gateway::EgressConfig;
use berth_model::{HostId, JoinToken};
use object_store::ObjectStore;
use serde::Deserialize;

use crate::HostError;
use crate::driver::firecracker::FirecrackerConfig;
use crate::image::{self, BaseImage, ImageError, Progress};

#[derive(Clone)]
pub struct HostConfig {
    pub id: HostId,
    /// Eight characters of `[a-z0-9]`, in the name of every namespace, cgroup and socket.
    pub installation: String,
    /// The host agent's own folder, on disk.
    pub state_dir: PathBuf,
    /// A short path for sockets, open to root alone.
    pub run_dir: PathBuf,
    pub link: ControlLink,
    pub objects: Arc<dyn ObjectStore>,
    pub egress: EgressConfig,
    pub settings: HostSettings,
}

#[derive(Clone)]
pub enum ControlLink {
    /// Where the control plane on this machine serves `Control`, as `unix:PATH`.
    Local(String),
    Fleet(FleetLink),
}

#[derive(Clone)]
pub struct FleetLink {
    /// The replicas, each as `HOST:PORT`. There is at least one.
    pub servers: Vec<String>,
    pub listen: SocketAddr,
    pub advertise: Option<String>,
    pub name: Option<String>,
    pub join_token: Option<String>,
    pub join_token_file: Option<PathBuf>,
}

impl FleetLink {
    pub(crate) fn name(&self) -> io::Result<String> {
        self.name.clone().map_or_else(crate::link::hostname, Ok)
    }

    /// The file may be gone once the host has joined, so it is read only when needed.
    pub(crate) fn join_token(&self) -> Result<Option<JoinToken>, HostError> {
        let text = match (&self.join_token, &self.join_token_file) {
            (Some(text), _) => text.clone(),
            (None, Some(path)) => std::fs::read_to_string(path).map_err(|error| {
                HostError::Membership(format!(
                    "cannot read the join token in {}: {error}",
                    path.display()
                ))
            })?,
            (None, None) => return Ok(None),
        };
        Ok(Some(text.parse()?))
    }
}

/// The `[host]` table of the operator's configuration.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HostSettings {
    pub isolation: IsolationChoice,
    /// Images, shared between the installations of this machine.
    pub cache_dir: PathBuf,
    /// A folder that `berth prepare` made, to use as `base` instead of building it.
    pub base_image: Option<PathBuf>,
    pub max_sandboxes: u32,
    /// The most that sandboxes' memory limits may add up to. The default is the machine's memory.
    pub memory_mib: Option<u64>,
    /// Disk that sandboxes may not take. The default is 2 GiB, or a tenth of a smaller disk.
    pub disk_reserve_mib: Option<u64>,
    /// Disk for files rebuilt from stored snapshots.
    pub snapshot_cache_mib: u64,
    /// Holds the volumes' images. All hosts of a fleet must share it.
    pub volume_dir: Option<PathBuf>,
    /// The most that a template's root image may grow to.
    pub max_image_mib: u64,
    /// How long a guest may take to answer after a boot or a restore.
    pub ready_timeout_seconds: u64,
    pub firecracker: FirecrackerConfig,
}

impl HostSettings {
    /// `state_dir` is the host agent's own folder.
    pub fn volume_dir(&self, state_dir: &Path) -> PathBuf {
        let default = || state_dir.join("volumes");
        self.volume_dir.clone().unwrap_or_else(default)
    }

    /// Gives the `base` image, building it first if need be.
    pub async fn base(&self, progress: Progress) -> Result<BaseImage, ImageError> {
        match &self.base_image {
            Some(folder) => image::prebuilt(folder),
            None => image::base(&self.cache_dir, progress).await,
        }
    }
}

impl Default for HostSettings {
    fn default() -> Self {
        Self {
            isolation: IsolationChoice::Auto,
            cache_dir: PathBuf::from("/var/cache/berth"),
            base_image: None,
            max_sandboxes: 1000,
            memory_mib: None,
            disk_reserve_mib: None,
            snapshot_cache_mib: 20 << 10,
            volume_dir: None,
            max_image_mib: 16 << 10,
            ready_timeout_seconds: 30,
            firecracker: FirecrackerConfig::default(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum IsolationChoice {
    Auto,
    Firecracker,
    Gvisor,
}
