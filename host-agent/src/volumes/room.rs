//! Keeps volumes from filling the disk under them, since their sizes may add up to more.
//!
//! They stop at twice the host's reserve, so that no other sandbox is refused or ended for them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use berth_model::volume::VolumeId;
use tokio::time::sleep;

use super::Volumes;
use crate::registry::Registry;
use crate::sandbox::Sandbox;

pub const RESERVES_KEPT_FREE: u64 = 2;
const INTERVAL: Duration = Duration::from_millis(500);
/// What a volume may still grow by once room has run out, as a journal or a log does.
const GRACE_BYTES: u64 = 16 << 20;

impl Volumes {
    /// Never returns. While there is no room, it ends the writers of any volume that grows.
    pub async fn keep_watch(&self, registry: &Registry) {
        let mut while_room_lasted = HashMap::<VolumeId, u64>::new();
        loop {
            sleep(INTERVAL).await;
            let writers = writers(registry);
            while_room_lasted.retain(|id, _| writers.contains_key(id));
            if writers.is_empty() {
                continue;
            }
            let ids: Vec<_> = writers.keys().copied().collect();
            let measured = self.on_images(move |images| {
                let sizes = ids.into_iter().map(|id| (id, images.disk_bytes(id)));
                Ok((HashMap::from_iter(sizes), images.check_room().is_ok()))
            });
            match measured.await {
                Ok((sizes, true)) => while_room_lasted = sizes,
                Ok((sizes, false)) => {
                    for (id, bytes) in sizes {
                        if bytes > *while_room_lasted.entry(id).or_insert(bytes) + GRACE_BYTES {
                            writers[&id].iter().for_each(|writer| evict(writer, id));
                        }
                    }
                }
                Err(error) => tracing::warn!(%error, "cannot measure volumes"),
            }
        }
    }
}

fn writers(registry: &Registry) -> HashMap<VolumeId, Vec<Arc<Sandbox>>> {
    let mut writers = HashMap::<_, Vec<_>>::new();
    for sandbox in registry.all() {
        for mount in sandbox.volumes.iter().filter(|mount| !mount.read_only) {
            writers
                .entry(mount.volume)
                .or_default()
                .push(sandbox.clone());
        }
    }
    writers
}

fn evict(sandbox: &Sandbox, volume: VolumeId) {
    tracing::warn!(sandbox = %sandbox.id, %volume, "the disk under the volumes is nearly full");
    sandbox.evict(format!(
        "the disk under the volumes was nearly full, and its volume {volume} went on growing"
    ));
}
