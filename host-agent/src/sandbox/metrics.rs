//! A sandbox's recent use of CPU, memory and disk.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use berth_proto::guest::{self, GetUsage, frame::Body, request::Call};
use berth_proto::host::Sample;
use tokio::time::{Instant, sleep};

use super::Sandbox;
use crate::guest::Guest;
use crate::machines::Instance;
use crate::{clock, lock};

const INTERVAL: Duration = Duration::from_secs(5);
/// An hour's worth.
const MAX_SAMPLES: usize = 720;
const GUEST_WAIT: Duration = Duration::from_secs(2);

#[derive(Default)]
struct History {
    samples: VecDeque<Sample>,
    /// When the CPU counter was last read, and what it said.
    cpu: Option<(Instant, u64)>,
}

#[derive(Default)]
pub struct Samples(Mutex<History>);

impl Samples {
    /// Oldest first, and never empty.
    pub async fn all(&self, instance: &Instance) -> Vec<Sample> {
        if lock(&self.0).samples.is_empty() {
            self.take(instance).await;
        }
        lock(&self.0).samples.iter().copied().collect()
    }

    /// Never returns.
    pub(super) async fn keep_taking(&self, sandbox: &Sandbox, instance: &Instance) {
        if let Ok(usage) = instance.machine.usage() {
            lock(&self.0).cpu = Some((Instant::now(), usage.cpu_nanos));
        }
        loop {
            sleep(INTERVAL).await;
            sandbox.unheld().await;
            self.take(instance).await;
        }
    }

    async fn take(&self, instance: &Instance) {
        let reported = ask_guest(instance).await;
        let (now, measured) = (Instant::now(), instance.machine.usage().unwrap_or_default());
        let reported = reported.unwrap_or(guest::Usage {
            memory_used_bytes: measured.memory_bytes,
            memory_cached_bytes: 0,
            disk_used_bytes: measured.disk_bytes,
        });
        let limits = instance.spec.resources;
        let mut history = lock(&self.0);
        let earlier = history.cpu.replace((now, measured.cpu_nanos));
        let busy = earlier
            .filter(|(then, _)| *then < now)
            .map(|(then, nanos)| {
                let used = Duration::from_nanos(measured.cpu_nanos.saturating_sub(nanos));
                used.div_duration_f32((now - then) * limits.cpus.max(1))
            });
        if history.samples.len() == MAX_SAMPLES {
            history.samples.pop_front();
        }
        history.samples.push_back(Sample {
            unix_ms: clock::unix_ms(),
            cpu_percent: busy.unwrap_or(0.0).min(1.0) * 100.0,
            memory_used_bytes: reported.memory_used_bytes.min(limits.memory_bytes()),
            memory_cached_bytes: reported.memory_cached_bytes.min(limits.memory_bytes()),
            disk_used_bytes: reported.disk_used_bytes.min(limits.disk_bytes()),
        });
    }
}

/// Only the guest can tell its programs' memory from its cache and from the runtime's own.
async fn ask_guest(instance: &Instance) -> Option<guest::Usage> {
    let guest = Guest {
        patience: GUEST_WAIT,
        ..instance.guest()
    };
    match guest.call(Call::GetUsage(GetUsage {})).await.ok()?.pop() {
        Some(Body::Usage(usage)) => Some(usage),
        _ => None,
    }
}
