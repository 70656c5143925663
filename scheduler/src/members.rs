//! The hosts, kept in memory so that placing and routing ask no database.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Mutex;
use std::time::Duration;

use berth_model::placement::{self, Demand, HostLoad, NoPlace};
use berth_model::{HostId, Isolation, Sandbox};
use berth_store::SeenHost;
use chrono::{DateTime, Utc};

use crate::fleet::Clients;
use crate::{Error, ErrorKind, FleetTerms, lock, now};

/// A host that has been silent for longer gets no new sandboxes. In a fleet, where another can
/// take them, that is a third of the lease.
const SILENCE: Duration = Duration::from_secs(30);
const SHORTEST_SILENCE: Duration = Duration::from_secs(8);
/// The most hosts of a kind that one placement looks at, however full the fleet is.
const HOSTS_SAMPLED: usize = 64;

pub(crate) struct Fleet {
    since: DateTime<Utc>,
    silence: Duration,
    members: Mutex<Members>,
}

#[derive(Default)]
struct Members {
    all: HashMap<HostId, Member>,
    /// Those that take new sandboxes, in order, so that those of a kind are one slice.
    open: Vec<(Isolation, String, HostId)>,
    registries: Vec<String>,
    /// Where the next placement starts to look.
    cursor: usize,
}

struct Member {
    host: SeenHost,
    load: HostLoad,
    clients: Option<Clients>,
}

impl Members {
    /// Whether some host has this isolation or a stronger one, even if it is away just now.
    fn offers(&self, least: Isolation) -> bool {
        let mut hosts = self.all.values().map(|member| &member.host);
        hosts.any(|host| !host.standing.removed && host.facts.isolation >= least)
    }

    /// Some open hosts that might meet the demand, those on its platform first.
    fn sample(&self, demand: Demand<'_>) -> impl Iterator<Item = HostId> {
        let on_platform = |wanted: &str| {
            // A platform's name begins with its isolation.
            let isolation = wanted.split(' ').next()?.parse::<Isolation>().ok()?;
            let start = self
                .open
                .partition_point(|host| (host.0, &*host.1) < (isolation, wanted));
            let end = self
                .open
                .partition_point(|host| (host.0, &*host.1) <= (isolation, wanted));
            Some(&self.open[start..end])
        };
        let too_weak = self
            .open
            .partition_point(|host| Some(host.0) < demand.min_isolation);
        let (weak, strong) = self.open.split_at(too_weak);
        let fitting = demand.platform.and_then(on_platform).unwrap_or_default();
        // One that is too weak tells the refusal what is missing.
        [fitting, strong, &weak[..too_weak.min(1)]]
            .into_iter()
            .flat_map(|kind| {
                let (last, first) = kind.split_at(self.cursor % kind.len().max(1));
                first
                    .iter()
                    .chain(last)
                    .take(HOSTS_SAMPLED)
                    .map(|host| host.2)
            })
    }
}

impl Fleet {
    pub(crate) fn new(terms: Option<FleetTerms>) -> Self {
        Self {
            since: now(),
            silence: terms.map_or(SILENCE, |terms| (terms.lease / 3).max(SHORTEST_SILENCE)),
            members: Mutex::default(),
        }
    }

    pub(crate) fn is_alive(&self, host: &SeenHost) -> bool {
        let is_recent = host
            .seen_at
            .is_some_and(|at| at + self.silence > Utc::now());
        is_recent && !host.standing.lost && !host.standing.removed
    }

    fn is_open(&self, host: &SeenHost) -> bool {
        self.is_alive(host) && !host.standing.draining
    }

    /// Without a load, the last known one stands. Gives how many hosts take new sandboxes.
    pub(crate) fn learn(
        &self,
        hosts: Vec<(SeenHost, Option<HostLoad>)>,
        from_store: bool,
    ) -> usize {
        let (members, mut changed) = (&mut *lock(&self.members), from_store);
        for (host, load) in hosts {
            let member = members.all.entry(host.facts.id).or_insert_with(|| {
                changed = true;
                let (host, load) = (host.clone(), HostLoad::default());
                Member {
                    host,
                    load,
                    clients: None,
                }
            });
            // A row that was read before the host's last report still says whether it was removed.
            if from_store && host.seen_at < member.host.seen_at {
                member.host.standing.removed |= host.standing.removed;
                member.host.standing.draining = host.standing.draining;
                continue;
            }
            if host.facts.address != member.host.facts.address || host.standing.removed {
                member.clients = None;
            }
            changed |= host.facts != member.host.facts
                || self.is_open(&host) != self.is_open(&member.host);
            member.host = host;
            if let Some(load) = load {
                member.load = load;
            }
        }
        if changed {
            self.index(members);
        }
        members.open.len()
    }

    fn index(&self, members: &mut Members) {
        let hosts = || members.all.values().map(|member| &member.host);
        let open = hosts()
            .filter(|host| self.is_open(host))
            .map(|host| &host.facts);
        members.open = open
            .map(|host| (host.isolation, host.platform.clone(), host.id))
            .collect();
        members.open.sort();
        let present = hosts().filter(|host| !host.standing.removed);
        let distinct: BTreeSet<_> = present.flat_map(|host| &host.facts.registries).collect();
        members.registries = distinct.into_iter().cloned().collect();
    }

    pub(crate) fn known(&self, id: HostId) -> Option<SeenHost> {
        Some(lock(&self.members).all.get(&id)?.host.clone())
    }

