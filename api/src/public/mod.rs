//! What our REST and gRPC APIs share, so that each rule and each error is written once.

pub(crate) mod changes;
pub(crate) mod command;
pub(crate) mod create;
mod error;
pub(crate) mod files;
pub(crate) mod state;
pub(crate) mod views;
pub(crate) mod volumes;

use axum::extract::FromRef;
use berth_model::{Caller, SandboxId};
use berth_proto::guest::{ListPorts, Port, frame::Body, request::Call};
use berth_scheduler::Scheduler;
use http::HeaderMap;
use http::header::AUTHORIZATION;

pub(crate) use self::error::{ApiError, ErrorCode};
use crate::admission;
use crate::guest::Guest;

pub(crate) type Result<T, E = ApiError> = std::result::Result<T, E>;

#[derive(Clone)]
pub(crate) struct Api {
    pub scheduler: Scheduler,
    pub sandbox_domain: Option<String>,
}

impl FromRef<Api> for Scheduler {
    fn from_ref(api: &Api) -> Self {
        api.scheduler.clone()
    }
}

impl Api {
    pub async fn authenticate(&self, headers: &HeaderMap) -> Result<Caller> {
        let value = headers
            .get(AUTHORIZATION)
            .and_then(|value| value.to_str().ok());
        match value.and_then(|value| value.split_once(' ')) {
            Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => {
                Ok(admission::admit_token(&self.scheduler, token.trim(), headers).await?)
            }
            _ => Err(ApiError::new(
                ErrorCode::Unauthenticated,
                "send the header `Authorization: Bearer TOKEN`; `berth env` prints a token",
            )),
        }
    }

    /// The way into one of the caller's running sandboxes. An empty `user` is the default user.
    pub async fn enter(&self, caller: &Caller, sandbox: &str, user: &str) -> Result<Guest> {
        let route = self.scheduler.access(caller, sandbox).await?;
        Ok(Guest::new(&self.scheduler, route, &caller.actor).for_user(user))
    }

    pub async fn ports(&self, caller: &Caller, sandbox: &str) -> Result<Vec<views::Port>> {
        let guest = self.enter(caller, sandbox, "").await?;
        let answers = guest.ask(Call::ListPorts(ListPorts {})).await?;
        let as_port = |answer| match answer {
            Body::Port(port) => Some(port),
            _ => None,
        };
        let ports = answers.gather(as_port).await?;
        let view = |port: Port| views::Port {
            host: self.port_host(&guest.route().sandbox, port.port),
            port: port.port,
            address: port.address,
        };
        Ok(ports.into_iter().map(view).collect())
    }

    fn port_host(&self, sandbox: &SandboxId, port: u32) -> Option<String> {
        let domain = self.sandbox_domain.as_ref()?;
        Some(format!("{port}-{sandbox}.{domain}"))
    }
}
