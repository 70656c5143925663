//! From an allowed destination to an open connection.
//!
//! A name is resolved here, every address is checked, and only a checked address is dialled. So it
//! does not matter what a name resolved to earlier, or what the guest believes.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use berth_model::policy::{EgressProxy, Endpoint, Host, Rule, SandboxPolicy};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use http::StatusCode;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{self, AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tokio_util::either::Either;

use super::destination::Destination;
use super::limits::Counted;
use super::proxy;
use super::refusal::Refusal;
use super::resolver::{DNS_PORT, LookupError};
use super::sandbox::{Grant, Rules, Sandbox, Scope};
use crate::{UpstreamProxy, lock};

/// For a whole dial, with its proxies.
pub const DIAL_WAIT: Duration = Duration::from_secs(20);
/// The head start that each address of a name has over the next.
const NEXT_ADDRESS_DELAY: Duration = Duration::from_millis(300);
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(60));

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// A plain socket is kept apart, since only it can be spliced.
pub type Wire = Either<TcpStream, Box<dyn Stream>>;

/// How much the gateway sees of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sight {
    Unopened,
    PlainHttp,
    /// HTTP, to a server that proves its name.
    OpenedTls,
}

/// How to reach one endpoint from the host.
#[derive(Clone)]
pub struct Hop {
    endpoint: Endpoint,
    /// Checked. Empty only if the company's proxy has to resolve the name.
    addresses: Vec<SocketAddr>,
    /// The operator chose the address.
    mapped: bool,
    through: Option<UpstreamProxy>,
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

/// The sandbox's own servers that the address guard lets through, else the operator's.
pub fn dns_servers(sandbox: &Sandbox, policy: &SandboxPolicy) -> Vec<SocketAddr> {
    let services = &sandbox.services;
    let reachable = |address: &std::net::Ipv4Addr| {
        let server = SocketAddr::from((*address, DNS_PORT));
        let endpoint = Endpoint {
            host: Host::Address(server.ip()),
            port: DNS_PORT,
        };
        let mapped = services.egress.hosts.get(&endpoint).copied();
        mapped.or(services.guard.check(server.ip()).is_ok().then_some(server))
    };
    let own: Vec<_> = policy.dns_servers().iter().filter_map(reachable).collect();
    if own.is_empty() {
        services.egress.dns_servers.clone()
    } else {
        own
    }
}

pub async fn resolve(
    sandbox: &Sandbox,
    policy: &SandboxPolicy,
    host: &Host,
) -> Result<Vec<IpAddr>, LookupError> {
    resolve_at(sandbox, &dns_servers(sandbox, policy), host).await
}

/// As the operator's resolver sees it, whatever servers the sandbox has named.
pub async fn resolve_trusted(sandbox: &Sandbox, host: &Host) -> Result<Vec<IpAddr>, LookupError> {
    resolve_at(sandbox, &sandbox.services.egress.dns_servers, host).await
}

async fn resolve_at(
    sandbox: &Sandbox,
    servers: &[SocketAddr],
    host: &Host,
) -> Result<Vec<IpAddr>, LookupError> {
    match host {
        Host::Address(address) => Ok(vec![*address]),
        Host::Name(name) => {
            sandbox
                .services
                .resolver
                .addresses(name, servers, &sandbox.lookups)
                .await
        }
    }
}

impl Hop {
    async fn plan(
        sandbox: &Sandbox,
        policy: &SandboxPolicy,
        endpoint: &Endpoint,
    ) -> Result<Self, Refusal> {
        let egress = &sandbox.services.egress;
        let mut hop = Self {
            endpoint: endpoint.clone(),
            addresses: Vec::new(),
            mapped: false,
            through: None,
        };
        if let Some(address) = egress.hosts.get(endpoint) {
            return Ok(Self {
                addresses: vec![*address],
                mapped: true,
                ..hop
            });
        }
        let direct = egress.no_proxy.iter().any(|hosts| hosts.concerns(endpoint));
        hop.through = egress.upstream_proxy.clone().filter(|_| !direct);
        // The company's proxy resolves the name for itself, so a sandbox's resolver proves nothing.
        let resolved = match hop.through {
            Some(_) => resolve_trusted(sandbox, &endpoint.host)
                .await
                .or(Ok(Vec::new())),
            None => resolve(sandbox, policy, &endpoint.host).await,
        };
        let host = &endpoint.host;
        let unresolved =
            |error: LookupError| Refusal::failed(format!("cannot resolve {host}: {error}"));
        let mut closed = None;
        for address in resolved.map_err(unresolved)? {
            match sandbox.services.guard.check(address) {
                Ok(()) => hop.addresses.push(SocketAddr::new(address, endpoint.port)),
                Err(kind) => closed = Some(kind),
            }
        }
        match closed {
            Some(kind) if hop.addresses.is_empty() || hop.through.is_some() => {
                Err(Refusal::denied(format!(
                    "{host} leads to {kind}, which is closed; the operator can open it with \
                 `private_ranges_allowed` or `[egress.hosts]` in Berth's configuration"
                )))
            }
            _ => Ok(hop),
        }
    }

    async fn open(&self, sandbox: &Sandbox) -> io::Result<Wire> {
        match &self.through {
            Some(company) => proxy::through_company(sandbox, company, &self.endpoint).await,
            None => connect(&self.addresses).await.map(Either::Left),
        }
    }
}

/// Takes the first address that answers.
pub async fn connect(addresses: &[SocketAddr]) -> io::Result<TcpStream> {
    let attempt = |(address, place): (&SocketAddr, u32)| {
        let address = *address;
        async move {
            if place > 0 {
                sleep(NEXT_ADDRESS_DELAY * place).await;
            }
            TcpStream::connect(address).await
        }
    };
    let mut attempts: FuturesUnordered<_> = addresses.iter().zip(0..).map(attempt).collect();
    let mut first_error = None;
    while let Some(result) = attempts.next().await {
        match result {
            Ok(stream) => {
                stream.set_nodelay(true)?;
                SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
                return Ok(stream);
            }
            Err(error) => drop(first_error.get_or_insert(error)),
        }
    }
    Err(first_error.unwrap_or_else(|| io::ErrorKind::AddrNotAvailable.into()))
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
