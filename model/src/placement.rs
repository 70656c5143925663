//! Which host a sandbox goes to.
//!
//! Loads are a moment old, so they only rank hosts: one that looks full is tried last, and says
//! for itself whether it is.

use serde::{Deserialize, Serialize};

use crate::{HostId, Isolation, Resources, SnapshotId};

/// How many hosts with room are compared, so that a large fleet is not scanned.
pub const HOSTS_COMPARED: usize = 4;

/// What a host says of itself that seldom changes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostFacts {
    pub id: HostId,
    pub name: String,
    pub address: String,
    pub isolation: Isolation,
    pub runtime_version: String,
    pub templates: Vec<String>,
    /// The package registries that `base` was built with.
    pub registries: Vec<String>,
    /// Hosts that share this can restore the memory that any of them saved.
    pub platform: String,
    pub max_sandboxes: u32,
    pub memory_mib: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostLoad {
    pub free_slots: u32,
    pub free_memory_mib: u64,
    pub pools: Vec<PoolLevel>,
    /// Snapshots whose chunks the host probably holds.
    pub cached: Vec<String>,
}

impl HostLoad {
    /// Counts a placement until the next report does, so that a burst is spread.
    pub fn take(&mut self, demand: Demand<'_>) {
        let memory_mib = u64::from(demand.resources.memory_mib);
        self.free_slots = self.free_slots.saturating_sub(1);
        self.free_memory_mib = self.free_memory_mib.saturating_sub(memory_mib);
        if let Some(pool) = self.pools.iter_mut().find(|pool| demand.can_claim(pool)) {
            pool.ready -= 1;
        }
    }

    pub fn has_room_for(&self, resources: Resources) -> bool {
        self.free_slots > 0 && self.free_memory_mib >= u64::from(resources.memory_mib)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PoolLevel {
    pub template: String,
    pub resources: Resources,
    pub ready: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Demand<'a> {
    /// A template that hosts build, or the ID of a stored snapshot, which any host can fetch.
    pub template: &'a str,
    pub resources: Resources,
    pub min_isolation: Option<Isolation>,
    /// The platform that saved the memory which is to be restored.
    pub platform: Option<&'a str>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoPlace {
    #[error("no host is available; try again, or start one")]
    NoHosts,
    #[error("no host offers {0} isolation; `berth doctor` says what a host needs for it")]
    Isolation(Isolation),
    #[error("no host can start the template {0:?} yet; try again")]
    Template(String),
}

/// Ordered from the worst to the best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    has_room: bool,
    /// Another platform may manage too, such as a newer CPU. The host knows, so it is only tried later.
    fits_memory: bool,
    has_one_ready: bool,
    has_chunks: bool,
    free_memory_mib: u64,
}

impl Demand<'_> {
    fn can_claim(&self, pool: &PoolLevel) -> bool {
        pool.ready > 0 && pool.template == self.template && pool.resources == self.resources
    }

    fn rank(&self, host: &HostFacts, load: &HostLoad) -> Rank {
        // Or one host would take every sandbox of a popular template.
        let is_roomy = load.free_memory_mib >= host.memory_mib / 2;
        Rank {
            has_room: load.has_room_for(self.resources),
            fits_memory: self.platform.is_none_or(|needed| needed == host.platform),
            has_one_ready: load.pools.iter().any(|pool| self.can_claim(pool)),
            has_chunks: is_roomy && load.cached.iter().any(|held| held == self.template),
            free_memory_mib: load.free_memory_mib,
        }
    }
}

