//! DNS, egress decisions, TLS interception and credential injection.
//!
//! The gateway is two processes. The child ([`run_child`]) parses what guests and servers send, and
//! is confined. The parent ([`Gateway`]) lives in the host agent: it keeps every sandbox's sockets
//! and rules, so that it can replace the child at any moment.

mod authority;
mod channel;
mod child;
mod config;
mod events;
mod outbound;
mod parent;

pub use authority::{Authority, Intermediate};
pub use child::confine::drop_privileges;
#[doc(hidden)]
pub use child::fuzz;
pub use child::run_child;
pub use child::seccomp::SystemCalls;
pub use config::{EgressConfig, GatewayConfig, UpstreamProxy};
pub use events::{Answer, EventError, Events, HeldRequest, IdentityToken, Secret, Verdict};
pub use outbound::{Outbound, OutboundError, Way};
pub use parent::{Gateway, GatewayError, Sockets};

/// No lock here guards a change that a panic could leave half made.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}
