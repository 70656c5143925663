//! The hosts, kept in memory so that placing and routing ask no database.

use std::collections::{BTreeSet, HashMap};
use std::sync::Mutex;
use std::time::Duration;

use berth_model::placement::{self, Demand, HostFacts, HostLoad, NoPlace};
use berth_model::{HostId, Isolation, Resources, Sandbox, SandboxId};
use berth_proto::host::{self as proto, SandboxRef, host_client::HostClient};
use berth_store::SeenHost;
use berth_telemetry::Traced;
use chrono::{DateTime, TimeDelta, Utc};
use tonic::transport::Channel;

use crate::{Error, ErrorKind, Scheduler, lock, now};

/// For any call to a host but a start.
pub(crate) const CALL_WAIT: Duration = Duration::from_secs(30);
/// A host that has been silent for longer gets no new sandboxes.
const SILENCE: TimeDelta = TimeDelta::seconds(30);
/// How often an unchanged host is written down for the other replicas.
const SAVE_EVERY: TimeDelta = TimeDelta::seconds(5);

pub(crate) struct Fleet {
    since: DateTime<Utc>,
    members: Mutex<Members>,
}

#[derive(Default)]
struct Members {
    all: Vec<Member>,
    position: HashMap<HostId, usize>,
    /// Where the next placement starts to look.
    cursor: usize,
}

struct Member {
    host: SeenHost,
    load: HostLoad,
    client: Clients,
}

/// Two connections, so that transfers which nobody reads cannot hold up a start or a kill.
#[derive(Clone)]
pub(crate) struct Clients {
    control: HostClient<Traced<Channel>>,
    pub guests: HostClient<Traced<Channel>>,
}

impl Members {
    fn get(&self, id: HostId) -> Option<&Member> {
        self.all.get(*self.position.get(&id)?)
    }
}

impl Member {
    fn is_alive(&self, now: DateTime<Utc>) -> bool {
        now - self.host.seen_at < SILENCE
    }
}

impl Fleet {
    pub(crate) fn new() -> Self {
        Self {
            since: now(),
            members: Mutex::default(),
        }
    }

    /// Without a load, the last known one stands.
    fn learn(&self, host: SeenHost, load: Option<HostLoad>) -> Result<(), Error> {
        let connect = |host: &SeenHost| {
            let client = || {
                let channel = berth_proto::transport::channel(&host.facts.address);
                channel
                    .map(|channel| HostClient::new(Traced(channel)))
                    .map_err(|error| Error::invalid(error.to_string()))
            };
            let (control, guests) = (client()?, client()?);
            Ok::<_, Error>(Clients { control, guests })
        };
        let members = &mut *lock(&self.members);
        let Some(&position) = members.position.get(&host.facts.id) else {
            let (client, load) = (connect(&host)?, load.unwrap_or_default());
            members.position.insert(host.facts.id, members.all.len());
            members.all.push(Member { host, load, client });
            return Ok(());
        };
        let member = &mut members.all[position];
        if member.host.facts.address != host.facts.address {
            member.client = connect(&host)?;
        }
        member.host = host;
        if let Some(load) = load {
            member.load = load;
        }
        Ok(())
    }

    fn known(&self, id: HostId) -> Option<SeenHost> {
        Some(lock(&self.members).get(id)?.host.clone())
    }

    fn client(&self, id: HostId) -> Option<Clients> {
        Some(lock(&self.members).get(id)?.client.clone())
    }

    pub(crate) fn place(
        &self,
        demand: Demand<'_>,
        tried: &[HostId],
    ) -> Result<(HostId, Isolation), Error> {
        let (members, now) = (&mut *lock(&self.members), now());
        members.cursor = (members.cursor + 1) % members.all.len().max(1);
        let (last, first) = members.all.split_at(members.cursor);
        let hosts = (first.iter().chain(last))
            .filter(|member| member.is_alive(now) && !tried.contains(&member.host.facts.id))
            .map(|member| (&member.host.facts, &member.load));
        let host = placement::place(demand, hosts).map_err(|error| {
            let kind = match error {
                NoPlace::Isolation(_) => ErrorKind::Invalid,
                NoPlace::NoHosts | NoPlace::Template(_) => ErrorKind::Unavailable,
            };
            Error::new(kind, error.to_string())
        })?;
        Ok((host.id, host.isolation))
    }

    pub(crate) fn live_hosts(&self) -> Vec<HostId> {
        let (members, now) = (lock(&self.members), now());
        let alive = members.all.iter().filter(|member| member.is_alive(now));
        alive.map(|member| member.host.facts.id).collect()
    }

