//! Files, found by handle or by one name in a directory. No symlink is ever followed.
#![expect(unsafe_code, reason = "no safe wrappers for file handles")]

use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use nfs3_types::nfs3::{
    Nfs3Option, fattr3, filename3, ftype3, nfs_fh3, nfsstat3, nfstime3, post_op_attr, specdata3,
    wcc_data, writeverf3,
};
use nix::errno::Errno;
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use nix::sys::time::TimeSpec;
use nix::unistd::syncfs;

use crate::volumes::content::PERMISSION_BITS;
use crate::volumes::images::BLOCK_BYTES;
use crate::volumes::sys::owned;

/// ext4's handles: an inode's number and its generation.
const HANDLE_BYTES: u32 = 8;
const HANDLE_KIND: i32 = 1;

pub struct Fault(pub nfsstat3);

pub type Result<T> = std::result::Result<T, Fault>;

impl From<Errno> for Fault {
    fn from(error: Errno) -> Self {
        use nfsstat3::*;
        Self(match error {
            Errno::EPERM => NFS3ERR_PERM,
            Errno::ENOENT => NFS3ERR_NOENT,
            Errno::EACCES => NFS3ERR_ACCES,
            Errno::EEXIST => NFS3ERR_EXIST,
            Errno::EXDEV => NFS3ERR_XDEV,
            Errno::ENOTDIR => NFS3ERR_NOTDIR,
            Errno::EISDIR => NFS3ERR_ISDIR,
            Errno::EINVAL | Errno::ELOOP => NFS3ERR_INVAL,
            Errno::EFBIG => NFS3ERR_FBIG,
            Errno::ENOSPC => NFS3ERR_NOSPC,
            Errno::EROFS => NFS3ERR_ROFS,
            Errno::EMLINK => NFS3ERR_MLINK,
            Errno::ENAMETOOLONG => NFS3ERR_NAMETOOLONG,
            Errno::ENOTEMPTY => NFS3ERR_NOTEMPTY,
            Errno::ESTALE => NFS3ERR_STALE,
            _ => NFS3ERR_IO,
        })
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Errno::try_from(error).unwrap_or(Errno::EINVAL).into()
    }
}

/// The kernel's `file_handle`.
#[repr(C)]
struct KernelHandle {
    length: u32,
    kind: i32,
    bytes: [u8; HANDLE_BYTES as usize],
}

impl KernelHandle {
    fn new(bytes: [u8; HANDLE_BYTES as usize]) -> Self {
        Self {
            length: HANDLE_BYTES,
            kind: HANDLE_KIND,
            bytes,
        }
    }

    /// A handle leads only to a file of the filesystem that `volume` is on, whatever its bytes.
    fn open(&self, volume: &File, flags: OFlag) -> Result<File> {
        let (fd, handle) = (volume.as_raw_fd(), std::ptr::from_ref(self));
        let call = libc::SYS_open_by_handle_at;
        // SAFETY: `handle` is as long as it says, and the call gives a new descriptor.
        Ok(unsafe { owned(libc::syscall(call, fd, handle, flags.bits())) }?.into())
    }
}

pub struct Exports {
    roots: Vec<File>,
    /// New for each server, which makes clients resend what they wrote and never committed.
    pub verifier: writeverf3,
}

impl Exports {
    pub fn open(mounts: &[OwnedFd]) -> nix::Result<Self> {
        let open = |mount| openat(mount, ".", OFlag::O_DIRECTORY, Mode::empty()).map(File::from);
        Ok(Self {
            roots: mounts.iter().map(open).collect::<nix::Result<_>>()?,
            verifier: writeverf3(rand::random()),
        })
    }

    pub fn root(&self, index: u8) -> Result<Node<'_>> {
        let volume = self.volume(index)?;
        Node::new(volume, index, volume.try_clone()?)
    }

    /// A handle is the volume's place in the sandbox's list, and then the filesystem's own handle.
    pub fn find(&self, handle: &nfs_fh3) -> Result<Node<'_>> {
        let malformed = || Fault(nfsstat3::NFS3ERR_BADHANDLE);
        let (&index, bytes) = handle.data.split_first().ok_or_else(malformed)?;
        let handle = KernelHandle::new(bytes.try_into().map_err(|_| malformed())?);
        let volume = self.volume(index)?;
        Node::new(volume, index, handle.open(volume, OFlag::O_PATH)?)
    }

    fn volume(&self, index: u8) -> Result<&File> {
        let volume = self.roots.get(usize::from(index));
        volume.ok_or(Fault(nfsstat3::NFS3ERR_BADHANDLE))
    }
}

