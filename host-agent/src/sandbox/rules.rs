//! A sandbox's policy and secrets, parsed. They stay in memory.

use berth_model::policy::SandboxPolicy;
use berth_proto::host;
use tonic::Status;

pub struct Rules {
    pub version: u64,
    pub policy: SandboxPolicy,
    pub secrets: Vec<host::Secret>,
}

impl Rules {
    pub fn secret_values(&self) -> Vec<&str> {
        let values = self.secrets.iter().map(|secret| secret.value.as_str());
        values.collect()
    }
}

impl TryFrom<host::Rules> for Rules {
    type Error = Status;

    fn try_from(rules: host::Rules) -> Result<Self, Status> {
        let policy = SandboxPolicy::from_json(&rules.policy_json).map_err(|error| {
            Status::failed_precondition(format!("this host cannot read the policy: {error}"))
        })?;
        Ok(Self {
            version: rules.version,
            policy,
            secrets: rules.secrets,
        })
    }
}
