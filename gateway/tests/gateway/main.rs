//! The real child process, between a guest's network namespace and mock servers in another.
//! Neither namespace has an uplink. Needs root, `ip` and `nft`.
#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking")]

mod approvals;
mod client;
mod credentials;
mod dns;
mod mock;
mod network;
mod process;
mod protocols;
mod proxies;
mod rig;
mod root;
mod rules;