pub struct Node<'a> {
    pub volume: &'a File,
    index: u8,
    /// Good for naming the file and asking about it, not for its content.
    pub place: File,
    /// As it was when found.
    pub metadata: Metadata,
}

impl<'a> Node<'a> {
    fn new(volume: &'a File, index: u8, place: File) -> Result<Self> {
        Ok(Self {
            metadata: place.metadata()?,
            volume,
            index,
            place,
        })
    }

    /// At the volume's root, `..` is the root again.
    pub fn child(&self, name: &OsStr) -> Result<Self> {
        let flags = OFlag::O_PATH | OFlag::O_NOFOLLOW;
        let place = openat(&self.place, name, flags, Mode::empty())?;
        Self::new(self.volume, self.index, place.into())
    }

    /// The kernel refuses to open a symlink this way.
    pub fn open(&self, flags: OFlag) -> Result<File> {
        let flags = flags | OFlag::O_NONBLOCK | OFlag::O_NOFOLLOW;
        self.kernel_handle()?.open(self.volume, flags)
    }

    /// Clients take every change but a write as being on the disk once it is answered.
    pub fn sync(&self) -> Result<()> {
        match self.metadata.is_symlink() {
            true => Ok(syncfs(self.volume)?),
            false => Ok(self.open(OFlag::O_RDONLY)?.sync_all()?),
        }
    }

    pub fn handle(&self) -> Result<nfs_fh3> {
        let bytes = [&[self.index][..], &self.kernel_handle()?.bytes].concat();
        Ok(nfs_fh3 { data: bytes.into() })
    }

    fn kernel_handle(&self) -> Result<KernelHandle> {
        let (mut handle, mut mount_id) = (KernelHandle::new(Default::default()), 0_i32);
        let (fd, itself) = (self.place.as_raw_fd(), c"".as_ptr());
        let (into, mount_id) = (&raw mut handle, &raw mut mount_id);
        let (call, flags) = (libc::SYS_name_to_handle_at, libc::AT_EMPTY_PATH);
        // SAFETY: `into` has the room that it says, and `mount_id` is an int.
        Errno::result(unsafe { libc::syscall(call, fd, itself, into, mount_id, flags) })?;
        Ok(handle)
    }

    pub fn set_times(&self, accessed: TimeSpec, modified: TimeSpec) -> Result<()> {
        let times = [*accessed.as_ref(), *modified.as_ref()];
        let (fd, itself) = (self.place.as_raw_fd(), c"".as_ptr());
        // SAFETY: `itself` is a C string, and `times` holds the two that the call reads.
        Errno::result(unsafe { libc::utimensat(fd, itself, times.as_ptr(), libc::AT_EMPTY_PATH) })?;
        Ok(())
    }

    /// As they are now.
    pub fn attributes(&self) -> Result<fattr3> {
        let metadata = self.place.metadata()?;
        Ok(fattr3 {
            type_: match metadata.file_type() {
                kind if kind.is_dir() => ftype3::NF3DIR,
                kind if kind.is_symlink() => ftype3::NF3LNK,
                _ => ftype3::NF3REG,
            },
            mode: metadata.mode() & PERMISSION_BITS,
            nlink: metadata.nlink().try_into().unwrap_or(u32::MAX),
            uid: metadata.uid(),
            gid: metadata.gid(),
            size: metadata.len(),
            used: metadata.blocks() * BLOCK_BYTES,
            rdev: specdata3::default(),
            fsid: u64::from(self.index) + 1,
            fileid: metadata.ino(),
            atime: time(metadata.atime(), metadata.atime_nsec()),
            mtime: time(metadata.mtime(), metadata.mtime_nsec()),
            ctime: time(metadata.ctime(), metadata.ctime_nsec()),
        })
    }

    pub fn after(&self) -> post_op_attr {
        self.attributes().map_or(Nfs3Option::None, Nfs3Option::Some)
    }

    /// Without the state before, since another sandbox may have changed the file in between.
    pub fn change(&self) -> wcc_data {
        wcc_data {
            before: Nfs3Option::None,
            after: self.after(),
        }
    }
}

/// One name: a slash would make a path of it, along which symlinks are followed.
pub fn name<'a>(name: &'a filename3) -> Result<&'a OsStr> {
    let bytes = name.as_ref();
    match bytes.is_empty() || bytes.contains(&b'/') {
        true => Err(Errno::EACCES.into()),
        false => Ok(OsStr::from_bytes(bytes)),
    }
}

fn time(seconds: i64, nanos: i64) -> nfstime3 {
    nfstime3 {
        seconds: seconds.max(0).try_into().unwrap_or(u32::MAX),
        nseconds: nanos.try_into().unwrap_or(0),
    }
}
