//! This crate's parsers, for the fuzz targets.

use berth_model::SnapshotId;

use crate::{Manifest, SnapshotError};

pub fn parse_manifest(id: SnapshotId, json: &[u8]) -> Result<Manifest, SnapshotError> {
    Manifest::parse(id, json)
}

pub fn store_and_load(manifest: &Manifest) -> Result<Manifest, SnapshotError> {
    Manifest::decode(manifest.id, &manifest.encode()?)
}
