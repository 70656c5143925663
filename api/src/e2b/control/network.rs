//! E2B's `network` object, which holds both what may reach a sandbox and what it may reach.

use axum::extract::State;
use berth_model::Ingress;
use berth_model::limits::quoted;
use berth_model::policy::NetworkRequest;
use berth_scheduler::Scheduler;
use http::StatusCode;
use serde::{Deserialize, Serialize};

use crate::e2b::ApiError;
use crate::e2b::extract::{Key, Name, Payload};
use crate::proxy::masked_host;

#[derive(Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Network {
    allow_public_traffic: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    mask_request_host: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    https_ports: Option<Vec<u16>>,
    #[serde(flatten)]
    egress: NetworkRequest,
}

impl Network {
    pub fn ingress(&self) -> Result<Ingress, ApiError> {
        let mask_host = self.mask_request_host.clone();
        if let Some(mask) = &mask_host
            && masked_host(mask, u16::MAX).is_none()
        {
            let message = format!("maskRequestHost {} is not a host[:port]", quoted(mask));
            return Err(ApiError::invalid(message));
        }
        Ok(Ingress {
            private_ports: self.allow_public_traffic == Some(false),
            mask_host,
            https_ports: self.https_ports.clone().unwrap_or_default(),
        })
    }

    /// At creation, `allow_internet_access` comes beside this object and not in it.
    pub fn egress(self, allow_internet_access: Option<bool>) -> Result<NetworkRequest, ApiError> {
        checked(NetworkRequest {
            allow_internet_access: allow_internet_access.or(self.egress.allow_internet_access),
            ..self.egress
        })
    }

    pub fn describing(ingress: &Ingress, egress: NetworkRequest) -> Self {
        let https_ports = ingress.https_ports.clone();
        Self {
            allow_public_traffic: Some(!ingress.private_ports),
            mask_request_host: ingress.mask_host.clone(),
            https_ports: Some(https_ports).filter(|ports| !ports.is_empty()),
            egress,
        }
    }
}

/// What the request leaves out is cleared.
pub(super) async fn replace(
    State(scheduler): State<Scheduler>,
    Key(caller): Key,
    Name(id): Name,
    Payload(egress): Payload<NetworkRequest>,
) -> Result<StatusCode, ApiError> {
    scheduler
        .set_network(&caller, &id, checked(egress)?)
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

fn checked(egress: NetworkRequest) -> Result<NetworkRequest, ApiError> {
    if egress.allows_names_without_denying_all() {
        let message = "when allowOut names a domain, denyOut must hold 0.0.0.0/0 (ALL_TRAFFIC)";
        return Err(ApiError::invalid(message));
    }
    Ok(egress)
}
