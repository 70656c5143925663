//! Which host a connection is for: from the name that it states, or else the address it dialled.

use std::net::{IpAddr, SocketAddrV4};

use berth_model::policy::{Action, Endpoint, Host};
use serde_json::{Value, json};

use super::hop;
use super::names::is_stand_in;
use super::refusal::Refusal;
use super::sandbox::{Rules, Sandbox};
use crate::lock;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Destination {
    /// What policy decides on, and what is resolved and dialled.
    pub endpoint: Endpoint,
    /// Where the guest meant to connect. It is preferred if the name resolves to it.
    pub dialled: SocketAddrV4,
}

impl Destination {
    fn new(host: Host, dialled: SocketAddrV4) -> Self {
        let port = dialled.port();
        Self {
            endpoint: Endpoint { host, port },
            dialled,
        }
    }

    fn by_address(dialled: SocketAddrV4) -> Self {
        Self::new(Host::Address((*dialled.ip()).into()), dialled)
    }

    fn is_allowed(&self, rules: &Rules) -> bool {
        rules.policy.decide_connection(&self.endpoint).action == Action::Allow
    }

    /// For a connection that states no name.
    pub fn unnamed(sandbox: &Sandbox, rules: &Rules, dialled: SocketAddrV4) -> Self {
        let by_address = Self::by_address(dialled);
        if !is_stand_in(*dialled.ip()) && by_address.is_allowed(rules) {
            return by_address;
        }
        let names = lock(&sandbox.names).at(*dialled.ip()).to_vec();
        let mut latest_first = names.into_iter().rev().map(|name| Self::new(name, dialled));
        let latest = latest_first.clone().next();
        let allowed = latest_first.find(|named| named.is_allowed(rules));
        allowed.or(latest).unwrap_or(by_address)
    }

    /// For a connection that states `name` in its SNI or its `Host` header.
    pub async fn named(
        sandbox: &Sandbox,
        rules: &Rules,
        dialled: SocketAddrV4,
        name: &Host,
    ) -> Result<Self, Refusal> {
        let address = *dialled.ip();
        let (named, by_address) = (Self::new(name.clone(), dialled), Self::by_address(dialled));
        let owners = lock(&sandbox.names).at(address).to_vec();
        let disagrees = || {
            let owner = owners.last().unwrap_or(&by_address.endpoint.host);
            Refusal::denied(format!(
                "the connection is to {owner}, but it asks for {name}"
            ))
        };
        if matches!(name, Host::Address(_)) {
            return if named == by_address {
                Ok(named)
            } else {
                Err(disagrees())
            };
        }
        if !named.is_allowed(rules) {
            // A sandbox that may reach an address may call it what it likes, within the rules.
            let address_suffices = !is_stand_in(address)
                && by_address.is_allowed(rules)
                && rules.policy.restriction_on(&named.endpoint).is_none();
            return Ok(if address_suffices { by_address } else { named });
        }
        if owners.is_empty() || owners.contains(name) {
            return Ok(named);
        }
        // Names may share a real address, and the guest may know this one from before a move.
        let shared = !is_stand_in(address)
            && hop::resolve(sandbox, &rules.policy, name)
                .await
                .is_ok_and(|addresses| addresses.contains(&IpAddr::V4(address)));
        if shared { Ok(named) } else { Err(disagrees()) }
    }

    /// The start of an audit row's detail.
    pub fn detail(&self, protocol: &str) -> Value {
        json!({"host": self.endpoint.host, "port": self.endpoint.port, "protocol": protocol})
    }
}