    pub(crate) fn has_offered(&self, template: &str) -> bool {
        let now = now();
        lock(&self.members).all.iter().any(|member| {
            let mut templates = member.host.facts.templates.iter();
            member.is_alive(now)
                && member.host.seen_at >= self.since
                && templates.any(|held| held == template)
        })
    }

    /// What `@registries` stands for on one host, or on any.
    pub(crate) fn registries(&self, only: Option<HostId>) -> Vec<String> {
        let members = lock(&self.members);
        let hosts = members.all.iter().map(|member| &member.host.facts);
        let hosts = hosts.filter(|host| only.is_none_or(|id| id == host.id));
        let distinct: BTreeSet<_> = hosts.flat_map(|host| &host.registries).collect();
        distinct.into_iter().cloned().collect()
    }

    /// How many sandboxes of a template wait in all the pools.
    pub(crate) fn pooled(&self, template: &str) -> u32 {
        let (members, now) = (lock(&self.members), now());
        let alive = members.all.iter().filter(|member| member.is_alive(now));
        alive
            .flat_map(|member| &member.load.pools)
            .filter(|pool| pool.template == template)
            .fold(0, |sum, pool| sum.saturating_add(pool.ready))
    }
}

impl Scheduler {
    /// Takes in what a host says of itself.
    pub(crate) async fn hear_host(&self, facts: HostFacts, load: HostLoad) -> Result<(), Error> {
        let (id, now) = (facts.id, now());
        let saved = self.0.fleet.known(id).filter(|known| {
            known.facts == facts
                && known.seen_at >= self.0.fleet.since
                && now - known.seen_at < SAVE_EVERY
        });
        let seen_at = saved.as_ref().map_or(now, |saved| saved.seen_at);
        let host = SeenHost { facts, seen_at };
        // First, since a sandbox's row refers to its host's.
        if saved.is_none() {
            self.store().save_host(&host).await?;
        }
        self.0.fleet.learn(host, Some(load.clone()))?;
        self.store().publish_load(id, &load).await;
        Ok(())
    }

    /// Takes in the hosts that report to other replicas, or reported before a restart.
    pub(crate) async fn refresh_fleet(&self) -> Result<(), Error> {
        let hosts = self.store().hosts().await?;
        let ids: Vec<_> = hosts.iter().map(|host| host.facts.id).collect();
        let loads = self.store().loads(&ids).await;
        for (host, load) in hosts.into_iter().zip(loads) {
            let known = self.0.fleet.known(host.facts.id);
            if known.is_none_or(|known| known.seen_at <= host.seen_at)
                && let Err(error) = self.0.fleet.learn(host, load)
            {
                tracing::debug!(%error, "passing over a host");
            }
        }
        Ok(())
    }

    pub(crate) async fn host_client(
        &self,
        id: HostId,
    ) -> Result<HostClient<Traced<Channel>>, Error> {
        Ok(self.host_clients(id).await?.control)
    }

    pub(crate) async fn host_clients(&self, id: HostId) -> Result<Clients, Error> {
        if let Some(client) = self.0.fleet.client(id) {
            return Ok(client);
        }
        self.refresh_fleet().await?;
        let unknown = || Error::internal(format!("the host {id} has no usable address"));
        self.0.fleet.client(id).ok_or_else(unknown)
    }
}

/// Bounds the wait for a host's answer.
pub(crate) async fn within<T>(
    wait: Duration,
    call: impl Future<Output = Result<tonic::Response<T>, tonic::Status>>,
) -> Result<T, Error> {
    let answer = tokio::time::timeout(wait, call).await.map_err(|_| {
        let message = format!("the sandbox's host did not answer in {} s", wait.as_secs());
        Error::new(ErrorKind::Unavailable, message)
    })?;
    Ok(answer?.into_inner())
}

pub(crate) fn reference(id: &SandboxId, generation: u64) -> SandboxRef {
    let id = id.to_string();
    SandboxRef { id, generation }
}

/// The sandbox's present generation, as a call to its host names it.
pub(crate) fn current(sandbox: &Sandbox) -> Option<SandboxRef> {
    Some(reference(&sandbox.id, sandbox.lifecycle.generation))
}

pub(crate) fn origin(template: &str, resources: Resources) -> proto::Origin {
    proto::Origin {
        template: template.to_owned(),
        resources: Some(proto::Resources {
            cpus: resources.cpus,
            memory_mib: resources.memory_mib,
            disk_mib: resources.disk_mib,
        }),
    }
}
