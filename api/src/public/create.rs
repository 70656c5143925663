//! The request for a new sandbox.

use berth_model::limits::timeout_from_seconds;
use berth_model::{Caller, Isolation, Pairs, Settings};
use berth_scheduler::NewSandbox;
use serde::Deserialize;
use utoipa::ToSchema;

use super::{Api, ApiError, Result, views};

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
}

impl Api {
    pub async fn create(
        &self,
        caller: &Caller,
        request: CreateSandbox,
        idempotency_key: Option<String>,
    ) -> Result<views::Sandbox> {
        if let Some(name) = request.secrets.first() {
            return Err(ApiError::invalid(format!(
                "the secret {name:?} was not found"
            )));
        }
        let isolation = request.isolation.map(|word| word.parse::<Isolation>());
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
                ..Settings::default()
            },
            idempotency_key,
        };
        Ok(self.scheduler.create(caller, new).await?.into())
    }
}