/// Picks the best of the first few hosts with room. Callers vary the order, which spreads the load.
pub fn place<'a>(
    demand: Demand<'_>,
    hosts: impl IntoIterator<Item = (&'a HostFacts, &'a HostLoad)>,
) -> Result<&'a HostFacts, NoPlace> {
    let mut best: Option<(Rank, &HostFacts)> = None;
    let (mut too_weak, mut lacks_template, mut with_room) = (None, false, 0);
    let is_stored = demand.template.parse::<SnapshotId>().is_ok();
    for (host, load) in hosts {
        if Some(host.isolation) < demand.min_isolation {
            too_weak = demand.min_isolation;
        } else if !is_stored && !host.templates.iter().any(|held| held == demand.template) {
            lacks_template = true;
        } else {
            let rank = demand.rank(host, load);
            if best.is_none_or(|(best, _)| rank > best) {
                best = Some((rank, host));
            }
            with_room += usize::from(rank.has_room && rank.fits_memory);
            if with_room == HOSTS_COMPARED {
                break;
            }
        }
    }
    match (best, too_weak) {
        (Some((_, host)), _) => Ok(host),
        _ if lacks_template => Err(NoPlace::Template(demand.template.to_owned())),
        (None, Some(isolation)) => Err(NoPlace::Isolation(isolation)),
        (None, None) => Err(NoPlace::NoHosts),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    type Host = (HostFacts, HostLoad);

    fn demand(min_isolation: Option<Isolation>) -> Demand<'static> {
        Demand {
            template: "base",
            resources: Resources::default(),
            min_isolation,
            platform: None,
        }
    }

    fn host(isolation: Isolation, template: &str, free_memory_mib: u64, ready: u32) -> Host {
        let facts = HostFacts {
            id: HostId::random(),
            name: String::new(),
            address: String::new(),
            isolation,
            runtime_version: String::new(),
            templates: vec![template.to_owned()],
            registries: Vec::new(),
            platform: isolation.to_string(),
            max_sandboxes: 1,
            memory_mib: 10_000,
        };
        let pool = PoolLevel {
            template: template.to_owned(),
            resources: Resources::default(),
            ready,
        };
        let load = HostLoad {
            free_slots: 1,
            free_memory_mib,
            pools: vec![pool],
            cached: Vec::new(),
        };
        (facts, load)
    }

    fn choose<'a>(demand: Demand<'_>, hosts: &'a [Host]) -> Result<&'a HostFacts, NoPlace> {
        place(demand, hosts.iter().map(|(facts, load)| (facts, load)))
    }

    fn isolation() -> impl Strategy<Value = Isolation> {
        prop_oneof![Just(Isolation::Gvisor), Just(Isolation::Firecracker)]
    }

    fn any_host() -> impl Strategy<Value = Host> {
        let template = prop_oneof![Just("base"), Just("other")];
        (isolation(), template, 0..1024u64, 0..2u32)
            .prop_map(|(isolation, template, free, ready)| host(isolation, template, free, ready))
    }

    proptest! {
        #[test]
        fn memory_goes_to_its_own_platform_whenever_that_has_room(
            hosts in prop::collection::vec(any_host(), 1..12),
            saved_by in isolation(),
        ) {
            let (snapshot, platform) = (SnapshotId::random().to_string(), saved_by.to_string());
            let demand = Demand { template: &snapshot, platform: Some(&platform), ..demand(None) };
            let suits = |(facts, load): &Host| facts.platform == platform && load.free_memory_mib >= 512;
            let chosen = choose(demand, &hosts).unwrap();
            let chosen = hosts.iter().find(|(facts, _)| facts == chosen).unwrap();
            prop_assert_eq!(suits(chosen), hosts.iter().any(suits));
        }

        #[test]
        fn a_burst_between_two_reports_overfills_no_host(
            free in prop::collection::vec(0..4096u64, 1..8),
        ) {
            let mut hosts: Vec<_> = free.iter().map(|&mib| host(Isolation::Gvisor, "base", mib, 1)).collect();
            hosts.iter_mut().for_each(|(_, load)| load.free_slots = 100);
            for _ in 0..free.iter().map(|mib| mib / 512).sum() {
                let chosen = choose(demand(None), &hosts).unwrap().id;
                let (_, load) = hosts.iter_mut().find(|(facts, _)| facts.id == chosen).unwrap();
                prop_assert!(load.free_memory_mib >= 512);
                load.take(demand(None));
            }
        }

        #[test]
        fn the_choice_is_able_and_has_room_whenever_any_host_is_and_has(
            hosts in prop::collection::vec(any_host(), 0..12),
            min_isolation in prop::option::of(isolation()),
        ) {
            let able: Vec<_> = hosts
                .iter()
                .filter(|(facts, _)| facts.templates == ["base"])
                .filter(|(facts, _)| min_isolation.is_none_or(|least| facts.isolation >= least))
                .collect();
            let has_room = |(_, load): &&Host| load.free_memory_mib >= 512;
            match choose(demand(min_isolation), &hosts) {
                Ok(chosen) => {
                    let chosen = able.iter().find(|(facts, _)| facts == chosen);
                    prop_assert_eq!(chosen.map(has_room), Some(able.iter().any(has_room)));
                }
                Err(_) => prop_assert!(able.is_empty()),
            }
        }
    }

    #[test]
    fn a_warm_pool_counts_for_more_than_free_memory() {
        let hosts = [(9000, 0), (600, 1), (100, 1)]
            .map(|(free, ready)| host(Isolation::Gvisor, "base", free, ready));
        assert_eq!(choose(demand(None), &hosts), Ok(&hosts[1].0));
    }

    #[test]
    fn cached_chunks_count_until_the_host_is_half_full() {
        for (free, winner) in [(6000, 1), (4000, 0)] {
            let mut hosts = [9000, free].map(|free| host(Isolation::Gvisor, "base", free, 0));
            hosts[1].1.cached.push("base".into());
            assert_eq!(choose(demand(None), &hosts), Ok(&hosts[winner].0));
        }
    }

    #[test]
    fn a_large_fleet_is_not_scanned() {
        let (facts, load) = host(Isolation::Gvisor, "base", 4096, 0);
        let mut fleet = std::iter::repeat_n((&facts, &load), 1000);
        place(demand(None), &mut fleet).unwrap();
        assert_eq!(fleet.len(), 1000 - HOSTS_COMPARED);
    }

    #[test]
    fn a_refusal_names_what_is_missing() {
        let hosts = [host(Isolation::Gvisor, "other", 4096, 0)];
        let strong = Isolation::Firecracker;
        assert_eq!(choose(demand(None), &[]), Err(NoPlace::NoHosts));
        assert_eq!(
            choose(demand(None), &hosts),
            Err(NoPlace::Template("base".into()))
        );
        assert_eq!(
            choose(demand(Some(strong)), &hosts),
            Err(NoPlace::Isolation(strong))
        );
    }
}
