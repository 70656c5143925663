//! Gives up everything that carrying traffic does not need, before any of it is read.

use std::ffi::CStr;
use std::io;
use std::path::{Path, PathBuf};

use landlock::{
    ABI, Access, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetStatus, Scope,
    path_beneath_rules,
};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;
use nix::unistd::{Gid, Uid, getppid, setgroups, setresgid, setresuid};

use super::Failure;
use super::seccomp::SystemCalls;
use crate::channel::USER_VARIABLE;

const WANTED_DESCRIPTORS: u64 = 1 << 20;
/// The system's resolver reads its settings and loads its modules from these. Whole folders,
/// since a rule for a file is lost when the file is replaced.
const READABLE: [&str; 4] = ["/etc", "/lib", "/lib64", "/usr/lib"];

#[rustfmt::skip]
const SYSTEM_CALLS: &[libc::c_long] = &[
    // Memory, threads, signals and time.
    libc::SYS_brk, libc::SYS_madvise, libc::SYS_mmap, libc::SYS_mprotect, libc::SYS_mremap,
    libc::SYS_munmap, libc::SYS_exit, libc::SYS_exit_group, libc::SYS_futex, libc::SYS_getpid,
    libc::SYS_gettid, libc::SYS_rseq, libc::SYS_set_robust_list, libc::SYS_sched_getaffinity,
    libc::SYS_sched_yield, libc::SYS_restart_syscall, libc::SYS_rt_sigaction,
    libc::SYS_rt_sigprocmask, libc::SYS_rt_sigreturn, libc::SYS_sigaltstack,
    libc::SYS_clock_gettime, libc::SYS_clock_nanosleep, libc::SYS_gettimeofday,
    libc::SYS_getrandom, libc::SYS_uname,
    // Descriptors.
    libc::SYS_close, libc::SYS_epoll_create1, libc::SYS_epoll_ctl, libc::SYS_epoll_pwait,
    libc::SYS_eventfd2, libc::SYS_fcntl, libc::SYS_fstat, libc::SYS_lseek, libc::SYS_newfstatat,
    libc::SYS_openat, libc::SYS_pipe2, libc::SYS_ppoll, libc::SYS_pread64, libc::SYS_read,
    libc::SYS_readv, libc::SYS_splice, libc::SYS_statx, libc::SYS_write, libc::SYS_writev,
    // Sockets.
    libc::SYS_accept4, libc::SYS_bind, libc::SYS_connect, libc::SYS_getpeername,
    libc::SYS_getsockname, libc::SYS_getsockopt, libc::SYS_recvfrom, libc::SYS_recvmsg,
    libc::SYS_sendmmsg, libc::SYS_sendmsg, libc::SYS_sendto, libc::SYS_setsockopt,
    libc::SYS_shutdown,
    #[cfg(target_arch = "x86_64")] libc::SYS_epoll_wait,
    #[cfg(target_arch = "x86_64")] libc::SYS_poll,
    #[cfg(target_arch = "x86_64")] libc::SYS_stat,
];

/// Returns whether the kernel enforces Landlock.
pub fn confine() -> Result<bool, Failure> {
    let user = std::env::var(USER_VARIABLE).map_err(|_| "only the host agent can start it")?;
    raise_descriptor_limit()?;
    drop_privileges(user.parse()?, c"berth-gateway")?;
    restrict_files()
}

/// For a child of the host agent that has only just started. It keeps its standard streams, becomes
/// `user`, and will die with its parent.
pub fn drop_privileges(user: u32, name: &CStr) -> io::Result<()> {
    let parent = getppid();
    close_inherited_descriptors();
    if Uid::effective().is_root() {
        let (user, group) = (Uid::from_raw(user), Gid::from_raw(user));
        setgroups(&[])?;
        setresgid(group, group, group)?;
        setresuid(user, user, user)?;
    }
    // After the change of user, which resets both.
    prctl::set_dumpable(false)?;
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    if getppid() != parent {
        return Err(io::Error::other("the host agent has gone"));
    }
    prctl::set_name(name)?;
    Ok(prctl::set_no_new_privs()?)
}

/// Comes last, once the runtime has made the descriptors that it needs.
pub fn restrict_system_calls() -> Result<(), Failure> {
    // No Unix sockets, behind which Postgres and the host agent listen.
    let calls = SystemCalls::only(SYSTEM_CALLS)
        .and_threads()
        .and_if_equal(libc::SYS_socket, 0, libc::AF_INET.try_into()?)
        .and_if_equal(libc::SYS_socket, 0, libc::AF_INET6.try_into()?)
        .and_if_equal(libc::SYS_ioctl, 1, libc::FIONREAD)
        .and_if_equal(libc::SYS_ioctl, 1, libc::FIONBIO);
    Ok(calls.enforce()?)
}

#[expect(unsafe_code, reason = "no safe wrapper for close_range")]
fn close_inherited_descriptors() {
    // SAFETY: the process has only just started, so nothing in it owns a descriptor above 2.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
}

fn raise_descriptor_limit() -> nix::Result<()> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let set = |limit| setrlimit(Resource::RLIMIT_NOFILE, limit, limit);
    set(WANTED_DESCRIPTORS).or_else(|_| set(hard))
}

fn restrict_files() -> Result<bool, Failure> {
    let resolver_settings = Path::new(super::resolver::SETTINGS_FILE)
        .canonicalize()
        .ok();
    let its_folder = resolver_settings.and_then(|file| Some(file.parent()?.to_owned()));
    let folders = READABLE.map(PathBuf::from).into_iter().chain(its_folder);
    let status = Ruleset::default()
        .handle_access(AccessFs::from_all(ABI::V6))?
        .scope(Scope::from_all(ABI::V6))?
        .create()?
        .add_rules(path_beneath_rules(folders, AccessFs::ReadFile))?
        .restrict_self()?;
    // Older kernels enforce part of it, which always includes reading and writing files.
    Ok(status.ruleset != RulesetStatus::NotEnforced)
}
