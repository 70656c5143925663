//! From a destination to an open connection that the rules allow, and go on allowing.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use berth_model::policy::{EgressProxy, Endpoint, Host, Rule, SandboxPolicy};
use http::StatusCode;
use tokio::time::timeout;

use super::destination::Destination;
use super::hop::{Hop, Wire};
use super::limits::Counted;
use super::proxy;
use super::refusal::Refusal;
use super::sandbox::{Grant, Rules, Sandbox, Scope};
use crate::{UpstreamProxy, lock};

/// For a whole dial, with its proxies.
pub const DIAL_WAIT: Duration = Duration::from_secs(20);

/// How much the gateway sees of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sight {
    Unopened,
    PlainHttp,
    /// HTTP, to a server that proves its name.
    OpenedTls,
}

#[derive(Clone)]
pub struct Route {
    pub destination: Destination,
    sight: Sight,
    /// Leads to the sandbox's own proxy if it has one, and else to the destination.
    first: Hop,
    egress_proxy: Option<EgressProxy>,
}

/// An open connection. It counts against the sandbox's cap, and ends its scope when the rules no
/// longer allow it.
pub struct Link {
    pub wire: Wire,
    pub lease: Lease,
}

pub struct Lease {
    _counted: Counted,
    _grant: Arc<Grant>,
}

impl Route {
    /// Decides on the connection and its addresses. Nothing is dialled yet.
    pub async fn plan(
        sandbox: &Sandbox,
        rules: &Rules,
        destination: &Destination,
        sight: Sight,
    ) -> Result<Self, Refusal> {
        let (policy, endpoint) = (&rules.policy, &destination.endpoint);
        check_endpoint(policy, endpoint, sight)?;
        let egress_proxy = policy.egress_proxy().cloned();
        let first = match &egress_proxy {
            Some(proxy) => proxy_endpoint(policy, proxy)?,
            None => endpoint.clone(),
        };
        let mut first = Hop::plan(sandbox, policy, &first).await?;
        let dialled = SocketAddr::V4(destination.dialled);
        first.addresses.sort_by_key(|address| *address != dialled);
        let route = Self {
            destination: destination.clone(),
            sight,
            first,
            egress_proxy,
        };
        if !route.first.mapped || route.egress_proxy.is_some() {
            rules.restricted.refresh(sandbox, policy).await;
        }
        route.check(sandbox, rules)?;
        Ok(route)
    }

    /// Whether `rules` allow this route. It is asked again at every update.
    fn check(&self, sandbox: &Sandbox, rules: &Rules) -> Result<(), Refusal> {
        let (policy, endpoint) = (&rules.policy, &self.destination.endpoint);
        check_endpoint(policy, endpoint, self.sight)?;
        if policy.egress_proxy() != self.egress_proxy.as_ref() {
            return Err(Refusal::denied("the sandbox's proxy has changed"));
        }
        let addresses = match (&self.egress_proxy, &endpoint.host) {
            (None, _) => self.first.addresses.clone(),
            (Some(proxy), host) => {
                proxy_endpoint(policy, proxy)?;
                match host {
                    Host::Address(address) => vec![SocketAddr::new(*address, endpoint.port)],
                    Host::Name(_) => Vec::new(),
                }
            }
        };
        let chosen_by_operator = self.first.mapped && self.egress_proxy.is_none();
        for address in addresses {
            if let Some(range) = policy.denied_range(endpoint, address.ip()) {
                let reason =
                    format!("{endpoint} lies in {range}, which the sandbox's denyOut closes");
                return Err(Refusal::denied(reason));
            }
            if !chosen_by_operator && let Some(rule) = self.rule_passed_by(sandbox, rules, address)
            {
                let reason = format!(
                    "{endpoint} leads to the same address as a host with the rule `{rule}`; use \
                     that host's own name"
                );
                return Err(Refusal {
                    rule: Some(rule.to_string()),
                    ..Refusal::denied(reason)
                });
            }
        }
        Ok(())
    }

