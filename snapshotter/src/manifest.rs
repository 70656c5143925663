//! The stored form of a snapshot. `docs/snapshots.md` describes it; only ever add optional fields.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::io::{self, Read, Write};

use berth_model::volume::VolumeMount;
use berth_model::{Isolation, Resources, SnapshotId, TeamId};
use object_store::path::Path;
use serde::{Deserialize, Serialize};

use crate::SnapshotError;

pub const MANIFEST_VERSION: u32 = 1;
pub(crate) const MAX_CHUNK_BYTES: usize = 1 << 20;
/// Room for about half a terabyte of chunks.
pub(crate) const MAX_MANIFEST_BYTES: u64 = 256 << 20;

/// Who shares chunks. Teams never do, or one could tell what another has stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    BuiltIn,
    Team(TeamId),
}

/// BLAKE3 of a chunk's bytes before compression.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ChunkHash(#[serde(with = "as_hex")] pub [u8; 32]);

impl ChunkHash {
    pub fn of(bytes: &[u8]) -> Self {
        Self(blake3::hash(bytes).into())
    }
}

impl fmt::Display for ChunkHash {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&hex::encode(self.0))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chunk {
    pub offset: u64,
    pub length: usize,
    pub hash: ChunkHash,
    /// New each time that a hash is stored after it was collected, so that a late delete cannot
    /// hit the new object.
    pub serial: u64,
}

/// A file. What no chunk covers is zeros.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blob {
    pub size: u64,
    pub chunks: Vec<Chunk>,
}

/// A runtime's checkpoint, and what a host needs to restore it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    pub isolation: Isolation,
    pub runtime_version: String,
    pub cpu_model: String,
    pub cpu_features: BTreeSet<String>,
    pub resources: Resources,
    /// Good for one Claim, and only from the host that has restored the checkpoint.
    #[serde(with = "as_hex")]
    pub guest_key: Vec<u8>,
    pub files: BTreeMap<String, Blob>,
    /// What the guest had mounted, and expects to find again. Their content is not in a snapshot.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<VolumeMount>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Contents {
    /// A read-only root filesystem, as EROFS.
    Image { image: Blob },
    Sandbox {
        /// The image that the sandbox ran on.
        root: SnapshotId,
        /// A tar of what differs from the image. Any runtime can boot from it.
        changes: Blob,
        memory: Option<Memory>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    pub version: u32,
    pub id: SnapshotId,
    pub scope: Scope,
    #[serde(flatten)]
    pub contents: Contents,
}

impl Manifest {
    /// JSON in one zstd frame, whose checksum shows any damage.
    pub(crate) fn encode(&self) -> io::Result<Vec<u8>> {
        let json = serde_json::to_vec(self)?;
        if json.len() as u64 > MAX_MANIFEST_BYTES {
            return Err(io::Error::other("the snapshot has too many chunks"));
        }
        let mut encoder = zstd::Encoder::new(Vec::new(), 1)?;
        encoder.include_checksum(true)?;
        encoder.write_all(&json)?;
        encoder.finish()
    }

    pub(crate) fn decode(id: SnapshotId, stored: &[u8]) -> Result<Self, SnapshotError> {
        let mut json = Vec::new();
        zstd::Decoder::new(stored)
            .and_then(|decoder| decoder.take(MAX_MANIFEST_BYTES).read_to_end(&mut json))
            .map_err(|error| unreadable(id, error))?;
        Self::parse(id, &json)
    }

    pub(crate) fn parse(id: SnapshotId, json: &[u8]) -> Result<Self, SnapshotError> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let Versioned { version } = serde_json::from_slice(json).map_err(|e| unreadable(id, e))?;
        if version > MANIFEST_VERSION {
            let snapshot = id;
            return Err(SnapshotError::TooNew { snapshot, version });
        }
        let manifest: Self = serde_json::from_slice(json).map_err(|e| unreadable(id, e))?;
        if manifest.id != id {
            return Err(unreadable(id, "it is another snapshot's"));
        }
        // These names become paths on the host.
        if let Contents::Sandbox {
            memory: Some(memory),
            ..
        } = &manifest.contents
            && !memory.files.keys().all(|name| is_plain_name(name))
        {
            return Err(unreadable(id, "it names a file outside its folder"));
        }
        Ok(manifest)
    }
}

fn is_plain_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains(['/', '\0'])
}

fn unreadable(id: SnapshotId, cause: impl fmt::Display) -> SnapshotError {
    SnapshotError::damaged(id, format!("its manifest cannot be read: {cause}"))
}

pub fn manifest_path(id: SnapshotId) -> Path {
    format!("manifests/{id}").into()
}

pub fn chunk_path(scope: Scope, hash: ChunkHash, serial: u64) -> Path {
    match scope {
        Scope::BuiltIn => format!("chunks/built-in/{hash}-{serial}").into(),
        Scope::Team(team) => format!("chunks/{team}/{hash}-{serial}").into(),
    }
}

mod as_hex {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&hex::encode(bytes))
    }

    pub fn deserialize<'de, D, T>(deserializer: D) -> Result<T, D::Error>
    where
        D: Deserializer<'de>,
        T: hex::FromHex<Error = hex::FromHexError>,
    {
        T::from_hex(String::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}
