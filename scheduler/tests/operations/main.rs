//! The scheduler's operations, against real Postgres and Redis. They need root.
//!
//! Hosts are scripted here, so that a test decides the order in which things race. The same
//! operations meet the real host agent in the end-to-end tests.

#![allow(clippy::unwrap_used, reason = "a test's helpers fail by panicking")]

mod access;
mod approvals;
mod audit;
mod create;
mod faults;
mod fleet;
mod host;
mod joining;
mod listing;
mod overview;
mod policy;
mod quotas;
mod receiver;
mod repair;
mod rig;
mod secrets;
mod sharing;
mod tallies;
mod tenancy;
mod webhooks;