    /// A `deny` or `ask` rule that guards `address` under another name than this route's.
    fn rule_passed_by<'a>(
        &self,
        sandbox: &Sandbox,
        rules: &'a Rules,
        address: SocketAddr,
    ) -> Option<&'a Rule> {
        let own = &self.destination.endpoint;
        let mut others = rules
            .policy
            .restrictions()
            .filter(|rule| !rule.host.concerns(own))
            .peekable();
        others.peek()?;
        let mut hosts = vec![Host::Address(address.ip())];
        let mut mapped = Vec::new();
        // Many sites share a CDN's address. One that proves its own name is not the other.
        if self.sight != Sight::OpenedTls || matches!(own.host, Host::Address(_)) {
            hosts.extend(rules.restricted.names_at(address.ip()));
            if let IpAddr::V4(address) = address.ip() {
                hosts.extend_from_slice(lock(&sandbox.names).at(address));
            }
            let mappings = sandbox.services.egress.hosts.iter();
            mapped.extend(
                mappings
                    .filter(|(_, to)| **to == address)
                    .map(|(from, _)| from.clone()),
            );
        }
        let on_port = |host| Endpoint {
            host,
            port: address.port(),
        };
        let twins: Vec<_> = hosts.into_iter().map(on_port).chain(mapped).collect();
        others.find(|rule| twins.iter().any(|twin| rule.host.concerns(twin)))
    }

    /// Whether a connection that was opened for one of the two would do for the other.
    pub fn leads_like(&self, other: &Self) -> bool {
        self.destination == other.destination && self.egress_proxy == other.egress_proxy
    }

    /// The company's proxy, if it speaks HTTP and the route starts there. Many allow `CONNECT` only
    /// to port 443, so plain requests are handed to it as they are.
    pub fn forwarding_proxy(&self) -> Option<&UpstreamProxy> {
        let company = self.first.through.as_ref();
        company.filter(|company| company.speaks_http() && self.egress_proxy.is_none())
    }

    pub async fn open(&self, sandbox: &Sandbox, scope: &Scope) -> Result<Link, Refusal> {
        self.lease(sandbox, scope, async {
            let wire = self.first.open(sandbox).await?;
            match &self.egress_proxy {
                Some(own) => {
                    proxy::through_own(sandbox, wire, own, &self.destination.endpoint).await
                }
                None => Ok(wire),
            }
        })
        .await
    }

    /// Opens a connection to the [`Self::forwarding_proxy`] itself.
    pub async fn open_forwarding(&self, sandbox: &Sandbox, scope: &Scope) -> Result<Link, Refusal> {
        let changed = || Refusal::failed("the sandbox's proxy has changed; try again");
        let company = self.forwarding_proxy().ok_or_else(changed)?;
        self.lease(sandbox, scope, proxy::to_company(sandbox, company))
            .await
    }

    async fn lease(
        &self,
        sandbox: &Sandbox,
        scope: &Scope,
        dial: impl Future<Output = io::Result<Wire>>,
    ) -> Result<Link, Refusal> {
        let limit = sandbox.rules().policy.max_connections();
        let counted = sandbox.upstream_connections.take(limit);
        let counted = counted.ok_or_else(|| too_many_connections(limit))?;
        let route = self.clone();
        let grant = sandbox.grant(scope, move |sandbox, rules| {
            route.check(sandbox, rules).is_ok()
        })?;
        let unreachable = |error: io::Error| {
            Refusal::failed(format!(
                "cannot connect to {}: {error}",
                self.destination.endpoint
            ))
        };
        let dialled = timeout(DIAL_WAIT, dial)
            .await
            .unwrap_or_else(|late| Err(late.into()));
        let lease = Lease {
            _counted: counted,
            _grant: grant,
        };
        Ok(Link {
            wire: dialled.map_err(unreachable)?,
            lease,
        })
    }
}

pub fn too_many_connections(limit: u32) -> Refusal {
    Refusal::denied(format!(
        "the sandbox has {limit} connections open, its `max_connections`"
    ))
    .with_status(StatusCode::TOO_MANY_REQUESTS)
}

fn check_endpoint(
    policy: &SandboxPolicy,
    endpoint: &Endpoint,
    sight: Sight,
) -> Result<(), Refusal> {
    Refusal::if_denied(match sight {
        Sight::Unopened => policy.decide_unopened(endpoint),
        Sight::PlainHttp | Sight::OpenedTls => policy.decide_connection(endpoint),
    })
    .map(drop)
}

/// The ceiling and the rules may have changed since the proxy was admitted.
fn proxy_endpoint(policy: &SandboxPolicy, proxy: &EgressProxy) -> Result<Endpoint, Refusal> {
    let usable = |endpoint: &Endpoint| {
        policy.is_under_ceiling(endpoint) && policy.restriction_on(endpoint).is_none()
    };
    proxy.endpoint().ok().filter(usable).ok_or_else(|| {
        Refusal::denied("the sandbox's egressProxy is above the team's ceiling, or under a rule")
    })
}
