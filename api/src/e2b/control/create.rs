//! Creating a sandbox. Both of E2B's versions take the same body.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::State;
use berth_model::{Access, IdentityTokenSpec, OnTimeout, Pairs, Settings};
use berth_scheduler::NewSandbox;
use http::{HeaderMap, StatusCode};
use serde::Deserialize;

use super::network::Network;
use super::view::Handle;
use super::volumes::Mount;
use super::{Control, mcp, sandbox};
use crate::e2b::ApiError;
use crate::e2b::extract::{Key, Payload};

/// E2B's field `secure` needs nothing from us, since every sandbox is.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct CreateRequest {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<i64>,
    metadata: Option<Pairs>,
    env_vars: Option<Pairs>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<Network>,
    iam: Option<Iam>,
    volume_mounts: Option<Vec<Mount>>,
    mcp: Option<BTreeMap<String, serde_json::Value>>,
}

#[derive(Deserialize)]
struct AutoResume {
    enabled: bool,
}

#[derive(Deserialize)]
struct Iam {
    tokens: Option<BTreeMap<String, IdentityTokenSpec>>,
}

impl CreateRequest {
    fn settings(&self) -> Result<Settings, ApiError> {
        let on_timeout = match (self.auto_pause, self.auto_pause_memory) {
            (Some(true), Some(false)) => OnTimeout::PauseFiles,
            (Some(true), _) => OnTimeout::Pause,
            _ => OnTimeout::Kill,
        };
        let auto_resume = self.auto_resume.as_ref().is_some_and(|it| it.enabled);
        if auto_resume && on_timeout == OnTimeout::PauseFiles {
            let message = "autoResume needs autoPauseMemory: traffic never boots a sandbox";
            return Err(ApiError::invalid(message));
        }
        let ingress = self.network.as_ref().map(Network::ingress).transpose()?;
        Ok(Settings {
            on_timeout,
            auto_resume,
            ingress: ingress.unwrap_or_default(),
            ..Settings::default()
        })
    }
}

pub(super) async fn create(
    State(control): State<Control>,
    Key(caller): Key,
    headers: HeaderMap,
    Payload(request): Payload<CreateRequest>,
) -> Result<(StatusCode, Json<Handle>), ApiError> {
    let settings = request.settings()?;
    let idempotency_key = headers.get("idempotency-key").map(|key| key.to_str());
    let idempotency_key = idempotency_key
        .transpose()
        .map_err(|_| ApiError::invalid("the Idempotency-Key header must be ASCII"))?;
    let network = request.network.unwrap_or_default();
    let mounts = request.volume_mounts.unwrap_or_default();
    let scheduler = &control.scheduler;
    let servers = mcp::servers(scheduler, &caller, request.mcp.unwrap_or_default()).await?;
    if request.template == mcp::TEMPLATE {
        (scheduler.await_built_in(&caller, mcp::TEMPLATE, mcp::BUILD_WAIT)).await;
    }
    let new = NewSandbox {
        template: Some(request.template),
        timeout: request.timeout.map(sandbox::lifetime).transpose()?,
        metadata: request.metadata.unwrap_or_default(),
        env: request.env_vars.unwrap_or_default(),
        settings,
        volumes: mounts.into_iter().map(Into::into).collect(),
        access: Access {
            network: network.egress(request.allow_internet_access)?,
            identity_tokens: request.iam.and_then(|iam| iam.tokens).unwrap_or_default(),
            mcp: servers,
            ..Access::default()
        },
        idempotency_key: idempotency_key.map(str::to_owned),
        ..NewSandbox::default()
    };
    let sandbox = scheduler.create(&caller, new).await?;
    Ok((StatusCode::CREATED, Json(Handle::new(&control, &sandbox))))
}
