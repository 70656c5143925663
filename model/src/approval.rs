//! A request that waits for a person, and who may decide it.

use chrono::{DateTime, Utc};

use crate::{Caller, Role, SandboxId, TeamId};

crate::uuid_id!(ApprovalId, "approval");

crate::word_enum! {
    ApprovalState, "approval state" {
        Waiting = "waiting",
        Approved = "approved",
        Denied = "denied",
        Expired = "expired",
        /// Its client hung up first.
        Withdrawn = "withdrawn",
    }
}

crate::word_enum! {
    #[derive(Default)]
    Scope, "scope" {
        #[default]
        Once = "once",
        /// Every request of this sandbox that the same rule holds.
        Sandbox = "sandbox",
    }
}

/// The gateway holds only `http` and `https`, so no request can pass for a tool call.
const TOOL_SCHEME: &str = "mcp://";

/// What the approver is shown. All of it but `rule` comes from the guest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HeldRequest {
    pub rule: String,
    pub method: String,
    pub url: String,
    /// Credentials are masked.
    pub headers: Vec<(String, String)>,
    pub body_start: Vec<u8>,
    pub body_continues: bool,
}

impl HeldRequest {
    /// Its body is the whole of the arguments.
    pub fn of_tool_call(rule: String, server: &str, tool: &str, arguments: String) -> Self {
        Self {
            rule,
            method: "tools/call".to_owned(),
            url: format!("{TOOL_SCHEME}{server}/{tool}"),
            headers: Vec::new(),
            body_start: arguments.into(),
            body_continues: false,
        }
    }

    /// The server and the tool, if this is a tool call.
    pub fn tool_call(&self) -> Option<(&str, &str)> {
        self.url.strip_prefix(TOOL_SCHEME)?.split_once('/')
    }

    /// For whatever outlasts the decision or leaves Berth, since a query may hold a credential.
    pub fn url_without_query(&self) -> &str {
        self.url.split_once('?').map_or(&self.url, |(path, _)| path)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Approval {
    pub id: ApprovalId,
    pub team: TeamId,
    pub sandbox: SandboxId,
    /// The actor who created the sandbox.
    pub started_by: String,
    pub request: HeldRequest,
    pub created_at: DateTime<Utc>,
    pub expires_at: DateTime<Utc>,
    pub state: ApprovalState,
    pub scope: Scope,
    pub decided_by: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ruling {
    Approve(Scope),
    Deny,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum NotADecider {
    #[error("a program's key cannot decide approvals; use a person's token")]
    Program,
    #[error("deciding approvals needs the role of approver or administrator")]
    Role,
    #[error("the team's policy bars the person who started a sandbox from approving its requests")]
    Starter,
}

/// A starter who may not approve may still deny, which lets nothing out.
pub fn check_decider(
    caller: &Caller,
    started_by: &str,
    ruling: Ruling,
    starter_may_approve: bool,
) -> Result<(), NotADecider> {
    let barred = ruling != Ruling::Deny && caller.actor == started_by && !starter_may_approve;
    match caller.person {
        None => Err(NotADecider::Program),
        Some(role) if role < Role::Approver => Err(NotADecider::Role),
        Some(_) if barred => Err(NotADecider::Starter),
        Some(_) => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_approver_decides_and_the_starter_can_be_barred() {
        let approve = Ruling::Approve(Scope::Once);
        let (admin, starter) = (Some(Role::Administrator), "person:ada");
        for (person, started_by, ruling, starter_may, expected) in [
            (None, "key:ci", approve, true, Err(NotADecider::Program)),
            (
                None,
                "key:ci",
                Ruling::Deny,
                true,
                Err(NotADecider::Program),
            ),
            (
                Some(Role::Member),
                "key:ci",
                approve,
                true,
                Err(NotADecider::Role),
            ),
            (Some(Role::Approver), "key:ci", approve, false, Ok(())),
            (admin, starter, approve, true, Ok(())),
            (admin, starter, approve, false, Err(NotADecider::Starter)),
            (admin, starter, Ruling::Deny, false, Ok(())),
        ] {
            let caller = match person {
                Some(role) => Caller::person(TeamId::random(), "ada", role),
                None => Caller::program(TeamId::random(), "ci"),
            };
            assert_eq!(
                check_decider(&caller, started_by, ruling, starter_may),
                expected
            );
        }
    }
}
