//! What both dialects of our API show of volumes and what is in them. These fields are permanent.

use berth_model::volume::{self, MountRequest};
use berth_proto::host::{self, VolumeEntryKind};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Serialize, ToSchema)]
pub(crate) struct Volume {
    pub id: String,
    pub name: String,
    /// Its cap, which includes the filesystem's own records.
    pub size_mib: u32,
    pub created_at: DateTime<Utc>,
}

impl From<volume::Volume> for Volume {
    fn from(volume: volume::Volume) -> Self {
        Self {
            id: volume.id.to_string(),
            name: volume.name,
            size_mib: volume.size_mib,
            created_at: volume.created_at,
        }
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct VolumeMount {
    /// The volume's name. A create also takes its ID.
    pub name: String,
    /// Absolute.
    pub path: String,
    /// Root in the sandbox cannot undo it.
    #[serde(default)]
    pub read_only: bool,
}

impl From<VolumeMount> for MountRequest {
    fn from(mount: VolumeMount) -> Self {
        Self {
            volume: mount.name,
            path: mount.path,
            read_only: mount.read_only,
        }
    }
}

impl From<volume::VolumeMount> for VolumeMount {
    fn from(mount: volume::VolumeMount) -> Self {
        Self {
            name: mount.name,
            path: mount.path,
            read_only: mount.read_only,
        }
    }
}

/// A file in a volume. A sandbox may have chosen any of this.
#[derive(Serialize, ToSchema)]
pub(crate) struct VolumeEntry {
    pub name: String,
    /// From the volume's root.
    pub path: String,
    /// `file`, `directory`, `symlink` or `unknown`.
    pub kind: &'static str,
    pub size: u64,
    /// Permission bits.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub modified_at: DateTime<Utc>,
    pub symlink_target: Option<String>,
}

impl From<host::VolumeEntry> for VolumeEntry {
    fn from(entry: host::VolumeEntry) -> Self {
        let name = entry.path.rsplit('/').find(|name| !name.is_empty());
        Self {
            name: name.unwrap_or("/").to_owned(),
            kind: match entry.kind() {
                VolumeEntryKind::File => "file",
                VolumeEntryKind::Directory => "directory",
                VolumeEntryKind::Symlink => "symlink",
                VolumeEntryKind::Unknown => "unknown",
            },
            path: entry.path,
            size: entry.size,
            mode: entry.mode,
            uid: entry.uid,
            gid: entry.gid,
            modified_at: DateTime::from_timestamp_nanos(entry.modified_unix_nanos),
            symlink_target: entry.symlink_target,
        }
    }
}
