//! Volumes on this host: their images, the calls on their content, and their way into guests.
//!
//! A volume is an ext4 image of a fixed size, so the kernel itself keeps its cap. Each user gets a
//! mount of its own that is attached to no path. When the last is closed, by whatever process, the
//! kernel frees the loop device and with it the lock that keeps other hosts away.

mod calls;
mod content;
mod guests;
mod images;
pub mod nfs;
mod room;
mod sys;
mod tree;

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use berth_model::HostId;
use berth_model::volume::VolumeId;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};
use tonic::Status;

pub(crate) use self::calls::answer;
pub(crate) use self::guests::{Mounts, parse_mounts};
pub use self::images::Images;
pub(crate) use self::sys::attach_mount;
use crate::lock;

/// How long a volume stays here after its last call, in case another follows.
const LINGER: Duration = Duration::from_secs(30);
const LINGER_CHECK: Duration = Duration::from_secs(5);
/// Each takes a thread.
const CALLS_AT_ONCE: usize = 128;
const CALLS_AT_ONCE_PER_TEAM: usize = 16;
/// So that a shared filesystem that hangs cannot take all of the host agent's threads.
const IMAGE_TASKS_AT_ONCE: usize = 32;

#[derive(Debug, thiserror::Error)]
pub enum VolumeError {
    #[error("a volume is in use on the host {0}")]
    HeldBy(HostId),
    #[error("the volume's image is locked by another program, such as a backup; try again")]
    Locked,
    #[error("the volume's image is not in this host's volume_dir, which all hosts must share")]
    Missing,
    #[error("the disk under the volumes is nearly full")]
    NoRoom,
    #[error("{action}: {source}")]
    Io {
        action: &'static str,
        source: io::Error,
    },
}

impl VolumeError {
    fn during<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |source| Self::Io {
            action,
            source: source.into(),
        }
    }
}

impl From<VolumeError> for Status {
    fn from(error: VolumeError) -> Self {
        match error {
            VolumeError::NoRoom => Self::out_of_range(error.to_string()),
            _ => Self::unavailable(error.to_string()),
        }
    }
}

/// A volume that stays on this host for as long as a call or a sandbox has this.
struct Held {
    mount: OwnedFd,
    last_used: Mutex<Instant>,
}

pub(crate) struct Volumes {
    images: Arc<Images>,
    held: Mutex<HashMap<VolumeId, Arc<Held>>>,
    calls: Semaphore,
    team_calls: Mutex<HashMap<String, Arc<Semaphore>>>,
    image_tasks: Arc<Semaphore>,
}

impl Volumes {
    pub fn new(host: HostId, dir: PathBuf, reserve_bytes: u64) -> Self {
        let kept_free = reserve_bytes.saturating_mul(room::RESERVES_KEPT_FREE);
        Self {
            images: Arc::new(Images::new(host, dir, kept_free)),
            held: Mutex::default(),
            calls: Semaphore::new(CALLS_AT_ONCE),
            team_calls: Mutex::default(),
            image_tasks: Arc::new(Semaphore::new(IMAGE_TASKS_AT_ONCE)),
        }
    }

    /// Never returns.
    pub async fn keep_releasing(&self) {
        loop {
            sleep(LINGER_CHECK).await;
            lock(&self.team_calls).retain(|_, calls| Arc::strong_count(calls) > 1);
            self.let_go(|_, held| lock(&held.last_used).elapsed() > LINGER)
                .await;
        }
    }

    async fn hold(&self, id: VolumeId) -> Result<Arc<Held>, VolumeError> {
        if let Some(held) = lock(&self.held).get(&id) {
            *lock(&held.last_used) = Instant::now();
            return Ok(held.clone());
        }
        let held = Held {
            mount: self.on_images(move |it| it.mount(id, false)).await?,
            last_used: Mutex::new(Instant::now()),
        };
        Ok(lock(&self.held).entry(id).or_insert(Arc::new(held)).clone())
    }

    /// Closes the chosen mounts that nothing is using.
    async fn let_go(&self, chosen: impl Fn(VolumeId, &Held) -> bool) {
        let idle =
            |id: &VolumeId, held: &mut Arc<Held>| Arc::strong_count(held) == 1 && chosen(*id, held);
        let idle: Vec<_> = lock(&self.held).extract_if(idle).collect();
        if !idle.is_empty() {
            // Closing the last mount writes out all that is cached.
            let _ = spawn_blocking(move || drop(idle)).await;
        }
    }

    async fn on_images<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Images) -> Result<T, VolumeError> + Send + 'static,
    ) -> Result<T, VolumeError> {
        let images = self.images.clone();
        let turn = self.image_tasks.clone().acquire_owned().await;
        let outcome = spawn_blocking(move || {
            let _turn = turn;
            work(&images)
        })
        .await;
        outcome.map_err(VolumeError::during("reach the volume's image"))?
    }
}
