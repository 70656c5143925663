//! What the control plane measures.
//!
//! Gauges describe the whole installation, so every replica gives the same values.

use std::time::{Duration, Instant};

use berth_model::{Sandbox, State};
use berth_telemetry::Span;
use berth_telemetry::metrics::{self, Counter, Gauge, Timings};

use crate::hosts::HostState;
use crate::snapshots::Taken;
use crate::{Error, ErrorKind, Scheduler, now};

const MEASURE_EVERY: Duration = Duration::from_secs(5);

static STARTS: Timings<2> = Timings::new(
    "sandbox_start_duration_seconds",
    "From recording a create or a resume to its sandbox running",
    ["operation", "path"],
);
static FAILED_STARTS: Counter<1> = Counter::new(
    "sandbox_start_failures",
    "Creates and resumes that were placed, and that no host could start",
    ["operation"],
);
static SNAPSHOTS: Timings<1> = Timings::new(
    "snapshot_duration_seconds",
    "Taking and storing a snapshot",
    ["outcome"],
);
static SNAPSHOT_BYTES: Counter<0> = Counter::new(
    "snapshot_stored_bytes",
    "What snapshots added to the object store",
    [],
);
static TASK_RUNS: Counter<2> = Counter::new(
    "task_runs",
    "Rounds of background work",
    ["task", "outcome"],
);
pub(crate) static AUDIT_FAULTS: Counter<0> = Counter::new(
    "audit_faults",
    "Checkpoints to which their team's chain did not lead",
    [],
);
static SANDBOXES: Gauge<1> = Gauge::new("sandboxes", "Sandboxes that have not ended", ["state"]);
static HOSTS: Gauge<1> = Gauge::new("hosts", "Hosts that have joined", ["state"]);
static UNCHAINED_AGE: Gauge<0> = Gauge::new(
    "audit_chain_lag_seconds",
    "The age of the first audit event that waits in Postgres to be chained",
    [],
);

impl Scheduler {
    pub(crate) fn start_measuring(&self) {
        if metrics::enabled() {
            self.every(MEASURE_EVERY, "measure the installation", Self::measure);
        }
    }

    async fn measure(self) -> Result<(), Error> {
        let counts = self.store().count_sandboxes().await?;
        for state in [State::Starting, State::Running, State::Paused] {
            let count = counts.get(&state).copied().unwrap_or(0);
            SANDBOXES.set([state.as_str()], count as f64);
        }
        let hosts = self.host_states().await?;
        for state in [
            HostState::Joining,
            HostState::Ready,
            HostState::Silent,
            HostState::Lost,
        ] {
            let count = hosts.iter().filter(|&&other| other == state).count();
            HOSTS.set([state.as_str()], count as f64);
        }
        let first = self.store().first_unchained_time().await?;
        let age = first.and_then(|time| (now() - time).to_std().ok());
        UNCHAINED_AGE.set([], age.unwrap_or_default().as_secs_f64());
        Ok(())
    }
}

pub(crate) fn count_task<T>(task: &'static str, outcome: &Result<T, Error>) {
    TASK_RUNS.add([task, word_for(outcome)], 1);
}

/// Measures the start of a sandbox that is recorded as starting.
pub(crate) struct Start {
    operation: &'static str,
    span: Span,
}

impl Start {
    pub fn of(sandbox: &Sandbox) -> Self {
        let operation = sandbox.start_path.map_or("create", |_| "resume");
        let span = Span::start("start sandbox");
        span.set("berth.operation", operation);
        span.set("berth.sandbox.id", &sandbox.id);
        Self { operation, span }
    }

    pub async fn over(
        self,
        launch: impl Future<Output = Result<Sandbox, Error>>,
    ) -> Result<Sandbox, Error> {
        let began = Instant::now();
        let outcome = self.span.over(launch).await;
        match &outcome {
            Ok(sandbox) => {
                let path = sandbox.start_path.map_or("unknown", |path| path.as_str());
                self.span.set("berth.host.id", sandbox.host);
                self.span.set("berth.start_path", path);
                STARTS.observe([self.operation, path], began.elapsed());
            }
            Err(error) => self.span.fail(error.kind),
        }
        FAILED_STARTS.add([self.operation], is_our_fault(&outcome).into());
        outcome
    }
}

pub(crate) async fn snapshot(
    sandbox: &Sandbox,
    taking: impl Future<Output = Result<Taken, Error>>,
) -> Result<Taken, Error> {
    let (span, began) = (Span::start("take snapshot"), Instant::now());
    span.set("berth.sandbox.id", &sandbox.id);
    let outcome = span.over(taking).await;
    SNAPSHOTS.observe([word_for(&outcome)], began.elapsed());
    match &outcome {
        Ok(taken) => SNAPSHOT_BYTES.add([], taken.bytes_stored),
        Err(error) => span.fail(error.kind),
    }
    outcome
}

/// Whether an operator should hear of it. Otherwise a tenant could set off alerts at will.
fn is_our_fault<T>(outcome: &Result<T, Error>) -> bool {
    use ErrorKind::{Full, Internal, Unavailable};
    matches!(outcome, Err(error) if matches!(error.kind, Full | Internal | Unavailable))
}

fn word_for<T>(outcome: &Result<T, Error>) -> &'static str {
    match outcome {
        Ok(_) => "ok",
        Err(_) if is_our_fault(outcome) => "failed",
        Err(_) => "refused",
    }
}
