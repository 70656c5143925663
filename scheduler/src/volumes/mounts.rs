//! The volumes of a sandbox: naming them when it is created, and bringing it to where they are.

use berth_model::limits::quoted;
use berth_model::volume::{self, VolumeMount};
use berth_model::{Caller, Event, HostId, Permission, Sandbox};
use berth_proto::host;
use berth_proto::host::volume_open::{Call, Hold, Release};
use berth_store::Change;

use super::hosts::{MAX_HOPS, Reply, opening};
use super::no_volume;
use crate::{Error, ErrorKind, NewSandbox, Scheduler};

impl Scheduler {
    /// Puts the volumes that a request names into its settings. A fork's are there already.
    pub(crate) async fn resolve_volumes(
        &self,
        caller: &Caller,
        mut request: NewSandbox,
    ) -> Result<NewSandbox, Error> {
        if !request.volumes.is_empty() || !request.settings.volumes.is_empty() {
            self.require(caller, Permission::Volumes).await?;
        }
        let paths = volume::mount_paths(&request.volumes)?;
        for (wanted, path) in request.volumes.iter().zip(paths) {
            let volume = self.volume(caller, &wanted.volume).await?;
            request.settings.volumes.push(VolumeMount {
                volume: volume.id,
                name: volume.name,
                path,
                read_only: wanted.read_only,
            });
        }
        Ok(request)
    }

    /// Has a recorded sandbox's host take its volumes. If one is in use on another host, the
    /// sandbox moves there.
    pub(crate) async fn join_volumes(&self, sandbox: &mut Sandbox) -> Result<(), Error> {
        for mount in &sandbox.settings.volumes {
            if !self
                .store()
                .volume_stands(sandbox.team, mount.volume)
                .await?
            {
                return Err(no_volume(&mount.name));
            }
        }
        for _ in 0..MAX_HOPS {
            let Some((name, holder)) = self.volume_held_elsewhere(sandbox).await? else {
                return Ok(());
            };
            let mut others = self.0.fleet.live_hosts();
            others.retain(|host| *host != holder);
            let placement = self.place_near(sandbox, holder, &others).await.ok();
            let Some(placement) = placement.filter(|(host, _)| *host == holder) else {
                let message = format!(
                    "the volume {name} is in use on a host that cannot take this sandbox, and one \
                     host at a time can hold a volume"
                );
                return Err(Error::new(ErrorKind::Unavailable, message));
            };
            let change = Change {
                placement: Some(placement),
                ..Change::default()
            };
            let moved = Event::Moved(sandbox.lifecycle.generation);
            *sandbox = self.advance(sandbox.clone(), moved, &change).await?;
        }
        let message = "the sandbox's volumes are in use on different hosts; pause or end the \
                       sandboxes that mount one of them";
        Err(Error::new(ErrorKind::Conflict, message))
    }

    /// The quoted name and the holder of the first volume that the sandbox's host cannot get.
    async fn volume_held_elsewhere(
        &self,
        sandbox: &Sandbox,
    ) -> Result<Option<(String, HostId)>, Error> {
        for mount in &sandbox.settings.volumes {
            let in_use_on = self.store().volume_in_use_on(sandbox.team, mount.volume);
            if let Some(host) = in_use_on.await?.filter(|host| *host != sandbox.host) {
                return Ok(Some((quoted(&mount.name), host)));
            }
            let ask = |host, call| self.call_host(host, opening(mount.volume, call));
            let Reply::HeldBy(holder) = ask(sandbox.host, Call::Hold(Hold {})).await? else {
                continue;
            };
            // It lets go if it only kept the volume for calls that might follow.
            ask(holder, Call::Release(Release {})).await?;
            if let Reply::HeldBy(holder) = ask(sandbox.host, Call::Hold(Hold {})).await? {
                return Ok(Some((quoted(&mount.name), holder)));
            }
        }
        Ok(None)
    }
}

pub(crate) fn mounts_for_host(sandbox: &Sandbox) -> Vec<host::VolumeMount> {
    let convert = |mount: &VolumeMount| host::VolumeMount {
        volume: mount.volume.to_string(),
        name: mount.name.clone(),
        path: mount.path.clone(),
        read_only: mount.read_only,
    };
    sandbox.settings.volumes.iter().map(convert).collect()
}
