//! What operators see of hosts, and do to them.

use std::collections::HashMap;

use berth_model::audit::Event;
use berth_model::limits::quoted;
use berth_model::placement::HostFacts;
use berth_model::{Caller, HostId, Permission};
use berth_store::{Holdings, SeenHost};
use chrono::{DateTime, Utc};
use serde_json::json;

use crate::{Error, ErrorKind, FleetTerms, Scheduler};

berth_model::word_enum! {
    HostState, "state of a host" {
        /// It has joined, and has yet to report.
        Joining = "joining",
        Ready = "ready",
        /// It gets no new sandboxes, and those that it has are not yet given up.
        Silent = "silent",
        Lost = "lost",
    }
}

#[derive(Clone, Debug)]
pub struct Host {
    pub facts: HostFacts,
    pub state: HostState,
    pub draining: bool,
    pub sandboxes: u64,
    pub memory_claimed_mib: u64,
    pub pooled: u32,
    pub seen_at: Option<DateTime<Utc>>,
}

impl Scheduler {
    pub async fn hosts(&self, caller: &Caller) -> Result<Vec<Host>, Error> {
        self.require(caller, Permission::Operate).await?;
        let holdings: HashMap<_, _> = self.store().holdings(None).await?.into_iter().collect();
        let describe = |host: SeenHost| {
            let held = holdings.get(&host.facts.id).copied();
            self.describe(host, held.unwrap_or_default())
        };
        Ok(self.members().await?.map(describe).collect())
    }

    pub(crate) async fn host_states(&self) -> Result<Vec<HostState>, Error> {
        let state = |host: SeenHost| self.describe(host, Holdings::default()).state;
        Ok(self.members().await?.map(state).collect())
    }

    /// A draining host gets no new sandboxes, and those that it has are moved in the background.
    pub async fn set_draining(
        &self,
        caller: &Caller,
        id_or_name: &str,
        draining: bool,
    ) -> Result<Host, Error> {
        self.require(caller, Permission::Operate).await?;
        let mut host = self.find_host(id_or_name).await?;
        self.require_fleet()?;
        let kind = if draining {
            "host.drain"
        } else {
            "host.undrain"
        };
        let detail = json!({ "host": host.facts.id, "name": host.facts.name });
        self.record_for_fleet(Event::new(kind, &caller.actor, detail))
            .await?;
        self.store().set_draining(host.facts.id, draining).await?;
        self.refresh_fleet().await?;
        host.standing.draining = draining;
        let held = self.held_on(host.facts.id).await?;
        Ok(self.describe(host, held))
    }

    /// Its certificate is refused from now on. With `force`, what it still holds is lost once its
    /// lease has run out.
    pub async fn remove_host(
        &self,
        caller: &Caller,
        id_or_name: &str,
        force: bool,
    ) -> Result<(), Error> {
        self.require(caller, Permission::Operate).await?;
        let HostFacts { id, name, .. } = self.find_host(id_or_name).await?.facts;
        self.require_fleet()?;
        let sandboxes = self.held_on(id).await?.sandboxes;
        if sandboxes > 0 && !force {
            let message = format!(
                "the host {} holds {sandboxes} sandboxes; drain it first, or force this and lose them",
                quoted(&name)
            );
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        let detail = json!({ "host": id, "name": name, "sandboxes": sandboxes });
        self.record_for_fleet(Event::new("host.remove", &caller.actor, detail))
            .await?;
        self.store().remove_host(id).await?;
        self.refresh_fleet().await
    }

    pub(super) fn require_fleet(&self) -> Result<FleetTerms, Error> {
        let message = "`berth up` has just its own host; a fleet is run with `berth serve`";
        self.0
            .config
            .fleet
            .ok_or_else(|| Error::new(ErrorKind::Conflict, message))
    }

    pub(super) async fn record_for_fleet(&self, event: Event) -> Result<(), Error> {
        Ok(self
            .store()
            .record(self.first_team().await?, &event)
            .await?)
    }

    async fn members(&self) -> Result<impl Iterator<Item = SeenHost>, Error> {
        let hosts = self.store().hosts().await?.into_iter();
        Ok(hosts.filter(|host| !host.standing.removed))
    }

    async fn held_on(&self, host: HostId) -> Result<Holdings, Error> {
        let held = self.store().holdings(Some(host)).await?.pop();
        Ok(held.map(|(_, held)| held).unwrap_or_default())
    }

    async fn find_host(&self, id_or_name: &str) -> Result<SeenHost, Error> {
        // A host chooses its own name, so that must not be able to stand for another's ID.
        let id = id_or_name.parse::<HostId>().ok();
        let mut found = self.members().await?.filter(|host| match id {
            Some(id) => host.facts.id == id,
            None => host.facts.name == id_or_name,
        });
        let shown = quoted(id_or_name);
        match (found.next(), found.next()) {
            (Some(host), None) => Ok(host),
            (None, _) => Err(Error::new(
                ErrorKind::NotFound,
                format!("the host {shown} was not found"),
            )),
            _ => Err(Error::new(
                ErrorKind::Conflict,
                format!("several hosts are named {shown}; give the ID"),
            )),
        }
    }

    fn describe(&self, host: SeenHost, held: Holdings) -> Host {
        Host {
            state: match host.seen_at {
                None => HostState::Joining,
                _ if host.standing.lost => HostState::Lost,
                _ if self.0.fleet.is_alive(&host) => HostState::Ready,
                _ => HostState::Silent,
            },
            draining: host.standing.draining,
            sandboxes: held.sandboxes,
            memory_claimed_mib: held.memory_mib,
            pooled: self.0.fleet.pooled_on(host.facts.id),
            seen_at: host.seen_at,
            facts: host.facts,
        }
    }
}
