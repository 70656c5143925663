//! Berth's identifiers and rules, free of I/O.

mod caller;
mod ids;
mod isolation;
mod lifecycle;
pub mod limits;
pub mod placement;
pub mod policy;
mod resources;
mod sandbox;
mod word;

pub use caller::{Caller, Credential, CredentialKind, Role};
pub use ids::{HostId, IdError, SandboxId, SnapshotId, TeamId};
pub use isolation::{Isolation, UnknownIsolation};
pub use lifecycle::{Event, Lifecycle, Refusal, State, Wanted};
pub use resources::Resources;
pub use sandbox::{
    End, EndCause, Ingress, OnTimeout, Pairs, Sandbox, SandboxFilter, Settings, StartPath,
};
pub use word::UnknownWord;
