//! The files under the volume root, which several hosts may share.
//!
//! `<id>.ext4` is a volume, and is mounted only under an exclusive lock on it. `<id>.holder` names
//! the host and loop device that took the lock last; it only tells others where to ask.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io;
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::thread::sleep;
use std::time::{Duration, Instant};

use berth_model::HostId;
use berth_model::volume::VolumeId;
use cap_std::fs::Dir;
use nix::sys::statvfs::statvfs;

use super::VolumeError;
use super::content::DEFAULT_OWNER;
use super::sys::LoopDevice;
use crate::driver::ignore_missing;
use crate::lock;

const IMAGE: &str = "ext4";
const HOLDER: &str = "holder";
pub const BLOCK_BYTES: u64 = 512;
/// Where ext4's superblock notes that the kernel has met an error.
const STATE_OFFSET: u64 = 1024 + 58;
const STATE_HAS_ERRORS: u8 = 2;
/// The exit statuses of `e2fsck` that leave a sound filesystem.
const REPAIRED: RangeInclusive<i32> = 0..=3;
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
    kept_free_bytes: u64,
    /// So that none of this host's threads reads a note that another is about to replace.
    /// Volumes are spread over them.
    locking: [Mutex<()>; 32],
}

enum Standing {
    /// Nobody else had it, and this file now has the lock.
    Free(File),
    Here(LoopDevice),
}

impl Images {
    pub fn new(host: HostId, dir: PathBuf, kept_free_bytes: u64) -> Self {
        Self {
            host,
            dir,
            kept_free_bytes,
            locking: Default::default(),
        }
    }

    /// For whatever is about to take more of the disk.
    pub fn check_room(&self) -> Result<(), VolumeError> {
        let disk = statvfs(&self.dir).map_err(VolumeError::during("measure the volumes' disk"))?;
        let has_room = disk.blocks_available() * disk.fragment_size() >= self.kept_free_bytes;
        has_room.then_some(()).ok_or(VolumeError::NoRoom)
    }

    pub fn disk_bytes(&self, id: VolumeId) -> u64 {
        fs::metadata(self.path(id, IMAGE)).map_or(0, |image| image.blocks() * BLOCK_BYTES)
    }

    pub fn format(&self, id: VolumeId, size_mib: u32) -> Result<(), VolumeError> {
        let path = self.path(id, IMAGE);
        let made = (DirBuilder::new().recursive(true).mode(0o700)).create(&self.dir);
        made.map_err(VolumeError::during("make the volumes' folder"))?;
        self.check_room()?;
        let make = || {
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
                self.repair_if_damaged(id, &image)
                    .map_err(VolumeError::during("repair the volume"))?;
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

    /// Writing on to a filesystem that has lost writes would spread the damage.
    fn repair_if_damaged(&self, id: VolumeId, image: &File) -> io::Result<()> {
        let mut state = [0];
        image.read_exact_at(&mut state, STATE_OFFSET)?;
        if state[0] & STATE_HAS_ERRORS == 0 {
            return Ok(());
        }
        tracing::warn!(volume = %id, "checking a volume that has met errors");
        let mut command = Command::new("e2fsck");
        command.arg("-p").arg(self.path(id, IMAGE));
        let status = command.stdin(Stdio::null()).output()?.status;
        match status.code() {
            Some(code) if REPAIRED.contains(&code) => Ok(()),
            _ => Err(io::Error::other("an operator must run e2fsck on its image")),
        }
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
            let turn = lock(&self.locking[usize::from(id.0.as_bytes()[0]) % self.locking.len()]);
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
