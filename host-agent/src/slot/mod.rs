//! A machine's network slot: a namespace whose only link leads to the guest.
//!
//! There is no uplink, so a guest reaches nothing but the sockets that the host opens in its slot.
//! A slot serves one machine and is never used again.

mod firewall;
mod links;
mod namespace;
mod spares;

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::{fs, io};

use socket2::{Domain, Socket, Type};

use crate::driver::{DriverError, IoContext, MachineId, blocking};
use crate::guest::Link;
pub use namespace::Namespace;
pub use spares::Spares;

pub const TAP_NAME: &str = "tap0";
/// Fixed, because a restored guest remembers both addresses.
pub const GUEST_MAC: &str = "02:be:00:00:00:02";
pub const GATEWAY_MAC: &str = "02:be:00:00:00:01";

/// What kind of link leads to the guest.
#[derive(Clone, Copy, Debug)]
pub enum Wiring {
    /// A veth pair, whose other end is set up as the guest's `eth0` in a second namespace.
    Veth,
    /// The device [`TAP_NAME`], which the user `owner` may open.
    Tap { owner: u32 },
}

#[derive(Debug)]
pub struct Slot {
    path: PathBuf,
    namespace: Namespace,
    guest_side: Option<Namespace>,
}

/// A slot that is wired up, and is no machine's yet.
struct Unnamed {
    namespace: Namespace,
    guest_side: Option<Namespace>,
}

impl Unnamed {
    async fn make(wiring: Wiring) -> Result<Self, DriverError> {
        let made = blocking(move || Ok((gateway_side()?, guest_side(wiring)?))).await;
        let (namespace, guest_side) = made.context("make a network namespace")?;
        let link = async {
            let made = links::connect(&namespace, guest_side.as_ref(), wiring).await;
            made.context("link the guest to its network namespace")
        };
        tokio::try_join!(firewall::install(&namespace), link)?;
        Ok(Self {
            namespace,
            guest_side,
        })
    }

    fn name(self, installation: &str, id: &MachineId) -> Result<Slot, DriverError> {
        let path = path_of(installation, id);
        let named = self.namespace.publish(&path);
        named.context(format!("mount {}", path.display()))?;
        Ok(Slot {
            path,
            namespace: self.namespace,
            guest_side: self.guest_side,
        })
    }
}

impl Slot {
    /// A failure leaves nothing behind.
    pub async fn create(
        installation: &str,
        id: &MachineId,
        wiring: Wiring,
    ) -> Result<Self, DriverError> {
        Unnamed::make(wiring).await?.name(installation, id)
    }

    pub fn open(installation: &str, id: &MachineId) -> Result<Self, DriverError> {
        let path = path_of(installation, id);
        let namespace = Namespace::open(&path).context(format!("open {}", path.display()))?;
        Ok(Self {
            path,
            namespace,
            guest_side: None,
        })
    }

    /// Repeatable. The kernel frees the namespace once the last socket and process in it are gone.
    pub fn remove(installation: &str, id: &MachineId) -> Result<(), DriverError> {
        let path = path_of(installation, id);
        namespace::withdraw(&path).context(format!("remove {}", path.display()))
    }

    /// The namespace's file. `ip netns` knows it by this file's name.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Makes an IPv4 socket inside the slot. It takes microseconds and never blocks.
    pub fn socket(&self, kind: Type) -> io::Result<Socket> {
        self.namespace
            .within(|| Socket::new(Domain::IPV4, kind, None))
    }

    /// Hands over the second namespace of a new [`Wiring::Veth`] slot. It has no name, so it ends
    /// with the processes that enter it.
    pub fn take_guest_side(&mut self) -> Option<OwnedFd> {
        self.guest_side.take().map(OwnedFd::from)
    }
}

impl Link for Slot {
    fn tcp_socket(&self) -> io::Result<Socket> {
        self.socket(Type::STREAM)
    }
}

fn path_of(installation: &str, id: &MachineId) -> PathBuf {
    Path::new(namespace::NAMES_DIR).join(id.host_name(installation))
}

fn gateway_side() -> io::Result<Namespace> {
    let namespace = Namespace::new()?;
    namespace.within(|| {
        disable_ipv6("all")?;
        // A new namespace may inherit forwarding from the host.
        fs::write("/proc/sys/net/ipv4/ip_forward", "0")?;
        // A refusal that was rate-limited away would leave the guest waiting.
        fs::write("/proc/sys/net/ipv4/icmp_ratemask", "0")
    })?;
    Ok(namespace)
}

fn guest_side(wiring: Wiring) -> io::Result<Option<Namespace>> {
    let Wiring::Veth = wiring else {
        return Ok(None);
    };
    let namespace = Namespace::new()?;
    // Only for links made from now on: programs in the guest expect `::1` to work.
    namespace.within(|| disable_ipv6("default"))?;
    Ok(Some(namespace))
}

fn disable_ipv6(links: &str) -> io::Result<()> {
    match fs::write(format!("/proc/sys/net/ipv6/conf/{links}/disable_ipv6"), "1") {
        // The kernel has no IPv6.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}
