//! Snapshots and image layers in object storage.
