//! Where the host itself may connect on a tenant's say-so, as when it pulls an image.
//!
//! The operator's `[egress]` table holds here as it does for sandboxes. Callers must dial the
//! addresses that they are given, and never look the name up again.

use std::net::SocketAddr;
use std::sync::Arc;

use berth_model::policy::{AddressGuard, ClosedAddress, Endpoint, Host};
use rustls::pki_types::CertificateDer;
use tokio::sync::Semaphore;

use crate::child::resolver::{LookupError, Resolver};
use crate::parent::process::{own_addresses, trusted_roots};
use crate::{EgressConfig, GatewayError};

const LOOKUPS_AT_ONCE: usize = 8;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum OutboundError {
    #[error("cannot look up {0}: {1}")]
    Lookup(Host, LookupError),
    #[error("{0} is {1}; only the operator can open it, in `egress.private_ranges_allowed`")]
    Closed(Host, ClosedAddress),
}

#[derive(PartialEq, Eq)]
pub enum Way {
    Direct(Vec<SocketAddr>),
    /// The URL of the company's proxy, which may hold a password.
    Proxy(String),
}

pub struct Outbound {
    egress: EgressConfig,
    guard: AddressGuard,
    roots: Vec<CertificateDer<'static>>,
    resolver: Resolver,
    lookups: Arc<Semaphore>,
}

impl Outbound {
    pub fn new(egress: EgressConfig) -> Result<Self, GatewayError> {
        Ok(Self {
            guard: AddressGuard {
                opened: egress.private_ranges_allowed.clone(),
                own: own_addresses()?,
            },
            roots: trusted_roots(&egress.extra_roots)?,
            resolver: Resolver::default(),
            lookups: Arc::new(Semaphore::new(LOOKUPS_AT_ONCE)),
            egress,
        })
    }

    /// The certificates that servers are verified against.
    pub fn roots(&self) -> &[CertificateDer<'static>] {
        &self.roots
    }

    /// Dials nothing.
    pub async fn way_to(&self, endpoint: &Endpoint) -> Result<Way, OutboundError> {
        let (egress, host) = (&self.egress, &endpoint.host);
        if let Some(address) = egress.hosts.get(endpoint) {
            return Ok(Way::Direct(vec![*address]));
        }
        let direct = egress.no_proxy.iter().any(|host| host.concerns(endpoint));
        let proxy = egress.upstream_proxy.clone().filter(|_| !direct);
        let found = match host {
            Host::Address(address) => Ok(vec![*address]),
            Host::Name(name) => {
                let servers = &egress.dns_servers;
                self.resolver.addresses(name, servers, &self.lookups).await
            }
        };
        let addresses = match found {
            // Behind a proxy, outside names often resolve nowhere else.
            Err(_) if proxy.is_some() => Vec::new(),
            found => found.map_err(|error| OutboundError::Lookup(host.clone(), error))?,
        };
        for address in &addresses {
            let checked = self.guard.check(*address);
            checked.map_err(|closed| OutboundError::Closed(host.clone(), closed))?;
        }
        let on_port = |address| SocketAddr::new(address, endpoint.port);
        Ok(match proxy {
            Some(proxy) => Way::Proxy(proxy.into()),
            None => Way::Direct(addresses.into_iter().map(on_port).collect()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn way(config: &str, endpoint: &str) -> Result<Way, OutboundError> {
        let outbound = Outbound::new(toml::from_str(config).unwrap()).unwrap();
        outbound.way_to(&endpoint.parse().unwrap()).await
    }

    fn direct(address: &str) -> Result<Way, OutboundError> {
        Ok(Way::Direct(vec![address.parse().unwrap()]))
    }

    #[tokio::test]
    async fn closed_addresses_stay_closed_however_they_are_written_and_behind_a_proxy() {
        for config in ["", "upstream_proxy = 'http://proxy.example.test:3128'"] {
            for endpoint in ["10.1.2.3:443", "0x7f.1:80", "[::ffff:169.254.169.254]:80"] {
                let refusal = way(config, endpoint).await.err();
                assert!(matches!(refusal, Some(OutboundError::Closed(..))));
            }
        }
    }

    #[tokio::test]
    async fn the_operator_opens_a_range_or_maps_a_name() {
        let config = "private_ranges_allowed = ['10.1.0.0/16']\n\
                      hosts = { 'images.example.test:443' = '192.168.0.9:8443' }";
        assert!(way(config, "10.1.2.3:5000").await == direct("10.1.2.3:5000"));
        assert!(way(config, "images.example.test:443").await == direct("192.168.0.9:8443"));
        assert!(way(config, "10.2.0.1:5000").await.is_err());
    }
}