    pub(crate) fn name(&self, id: HostId) -> String {
        self.known(id)
            .map_or_else(|| id.to_string(), |host| host.facts.name)
    }

    pub(crate) fn refuse_if_removed(&self, id: HostId) -> Result<(), Error> {
        let members = lock(&self.members);
        if members
            .all
            .get(&id)
            .is_some_and(|member| member.host.standing.removed)
        {
            return Err(Error::new(
                ErrorKind::Denied,
                "this host was removed from the fleet",
            ));
        }
        Ok(())
    }

    /// `None` for a host that is not known to have an address.
    pub(crate) fn clients(
        &self,
        id: HostId,
        connect: impl FnOnce(&str) -> Result<Clients, Error>,
    ) -> Result<Option<Clients>, Error> {
        let mut members = lock(&self.members);
        let Some(member) = members
            .all
            .get_mut(&id)
            .filter(|member| member.host.seen_at.is_some())
        else {
            return Ok(None);
        };
        if member.host.standing.removed {
            let message = "the sandbox's host was removed from the fleet";
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        if member.clients.is_none() {
            member.clients = Some(connect(&member.host.facts.address)?);
        }
        Ok(member.clients.clone())
    }

    /// `last` is a host that is always considered, since it may hold the chunks.
    pub(crate) fn place(
        &self,
        demand: Demand<'_>,
        last: Option<HostId>,
        tried: &[HostId],
    ) -> Result<(HostId, Isolation), Error> {
        let members = &mut *lock(&self.members);
        members.cursor = members.cursor.wrapping_add(1);
        let mut passed: HashSet<_> = tried.iter().copied().collect();
        let hosts = (last.into_iter().chain(members.sample(demand)))
            .filter(|id| passed.insert(*id))
            .filter_map(|id| members.all.get(&id))
            .filter(|member| self.is_open(&member.host))
            .map(|member| (&member.host.facts, &member.load));
        let host = placement::place(demand, hosts).map_err(|error| match error {
            NoPlace::Isolation(least) if members.offers(least) => {
                let message = format!("no host with {least} isolation is available; try again");
                Error::new(ErrorKind::Unavailable, message)
            }
            NoPlace::Isolation(_) => Error::invalid(error.to_string()),
            NoPlace::NoHosts | NoPlace::Template(_) => {
                Error::new(ErrorKind::Unavailable, error.to_string())
            }
        })?;
        let (id, isolation) = (host.id, host.isolation);
        if let Some(member) = members.all.get_mut(&id) {
            member.load.take(demand);
        }
        Ok((id, isolation))
    }

    pub(crate) fn offers(&self, least: Isolation) -> bool {
        lock(&self.members).offers(least)
    }

    /// Whether some open host has room for a running sandbox, under its isolation.
    pub(crate) fn could_take(&self, sandbox: &Sandbox) -> bool {
        let members = lock(&self.members);
        let alike = members
            .open
            .iter()
            .filter(|host| host.0 == sandbox.isolation);
        let mut alike = alike.filter_map(|host| members.all.get(&host.2));
        alike.any(|member| member.load.has_room_for(sandbox.resources))
    }

    pub(crate) fn live_hosts(&self) -> Vec<HostId> {
        let members = lock(&self.members);
        let alive = members
            .all
            .iter()
            .filter(|(_, member)| self.is_alive(&member.host));
        alive.map(|(id, _)| *id).collect()
    }

    /// Those that can be reached.
    pub(crate) fn draining(&self) -> Vec<HostId> {
        let members = lock(&self.members);
        let hosts = members.all.values().map(|member| &member.host);
        let draining = hosts.filter(|host| host.standing.draining && self.is_alive(host));
        draining.map(|host| host.facts.id).collect()
    }

    pub(crate) fn has_offered(&self, template: &str) -> bool {
        lock(&self.members).all.values().any(|member| {
            let mut templates = member.host.facts.templates.iter();
            self.is_alive(&member.host)
                && member.host.seen_at >= Some(self.since)
                && templates.any(|held| held == template)
        })
    }

    /// What `@registries` stands for on one host, or on any.
    pub(crate) fn registries(&self, only: Option<HostId>) -> Vec<String> {
        let members = lock(&self.members);
        let Some(id) = only else {
            return members.registries.clone();
        };
        let host = members.all.get(&id).into_iter();
        let distinct: BTreeSet<_> = host
            .flat_map(|member| &member.host.facts.registries)
            .collect();
        distinct.into_iter().cloned().collect()
    }

    /// How many sandboxes of a template wait in all the pools.
    pub(crate) fn pooled(&self, template: &str) -> u32 {
        let members = lock(&self.members);
        let alive = members
            .all
            .values()
            .filter(|member| self.is_alive(&member.host));
        alive
            .flat_map(|member| &member.load.pools)
            .filter(|pool| pool.template == template)
            .fold(0, |sum, pool| sum.saturating_add(pool.ready))
    }

    pub(crate) fn pooled_on(&self, id: HostId) -> u32 {
        let members = lock(&self.members);
        let alive = members
            .all
            .get(&id)
            .filter(|member| self.is_alive(&member.host));
        let pools = alive.into_iter().flat_map(|member| &member.load.pools);
        pools.fold(0, |sum, pool| sum.saturating_add(pool.ready))
    }
}
