//! The request for a new sandbox.

use std::collections::BTreeMap;

use berth_model::limits::{quoted, timeout_from_seconds};
use berth_model::policy::NetworkRequest;
use berth_model::{Access, Caller, IdentityTokenSpec, Isolation, OnTimeout, Pairs, Settings};
use berth_scheduler::NewSandbox;
use serde::Deserialize;
use serde::de::IgnoredAny;
use utoipa::ToSchema;

use super::files::check_path;
use super::volumes::VolumeMount;
use super::{Api, Result, views};

/// What is left out comes from the template.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct CreateSandbox {
    /// The default is `base`.
    pub template: Option<String>,
    /// Serves wherever the ID does, and is unique among the team's live sandboxes.
    pub name: Option<String>,
    /// How long it lives. The default is 300.
    #[schema(minimum = 0)]
    pub timeout_seconds: Option<i64>,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
    /// The weakest isolation to accept: `gvisor` or `firecracker`.
    pub isolation: Option<String>,
    /// `kill`, which is the default, `pause` or `pause_files`.
    pub on_timeout: Option<String>,
    /// A command, a file call or traffic to a port resumes it from a pause.
    #[serde(default)]
    pub auto_resume: bool,
    /// Where commands start. `~` and relative paths start at the user's home.
    pub workdir: Option<String>,
    /// Variables for every command.
    #[serde(default)]
    #[schema(value_type = BTreeMap<String, String>)]
    pub env: Pairs,
    /// Labels by which a listing can filter.
    #[serde(default)]
    #[schema(value_type = BTreeMap<String, String>)]
    pub metadata: Pairs,
    /// Each secret's placeholder is put in the variable of that name.
    #[serde(default)]
    pub secrets: Vec<String>,
    /// The MCP servers that it may call.
    #[serde(default)]
    pub mcp: Vec<String>,
    /// Volumes to mount. Under gVisor a sandbox with any boots, and so starts more slowly.
    #[serde(default)]
    pub volumes: Vec<VolumeMount>,
    /// What it may reach, in the fields of E2B's `network`. The default is the team's.
    #[serde(default)]
    #[schema(value_type = Object)]
    pub network: StrictNetwork,
    /// By name, each with `audience` and the `tokenType` `JWT-SVID`.
    #[serde(default)]
    #[schema(value_type = Object)]
    pub identity_tokens: BTreeMap<String, IdentityTokenSpec>,
}

/// A network request without unknown fields, since a misspelt restriction must not pass for none.
#[derive(Default, Deserialize)]
#[serde(try_from = "NetworkFields")]
pub(crate) struct StrictNetwork(pub NetworkRequest);

#[derive(Deserialize)]
struct NetworkFields {
    #[serde(flatten)]
    known: NetworkRequest,
    #[serde(flatten)]
    unknown: BTreeMap<String, IgnoredAny>,
}

impl TryFrom<NetworkFields> for StrictNetwork {
    type Error = String;

    fn try_from(fields: NetworkFields) -> Result<Self, String> {
        match fields.unknown.keys().next() {
            Some(name) => Err(format!(
                "unknown field {}; the names are E2B's, such as allowOut",
                quoted(name)
            )),
            None => Ok(Self(fields.known)),
        }
    }
}

impl From<StrictNetwork> for NetworkRequest {
    fn from(network: StrictNetwork) -> Self {
        network.0
    }
}

impl Api {
    pub async fn create(
        &self,
        caller: &Caller,
        request: CreateSandbox,
        idempotency_key: Option<String>,
    ) -> Result<views::Sandbox> {
        let isolation = request.isolation.map(|word| word.parse::<Isolation>());
        let on_timeout = request
            .on_timeout
            .map_or(Ok(OnTimeout::Kill), |word| word.parse());
        let new = NewSandbox {
            template: request.template,
            name: request.name,
            timeout: request
                .timeout_seconds
                .map(timeout_from_seconds)
                .transpose()?,
            metadata: request.metadata,
            env: request.env,
            cpus: request.cpus,
            memory_mib: request.memory_mib,
            settings: Settings {
                min_isolation: isolation
                    .transpose()
                    .map_err(berth_scheduler::Error::from)?,
                on_timeout: on_timeout.map_err(berth_scheduler::Error::from)?,
                auto_resume: request.auto_resume,
                default_workdir: check_path(request.workdir.unwrap_or_default())?,
                ..Settings::default()
            },
            access: Access {
                network: request.network.into(),
                secrets: request.secrets,
                mcp: request.mcp,
                identity_tokens: request.identity_tokens,
            },
            volumes: request.volumes.into_iter().map(Into::into).collect(),
            idempotency_key,
        };
        Ok(self.scheduler.create(caller, new).await?.into())
    }
}
