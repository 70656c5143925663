//! Loop devices, and mounts that are attached to no path.
#![expect(unsafe_code, reason = "no safe wrappers for these calls")]

use std::ffi::{CStr, CString};
use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::ptr::null;

use nix::errno::Errno;

const LOOP_GET_STATUS64: libc::Ioctl = 0x4C05;
const LOOP_CONFIGURE: libc::Ioctl = 0x4C0A;
const LOOP_CTL_GET_FREE: libc::Ioctl = 0x4C82;
const LO_FLAGS_AUTOCLEAR: u32 = 4;
/// Others on the machine may take a free device first.
const LOOP_ATTEMPTS: usize = 64;

const CLOEXEC: libc::c_uint = 1;
const FSCONFIG_SET_FLAG: libc::c_uint = 0;
const FSCONFIG_SET_STRING: libc::c_uint = 1;
const FSCONFIG_CMD_CREATE: libc::c_uint = 6;
const MOUNT_ATTR_RDONLY: libc::c_uint = 1;
/// No setuid bits and no devices.
const MOUNT_ATTR_NO_PRIVILEGES: libc::c_uint = 2 | 4;
const MOVE_MOUNT_F_EMPTY_PATH: libc::c_uint = 4;

/// The kernel's `loop_info64`.
#[derive(Default)]
#[repr(C)]
struct LoopInfo {
    device: u64,
    inode: u64,
    placement: [u64; 3],
    number_and_encryption: [u32; 3],
    flags: u32,
    names_and_keys: [u64; 22],
}

/// The kernel's `loop_config`.
#[derive(Default)]
#[repr(C)]
struct LoopConfig {
    fd: RawFd,
    block_size: u32,
    info: LoopInfo,
    reserved: [u64; 8],
}

/// It stays bound to its image for as long as it is open or mounted, and no longer.
pub struct LoopDevice {
    pub number: u32,
    _file: File,
}

impl LoopDevice {
    /// The device shares the open image, and so keeps any lock on it.
    pub fn bind(image: &File) -> io::Result<Self> {
        let control = File::open("/dev/loop-control")?;
        let mut config = LoopConfig {
            fd: image.as_raw_fd(),
            ..LoopConfig::default()
        };
        config.info.flags = LO_FLAGS_AUTOCLEAR;
        for _ in 0..LOOP_ATTEMPTS {
            // SAFETY: the request takes no argument.
            let free = unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE) };
            let number = Errno::result(free)?.cast_unsigned();
            let file = (File::options().read(true).write(true)).open(path_of(number))?;
            // SAFETY: `config` has the layout that the request reads.
            let bound = unsafe { libc::ioctl(file.as_raw_fd(), LOOP_CONFIGURE, &raw const config) };
            match Errno::result(bound) {
                Err(Errno::EBUSY) => {}
                Err(error) => return Err(error.into()),
                Ok(_) => {
                    return Ok(Self {
                        number,
                        _file: file,
                    });
                }
            }
        }
        Err(Errno::EBUSY.into())
    }

    /// The device of this number, if it is bound to that very image.
    pub fn bound_to(number: u32, image: &Metadata) -> Option<Self> {
        let file = File::open(path_of(number)).ok()?;
        let mut info = LoopInfo::default();
        // SAFETY: `info` has the layout that the request writes.
        let found = unsafe { libc::ioctl(file.as_raw_fd(), LOOP_GET_STATUS64, &raw mut info) };
        let is_same = found == 0 && (info.device, info.inode) == (image.dev(), image.ino());
        is_same.then_some(Self {
            number,
            _file: file,
        })
    }

    /// All mounts of a device share one filesystem, and each is read-only or not by itself.
    pub fn mount(&self, read_only: bool) -> io::Result<OwnedFd> {
        let source = CString::new(path_of(self.number))?;
        let options = [
            (c"source", Some(&*source)),
            (c"errors", Some(c"remount-ro")),
            // These two keep the image sparse.
            (c"discard", None),
            (c"noinit_itable", None),
        ];
        detached_mount(c"ext4", &options, read_only)
    }
}

fn path_of(number: u32) -> String {
    format!("/dev/loop{number}")
}

/// The descriptor of its root, from which `..` leads nowhere.
pub fn detached_mount(
    kind: &CStr,
    options: &[(&CStr, Option<&CStr>)],
    read_only: bool,
) -> io::Result<OwnedFd> {
    // SAFETY: `kind` is a C string, and the call gives a new descriptor.
    let context = unsafe { owned(libc::syscall(libc::SYS_fsopen, kind.as_ptr(), CLOEXEC)) }?;
    let fd = context.as_raw_fd();
    let configure = |command: libc::c_uint, key: Option<&CStr>, value: Option<&CStr>| {
        let [key, value] = [key, value].map(|text| text.map_or(null(), CStr::as_ptr));
        // SAFETY: each pointer is a C string, or null where the command takes none.
        Errno::result(unsafe { libc::syscall(libc::SYS_fsconfig, fd, command, key, value, 0) })
    };
    for &(key, value) in options {
        let command = value.map_or(FSCONFIG_SET_FLAG, |_| FSCONFIG_SET_STRING);
        configure(command, Some(key), value)?;
    }
    configure(FSCONFIG_CMD_CREATE, None, None)?;
    let attributes = MOUNT_ATTR_NO_PRIVILEGES | if read_only { MOUNT_ATTR_RDONLY } else { 0 };
    // SAFETY: the call takes no pointer, and gives a new descriptor.
    unsafe { owned(libc::syscall(libc::SYS_fsmount, fd, CLOEXEC, attributes)) }
}

/// Puts a detached mount at a path. It does not allocate, so it may follow a fork.
pub fn attach_mount(mount: &OwnedFd, target: &CStr) -> nix::Result<()> {
    let (fd, flags) = (mount.as_raw_fd(), MOVE_MOUNT_F_EMPTY_PATH);
    let (itself, target) = (c"".as_ptr(), target.as_ptr());
    // SAFETY: both pointers are C strings.
    let moved = unsafe {
        libc::syscall(
            libc::SYS_move_mount,
            fd,
            itself,
            libc::AT_FDCWD,
            target,
            flags,
        )
    };
    Errno::result(moved).map(drop)
}

/// # Safety
///
/// `outcome` must come from a system call that gives a new descriptor.
pub unsafe fn owned(outcome: libc::c_long) -> io::Result<OwnedFd> {
    let fd = RawFd::try_from(Errno::result(outcome)?).map_err(io::Error::other)?;
    // SAFETY: the caller vouches that nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

const _: () = assert!(size_of::<LoopInfo>() == 232 && size_of::<LoopConfig>() == 304);
