//! What a sandbox starts from: a template at a size.

use berth_model::{Resources, SnapshotId};
use berth_proto::host;
use tonic::Status;

pub const BASE_TEMPLATE: &str = "base";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Template {
    /// This host's own build of `base`.
    Base,
    Stored(SnapshotId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Origin {
    pub template: Template,
    pub resources: Resources,
}

impl Origin {
    /// It always has a seed, whatever its pool's target.
    pub fn base() -> Self {
        Self {
            template: Template::Base,
            resources: Resources::default(),
        }
    }
}

impl TryFrom<host::Origin> for Origin {
    type Error = Status;

    fn try_from(origin: host::Origin) -> Result<Self, Status> {
        let size = origin.resources.unwrap_or_default();
        if [size.cpus, size.memory_mib, size.disk_mib].contains(&0) {
            return Err(Status::invalid_argument(
                "a sandbox needs CPUs, memory and disk",
            ));
        }
        let template = match origin.template.as_str() {
            BASE_TEMPLATE => Template::Base,
            other => other.parse().map(Template::Stored).map_err(|_| {
                Status::failed_precondition(format!("this host lacks the template {other:?}"))
            })?,
        };
        Ok(Self {
            template,
            resources: Resources {
                cpus: size.cpus,
                memory_mib: size.memory_mib,
                disk_mib: size.disk_mib,
            },
        })
    }
}

impl From<Origin> for host::Origin {
    fn from(origin: Origin) -> Self {
        Self {
            template: match origin.template {
                Template::Base => BASE_TEMPLATE.into(),
                Template::Stored(snapshot) => snapshot.to_string(),
            },
            resources: Some(host::Resources {
                cpus: origin.resources.cpus,
                memory_mib: origin.resources.memory_mib,
                disk_mib: origin.resources.disk_mib,
            }),
        }
    }
}
