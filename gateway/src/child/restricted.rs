//! The addresses of hosts that have a `deny` or `ask` rule, so that a bare address or another
//! name is no way round the rule.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Mutex;

use berth_model::policy::{Host, SandboxPolicy};
use futures::StreamExt;
use tokio::time::Instant;

use super::hop;
use super::resolver::ANSWER_LIFETIME;
use super::sandbox::Sandbox;
use crate::lock;

const CONCURRENT_LOOKUPS: usize = 8;
const MAX_ADDRESSES: usize = 16 * 1024;

#[derive(Default)]
pub struct RestrictedAddresses {
    /// Earlier addresses stay, since a host that rotates through several still answers at them.
    known: Mutex<HashMap<IpAddr, HashSet<Host>>>,
    refreshed: tokio::sync::Mutex<Option<Instant>>,
}

impl RestrictedAddresses {
    pub fn names_at(&self, address: IpAddr) -> HashSet<Host> {
        lock(&self.known).get(&address).cloned().unwrap_or_default()
    }

    pub async fn refresh(&self, sandbox: &Sandbox, policy: &SandboxPolicy) {
        let mut refreshed = self.refreshed.lock().await;
        if refreshed.is_some_and(|time| time.elapsed() < ANSWER_LIFETIME) {
            return;
        }
        let mapped = &sandbox.services.egress.hosts;
        let names: HashSet<Host> = policy
            .restrictions()
            .filter_map(|rule| Some(Host::Name(rule.host.exact_name()?.to_owned())))
            .filter(|name| !mapped.keys().any(|endpoint| endpoint.host == *name))
            .collect();
        let look_up = |name: Host| async move {
            let addresses = hop::resolve_trusted(sandbox, &name)
                .await
                .unwrap_or_default();
            let mut known = lock(&self.known);
            if known.len() >= MAX_ADDRESSES {
                known.clear();
            }
            for address in addresses {
                known.entry(address).or_default().insert(name.clone());
            }
        };
        futures::stream::iter(names)
            .for_each_concurrent(CONCURRENT_LOOKUPS, look_up)
            .await;
        *refreshed = Some(Instant::now());
    }
}
