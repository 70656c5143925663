//! Runs sandboxes on one machine: drivers, pools, network slots and the audit journal.

mod adoption;
mod agent;
pub mod cgroup;
mod clock;
mod config;
mod control;
mod disk_guard;
pub mod doctor;
pub mod driver;
mod egress;
#[doc(hidden)]
pub mod fuzz;
pub mod guest;
mod host;
pub mod image;
mod journal;
mod lease;
mod link;
mod machines;
mod membership;
mod metrics;
mod pool;
mod pull;
mod records;
mod registry;
mod relay;
mod reporter;
mod sandbox;
mod service;
pub mod slot;
mod sparse;
mod storage;
pub mod volumes;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use agent::{HostAgent, HostError, install_guest_agent, remove_all};
pub use config::{ControlLink, FleetLink, HostConfig, HostSettings, IsolationChoice};
pub use pull::run_unpacker;

/// The static executable that is PID 1 in every sandbox.
pub static GUEST_AGENT: &[u8] = include_bytes!(env!("GUEST_AGENT_PATH"));

/// A panic in one sandbox's task must not take every other sandbox's with it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
