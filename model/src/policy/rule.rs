//! A team's egress rules. The first that matches wins; a rule narrows access and never grants it.

use std::fmt;
use std::str::FromStr;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};

use super::{HostPattern, PathPattern, PatternError};

/// Ordered from the most lenient to the strictest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Action {
    Allow,
    Ask,
    Deny,
}

impl Action {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Allow => "allow",
            Self::Ask => "ask",
            Self::Deny => "deny",
        }
    }
}

impl FromStr for Action {
    type Err = PatternError;

    fn from_str(text: &str) -> Result<Self, PatternError> {
        [Self::Allow, Self::Ask, Self::Deny]
            .into_iter()
            .find(|action| action.as_str().eq_ignore_ascii_case(text.trim()))
            .ok_or_else(|| PatternError::new(text, "is not an action; use allow, deny or ask"))
    }
}

impl fmt::Display for Action {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.as_str())
    }
}

serde_as_text!(Action, "allow, deny or ask");

/// An HTTP method, in upper case.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Method(String);

impl FromStr for Method {
    type Err = PatternError;

    fn from_str(text: &str) -> Result<Self, PatternError> {
        let method = text.trim().to_ascii_uppercase();
        let known = |byte: u8| byte.is_ascii_uppercase() || byte == b'-';
        if method.is_empty() || !method.bytes().all(known) {
            let problem = "is not one HTTP method; leave `methods` out to match them all";
            return Err(PatternError::new(text, problem));
        }
        Ok(Self(method))
    }
}

impl fmt::Display for Method {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

serde_as_text!(Method, "an HTTP method");

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    #[serde(deserialize_with = "host_without_path")]
    pub host: HostPattern,
    /// Empty means every method.
    #[serde(default)]
    pub methods: Vec<Method>,
    pub path: Option<PathPattern>,
    pub action: Action,
}

/// Dropping the path of a pasted URL would widen an `allow` rule to the whole host.
fn host_without_path<'de, D: Deserializer<'de>>(deserializer: D) -> Result<HostPattern, D::Error> {
    let text = String::deserialize(deserializer)?;
    let rest = text.trim().trim_end_matches('/').split_once("://");
    if rest.is_some_and(|(_, rest)| rest.contains('/')) {
        return Err(D::Error::custom(
            "a rule's `host` has a path; write that as `path`",
        ));
    }
    text.parse().map_err(D::Error::custom)
}

impl Rule {
    pub(super) fn covers_every_request(&self) -> bool {
        self.methods.is_empty() && self.path.is_none()
    }

    pub(super) fn matches_request(&self, method: &str, reading: &str) -> bool {
        // Some servers ignore a path's case, so a restriction does too. An exception does not.
        let ignore_case = self.action != Action::Allow;
        let same_method = |own: &Method| own.0.eq_ignore_ascii_case(method);
        let same_path = |path: &PathPattern| path.matches(reading, ignore_case);
        (self.methods.is_empty() || self.methods.iter().any(same_method))
            && self.path.as_ref().is_none_or(same_path)
    }
}

/// Names the rule by its content, so that an approval follows it when the file is reordered.
impl fmt::Display for Rule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} ", self.action)?;
        if !self.methods.is_empty() {
            let methods: Vec<&str> = self.methods.iter().map(|method| &*method.0).collect();
            write!(formatter, "{} ", methods.join(","))?;
        }
        self.host.fmt(formatter)?;
        self.path.iter().try_for_each(|path| path.fmt(formatter))
    }
}
