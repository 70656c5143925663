//! E2B's `network` object, which holds both what may reach a sandbox and what it may reach.

use berth_model::Ingress;
use berth_model::limits::quoted;
use serde::{Deserialize, Serialize};

use crate::e2b::ApiError;
use crate::proxy::masked_host;

#[derive(Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Network {
    allow_public_traffic: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    mask_request_host: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    https_ports: Option<Vec<u16>>,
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

    pub fn describing(ingress: &Ingress) -> Self {
        let https_ports = ingress.https_ports.clone();
        Self {
            allow_public_traffic: Some(!ingress.private_ports),
            mask_request_host: ingress.mask_host.clone(),
            https_ports: Some(https_ports).filter(|ports| !ports.is_empty()),
        }
    }
}
