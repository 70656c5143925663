//! A sandbox's recent use of CPU, memory and disk.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use berth_proto::guest::{self, GetUsage, frame::Body, request::Call};
use berth_proto::host::Sample;
use tokio::time::{Instant, sleep};

use super::Sandbox;
use crate::driver::Usage;
use crate::guest::Guest;
use crate::machines::Instance;
use crate::{clock, lock};

const INTERVAL: Duration = Duration::from_secs(5);
/// An hour's worth.
const MAX_SAMPLES: usize = 720;
const GUEST_WAIT: Duration = Duration::from_secs(2);
/// A guest that has used less, and grown or shrunk by less, is not woken to be asked again.
const IDLE_CPU_NANOS: u64 = 10_000_000;
const IDLE_CHANGE_BYTES: u64 = 256 << 10;

#[derive(Default)]
struct History {
    samples: VecDeque<Sample>,
    /// When the CPU counter was last read, and what it said.
    cpu: Option<(Instant, u64)>,
    /// The guest's last answer, and what the host measured just after it.
    answer: Option<(guest::Usage, Usage)>,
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
        let measure = || instance.machine.usage().unwrap_or_default();
        let (mut measured, last) = (measure(), lock(&self.0).answer);
        let mut answer = last.filter(|(_, then)| was_idle(then, &measured));
        if answer.is_none() {
            let reported = ask_guest(instance).await;
            measured = measure();
            answer = reported.map(|reported| (reported, measured));
        }
        let now = Instant::now();
        let reported = answer
            .map(|(reported, _)| reported)
            .unwrap_or(guest::Usage {
                memory_used_bytes: measured.memory_bytes,
                memory_cached_bytes: 0,
                disk_used_bytes: measured.disk_bytes,
            });
        let limits = instance.spec.resources;
        let mut history = lock(&self.0);
        history.answer = answer;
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

fn was_idle(then: &Usage, now: &Usage) -> bool {
    now.cpu_nanos.abs_diff(then.cpu_nanos) < IDLE_CPU_NANOS
        && now.memory_bytes.abs_diff(then.memory_bytes) < IDLE_CHANGE_BYTES
        && now.disk_bytes.abs_diff(then.disk_bytes) < IDLE_CHANGE_BYTES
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_in_any_of_the_three_has_the_guest_asked_again() {
        let usage = |cpu_millis: u64, memory_mib: u64, disk_mib: u64| Usage {
            cpu_nanos: cpu_millis * 1_000_000,
            memory_bytes: memory_mib << 20,
            disk_bytes: disk_mib << 20,
        };
        let then = usage(100, 20, 5);
        assert!(was_idle(&then, &usage(101, 20, 5)));
        for now in [usage(120, 20, 5), usage(100, 19, 5), usage(100, 20, 6)] {
            assert!(!was_idle(&then, &now), "{now:?}");
        }
    }
}
