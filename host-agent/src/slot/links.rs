//! The devices, addresses and routes between a slot and its guest.

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;

use berth_proto::wire::{GATEWAY_ADDRESS, GUEST_ADDRESS, PREFIX_LENGTH};
use futures::TryStreamExt;
use rtnetlink::packet_route::link::{InfoData, InfoVeth};
use rtnetlink::{Handle, LinkUnspec, LinkVeth, RouteMessageBuilder};
use tokio_util::task::AbortOnDropHandle;

use super::namespace::Namespace;
use super::{GATEWAY_MAC, GUEST_MAC, TAP_NAME, Wiring};

const VETH_NAME: &str = "veth0";
const GUEST_VETH_NAME: &str = "eth0";

#[derive(Clone, Copy)]
struct End {
    address: Ipv4Addr,
    mac: &'static str,
}

const GATEWAY: End = End {
    address: GATEWAY_ADDRESS,
    mac: GATEWAY_MAC,
};
const GUEST: End = End {
    address: GUEST_ADDRESS,
    mac: GUEST_MAC,
};

impl End {
    fn mac_bytes(self) -> io::Result<Vec<u8>> {
        hex::decode(self.mac.replace(':', "")).map_err(io::Error::other)
    }
}

pub async fn connect(
    slot: &Namespace,
    guest_side: Option<&Namespace>,
    wiring: Wiring,
) -> io::Result<()> {
    let near = Netlink::open(slot)?;
    if let Wiring::Tap { owner } = wiring {
        slot.within(|| make_tap(owner))?;
        near.configure(TAP_NAME, GATEWAY, GUEST).await?;
    }
    if let Some(guest_side) = guest_side {
        near.make_veth(guest_side).await?;
        near.configure(VETH_NAME, GATEWAY, GUEST).await?;
        let far = Netlink::open(guest_side)?;
        far.configure(GUEST_VETH_NAME, GUEST, GATEWAY).await?;
        far.route_all_through(GATEWAY.address).await?;
    }
    Ok(())
}

/// A routing socket in one namespace.
struct Netlink {
    handle: Handle,
    _connection: AbortOnDropHandle<()>,
}

impl Netlink {
    fn open(namespace: &Namespace) -> io::Result<Self> {
        let (connection, handle, _) = namespace.within(rtnetlink::new_connection)?;
        Ok(Self {
            handle,
            _connection: AbortOnDropHandle::new(tokio::spawn(connection)),
        })
    }

    /// The peer is born in its namespace, since moving a device waits for an RCU grace period.
    async fn make_veth(&self, peer_namespace: &Namespace) -> io::Result<()> {
        let peer = LinkUnspec::new_with_name(GUEST_VETH_NAME)
            .setns_by_fd(peer_namespace.as_raw_fd())
            .build();
        let pair = LinkVeth::new(VETH_NAME, GUEST_VETH_NAME)
            .set_info_data(InfoData::Veth(InfoVeth::Peer(peer)))
            .build();
        let request = self.handle.link().add(pair);
        request.execute().await.map_err(io::Error::other)
    }

    async fn configure(&self, name: &str, own: End, other: End) -> io::Result<()> {
        let device = LinkUnspec::new_with_name(name).address(own.mac_bytes()?);
        for link in [LinkUnspec::new_with_name("lo"), device] {
            let request = self.handle.link().set(link.up().build());
            request.execute().await.map_err(io::Error::other)?;
        }

        let index = self.index_of(name).await?;
        let addresses = self.handle.address();
        let request = addresses.add(index, own.address.into(), PREFIX_LENGTH);
        request.execute().await.map_err(io::Error::other)?;

        // An ARP request that a starting or frozen guest misses is repeated only after a second.
        let request = self.handle.neighbours().add(index, other.address.into());
        let request = request.link_layer_address(&other.mac_bytes()?);
        request.execute().await.map_err(io::Error::other)
    }

    async fn index_of(&self, name: &str) -> io::Result<u32> {
        let mut links = self.handle.link().get().match_name(name).execute();
        let link = links.try_next().await.map_err(io::Error::other)?;
        Ok(link.ok_or(io::ErrorKind::NotFound)?.header.index)
    }

    async fn route_all_through(&self, gateway: Ipv4Addr) -> io::Result<()> {
        let route = RouteMessageBuilder::<Ipv4Addr>::new().gateway(gateway);
        let request = self.handle.route().add(route.build());
        request.execute().await.map_err(io::Error::other)
    }
}

/// Makes a tap device that lasts as long as the calling thread's namespace.
#[expect(unsafe_code, reason = "no safe wrapper for the tun ioctls")]
fn make_tap(owner: u32) -> io::Result<()> {
    let tun = File::options()
        .read(true)
        .write(true)
        .open("/dev/net/tun")?;
    let flags = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR;
    // SAFETY: `ifreq` is plain data, for which all zeroes is a valid value.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_ifru.ifru_flags = flags.try_into().map_err(io::Error::other)?;
    for (place, byte) in request.ifr_name.iter_mut().zip(TAP_NAME.bytes()) {
        *place = libc::c_char::from_ne_bytes([byte]);
    }
    let (fd, owner) = (tun.as_raw_fd(), libc::c_ulong::from(owner));
    // SAFETY: TUNSETIFF reads and writes one `ifreq`; the other two take a plain number.
    let failed = unsafe {
        libc::ioctl(fd, libc::TUNSETIFF, &raw mut request) < 0
            || libc::ioctl(fd, libc::TUNSETOWNER, owner) < 0
            || libc::ioctl(fd, libc::TUNSETPERSIST, libc::c_ulong::from(true)) < 0
    };
    if failed {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}
