//! The organisation's policy file, which caps every team's. Of two settings the stricter holds.

use std::num::NonZeroU32;

use serde::Deserialize;

use super::team::parse_file;
use super::tool::McpRules;
use super::{AuditRules, Entry, HostPattern, PolicyError, Rule, SandboxRules, TeamPolicy, command};

/// The policy of an organisation that has applied none. It caps nothing.
pub const DEFAULT_ORGANISATION_POLICY_TEXT: &str = r#"[egress]
# The most that any team may allow.
ceiling = ["*"]
"#;

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OrganisationPolicy {
    egress: EgressCaps,
    pub sandbox: SandboxRules,
    approvals: ApprovalCaps,
    audit: AuditRules,
    mcp: McpRules,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct EgressCaps {
    pub ceiling: Vec<Entry>,
    pub rules: Vec<Rule>,
    open_all_tls: bool,
    max_connections: Option<NonZeroU32>,
    max_megabits_per_second: Option<NonZeroU32>,
}

impl Default for EgressCaps {
    fn default() -> Self {
        Self {
            ceiling: vec![Entry::Hosts(HostPattern::EVERYTHING)],
            rules: Vec::new(),
            open_all_tls: false,
            max_connections: None,
            max_megabits_per_second: None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ApprovalCaps {
    starter_may_approve: Option<bool>,
}

impl OrganisationPolicy {
    pub fn parse(text: &str) -> Result<Self, PolicyError> {
        parse_file(text)
    }
}

impl TeamPolicy {
    /// Ceilings and rules stay apart, since a request must pass both in turn.
    pub fn capped_by(mut self, caps: OrganisationPolicy) -> Self {
        let egress = &mut self.egress;
        egress.open_all_tls |= caps.egress.open_all_tls;
        if let Some(most) = caps.egress.max_connections {
            egress.max_connections = egress.max_connections.min(most);
        }
        egress.max_megabits_per_second = lower(
            egress.max_megabits_per_second,
            caps.egress.max_megabits_per_second,
        );

        let (own, cap) = (self.sandbox, caps.sandbox);
        self.sandbox = SandboxRules {
            min_isolation: own.min_isolation.max(cap.min_isolation),
            max_lifetime_seconds: lower(own.max_lifetime_seconds, cap.max_lifetime_seconds),
            root: own.root && cap.root,
            commands: match (own.commands, cap.commands) {
                (Some(own), Some(cap)) => Some(allowed_by_both(&own, &cap)),
                (own, cap) => own.or(cap),
            },
            ports_need_token: own.ports_need_token || cap.ports_need_token,
        };
        self.approvals.starter_may_approve &= caps.approvals.starter_may_approve.unwrap_or(true);
        self.audit.record_keystrokes |= caps.audit.record_keystrokes;
        self.organisation = caps.egress;
        self.organisation_mcp = caps.mcp;
        self
    }
}

/// `None` is no limit.
fn lower<T: Ord>(one: Option<T>, other: Option<T>) -> Option<T> {
    one.into_iter().chain(other).min()
}

/// One list may name a program where the other gives its path.
fn allowed_by_both(one: &[String], other: &[String]) -> Vec<String> {
    let allows = |list, program: &str| command::check(list, program, &[]).is_ok();
    let programs = one.iter().chain(other);
    let programs = programs.filter(|program| allows(one, program) && allows(other, program));
    programs.cloned().collect()
}
