//! Gives a Linux guest its fixed address and route. An image need not have `ip`.
#![expect(unsafe_code, reason = "no safe wrapper for the interface ioctls")]

use std::ffi::CStr;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::{fs, mem};

use berth_proto::wire::{GATEWAY_ADDRESS, GUEST_ADDRESS, PREFIX_LENGTH};
use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};

use crate::failure::{Context, Result};

const INTERFACE: &CStr = c"eth0";

pub fn configure() -> Result<()> {
    // The link carries only IPv4. The file is missing where the kernel has no IPv6 anyway.
    let _ = fs::write("/proc/sys/net/ipv6/conf/eth0/disable_ipv6", "1");
    let control = socket(
        AddressFamily::Inet,
        SockType::Datagram,
        SockFlag::SOCK_CLOEXEC,
        None,
    )
    .context("open a socket")?;
    let netmask = Ipv4Addr::from_bits(u32::MAX << (32 - PREFIX_LENGTH));
    bring_up(&control, c"lo").context("bring up the loopback")?;
    set_address(&control, libc::SIOCSIFADDR, GUEST_ADDRESS)
        .and_then(|()| set_address(&control, libc::SIOCSIFNETMASK, netmask))
        .and_then(|()| bring_up(&control, INTERFACE))
        .context("configure eth0")?;
    add_default_route(&control).context("add the default route")
}

fn bring_up(control: &OwnedFd, interface: &CStr) -> nix::Result<()> {
    const UP: libc::c_short = 0x1;
    let mut request = request_for(interface);
    request.ifr_ifru.ifru_flags = UP;
    // SAFETY: SIOCSIFFLAGS reads one `ifreq`.
    Errno::result(unsafe { libc::ioctl(control.as_raw_fd(), libc::SIOCSIFFLAGS, &request) })
        .map(drop)
}

fn set_address(control: &OwnedFd, which: libc::Ioctl, address: Ipv4Addr) -> nix::Result<()> {
    let mut request = request_for(INTERFACE);
    request.ifr_ifru.ifru_addr = socket_address(address);
    // SAFETY: both requests that this is called with read one `ifreq`.
    Errno::result(unsafe { libc::ioctl(control.as_raw_fd(), which, &request) }).map(drop)
}

fn add_default_route(control: &OwnedFd) -> nix::Result<()> {
    // SAFETY: `rtentry` is numbers and one pointer that may be null.
    let mut route: libc::rtentry = unsafe { mem::zeroed() };
    route.rt_dst = socket_address(Ipv4Addr::UNSPECIFIED);
    route.rt_genmask = socket_address(Ipv4Addr::UNSPECIFIED);
    route.rt_gateway = socket_address(GATEWAY_ADDRESS);
    route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
    // SAFETY: SIOCADDRT reads one `rtentry`.
    Errno::result(unsafe { libc::ioctl(control.as_raw_fd(), libc::SIOCADDRT, &route) }).map(drop)
}

fn request_for(interface: &CStr) -> libc::ifreq {
    // SAFETY: all zeroes is a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { mem::zeroed() };
    for (slot, byte) in request.ifr_name.iter_mut().zip(interface.to_bytes()) {
        *slot = libc::c_char::from_ne_bytes([*byte]);
    }
    request
}

fn socket_address(address: Ipv4Addr) -> libc::sockaddr {
    let address = nix::sys::socket::SockaddrIn::from(std::net::SocketAddrV4::new(address, 0));
    // SAFETY: `sockaddr_in` is the IPv4 view of `sockaddr`, and has its size.
    unsafe { mem::transmute::<libc::sockaddr_in, libc::sockaddr>(*address.as_ref()) }
}
