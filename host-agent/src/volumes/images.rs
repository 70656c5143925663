//! The files under the volume root, which several hosts may share.
//!
//! `<id>.ext4` is a volume, and is mounted only under an exclusive lock on it. `<id>.holder` names
//! the host and loop device that took the lock last; it only tells others where to ask.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::thread::sleep;
use std::time::{Duration, Instant};

use berth_model::HostId;
use berth_model::volume::VolumeId;
use cap_std::fs::Dir;

use super::VolumeError;
use super::content::DEFAULT_OWNER;
use super::sys::LoopDevice;
use crate::driver::ignore_missing;
use crate::lock;

const IMAGE: &str = "ext4";
const HOLDER: &str = "holder";
/// For a lock whose holder is just coming or going.
const LOCK_WAIT: Duration = Duration::from_secs(5);
const LOCK_POLL: Duration = Duration::from_millis(20);
/// One file for each 8 KiB, and no blocks kept back for root. A new sparse file reads as zeros, so
/// nothing needs wiping.
const FORMAT_OPTIONS: &str =
    "-q -F -t ext4 -b 4096 -I 256 -i 8192 -m 0 -E lazy_journal_init=1,lazy_itable_init=1,nodiscard";

/// Every method blocks.
pub struct Images {
    host: HostId,
    dir: PathBuf,
    /// So that none of this host's threads reads a note that another is about to replace.
    locking: Mutex<()>,
}

enum Standing {
    /// Nobody else had it, and this file now has the lock.
    Free(File),
    Here(LoopDevice),
}

impl Images {
    pub fn new(host: HostId, dir: PathBuf) -> Self {
        let locking = Mutex::default();
        Self { host, dir, locking }
    }

    pub fn format(&self, id: VolumeId, size_mib: u32) -> Result<(), VolumeError> {
        let path = self.path(id, IMAGE);
        let make = || {
            (DirBuilder::new().recursive(true).mode(0o700)).create(&self.dir)?;
            let image = (File::options().write(true).create_new(true).mode(0o600)).open(&path)?;
            image.set_len(u64::from(size_mib) << 20)?;
            let mut command = Command::new("mke2fs");
            command.args(FORMAT_OPTIONS.split(' ')).arg(&path);
            let output = command.stdin(Stdio::null()).output();
            let output = output.map_err(|error| io::Error::other(format!("mke2fs: {error}")))?;
            if !output.status.success() {
                let complaint = String::from_utf8_lossy(&output.stderr);
                return Err(io::Error::other(complaint.trim()));
            }
            File::open(&self.dir)?.sync_all()
        };
        make().map_err(VolumeError::during("format the volume"))?;
        let root = Dir::from(self.mount(id, false)?);
        let furnish = || {
            root.remove_dir("lost+found")?;
            let root = root.open(".")?.into_std();
            std::os::unix::fs::fchown(&root, Some(DEFAULT_OWNER), Some(DEFAULT_OWNER))?;
            // Templates differ in their users.
            root.set_permissions(Permissions::from_mode(0o777))?;
            root.sync_all()
        };
        furnish().map_err(VolumeError::during("prepare the volume"))
    }

    /// A new mount of the volume, as the descriptor of its root.
    pub fn mount(&self, id: VolumeId, read_only: bool) -> Result<OwnedFd, VolumeError> {
        let device = self.settle(id, |standing| match standing {
            Standing::Here(device) => Ok(device),
            Standing::Free(image) => {
                let device = LoopDevice::bind(&image)
                    .map_err(VolumeError::during("bind the volume to a loop device"))?;
                let note = format!("{} {}\n", self.host, device.number);
                fs::write(self.path(id, HOLDER), note)
                    .map_err(VolumeError::during("note the volume's holder"))?;
                Ok(device)
            }
        })?;
        let mounted = device.mount(read_only);
        mounted.map_err(VolumeError::during("mount the volume"))
    }

    /// Fails with the host that has the volume mounted, even if that is this one.
    pub fn check_free(&self, id: VolumeId) -> Result<(), VolumeError> {
        self.settle(id, |standing| match standing {
            Standing::Here(_) => Err(VolumeError::HeldBy(self.host)),
            Standing::Free(_) => Ok(()),
        })
    }

    /// Repeatable. What this host still has mounted lives on, nameless, until it is closed.
    pub fn destroy(&self, id: VolumeId) -> Result<(), VolumeError> {
        match self.settle(id, |_| Ok(())) {
            Ok(()) | Err(VolumeError::Missing) => {}
            Err(error) => return Err(error),
        }
        let remove = |kind| ignore_missing(fs::remove_file(self.path(id, kind)));
        let removed = remove(HOLDER).and_then(|()| remove(IMAGE));
        removed.map_err(VolumeError::during("delete the volume"))
    }

    /// Finds out who has the volume, and acts on that unless it is another host.
    fn settle<T>(
        &self,
        id: VolumeId,
        act: impl Fn(Standing) -> Result<T, VolumeError>,
    ) -> Result<T, VolumeError> {
        let give_up = Instant::now() + LOCK_WAIT;
        loop {
            let turn = lock(&self.locking);
            match self.standing(id) {
                Err(VolumeError::Locked) if Instant::now() < give_up => drop(turn),
                standing => return act(standing?),
            }
            sleep(LOCK_POLL);
        }
    }

    fn standing(&self, id: VolumeId) -> Result<Standing, VolumeError> {
        let opened = (File::options().read(true).write(true)).open(self.path(id, IMAGE));
        let image = opened.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => VolumeError::Missing,
            _ => VolumeError::during("open the volume's image")(error),
        })?;
        match image.try_lock() {
            Ok(()) => return Ok(Standing::Free(image)),
            Err(TryLockError::WouldBlock) => {}
            Err(error) => return Err(VolumeError::during("lock the volume's image")(error)),
        }
        match self.holder(id).ok_or(VolumeError::Locked)? {
            (host, _) if host != self.host => Err(VolumeError::HeldBy(host)),
            (_, number) => (image.metadata().ok())
                .and_then(|image| LoopDevice::bound_to(number, &image))
                .map(Standing::Here)
                .ok_or(VolumeError::Locked),
        }
    }

    fn holder(&self, id: VolumeId) -> Option<(HostId, u32)> {
        let note = fs::read_to_string(self.path(id, HOLDER)).ok()?;
        let (host, number) = note.strip_suffix('\n')?.split_once(' ')?;
        Some((host.parse().ok()?, number.parse().ok()?))
    }

    fn path(&self, id: VolumeId, kind: &str) -> PathBuf {
        self.dir.join(format!("{id}.{kind}"))
    }
}
