use std::net::{IpAddr, Ipv4Addr};

use proptest::prelude::*;

use super::*;

fn verdict(guard: &AddressGuard, spelling: &str) -> Result<(), ClosedAddress> {
    match spelling.parse().unwrap() {
        Host::Address(address) => guard.check(address),
        Host::Name(name) => panic!("{name} was read as a name"),
    }
}

#[test]
fn closed_addresses_are_closed_in_every_spelling() {
    use ClosedAddress::*;
    let cases: [(ClosedAddress, &[&str]); 5] = [
        (
            Loopback,
            &[
                "127.1",
                "2130706433",
                "0x7f.0.0.1",
                "0177.0.0.1",
                "0",
                "[::1]",
                "::",
                "127.0.0.1.",
                "１２７.0.0.1",
            ],
        ),
        (
            Metadata,
            &[
                "169.254.169.254",
                "0xa9fea9fe",
                "[::ffff:169.254.169.254]",
                "64:ff9b::a9fe:a9fe",
                "2002:a9fe:a9fe::",
                "fd00:ec2::254",
                "168.63.129.16",
                "100.100.100.200",
            ],
        ),
        (LinkLocal, &["169.254.21.1", "fe80::1"]),
        (
            Private,
            &[
                "10.0.0.1",
                "172.31.255.255",
                "192.168.1.1",
                "100.64.0.1",
                "fd12::1",
            ],
        ),
        (
            Reserved,
            &[
                "224.0.0.1",
                "255.255.255.255",
                "198.18.0.1",
                "ff02::1",
                "::10.0.0.1",
            ],
        ),
    ];
    for (expected, spellings) in cases {
        for spelling in spellings {
            assert_eq!(
                verdict(&AddressGuard::default(), spelling),
                Err(expected),
                "{spelling}"
            );
        }
    }
}

#[test]
fn public_and_documentation_addresses_are_open() {
    for spelling in [
        "203.0.113.9",
        "192.0.2.1",
        "198.51.100.1",
        "172.32.0.1",
        "2001:db8::1",
    ] {
        assert_eq!(
            verdict(&AddressGuard::default(), spelling),
            Ok(()),
            "{spelling}"
        );
    }
}

#[test]
fn a_wide_opening_leaves_metadata_closed() {
    let opening = |range: &str| AddressGuard {
        opened: vec![range.parse().unwrap()],
        own: vec![],
    };
    assert_eq!(verdict(&opening("0.0.0.0/0"), "10.1.2.3"), Ok(()));
    assert_eq!(
        verdict(&opening("0.0.0.0/0"), "169.254.169.254"),
        Err(ClosedAddress::Metadata)
    );
    assert_eq!(
        verdict(&opening("169.254.169.254/32"), "169.254.169.254"),
        Ok(())
    );
    assert_eq!(
        verdict(&opening("10.1.0.0/16"), "10.2.0.1"),
        Err(ClosedAddress::Private)
    );
}

#[test]
fn the_hosts_own_public_address_is_closed() {
    let guard = AddressGuard {
        opened: vec![],
        own: vec!["203.0.113.4".parse().unwrap()],
    };
    assert_eq!(verdict(&guard, "203.0.113.4"), Err(ClosedAddress::Host));
}

proptest! {
    #[test]
    fn every_spelling_of_an_address_is_that_address(bits: u32) {
        let address = Ipv4Addr::from_bits(bits);
        let guard = AddressGuard::default();
        let mapped = IpAddr::from(address.to_ipv6_mapped());
        prop_assert_eq!(guard.check(mapped), guard.check(address.into()));
        for spelling in [format!("{bits}"), format!("{bits:#x}"), format!("0{bits:o}"), format!("[{mapped}]")] {
            prop_assert_eq!(spelling.parse(), Ok(Host::Address(address.into())));
        }
    }

    #[test]
    fn a_pattern_survives_printing(text in r"(\*\.|https://|\[)?[a-cA-Cü0-9.:/*\]-]{1,12}") {
        if let Ok(pattern) = text.parse::<HostPattern>() {
            prop_assert_eq!(pattern.to_string().parse(), Ok(pattern));
        }
    }
}
