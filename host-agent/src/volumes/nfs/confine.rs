//! Gives up everything that serving its volumes does not need, before any request is read.
//!
//! The server is not root. It keeps the capabilities that let it store files for any of the guest's
//! users and open them by handle, and its root is empty: they reach no file but its volumes'.
#![expect(
    unsafe_code,
    reason = "no safe wrappers for capset and inherited descriptors"
)]

use std::os::fd::OwnedFd;

use berth_gateway::SystemCalls;
use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::Signal;
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Gid, Uid, chroot, fchdir, getppid, setgroups, setresgid, setresuid};

use super::{Failure, MOUNTS_VARIABLE};
use crate::volumes::sys::{detached_mount, owned};

/// Next to the gateway's, and like it no account's.
const USER_ID: u32 = 65_529;
/// CHOWN, DAC_OVERRIDE, DAC_READ_SEARCH, FOWNER and FSETID.
const FILE_CAPABILITIES: u32 = 0b1_1111;
const CAPABILITY_VERSION: u32 = 0x2008_0522;
/// The decoder allocates whatever length a request declares. Past this the server ends, which
/// holds up nobody but the guest that sent it.
const MAX_MEMORY_BYTES: u64 = 128 << 20;

#[rustfmt::skip]
const SYSTEM_CALLS: &[libc::c_long] = &[
    // Memory, threads and signals.
    libc::SYS_brk, libc::SYS_madvise, libc::SYS_mmap, libc::SYS_mprotect, libc::SYS_mremap,
    libc::SYS_munmap, libc::SYS_exit, libc::SYS_exit_group, libc::SYS_futex, libc::SYS_gettid,
    libc::SYS_rseq, libc::SYS_set_robust_list, libc::SYS_sched_getaffinity,
    libc::SYS_restart_syscall, libc::SYS_rt_sigaction, libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn, libc::SYS_sigaltstack,
    // Connections.
    libc::SYS_accept4, libc::SYS_recvfrom, libc::SYS_sendto, libc::SYS_setsockopt,
    // Files.
    libc::SYS_close, libc::SYS_fchmod, libc::SYS_fchownat, libc::SYS_syncfs, libc::SYS_fstat,
    libc::SYS_fstatfs, libc::SYS_fsync, libc::SYS_ftruncate, libc::SYS_getdents64,
    libc::SYS_linkat, libc::SYS_lseek, libc::SYS_mkdirat, libc::SYS_name_to_handle_at,
    libc::SYS_newfstatat, libc::SYS_openat, libc::SYS_pread64, libc::SYS_pwrite64,
    libc::SYS_readlinkat, libc::SYS_renameat, libc::SYS_statx, libc::SYS_symlinkat,
    libc::SYS_unlinkat, libc::SYS_utimensat, libc::SYS_write,
];

pub fn inherited_mounts() -> Result<Vec<OwnedFd>, Failure> {
    let numbers = std::env::var(MOUNTS_VARIABLE).map_err(|_| "only the host agent can start it")?;
    // SAFETY: the parent left each of these open for this process, and named it once.
    let take = |number: &str| Ok(unsafe { owned(number.parse()?) }?);
    numbers.split(' ').map(take).collect()
}

pub fn confine() -> Result<(), Failure> {
    let parent = getppid();
    let nothing = detached_mount(c"tmpfs", &[], true)?;
    fchdir(&nothing)?;
    chroot(".")?;
    umask(Mode::empty());
    setrlimit(Resource::RLIMIT_DATA, MAX_MEMORY_BYTES, MAX_MEMORY_BYTES)?;
    become_user()?;
    // After the change of user, which resets both.
    prctl::set_dumpable(false)?;
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    if getppid() != parent {
        return Err("the host agent has gone".into());
    }
    prctl::set_name(c"berth-nfs")?;
    prctl::set_no_new_privs()?;
    restrict_system_calls()
}

fn become_user() -> Result<(), Failure> {
    let (user, group) = (Uid::from_raw(USER_ID), Gid::from_raw(USER_ID));
    prctl::set_keepcaps(true)?;
    setgroups(&[])?;
    setresgid(group, group, group)?;
    setresuid(user, user, user)?;
    let header = [CAPABILITY_VERSION, 0];
    // Effective, permitted and inheritable, for the low and then the high 32 capabilities.
    let sets = [[FILE_CAPABILITIES, FILE_CAPABILITIES, 0], [0; 3]];
    // SAFETY: both arrays have the layout that this version of the call reads.
    Errno::result(unsafe { libc::syscall(libc::SYS_capset, header.as_ptr(), sets.as_ptr()) })?;
    Ok(())
}

fn restrict_system_calls() -> Result<(), Failure> {
    let calls = SystemCalls::only(SYSTEM_CALLS)
        .and_threads()
        // Its other commands can send signals.
        .and_if_equal(libc::SYS_fcntl, 1, libc::F_DUPFD_CLOEXEC.try_into()?)
        .and_if_equal(libc::SYS_fcntl, 1, libc::F_GETFD.try_into()?)
        // Negative descriptors stand for the kernel's own filesystems.
        .and_unless_negative(libc::SYS_open_by_handle_at, 0);
    Ok(calls.enforce()?)
}
