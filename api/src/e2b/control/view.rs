//! The three forms in which E2B's clients read a sandbox. Python needs every field not optional here.

use berth_model::{Caller, OnTimeout, Pairs, Permission, Sandbox, SandboxId, State};
use berth_scheduler::Error;
use chrono::{DateTime, Utc};
use serde::Serialize;

use super::Control;
use super::network::Network;
use super::volumes::Mount;
use crate::e2b::ENVD_VERSION;

#[derive(Serialize)]
struct Identity {
    #[serde(rename = "sandboxID")]
    id: SandboxId,
    #[serde(rename = "templateID")]
    template: String,
    alias: String,
    /// Clients require it and never use it.
    #[serde(rename = "clientID")]
    client: &'static str,
    #[serde(rename = "envdVersion")]
    envd_version: &'static str,
}

impl From<&Sandbox> for Identity {
    fn from(sandbox: &Sandbox) -> Self {
        let name = sandbox.settings.template_name.as_ref();
        Self {
            id: sandbox.id.clone(),
            template: sandbox.template.clone(),
            alias: name.unwrap_or(&sandbox.template).clone(),
            client: "berth",
            envd_version: ENVD_VERSION,
        }
    }
}

/// What a client needs to use a sandbox.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Handle {
    #[serde(flatten)]
    identity: Identity,
    envd_access_token: String,
    /// Sent even when ports are public, since the interpreter's port never is.
    traffic_access_token: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    domain: Option<String>,
}

impl Handle {
    pub fn new(control: &Control, sandbox: &Sandbox) -> Self {
        let tokens = control.scheduler.tokens(&sandbox.id);
        Self {
            identity: sandbox.into(),
            envd_access_token: tokens.access,
            traffic_access_token: tokens.traffic,
            domain: control.sandbox_domain.clone(),
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Listed {
    #[serde(flatten)]
    identity: Identity,
    started_at: DateTime<Utc>,
    end_at: DateTime<Utc>,
    cpu_count: u32,
    #[serde(rename = "memoryMB")]
    memory_mib: u32,
    #[serde(rename = "diskSizeMB")]
    disk_mib: u32,
    state: &'static str,
    metadata: Pairs,
    volume_mounts: Vec<Mount>,
}

impl From<&Sandbox> for Listed {
    fn from(sandbox: &Sandbox) -> Self {
        Self {
            identity: sandbox.into(),
            started_at: sandbox.started_at,
            end_at: sandbox.deadline,
            cpu_count: sandbox.resources.cpus,
            memory_mib: sandbox.resources.memory_mib,
            disk_mib: sandbox.resources.disk_mib,
            state: match sandbox.state() {
                State::Paused => "paused",
                _ => "running",
            },
            metadata: sandbox.metadata.clone(),
            volume_mounts: sandbox.settings.volumes.iter().map(Into::into).collect(),
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Detail {
    #[serde(flatten)]
    listed: Listed,
    #[serde(skip_serializing_if = "Option::is_none")]
    envd_access_token: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    domain: Option<String>,
    allow_internet_access: Option<bool>,
    network: Network,
    lifecycle: Lifecycle,
    #[serde(skip_serializing_if = "Option::is_none")]
    pause_mode: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Lifecycle {
    on_timeout: &'static str,
    auto_resume: bool,
}

impl Detail {
    pub async fn load(control: &Control, caller: &Caller, id: &str) -> Result<Self, Error> {
        let scheduler = &control.scheduler;
        let sandbox = &scheduler.get_settled(caller, id).await?;
        let mut egress = scheduler.network(caller, id).await?;
        let kept_memory = scheduler.paused_with_memory(sandbox).await?;
        // The token runs commands, so somebody who may only look does not get it.
        let may_act = caller.may(Permission::Sandboxes);
        let settings = &sandbox.settings;
        let on_timeout = match settings.on_timeout {
            OnTimeout::Kill => "kill",
            OnTimeout::Pause | OnTimeout::PauseFiles => "pause",
        };
        Ok(Self {
            listed: sandbox.into(),
            envd_access_token: may_act.then(|| scheduler.tokens(&sandbox.id).access),
            domain: control.sandbox_domain.clone(),
            allow_internet_access: egress.allow_internet_access.take(),
            network: Network::describing(&settings.ingress, egress),
            lifecycle: Lifecycle {
                on_timeout,
                auto_resume: settings.auto_resume,
            },
            pause_mode: kept_memory.map(|kept| if kept { "full" } else { "filesystem" }),
        })
    }
}
