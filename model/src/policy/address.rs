//! The address guard: which addresses stay closed, whatever name or policy leads there.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ClosedAddress {
    #[error("a cloud metadata address")]
    Metadata,
    #[error("a loopback address")]
    Loopback,
    #[error("a link-local address")]
    LinkLocal,
    #[error("a private address")]
    Private,
    #[error("a reserved address")]
    Reserved,
    #[error("an address of the sandbox's own host")]
    Host,
}

const fn v4(a: u8, b: u8, c: u8, d: u8, prefix: u8) -> IpNet {
    IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), prefix))
}

const fn v6(bits: u128, prefix: u8) -> IpNet {
    IpNet::V6(Ipv6Net::new_assert(Ipv6Addr::from_bits(bits), prefix))
}

/// The first match counts. The documentation ranges are absent: sites put mirrors there.
const CLOSED: &[(IpNet, ClosedAddress)] = &[
    (v4(169, 254, 169, 0, 24), ClosedAddress::Metadata),
    (v4(169, 254, 170, 0, 24), ClosedAddress::Metadata),
    (v4(168, 63, 129, 16, 32), ClosedAddress::Metadata),
    (v4(100, 100, 100, 200, 32), ClosedAddress::Metadata),
    (v4(192, 0, 0, 192, 32), ClosedAddress::Metadata),
    (v6(0xfd00_0ec2 << 96, 64), ClosedAddress::Metadata),
    (v6(0xfd20_00ce << 96, 64), ClosedAddress::Metadata),
    (v4(127, 0, 0, 0, 8), ClosedAddress::Loopback),
    // Linux delivers a connection to the unspecified address to the machine itself.
    (v4(0, 0, 0, 0, 8), ClosedAddress::Loopback),
    (v6(0, 127), ClosedAddress::Loopback),
    (v4(169, 254, 0, 0, 16), ClosedAddress::LinkLocal),
    (v6(0xfe80 << 112, 10), ClosedAddress::LinkLocal),
    (v4(10, 0, 0, 0, 8), ClosedAddress::Private),
    (v4(172, 16, 0, 0, 12), ClosedAddress::Private),
    (v4(192, 168, 0, 0, 16), ClosedAddress::Private),
    (v4(100, 64, 0, 0, 10), ClosedAddress::Private),
    (v6(0xfc00 << 112, 7), ClosedAddress::Private),
    (v4(192, 0, 0, 0, 24), ClosedAddress::Reserved),
    (v4(198, 18, 0, 0, 15), ClosedAddress::Reserved),
    (v4(224, 0, 0, 0, 3), ClosedAddress::Reserved),
    // Teredo, and all that lies outside global unicast (2000::/3).
    (v6(0x2001 << 112, 32), ClosedAddress::Reserved),
    (v6(0, 3), ClosedAddress::Reserved),
    (v6(0x4000 << 112, 2), ClosedAddress::Reserved),
    (v6(0x8000 << 112, 1), ClosedAddress::Reserved),
];

#[derive(Clone, Debug, Default)]
pub struct AddressGuard {
    /// Ranges that the operator has opened.
    pub opened: Vec<IpNet>,
    /// The host's own addresses, which may be public.
    pub own: Vec<IpAddr>,
}

impl AddressGuard {
    pub fn check(&self, address: IpAddr) -> Result<(), ClosedAddress> {
        let address = unwrap_ipv4(address);
        let listed = CLOSED.iter().find(|(range, _)| range.contains(&address));
        let closed = match listed {
            Some((_, closed)) => *closed,
            None if self.own.contains(&address) => ClosedAddress::Host,
            None => return Ok(()),
        };
        // Opening a wide range must not open the metadata service inside it by accident.
        let opens = |range: &IpNet| match closed {
            ClosedAddress::Metadata => *range == IpNet::from(address),
            _ => range.contains(&address),
        };
        self.opened.iter().any(opens).then_some(()).ok_or(closed)
    }
}

/// The IPv4 address to which a mapped, NAT64 or 6to4 address leads.
fn unwrap_ipv4(address: IpAddr) -> IpAddr {
    let IpAddr::V6(wide) = address else {
        return address;
    };
    let (high, low) = match wide.segments() {
        [0, 0, 0, 0, 0, 0xffff, high, low]
        | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
        | [0x2002, high, low, ..] => (high, low),
        _ => return address,
    };
    Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)).into()
}
