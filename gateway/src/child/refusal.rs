//! Why something was not carried, for the guest and for the audit trail.

use std::error::Error;

use berth_model::policy::{Action, Decision};
use http::StatusCode;

use crate::channel::Outcome;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{reason}")]
pub struct Refusal {
    pub status: StatusCode,
    pub outcome: Outcome,
    pub reason: String,
    pub rule: Option<String>,
}

impl Refusal {
    pub fn denied(reason: impl Into<String>) -> Self {
        Self {
            status: StatusCode::FORBIDDEN,
            outcome: Outcome::Denied,
            reason: reason.into(),
            rule: None,
        }
    }

    pub fn expired(reason: impl Into<String>) -> Self {
        Self {
            outcome: Outcome::Expired,
            ..Self::denied(reason)
        }
    }

    /// Policy has no objection, but the other side cannot be reached.
    pub fn failed(reason: impl Into<String>) -> Self {
        Self {
            outcome: Outcome::Failed,
            ..Self::denied(reason)
        }
        .with_status(StatusCode::BAD_GATEWAY)
    }

    /// `what` failed because of `error`. A refusal among its causes is returned as it is.
    pub fn caused_by(what: &str, error: &(dyn Error + 'static)) -> Self {
        let causes = || std::iter::successors(Some(error), |error| (*error).source());
        let refusal = causes().find_map(|cause| cause.downcast_ref::<Self>());
        let first_cause = causes().last().unwrap_or(error);
        refusal
            .cloned()
            .unwrap_or_else(|| Self::failed(format!("{what}: {first_cause}")))
    }

    pub fn with_status(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }

    /// Passes on a decision that allows or asks.
    pub fn if_denied(decision: Decision) -> Result<Decision, Self> {
        match decision.action {
            Action::Allow | Action::Ask => Ok(decision),
            Action::Deny => Err(Self {
                rule: decision.rule,
                ..Self::denied(decision.reason)
            }),
        }
    }
}
