//! Reaching one endpoint from the host.
//!
//! A name is resolved here, every address is checked, and only a checked address is dialled. So it
//! does not matter what a name resolved to earlier, or what the guest believes.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use berth_model::policy::{Endpoint, Host, SandboxPolicy};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{self, AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::sleep;
use tokio_util::either::Either;

use super::proxy;
use super::refusal::Refusal;
use super::resolver::{DNS_PORT, LookupError};
use super::sandbox::Sandbox;
use crate::UpstreamProxy;

/// The head start that each address of a name has over the next.
const NEXT_ADDRESS_DELAY: Duration = Duration::from_millis(300);
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(60));

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// A plain socket is kept apart, since only it can be spliced.
pub type Wire = Either<TcpStream, Box<dyn Stream>>;

/// How to reach one endpoint from the host.
#[derive(Clone)]
pub struct Hop {
    endpoint: Endpoint,
    /// Checked. Empty only if the company's proxy has to resolve the name.
    pub addresses: Vec<SocketAddr>,
    /// The operator chose the address.
    pub mapped: bool,
    pub through: Option<UpstreamProxy>,
}

/// The sandbox's own servers that the address guard lets through, else the operator's.
pub fn dns_servers(sandbox: &Sandbox, policy: &SandboxPolicy) -> Vec<SocketAddr> {
    let services = &sandbox.services;
    let reachable = |address: &Ipv4Addr| {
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
    pub async fn plan(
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

    pub async fn open(&self, sandbox: &Sandbox) -> io::Result<Wire> {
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
