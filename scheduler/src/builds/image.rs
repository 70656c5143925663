//! A container image as a build's base. A host pulls it, and it is cached like a step.

use std::time::Duration;

use berth_model::limits::{self, quoted};
use berth_model::placement::Demand;
use berth_model::{HostId, SnapshotId};
use berth_proto::host::make_image_request::Material;
use berth_proto::host::{ImageSource, MakeImageRequest};
use berth_store::Written;
use serde_json::json;

use super::MAX_BUILD_TIME;
use super::builder::{Builder, Key, Stage, key};
use crate::templates::BASE;
use crate::{Error, ErrorKind, fleet};

const RESOLVE_WAIT: Duration = Duration::from_secs(180);
/// A host reports several times a second while it pulls.
const SILENCE_WAIT: Duration = Duration::from_secs(120);

impl Builder<'_> {
    /// The registry is asked every time, so a tag that has moved or a login that has ended counts.
    pub async fn pull(&self, name: &str) -> Result<Stage, Error> {
        self.try_pull(name).await.map_err(|error| {
            let message = format!("cannot use the image {}: {error}", quoted(name));
            Error::new(error.kind, message)
        })
    }

    async fn try_pull(&self, name: &str) -> Result<Stage, Error> {
        let login = self.recipe.login.clone().unwrap_or_default();
        let mut source = ImageSource {
            reference: name.to_owned(),
            username: login.username,
            password: login.password,
        };
        let host = self.any_host().await?;
        let mut client = self.scheduler.host_client(host).await?;
        let image = fleet::within(RESOLVE_WAIT, client.resolve_image(source.clone())).await?;
        let env = image.env.into_iter().collect();
        limits::check_variables(&env)?;
        let mib = image.bytes.div_ceil(1 << 20);
        self.log.info(&format!("{} ({mib} MiB)", image.reference));

        let key = key(None, &json!({ "image": image.reference }));
        source.reference = image.reference;
        let snapshot = match self.cached(&key).await? {
            Some(snapshot) => snapshot,
            None => {
                self.log
                    .advance(|progress| progress.image_bytes = image.bytes);
                self.make_image(host, Material::Pull(source), &key).await?
            }
        };
        let given = |text: String| Some(text).filter(|text| !text.is_empty());
        Ok(Stage {
            snapshot: Some(snapshot),
            user: given(image.user),
            workdir: given(image.workdir),
            env,
            is_bare_image: true,
            min_isolation: None,
        })
    }

    pub async fn any_host(&self) -> Result<HostId, Error> {
        let demand = Demand {
            template: BASE,
            resources: self.build.resources,
            min_isolation: None,
            platform: None,
        };
        Ok(self.scheduler.0.fleet.place(demand, None, &[])?.0)
    }

    /// Caches it under `key`.
    pub async fn make_image(
        &self,
        host: HostId,
        material: Material,
        key: &Key,
    ) -> Result<SnapshotId, Error> {
        let write = |id| self.write_image(id, host, material);
        let making = (self.scheduler).new_snapshot(self.caller.team, MAX_BUILD_TIME, write);
        let id = making.await?;
        self.cache(key, id).await?;
        Ok(id)
    }

    async fn write_image(
        &self,
        id: SnapshotId,
        host: HostId,
        material: Material,
    ) -> Result<SnapshotId, Error> {
        let (store, team) = (self.scheduler.store(), self.caller.team);
        store.assign_snapshot(id, host).await?;
        let request = MakeImageRequest {
            material: Some(material),
            team: team.to_string(),
            snapshot: id.to_string(),
        };
        let bytes_stored = self.follow_pull(host, request).await?;
        let written = Written {
            bytes_stored,
            ..Written::default()
        };
        if !store.commit_snapshot(id, written).await? {
            return Err(interrupted());
        }
        Ok(id)
    }

    /// Gives the bytes that the image added to the store.
    async fn follow_pull(&self, host: HostId, request: MakeImageRequest) -> Result<u64, Error> {
        let mut client = self.scheduler.host_client(host).await?;
        let mut reports = fleet::within(fleet::CALL_WAIT, client.make_image(request)).await?;
        loop {
            let report = tokio::time::timeout(SILENCE_WAIT, reports.message()).await;
            let report = report.unwrap_or(Ok(None))?.ok_or_else(interrupted)?;
            self.log.advance(|progress| {
                progress.bytes_pulled = progress.bytes_pulled.max(report.bytes_pulled)
            });
            if let Some(bytes) = report.bytes_stored {
                return Ok(bytes);
            }
        }
    }
}

fn interrupted() -> Error {
    Error::new(
        ErrorKind::Unavailable,
        "the host stopped working on the image; try again",
    )
}
