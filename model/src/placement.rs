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
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostLoad {
    pub free_slots: u32,
    pub free_memory_mib: u64,
    pub pools: Vec<PoolLevel>,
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
    has_one_ready: bool,
    free_memory_mib: u64,
}

impl Demand<'_> {
    fn rank(&self, load: &HostLoad) -> Rank {
        let has_one_ready = load.pools.iter().any(|pool| {
            pool.ready > 0 && pool.template == self.template && pool.resources == self.resources
        });
        let fits = load.free_memory_mib >= u64::from(self.resources.memory_mib);
        Rank {
            has_room: load.free_slots > 0 && fits,
            has_one_ready,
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
            let rank = demand.rank(load);
            if best.is_none_or(|(best, _)| rank > best) {
                best = Some((rank, host));
            }
            with_room += usize::from(rank.has_room);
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
