//! Brings volumes into a sandbox: as binds under gVisor, and over NFS under Firecracker.

use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use berth_model::Isolation;
use berth_model::volume::VolumeMount;
use berth_proto::guest::{MountVolumes, mount_volumes, request::Call};
use berth_proto::host as proto;
use berth_proto::wire::{GATEWAY_ADDRESS, GATEWAY_NFS_PORT};
use futures::future::try_join_all;
use socket2::Type;
use tokio::time::sleep;
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::Status;

use super::{Held, Images, VolumeError, Volumes, nfs};
use crate::driver::Bind;
use crate::host::Host;
use crate::machines::{Instance, MachineError};

const BACKLOG: i32 = 16;
const RESTART_PAUSE: Duration = Duration::from_secs(1);

/// The volumes of a machine that is about to start.
#[derive(Default)]
pub struct Mounts {
    pub wanted: Vec<VolumeMount>,
    /// Empty unless the driver must have them from the start.
    pub binds: Vec<Bind>,
    _held: Vec<Arc<Held>>,
}

impl Mounts {
    /// Whether memory that was saved with `saved` mounted can be restored with these.
    pub fn fit(&self, saved: &[VolumeMount]) -> bool {
        saved == self.wanted || (saved.is_empty() && self.binds.is_empty())
    }
}

pub fn parse_mounts(mounts: Vec<proto::VolumeMount>) -> Result<Vec<VolumeMount>, Status> {
    let parse = |mount: proto::VolumeMount| {
        Ok(VolumeMount {
            volume: crate::service::parse(&mount.volume)?,
            name: mount.name,
            path: mount.path,
            read_only: mount.read_only,
        })
    };
    mounts.into_iter().map(parse).collect()
}

impl Volumes {
    async fn hold_all(&self, mounts: &[VolumeMount]) -> Result<Vec<Arc<Held>>, VolumeError> {
        try_join_all(mounts.iter().map(|mount| self.hold(mount.volume))).await
    }

    async fn mount_all(&self, mounts: &[VolumeMount]) -> Result<Vec<OwnedFd>, VolumeError> {
        let mounts = mounts.to_vec();
        self.on_images(move |images| {
            let open = |mount: &VolumeMount| images.mount(mount.volume, mount.read_only);
            mounts.iter().map(open).collect()
        })
        .await
    }
}

impl Host {
    pub async fn prepare_mounts(&self, wanted: &[VolumeMount]) -> Result<Mounts, VolumeError> {
        let _held = self.volumes.hold_all(wanted).await?;
        if wanted.iter().any(|mount| !mount.read_only) {
            self.volumes.on_images(Images::check_room).await?;
        }
        let mut binds = Vec::new();
        if !wanted.is_empty() && self.machines.driver.isolation() == Isolation::Gvisor {
            for (root, mount) in self
                .volumes
                .mount_all(wanted)
                .await?
                .into_iter()
                .zip(wanted)
            {
                let (root, read_only) = (Arc::new(root), mount.read_only);
                binds.push(Bind { root, read_only });
            }
        }
        let wanted = wanted.to_vec();
        Ok(Mounts {
            wanted,
            binds,
            _held,
        })
    }

    /// Starts the machine's NFS server, if it needs one. Dropping the guard ends it.
    pub fn serve_volumes(
        self: &Arc<Self>,
        instance: &Instance,
    ) -> std::io::Result<Option<DropGuard>> {
        if instance.volumes.is_empty() || self.machines.driver.isolation() == Isolation::Gvisor {
            return Ok(None);
        }
        let socket = instance.machine.slot().socket(Type::STREAM)?;
        // Connections of a server that was killed may still be closing.
        socket.set_reuse_address(true)?;
        socket.bind(&SocketAddr::from((GATEWAY_ADDRESS, GATEWAY_NFS_PORT)).into())?;
        socket.listen(BACKLOG)?;
        let serving = keep_serving(self.clone(), socket.into(), instance.volumes.clone());
        let stop = CancellationToken::new();
        tokio::spawn(stop.clone().run_until_cancelled_owned(serving));
        Ok(Some(stop.drop_guard()))
    }
}

/// The guest waits while there is no server, and its handles are good for the next one.
async fn keep_serving(host: Arc<Host>, listener: TcpListener, mounts: Vec<VolumeMount>) {
    // Kept between two servers, so that no other host takes a volume meanwhile.
    let mut _held = Vec::new();
    loop {
        let serve = async {
            _held = host.volumes.hold_all(&mounts).await?;
            let roots = host.volumes.mount_all(&mounts).await?;
            // Still this program after an upgrade has replaced its file.
            let child = nfs::spawn(Path::new("/proc/self/exe"), &listener, roots);
            let child = child.map_err(VolumeError::during("start the NFS server"))?;
            Ok::<_, VolumeError>(nfs::last_words(child).await)
        };
        let cause = serve.await.unwrap_or_else(|error| error.to_string());
        tracing::warn!(?cause, "a sandbox's NFS server is down; starting it again");
        sleep(RESTART_PAUSE).await;
    }
}

impl Instance {
    /// Repeatable, and so also right for a guest that was restored with them.
    pub async fn mount_volumes(&self) -> Result<(), MachineError> {
        if self.volumes.is_empty() {
            return Ok(());
        }
        let place = |mount: &VolumeMount| mount_volumes::Volume {
            path: mount.path.clone(),
            read_only: mount.read_only,
        };
        let volumes = self.volumes.iter().map(place).collect();
        let call = Call::MountVolumes(MountVolumes { volumes });
        self.unless_it_dies(self.guest().call(call)).await.map(drop)
    }
}
