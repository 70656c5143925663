//! What the operations take and give.

use std::fmt::Display;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use berth_model::limits;
use berth_model::policy::AddressGuard;
use berth_model::volume::MountRequest;
use berth_model::{Access, HostId, Ingress, Pairs, SandboxId, Settings, TeamId};
use chrono::{DateTime, Utc};
use object_store::ObjectStore;
use object_store::memory::InMemory;
use serde::Serialize;

use crate::{Error, FleetTerms, Oidc, Webhook};

#[derive(Clone)]
pub struct SchedulerConfig {
    pub master_key: [u8; 32],
    /// Earlier master keys. What they encrypted is encrypted anew at the start.
    pub retired_master_keys: Vec<[u8; 32]>,
    /// Which addresses teams' webhooks may lead to.
    pub webhook_guard: AddressGuard,
    /// Which addresses remote MCP servers and their OAuth servers may have.
    pub mcp_guard: AddressGuard,
    /// How many `base` sandboxes each host keeps ready until a target is set.
    pub pool_target: u32,
    /// Holds the audit trail's checkpoints. The default is in memory, which suits only tests.
    pub objects: Arc<dyn ObjectStore>,
    pub audit_retention: Duration,
    /// Where others reach this installation: the issuer of identity tokens.
    pub public_url: String,
    pub oidc: Option<Oidc>,
    pub webhook: Option<Webhook>,
    /// `None` where the one replica and the one host are the same process.
    pub fleet: Option<FleetTerms>,
}

impl SchedulerConfig {
    pub const DEFAULT_POOL_TARGET: u32 = 2;
    pub const DEFAULT_AUDIT_RETENTION: Duration = Duration::from_secs(365 * 24 * 3600);

    pub fn new(master_key: [u8; 32]) -> Self {
        let pool_target = Self::DEFAULT_POOL_TARGET;
        Self {
            master_key,
            retired_master_keys: Vec::new(),
            webhook_guard: AddressGuard::default(),
            mcp_guard: AddressGuard::default(),
            pool_target,
            objects: Arc::new(InMemory::new()),
            audit_retention: Self::DEFAULT_AUDIT_RETENTION,
            public_url: "http://localhost".to_owned(),
            oidc: None,
            webhook: None,
            fleet: None,
        }
    }
}

/// The credentials of the first team.
#[derive(Clone, Default)]
pub struct Bootstrap {
    pub program_key: String,
    pub admin_token: String,
}

/// A request for a sandbox. What is left out comes from the template.
///
/// Its JSON is what an idempotency key is bound to, so maps in it must be ordered.
#[derive(Clone, Default, Serialize)]
pub struct NewSandbox {
    /// `None` means `base`.
    pub template: Option<String>,
    pub name: Option<String>,
    pub timeout: Option<Duration>,
    pub metadata: Pairs,
    pub env: Pairs,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
    pub settings: Settings,
    pub access: Access,
    pub volumes: Vec<MountRequest>,
    pub idempotency_key: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct PageRequest {
    pub limit: Option<u32>,
    /// The `next` of the page before.
    pub token: Option<String>,
}

/// The token for the page after this item, in a listing ordered by time and then ID.
pub(crate) fn time_token(time: DateTime<Utc>, id: impl Display) -> String {
    format!("{}_{id}", time.timestamp_micros())
}

impl PageRequest {
    /// Reads what [`time_token`] wrote.
    pub(crate) fn after<Id: FromStr>(&self) -> Result<Option<(DateTime<Utc>, Id)>, Error> {
        let parse = |token: &str| {
            let (micros, id) = token.split_once('_')?;
            let micros = micros.parse().ok().filter(|micros| *micros >= 0)?;
            Some((DateTime::from_timestamp_micros(micros)?, id.parse().ok()?))
        };
        let malformed = || Error::invalid("the page token is not one that a listing gave");
        let token = self.token.as_deref().filter(|token| !token.is_empty());
        token
            .map(|token| parse(token).ok_or_else(malformed))
            .transpose()
    }

    pub(crate) fn checked_limit(&self) -> Result<u32, Error> {
        let limit = self.limit.unwrap_or(*limits::PAGE_ITEMS.end());
        Ok(limits::check_range(
            "the page's limit",
            limit,
            limits::PAGE_ITEMS,
        )?)
    }
}

#[derive(Clone, Debug)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// `None` on the last page.
    pub next: Option<String>,
}

impl<T> Page<T> {
    /// From a query for one item more than `limit`, which shows whether another page follows.
    pub(crate) fn of(mut items: Vec<T>, limit: u32, token: impl Fn(&T) -> String) -> Self {
        let more = items.len() > limit as usize;
        items.truncate(limit as usize);
        let next = items.last().filter(|_| more).map(token);
        Self { items, next }
    }
}

#[derive(Clone, Debug)]
pub struct Connected {
    pub sandbox: berth_model::Sandbox,
    /// Whether it was paused before.
    pub resumed: bool,
}

/// Both last as long as the sandbox's ID.
#[derive(Clone)]
pub struct Tokens {
    /// Opens commands and files.
    pub access: String,
    /// Opens private ports.
    pub traffic: String,
}

/// The way to a running sandbox. It may be a moment old; the host has the last word.
#[derive(Clone)]
pub struct Route {
    pub sandbox: SandboxId,
    pub team: TeamId,
    pub host: HostId,
    pub generation: u64,
    pub tokens: Tokens,
    pub ingress: Ingress,
}

#[derive(Clone, Debug)]
pub struct Metrics {
    /// The totals that the samples are parts of.
    pub resources: berth_model::Resources,
    /// Oldest first.
    pub samples: Vec<berth_proto::host::Sample>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pool {
    pub template: String,
    /// On all hosts together.
    pub ready: u32,
    /// For each host.
    pub target: u32,
}
