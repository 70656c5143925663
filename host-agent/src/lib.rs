//! Runs sandboxes on one machine: drivers, pools and network slots.

pub mod cgroup;
mod config;
pub mod doctor;
pub mod driver;
pub mod guest;
pub mod image;
pub mod slot;

pub use config::{HostConfig, HostSettings, IsolationChoice};

/// The static executable that is PID 1 in every sandbox.
pub static GUEST_AGENT: &[u8] = include_bytes!(env!("GUEST_AGENT_PATH"));
