//! Berth's identifiers and rules, free of I/O.

mod ids;
mod isolation;
mod resources;

pub use ids::{HostId, IdError, SandboxId, TeamId};
pub use isolation::{Isolation, UnknownIsolation};
pub use resources::Resources;
