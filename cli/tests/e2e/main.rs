//! End-to-end tests: the real `berth` binary, with real Postgres, Redis and sandboxes. They need root.

#![allow(clippy::unwrap_used, reason = "a test's helpers fail by panicking")]

mod backup;
mod chaos;
mod commands;
mod doctor;
mod egress;
mod fleet;
mod forward;
mod governance;
mod grpc;
mod harness;
mod leaks;
mod lifecycle;
mod mcp;
mod neighbours;
mod openapi;
mod quotas;
mod rest;
mod sandbox_domain;
mod server;
mod snapshots;
mod state_commands;
mod telemetry;
mod templates;
mod tenancy;
mod tls;
mod volumes;
mod workplace;
