//! Moves what a build wrote from the writable disk into a root image of its own.
//!
//! A root image is shared by all sandboxes of the template. What is on the writable disk, each of
//! them copies at its start and stores at every pause.

use berth_proto::host::make_image_request::Material;
use berth_snapshotter::{Contents, Snapshotter};
use serde_json::json;

use super::builder::{Builder, key};
use crate::Error;

/// Below this, a copy of the whole root would cost more than it saves.
const FLATTEN_ABOVE_BYTES: u64 = 64 << 20;

impl Builder<'_> {
    pub async fn flatten_if_large(&mut self) -> Result<(), Error> {
        let Some(snapshot) = self.stage.snapshot else {
            return Ok(());
        };
        let objects = Snapshotter::new(self.scheduler.0.config.objects.clone());
        let manifest = objects.manifest(snapshot).await.map_err(Error::internal)?;
        let bytes = match manifest.contents {
            Contents::Sandbox { changes, .. } if changes.size > FLATTEN_ABOVE_BYTES => changes.size,
            _ => return Ok(()),
        };
        let mib = bytes >> 20;
        self.log
            .info(&format!("Merging {mib} MiB of changes into the root image"));
        let key = key(Some(snapshot), &json!("flatten"));
        let image = match self.cached(&key).await? {
            Some(image) => image,
            None => {
                let material = Material::Flatten(snapshot.to_string());
                self.make_image(self.any_host().await?, material, &key)
                    .await?
            }
        };
        self.stage.snapshot = Some(image);
        Ok(())
    }
}
