//! Which host a sandbox goes to.
//!
//! Loads are a moment old, so they only rank hosts: one that looks full is tried last, and says
//! for itself whether it is.

use serde::{Deserialize, Serialize};

use crate::{HostId, Isolation, Resources};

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
    for (host, load) in hosts {
        if Some(host.isolation) < demand.min_isolation {
            too_weak = demand.min_isolation;
        } else if !host.templates.iter().any(|held| held == demand.template) {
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
