//! Routes and loads in Redis. Each expires by itself, and a missing one is never an error.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use berth_model::placement::HostLoad;
use berth_model::{HostId, Ingress, SandboxId, TeamId};
use redis::aio::{ConnectionManager, ConnectionManagerConfig};
use redis::{Cmd, FromRedisValue};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Store, StoreError};

/// Part of every key, so that releases with other formats can share a Redis.
const FORMAT: &str = "v1";
const REPLY_WAIT: Duration = Duration::from_millis(250);
/// After a failure Redis is left alone for this long, so that calls do not each wait for it.
const REST_AFTER_FAILURE: Duration = Duration::from_secs(1);
const HINT_SECONDS: u64 = 10;
/// `MSET` cannot make keys expire.
const SET_ALL_SCRIPT: &str =
    "for n, key in ipairs(KEYS) do redis.call('SET', key, ARGV[n + 1], 'EX', ARGV[1]) end";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredRoute {
    pub team: TeamId,
    pub host: HostId,
    pub generation: u64,
    pub ingress: Ingress,
}

pub(crate) struct Hints {
    connection: ConnectionManager,
    prefix: String,
    failed_at: Mutex<Option<Instant>>,
}

impl Hints {
    pub(crate) fn new(client: redis::Client, namespace: &str) -> Result<Self, StoreError> {
        let config = ConnectionManagerConfig::new().set_number_of_retries(0);
        Ok(Self {
            connection: ConnectionManager::new_lazy_with_config(client, config)?,
            prefix: format!("berth:{namespace}:{FORMAT}"),
            failed_at: Mutex::default(),
        })
    }

    pub(crate) fn key(&self, name: impl std::fmt::Display) -> String {
        format!("{}:{name}", self.prefix)
    }

    fn route_key(&self, id: &SandboxId) -> String {
        self.key(format_args!("route:{id}"))
    }

    fn load_key(&self, host: HostId) -> String {
        self.key(format_args!("load:{host}"))
    }

    pub(crate) async fn ask<T: FromRedisValue>(&self, command: &Cmd) -> Option<T> {
        let failed_at = || {
            self.failed_at
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
        };
        if failed_at().is_some_and(|at| at.elapsed() < REST_AFTER_FAILURE) {
            return None;
        }
        let mut connection = self.connection.clone();
        let reply = tokio::time::timeout(REPLY_WAIT, command.query_async(&mut connection)).await;
        let cause = match reply {
            Ok(Ok(value)) => {
                *failed_at() = None;
                return Some(value);
            }
            Ok(Err(error)) => error.to_string(),
            Err(elapsed) => elapsed.to_string(),
        };
        if failed_at().replace(Instant::now()).is_none() {
            tracing::warn!(%cause, "Redis does not answer; going on without it");
        }
        None
    }

    async fn set(&self, key: String, value: &impl Serialize, options: &[&str]) {
        let Ok(json) = serde_json::to_string(value) else {
            return;
        };
        let mut command = redis::cmd("SET");
        command.arg(key).arg(json).arg("EX").arg(HINT_SECONDS);
        self.ask::<()>(command.arg(options)).await;
    }
}

fn decode<T: DeserializeOwned>(json: Option<String>) -> Option<T> {
    serde_json::from_str(&json?).ok()
}

impl Store {
    pub async fn route(&self, id: &SandboxId) -> Option<StoredRoute> {
        let key = self.hints.route_key(id);
        decode(self.hints.ask(redis::cmd("GET").arg(key)).await?)
    }

    /// Has no effect on a route that was just withdrawn.
    pub async fn offer_route(&self, id: &SandboxId, route: &StoredRoute) {
        let key = self.hints.route_key(id);
        self.hints.set(key, route, &["NX"]).await;
    }

    /// Leaves a mark in its place, so that a slower reader of Postgres cannot put it back.
    pub async fn withdraw_route(&self, id: &SandboxId) {
        let key = self.hints.route_key(id);
        self.hints.set(key, &None::<StoredRoute>, &[]).await;
    }

    pub async fn publish_loads(&self, loads: &[(HostId, &HostLoad)]) {
        let mut command = redis::cmd("EVAL");
        command.arg(SET_ALL_SCRIPT).arg(loads.len());
        for (host, _) in loads {
            command.arg(self.hints.load_key(*host));
        }
        command.arg(HINT_SECONDS);
        for (_, load) in loads {
            command.arg(serde_json::to_string(load).unwrap_or_default());
        }
        self.hints.ask::<()>(&command).await;
    }

    /// One entry for each of `hosts`, in their order.
    pub async fn loads(&self, hosts: &[HostId]) -> Vec<Option<HostLoad>> {
        if hosts.is_empty() {
            return Vec::new();
        }
        let keys: Vec<_> = hosts.iter().map(|&id| self.hints.load_key(id)).collect();
        let values: Option<Vec<_>> = self.hints.ask(redis::cmd("MGET").arg(keys)).await;
        let values = values.unwrap_or_else(|| vec![None; hosts.len()]);
        values.into_iter().map(decode).collect()
    }
}
