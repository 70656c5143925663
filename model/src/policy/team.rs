//! A team's policy file.

use std::num::{NonZeroU32, NonZeroU64};

use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer};

use super::organisation::EgressCaps;
use super::tool::McpRules;
use super::{Entry, HostPattern, Preset, Rule};
use crate::Isolation;

const MAX_POLICY_BYTES: usize = 256 * 1024;
const MAX_CONNECTIONS: u32 = 8192;
const MAX_APPROVAL_SECONDS: u64 = 24 * 60 * 60;
const MAX_LIFETIME_SECONDS: u64 = 10 * 365 * 24 * 60 * 60;
pub(super) const BYTE_ORDER_MARK: char = '\u{feff}';

/// The policy of a team that has applied none. It means the same as an empty file.
pub const DEFAULT_POLICY_TEXT: &str = r#"[egress]
# What a sandbox may reach if it asks for nothing.
default = ["@registries", "@git", "@models"]
# The most that a sandbox may ask for.
ceiling = ["*"]
"#;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}{message}", line.map(|line| format!("line {line}: ")).unwrap_or_default())]
pub struct PolicyError {
    pub line: Option<usize>,
    pub message: String,
}

impl PolicyError {
    pub(super) fn general(message: impl ToString) -> Self {
        Self {
            line: None,
            message: message.to_string(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TeamPolicy {
    pub egress: EgressRules,
    pub sandbox: SandboxRules,
    pub approvals: ApprovalRules,
    pub audit: AuditRules,
    pub(super) mcp: McpRules,
    /// Set by [`Self::capped_by`], and never by the team.
    #[serde(skip)]
    pub(super) organisation: EgressCaps,
    #[serde(skip)]
    pub(super) organisation_mcp: McpRules,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct EgressRules {
    pub default: Vec<Entry>,
    pub ceiling: Vec<Entry>,
    pub rules: Vec<Rule>,
    pub open_all_tls: bool,
    #[serde(deserialize_with = "connections")]
    pub max_connections: NonZeroU32,
    pub max_megabits_per_second: Option<NonZeroU32>,
}

impl Default for EgressRules {
    fn default() -> Self {
        Self {
            default: Preset::ALL.map(Entry::Preset).into(),
            ceiling: vec![Entry::Hosts(HostPattern::EVERYTHING)],
            rules: Vec::new(),
            open_all_tls: false,
            max_connections: const { NonZeroU32::new(512).expect("not zero") },
            max_megabits_per_second: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SandboxRules {
    pub min_isolation: Isolation,
    #[serde(deserialize_with = "lifetime")]
    pub max_lifetime_seconds: Option<u64>,
    pub root: bool,
    /// The programs that callers may start. `None` allows all.
    pub commands: Option<Vec<String>>,
    pub ports_need_token: bool,
}

impl Default for SandboxRules {
    fn default() -> Self {
        Self {
            min_isolation: Isolation::Gvisor,
            max_lifetime_seconds: None,
            root: true,
            commands: None,
            ports_need_token: false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ApprovalRules {
    pub starter_may_approve: bool,
    #[serde(deserialize_with = "seconds::<_, MAX_APPROVAL_SECONDS>")]
    pub timeout_seconds: u64,
}

impl Default for ApprovalRules {
    fn default() -> Self {
        Self {
            starter_may_approve: true,
            timeout_seconds: 300,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AuditRules {
    pub record_keystrokes: bool,
}

fn seconds<'de, D: Deserializer<'de>, const MAX: u64>(deserializer: D) -> Result<u64, D::Error> {
    match NonZeroU64::deserialize(deserializer)?.get() {
        seconds if seconds <= MAX => Ok(seconds),
        _ => Err(D::Error::custom(format!(
            "at most {MAX} seconds are allowed"
        ))),
    }
}

fn connections<'de, D: Deserializer<'de>>(deserializer: D) -> Result<NonZeroU32, D::Error> {
    let count = NonZeroU32::deserialize(deserializer)?;
    let too_many =
        || D::Error::custom(format!("at most {MAX_CONNECTIONS} connections are allowed"));
    (count.get() <= MAX_CONNECTIONS)
        .then_some(count)
        .ok_or_else(too_many)
}

fn lifetime<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    seconds::<D, MAX_LIFETIME_SECONDS>(deserializer).map(Some)
}

impl TeamPolicy {
    pub fn parse(text: &str) -> Result<Self, PolicyError> {
        parse_file(text)
    }
}

pub(super) fn parse_file<T: DeserializeOwned>(text: &str) -> Result<T, PolicyError> {
    if text.len() > MAX_POLICY_BYTES {
        let message = format!("a policy may have at most {MAX_POLICY_BYTES} bytes");
        return Err(PolicyError::general(message));
    }
    let text = text.trim_start_matches(BYTE_ORDER_MARK);
    toml::from_str(text).map_err(|error| PolicyError {
        line: error.span().map(|span| line_at(text, span.start)),
        message: error.message().to_owned(),
    })
}

fn line_at(text: &str, offset: usize) -> usize {
    let before = text.bytes().take(offset);
    before.filter(|byte| *byte == b'\n').count() + 1
}
