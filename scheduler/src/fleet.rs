//! Hearing from hosts, and calling them.

use std::sync::Arc;
use std::time::Duration;

use berth_model::placement::{HostFacts, HostLoad};
use berth_model::{HostId, Resources, Sandbox, SandboxId};
use berth_proto::host::{self as proto, SandboxRef, host_client::HostClient};
use berth_proto::transport::{self, Peer};
use berth_store::{Contact, SeenHost};
use berth_telemetry::Traced;
use tonic::transport::Channel;

use crate::carriers::{Carrier, Carriers};
use crate::{Error, ErrorKind, Scheduler};

/// For any call to a host but a start.
pub(crate) const CALL_WAIT: Duration = Duration::from_secs(30);

/// Apart, so that transfers which nobody reads cannot hold up a start or a kill.
#[derive(Clone)]
pub(crate) struct Clients {
    address: Arc<str>,
    control: HostClient<Traced<Channel>>,
    streams: Carriers,
}

impl Scheduler {
    /// Takes in what a host says of itself. Only the host inside `berth up` need not have joined.
    pub(crate) async fn hear_host(
        &self,
        facts: HostFacts,
        load: HostLoad,
        is_local: bool,
    ) -> Result<Contact, Error> {
        let id = facts.id;
        if self
            .0
            .fleet
            .known(id)
            .is_none_or(|known| known.facts != facts)
        {
            self.store().save_host(&facts, is_local).await?;
        }
        let (seen_at, contact) = loop {
            match self.note_report(id, load.clone()).await? {
                None => return Err(self.refuse_stranger(id).await),
                // That changes its rows, so their tally is taken again.
                Some((_, contact)) if contact.standing.lost => self.take_back(id).await?,
                Some(heard) => break heard,
            }
        };
        let standing = contact.standing;
        let host = SeenHost {
            facts,
            seen_at: Some(seen_at),
            standing,
        };
        self.0.fleet.learn(vec![(host, Some(load))], false);
        Ok(contact)
    }

    /// Takes in the hosts that report to other replicas, or reported before a restart.
    pub(crate) async fn refresh_fleet(&self) -> Result<(), Error> {
        let hosts = self.store().hosts().await?;
        let ids: Vec<_> = hosts.iter().map(|host| host.facts.id).collect();
        let loads = self.store().loads(&ids).await;
        let open = self
            .0
            .fleet
            .learn(hosts.into_iter().zip(loads).collect(), true);
        self.0.admissions.resize(open);
        Ok(())
    }

    pub(crate) async fn host_client(
        &self,
        id: HostId,
    ) -> Result<HostClient<Traced<Channel>>, Error> {
        Ok(self.host_clients(id).await?.control)
    }

    /// For a call into a guest or a volume.
    pub(crate) async fn carrier(&self, id: HostId) -> Result<Carrier, Error> {
        let clients = self.host_clients(id).await?;
        (clients.streams).take(|| self.connect_to(id, &clients.address))
    }

    async fn host_clients(&self, id: HostId) -> Result<Clients, Error> {
        let connect = |address: &str| {
            Ok(Clients {
                address: address.into(),
                control: self.connect_to(id, address)?,
                streams: Carriers::default(),
            })
        };
        if let Some(clients) = self.0.fleet.clients(id, connect)? {
            return Ok(clients);
        }
        self.refresh_fleet().await?;
        let known = self.0.fleet.clients(id, connect)?;
        known.ok_or_else(|| Error::internal(format!("the host {id} has no address")))
    }

    fn connect_to(&self, id: HostId, address: &str) -> Result<HostClient<Traced<Channel>>, Error> {
        let (own, host) = (&self.0.authorities.own, Peer::Host(id.to_string()));
        let channel = match transport::check_address(address) {
            Ok(()) => transport::tls_channel(address, own, &host),
            Err(_) => transport::channel(address),
        };
        Ok(HostClient::new(Traced(channel.map_err(Error::internal)?)))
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
