//! System calls that have no safe wrapper in `std` or `nix`.
#![expect(unsafe_code, reason = "this module makes the missing wrappers")]

use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::{io, ptr};

use nix::errno::Errno;
use nix::sys::signal::Signal;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, UnixCredentials, recvmsg};
use nix::unistd::Pid;

use crate::accounts::Account;

/// Gives the calling thread, and no other, the account's rights over files. Its real ID stays
/// root's, so the user can neither signal nor trace it. glibc's wrappers change every thread.
pub fn restrict_thread_to(account: &Account) -> nix::Result<()> {
    const KEEP: libc::uid_t = libc::uid_t::MAX;
    let groups = &account.groups;
    // SAFETY: the only pointer is to `groups`, which has the length given.
    unsafe {
        Errno::result(libc::syscall(
            libc::SYS_setgroups,
            groups.len(),
            groups.as_ptr(),
        ))?;
        Errno::result(libc::syscall(libc::SYS_setresgid, KEEP, account.gid, KEEP))?;
        Errno::result(libc::syscall(libc::SYS_setresuid, KEEP, account.uid, KEEP))?;
    }
    Ok(())
}

/// Collects one ended child, if there is any. `nix` loses those killed by a real-time signal.
pub fn reap_one() -> Option<(Pid, ExitStatus)> {
    let mut status = 0;
    // SAFETY: `status` is writable.
    let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) };
    (pid > 0).then(|| (Pid::from_raw(pid), ExitStatus::from_raw(status)))
}

pub fn resident_set_limit(pid: Pid) -> nix::Result<u64> {
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: `limit` is writable, and a null new limit changes nothing.
    let result = unsafe { libc::prlimit(pid.as_raw(), libc::RLIMIT_RSS, ptr::null(), &mut limit) };
    Errno::result(result).map(|_| limit.rlim_cur)
}

/// Undoes every inherited `SIG_IGN`, and Rust's own for SIGPIPE, since `exec` would pass them on.
pub fn reset_signal_actions() {
    for signal in 1..=libc::SIGRTMAX() {
        // SAFETY: the default action runs no code of ours.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
}

/// Short-lived threads would each leave a heap behind.
pub fn share_one_heap() {
    // SAFETY: takes only numbers.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

/// Reads without first zeroing the buffer, which is far larger than most reads.
pub fn read_into(source: BorrowedFd, buffer: &mut tokio::io::ReadBuf) -> nix::Result<usize> {
    // SAFETY: the kernel writes within the unfilled part and leaves nothing undefined there, and
    // only the bytes that it wrote are then taken for initialised.
    unsafe {
        let room = buffer.unfilled_mut();
        let length = libc::read(source.as_raw_fd(), room.as_mut_ptr().cast(), room.len());
        let length = Errno::result(length)?.cast_unsigned();
        buffer.assume_init(length);
        buffer.advance(length);
        Ok(length)
    }
}

/// Takes a waiting connection. It does not block, and neither will the connection.
pub fn accept(listener: BorrowedFd) -> nix::Result<(OwnedFd, Ipv4Addr)> {
    let flags = libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
    let mut length = libc::socklen_t::try_from(size_of::<libc::sockaddr_in>()).unwrap_or(0);
    // SAFETY: all zeroes is a valid `sockaddr_in`, of which the kernel writes at most `length`
    // bytes. The descriptor is new, and nothing else owns it.
    unsafe {
        let mut peer: libc::sockaddr_in = std::mem::zeroed();
        let place = (&raw mut peer).cast();
        let fd = libc::accept4(listener.as_raw_fd(), place, &raw mut length, flags);
        let connection = OwnedFd::from_raw_fd(Errno::result(fd)?);
        Ok((connection, u32::from_be(peer.sin_addr.s_addr).into()))
    }
}

pub fn set_window_size(terminal: BorrowedFd, cols: u16, rows: u16) -> nix::Result<()> {
    let size = libc::winsize {
        ws_row: rows,
        ws_col: cols,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    // SAFETY: TIOCSWINSZ reads one `winsize`.
    Errno::result(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCSWINSZ, &size) }).map(drop)
}

/// Mixes the seed into the kernel's pool, and makes the generator use it at once.
pub fn reseed(random_device: BorrowedFd, seed: &[u8]) -> nix::Result<()> {
    const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
    const RNDRESEEDCRNG: libc::Ioctl = 0x5207;
    const BLOCK_BYTES: u8 = 32;
    #[repr(C)]
    struct PoolInfo {
        entropy_bits: libc::c_int,
        length: libc::c_int,
        bytes: [u8; BLOCK_BYTES as usize],
    }
    let device = random_device.as_raw_fd();
    for block in seed.chunks(BLOCK_BYTES.into()) {
        let mut info = PoolInfo {
            entropy_bits: libc::c_int::from(BLOCK_BYTES) * 8,
            length: BLOCK_BYTES.into(),
            bytes: Default::default(),
        };
        info.bytes[..block.len()].copy_from_slice(block);
        // SAFETY: `info` is a `rand_pool_info` followed by the `length` bytes that it announces.
        Errno::result(unsafe { libc::ioctl(device, RNDADDENTROPY, &info) })?;
    }
    // SAFETY: takes no argument.
    Errno::result(unsafe { libc::ioctl(device, RNDRESEEDCRNG, 0) }).map(drop)
}

/// Reads one byte from a Unix socket, with the descriptors and the sender's identity beside it.
pub fn receive_descriptors(
    socket: BorrowedFd,
) -> io::Result<(Vec<OwnedFd>, Option<UnixCredentials>)> {
    // With room for all that the kernel lets one message carry, none is received unseen.
    const MOST_PER_MESSAGE: usize = 253;
    let mut space = nix::cmsg_space!([libc::c_int; MOST_PER_MESSAGE], UnixCredentials);
    let mut byte = [0];
    let mut buffers = [io::IoSliceMut::new(&mut byte)];
    let flags = MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut buffers, Some(&mut space), flags)?;
    let (mut descriptors, mut sender) = (Vec::new(), None);
    for control in message.cmsgs()? {
        match control {
            ControlMessageOwned::ScmRights(received) => {
                // SAFETY: the kernel has just made these descriptors, and nothing else owns them.
                descriptors.extend(
                    received
                        .iter()
                        .map(|fd| unsafe { OwnedFd::from_raw_fd(*fd) }),
                );
            }
            ControlMessageOwned::ScmCredentials(credentials) => sender = Some(credentials),
            _ => {}
        }
    }
    Ok((descriptors, sender))
}

pub fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeroes is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as libc::c_int, ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}
