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
const CALLS_AT_ONCE_PER_VOLUME: usize = 16;

#[derive(Debug, thiserror::Error)]
pub enum VolumeError {
    #[error("a volume is in use on the host {0}")]
    HeldBy(HostId),
    #[error("the volume's image is locked by another program, such as a backup; try again")]
    Locked,
    #[error("the volume's image is not in this host's volume_dir, which all hosts must share")]
    Missing,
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
        Self::unavailable(error.to_string())
    }
}

/// A volume that is mounted for calls on its content.
struct Held {
    mount: OwnedFd,
    calls: Arc<Semaphore>,
    last_used: Mutex<Instant>,
}

pub(crate) struct Volumes {
    images: Arc<Images>,
    held: Mutex<HashMap<VolumeId, Arc<Held>>>,
    calls: Arc<Semaphore>,
}

impl Volumes {
    pub fn new(host: HostId, dir: PathBuf) -> Self {
        Self {
            images: Arc::new(Images::new(host, dir)),
            held: Mutex::default(),
            calls: Arc::new(Semaphore::new(CALLS_AT_ONCE)),
        }
    }

    /// Never returns.
    pub async fn keep_releasing(&self) {
        loop {
            sleep(LINGER_CHECK).await;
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
            calls: Arc::new(Semaphore::new(CALLS_AT_ONCE_PER_VOLUME)),
            last_used: Mutex::new(Instant::now()),
        };
        Ok(lock(&self.held).entry(id).or_insert(Arc::new(held)).clone())
    }

    /// Closes the chosen mounts that no call is using.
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
        let outcome = spawn_blocking(move || work(&images)).await;
        outcome.map_err(VolumeError::during("reach the volume's image"))?
    }
}
