//! Berth's identifiers and rules, free of I/O.

mod access;
pub mod approval;
pub mod audit;
mod caller;
mod ids;
mod isolation;
mod join_token;
pub mod json;
mod lifecycle;
pub mod limits;
pub mod mcp;
mod permission;
pub mod placement;
pub mod policy;
pub mod quota;
mod resources;
mod sandbox;
pub mod secret;
pub mod template;
pub mod tenancy;
pub mod volume;
pub mod webhook;
mod word;

pub use access::{Access, IdentityTokenSpec};
pub use caller::{Caller, Credential, CredentialHash, CredentialKind, Role};
pub use ids::{HostId, IdError, SandboxId, SnapshotId, TeamId};
pub use isolation::{Isolation, UnknownIsolation};
pub use join_token::{JoinToken, MalformedJoinToken};
pub use lifecycle::{Event, Lifecycle, Refusal, State, Wanted};
pub use permission::{Forbidden, Permission, Permissions};
pub use resources::Resources;
pub use sandbox::{
    End, EndCause, Ingress, OnTimeout, Pairs, Sandbox, SandboxFilter, Settings, StartPath,
};
pub use secret::{Secret, SecretId};
pub use word::UnknownWord;
