//! What a host measures about itself.

use std::future::pending;
use std::time::Duration;

use berth_telemetry::metrics::{self, Counter, Gauge};

use crate::host::Host;

const MEASURE_EVERY: Duration = Duration::from_secs(2);
const MIB: f64 = (1 << 20) as f64;

pub static GATEWAY_DECISIONS: Counter<2> = Counter::new(
    "gateway_decisions",
    "Look-ups, connections, requests and uses of secrets that the gateway decided on",
    ["kind", "outcome"],
);
pub static GUEST_CALLS: Counter<2> = Counter::new(
    "guest_calls",
    "Calls into guests that were checked against policy",
    ["kind", "outcome"],
);
pub static LAST_REPORT: Gauge<0> = Gauge::new(
    "host_last_report_timestamp_seconds",
    "When the control plane last answered this host",
    [],
);
pub static LEASE_EXPIRY: Gauge<0> = Gauge::new(
    "host_lease_expiry_timestamp_seconds",
    "When this host freezes its sandboxes, unless the control plane answers again",
    [],
);
static SANDBOXES: Gauge<0> = Gauge::new("host_sandboxes", "Sandboxes on this host", []);
static MAX_SANDBOXES: Gauge<0> = Gauge::new("host_max_sandboxes", "The most it may run", []);
static POOLED: Gauge<0> = Gauge::new("host_pooled_sandboxes", "Machines in its pools", []);
static MEMORY: Gauge<0> = Gauge::new("host_memory_bytes", "Memory for sandboxes", []);
static CLAIMED_MEMORY: Gauge<0> = Gauge::new(
    "host_memory_claimed_bytes",
    "The sum of its sandboxes' memory limits",
    [],
);
static DISK_HEADROOM: Gauge<0> = Gauge::new(
    "host_disk_headroom_bytes",
    "Free disk above the reserve, below which it takes no sandbox",
    [],
);
static JOURNAL_LAG: Gauge<0> = Gauge::new(
    "audit_journal_lag_seconds",
    "How long the oldest audit event in this host's journal has waited for Postgres",
    [],
);

/// Never returns.
pub async fn keep_measuring(host: &Host) {
    if !metrics::enabled() {
        return pending().await;
    }
    loop {
        let inventory = host.registry.inventory();
        let capacity = inventory.capacity;
        let pooled: usize = host.pools.levels().iter().map(|(_, count)| count).sum();
        SANDBOXES.set([], inventory.running.len() as f64);
        MAX_SANDBOXES.set([], capacity.max_sandboxes.into());
        POOLED.set([], pooled as f64);
        MEMORY.set([], capacity.memory_mib as f64 * MIB);
        CLAIMED_MEMORY.set([], capacity.memory_claimed_mib as f64 * MIB);
        DISK_HEADROOM.set([], host.disk.headroom_bytes() as f64);
        JOURNAL_LAG.set([], host.journal.lag().as_secs_f64());
        tokio::time::sleep(MEASURE_EVERY).await;
    }
}
