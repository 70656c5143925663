//! Which names a guest was told which addresses for.
//!
//! A name that is not looked up, or whose addresses the guest must not learn, gets a stand-in. An
//! entry is never dropped or given to another name, because a guest may keep an answer for ever.

use std::collections::HashMap;
use std::net::Ipv4Addr;

use berth_model::policy::Host;
use ipnet::Ipv4Net;

use crate::channel::Answered;

/// Reserved for benchmarks, so no real host has one.
const STAND_INS: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(198, 18, 0, 0), 15);
/// Given out when the table is full. It belongs to no name, so it serves only protocols that say
/// the name themselves.
const SHARED_STAND_IN: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const MAX_ENTRIES: usize = 8192;

pub fn is_stand_in(address: Ipv4Addr) -> bool {
    STAND_INS.contains(&address)
}

#[derive(Default)]
pub struct Names {
    /// The latest answer comes last.
    by_address: HashMap<Ipv4Addr, Vec<Host>>,
    entries: usize,
}

impl Names {
    pub fn at(&self, address: Ipv4Addr) -> &[Host] {
        self.by_address.get(&address).map_or(&[], Vec::as_slice)
    }

    /// Derived from the name, so that it is the same on another host after a move.
    pub fn stand_in(&self, name: &Host) -> Ipv4Addr {
        let [a, b, c, d, ..] = *blake3::hash(name.to_string().as_bytes()).as_bytes();
        let start = u32::from_le_bytes([a, b, c, d]);
        let (network, mask) = (
            STAND_INS.network().to_bits(),
            STAND_INS.hostmask().to_bits(),
        );
        let has_room = self.entries < MAX_ENTRIES;
        (0..=mask)
            .map(|step| Ipv4Addr::from_bits(network | start.wrapping_add(step) & mask))
            .filter(|address| *address != SHARED_STAND_IN)
            .find(|address| self.at(*address).first().is_none_or(|owner| owner == name))
            .filter(|address| has_room || !self.at(*address).is_empty())
            .unwrap_or(SHARED_STAND_IN)
    }

    /// Returns whether the entry is new.
    pub fn note(&mut self, address: Ipv4Addr, name: &Host) -> bool {
        let known = self.at(address).contains(name);
        if !known && (self.entries >= MAX_ENTRIES || address == SHARED_STAND_IN) {
            return false;
        }
        let names = self.by_address.entry(address).or_default();
        names.retain(|other| other != name);
        names.push(name.clone());
        self.entries += usize::from(!known);
        !known
    }
}

impl FromIterator<Answered> for Names {
    fn from_iter<I: IntoIterator<Item = Answered>>(answers: I) -> Self {
        let mut names = Self::default();
        for (address, name) in answers {
            names.note(address, &name);
        }
        names
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_keeps_a_stand_in_of_its_own_until_the_table_is_full() {
        let hosts: Vec<_> = (0..MAX_ENTRIES)
            .map(|n| Host::Name(format!("h{n}.test")))
            .collect();
        let mut names = Names::default();
        for host in &hosts {
            assert!(names.note(names.stand_in(host), host));
        }
        for host in &hosts {
            let address = names.stand_in(host);
            assert!(is_stand_in(address));
            assert_eq!(names.at(address), std::slice::from_ref(host));
        }
        let late = Host::Name("late.test".into());
        assert_eq!(names.stand_in(&late), SHARED_STAND_IN);
        assert!(!names.note(SHARED_STAND_IN, &late));
    }
}
