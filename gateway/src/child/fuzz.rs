//! This crate's parsers, for the fuzz targets. Nothing here dials.

use std::io;
use std::sync::Arc;

use berth_model::SandboxId;
use berth_model::policy::{Endpoint, SandboxPolicy};
use hickory_proto::op::Message;
use http::HeaderMap;
use serde_json::Value;
use tokio::net::UnixStream;

use super::credentials::Injection;
use super::hop::{Stream, Wire};
pub use super::http::headers::{allowed_upgrade, methods, prepare_request, stated_host};
pub use super::mask::Masker;
use super::sandbox::Sandbox;
pub use super::sniff::{Opening, sniff};
use super::uplink::Uplink;
use super::{Failure, Services, dns, proxy};
use crate::channel::{Receiver, Setup, Terms, ToParent};
use crate::{EgressConfig, Intermediate, Secret};

/// A child without sockets, whose parent acknowledges every call.
pub struct Detached(Arc<Services>);

impl Detached {
    /// Call it within a runtime.
    pub fn new(intermediate: Intermediate) -> Result<Self, Failure> {
        let setup = Setup {
            egress: EgressConfig::default(),
            upstream_roots: Vec::new(),
            own_addresses: Vec::new(),
            intermediate,
        };
        let (child, parent) = UnixStream::pair()?;
        let services = Arc::new(Services::new(setup, Uplink::start(child.into_split().1))?);
        let (mut calls, answered) = (Receiver::new(parent.into_split().0), services.clone());
        tokio::spawn(async move {
            while let Ok(message) = calls.next().await {
                if let ToParent::Call(id, ..) = message {
                    answered.uplink.deliver(id, Ok(Value::Null));
                }
            }
        });
        Ok(Self(services))
    }

    /// Only for a policy with a proxy of its own, under which no name is looked up.
    pub async fn answer_dns(&self, policy: SandboxPolicy, datagram: &[u8]) -> Option<Message> {
        policy.egress_proxy()?;
        let query = dns::parse(datagram)?;
        Some(dns::respond(&self.sandbox(policy, Vec::new()), &query).await)
    }

    /// Gives the masker for the response, unless the request is refused.
    pub async fn inject(
        &self,
        secrets: Vec<Secret>,
        endpoint: &Endpoint,
        over_tls: bool,
        headers: &mut HeaderMap,
    ) -> Option<Masker> {
        let sandbox = self.sandbox(SandboxPolicy::default(), secrets);
        let rules = sandbox.rules();
        let mut injection = Injection::new(&sandbox, &rules, endpoint, over_tls);
        injection.apply(headers).await.ok()?;
        Some(injection.masker)
    }

    fn sandbox(&self, policy: SandboxPolicy, secrets: Vec<Secret>) -> Arc<Sandbox> {
        let terms = Terms { policy, secrets };
        Sandbox::new(SandboxId::random(), self.0.clone(), terms, Vec::new())
    }
}

/// Asks a proxy for a tunnel, by SOCKS5 or else by `CONNECT`.
pub async fn tunnel(
    stream: impl Stream + 'static,
    by_socks: bool,
    target: &Endpoint,
) -> io::Result<impl Stream> {
    let mut wire = Wire::Right(Box::new(stream));
    match by_socks {
        true => proxy::socks_connect(&mut wire, Some(("user", "password")), target).await?,
        false => proxy::http_connect(&mut wire, None, target).await?,
    }
    Ok(wire)
}
