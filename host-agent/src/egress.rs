//! Joins sandboxes to the gateway, and the gateway to the journal and the control plane.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use async_trait::async_trait;
use berth_gateway::{
    Answer, EventError, Events, Gateway, HeldRequest, IdentityToken, Secret, Sockets, Verdict,
};
use berth_model::{HostId, SandboxId};
use berth_proto::host::{self, AskRequest, Header, IdentityTokenRequest, McpRequest};
use berth_proto::wire::{GATEWAY_ADDRESS, GATEWAY_DNS_PORT, GATEWAY_TCP_PORT};
use serde_json::{Value, json};
use socket2::Type;
use tonic::Status;

use crate::control::Control;
use crate::machines::Instance;
use crate::metrics::GATEWAY_DECISIONS;
use crate::registry::Registry;
use crate::sandbox::{Rules, Sandbox};
use crate::slot::Slot;

const BACKLOG: i32 = 512;

pub struct Egress(pub Gateway);

impl Egress {
    pub fn attach(&self, id: &SandboxId, instance: &Instance, rules: &Rules) -> Result<(), Status> {
        let sockets = listen(instance.machine.slot())
            .map_err(|error| Status::unavailable(format!("open the sandbox's network: {error}")))?;
        self.0
            .attach(id, sockets, rules.policy.clone(), secrets(rules));
        Ok(())
    }

    pub async fn update(&self, id: &SandboxId, rules: &Rules) -> Result<(), Status> {
        let outcome = self
            .0
            .update(id, rules.policy.clone(), secrets(rules))
            .await;
        outcome.map_err(|error| Status::unavailable(error.to_string()))
    }

    pub async fn reset_connections(&self, id: &SandboxId) {
        self.0.reset_connections(id).await;
    }

    pub async fn detach(&self, id: &SandboxId) {
        self.0.detach(id).await;
    }
}

/// The sockets to which the slot redirects all that the guest sends.
fn listen(slot: &Slot) -> io::Result<Sockets> {
    let bound = |kind, port| {
        let socket = slot.socket(kind)?;
        // Connections of a gateway that was killed may still be closing.
        socket.set_reuse_address(true)?;
        socket.bind(&SocketAddr::from((GATEWAY_ADDRESS, port)).into())?;
        io::Result::Ok(socket)
    };
    let tcp = bound(Type::STREAM, GATEWAY_TCP_PORT)?;
    tcp.listen(BACKLOG)?;
    Ok(Sockets {
        tcp: tcp.into(),
        dns: bound(Type::DGRAM, GATEWAY_DNS_PORT)?.into(),
    })
}

fn secrets(rules: &Rules) -> Vec<Secret> {
    let convert = |secret: host::Secret| Secret {
        name: secret.name,
        value: secret.value,
        placeholder: secret.placeholder,
        hosts: secret.hosts,
        expires_unix_ms: secret.expires_unix_ms,
    };
    rules.secrets.iter().cloned().map(convert).collect()
}

pub struct GatewayEvents {
    pub host: HostId,
    pub control: Control,
    pub registry: Arc<Registry>,
}

impl GatewayEvents {
    fn sandbox(&self, id: &SandboxId) -> Result<Arc<Sandbox>, EventError> {
        let ended = || EventError("the sandbox has ended".into());
        self.registry.get(id).ok_or_else(ended)
    }

    /// What left between a checkpoint and the pause would leave again after the resume.
    async fn once_unheld(&self, id: &SandboxId) -> Result<Arc<Sandbox>, EventError> {
        let sandbox = self.sandbox(id)?;
        tokio::select! {
            biased;
            () = sandbox.unheld() => {}
            status = sandbox.gone() => return Err(event_error(status)),
        }
        Ok(sandbox)
    }
}

#[async_trait]
impl Events for GatewayEvents {
    async fn record(
        &self,
        id: &SandboxId,
        kind: &'static str,
        outcome: &'static str,
        detail: Value,
    ) -> Result<(), EventError> {
        let sandbox = self.once_unheld(id).await?;
        GATEWAY_DECISIONS.add([kind, outcome], 1);
        let recorded = sandbox.record(kind, &format!("sandbox:{id}"), outcome, detail);
        recorded.map_err(|error| EventError(error.to_string()))
    }

    async fn ask(&self, id: &SandboxId, held: HeldRequest) -> Result<Answer, EventError> {
        // Each one costs the control plane a row and a webhook, so it counts against the budget.
        let detail = json!({ "method": held.method, "rule": held.rule });
        self.record(id, "egress.hold", "held", detail).await?;
        let headers = held.headers.into_iter();
        let request = AskRequest {
            host: self.host.to_string(),
            sandbox: Some(self.sandbox(id)?.reference()),
            method: held.method,
            url: held.url,
            headers: headers
                .map(|(name, value)| Header { name, value })
                .collect(),
            body_start: held.body_start.into(),
            body_continues: held.body_continues,
            rule: held.rule,
        };
        let response = self.control.ask(request).await.map_err(event_error)?;
        Ok(Answer {
            verdict: match response.verdict() {
                host::Verdict::Approved => Verdict::Approved,
                host::Verdict::Denied => Verdict::Denied,
                host::Verdict::Expired => Verdict::Expired,
            },
            approval: response.approval,
        })
    }

    async fn mcp(
        &self,
        id: &SandboxId,
        server: String,
        json: String,
    ) -> Result<String, EventError> {
        let request = McpRequest {
            host: self.host.to_string(),
            sandbox: Some(self.once_unheld(id).await?.reference()),
            server,
            json,
        };
        Ok(self.control.mcp(request).await.map_err(event_error)?.json)
    }

    async fn identity_token(
        &self,
        id: &SandboxId,
        name: &str,
    ) -> Result<IdentityToken, EventError> {
        let request = IdentityTokenRequest {
            host: self.host.to_string(),
            sandbox: Some(self.sandbox(id)?.reference()),
            name: name.into(),
        };
        let response = self
            .control
            .identity_token(request)
            .await
            .map_err(event_error)?;
        Ok(IdentityToken {
            token: response.token,
            expires_unix_ms: response.expires_unix_ms,
        })
    }
}

fn event_error(status: Status) -> EventError {
    EventError(status.message().into())
}
