//! The policy and secrets that a host enforces for a sandbox.

use berth_model::Sandbox;
use berth_proto::host::Rules;

use crate::{Error, Scheduler};

impl Scheduler {
    /// The one source of a sandbox's rules, for its start and for a host that adopts it.
    pub(crate) async fn rules_for(&self, _sandbox: &Sandbox) -> Result<Rules, Error> {
        // An empty policy allows no egress.
        Ok(Rules {
            version: 1,
            ..Rules::default()
        })
    }
}
