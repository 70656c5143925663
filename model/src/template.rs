//! Templates: stored snapshots under a name and a tag.

use std::str::FromStr;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use crate::limits::quoted;
use crate::{Isolation, Pairs, Resources, SandboxId, SnapshotId};

pub const BASE: &str = "base";
pub const DEFAULT_TAG: &str = "default";
pub const MAX_PART_BYTES: usize = 128;

/// What a sandbox gets from its template. Stored as JSON, so a new field needs a default.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Defaults {
    pub resources: Resources,
    pub user: String,
    /// Empty means the user's home.
    pub workdir: String,
    pub env: Pairs,
    /// It is running in the template's memory, and is run again in a sandbox that has to boot.
    pub start: Option<Job>,
    /// Succeeds once what `start` started can be used.
    pub ready: Option<Job>,
    /// The weakest isolation under which what it holds works.
    pub min_isolation: Option<Isolation>,
}

/// A command, with all that decides what it does.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    pub argv: Vec<String>,
    pub user: String,
    /// Empty means the user's home.
    pub workdir: String,
    pub env: Pairs,
}

/// Those of `base`.
impl Default for Defaults {
    fn default() -> Self {
        Self {
            resources: Resources::default(),
            user: "user".into(),
            workdir: String::new(),
            env: Pairs::new(),
            start: None,
            ready: None,
            min_isolation: None,
        }
    }
}

/// What one tag of a template stands for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Version {
    pub template_id: String,
    pub team_name: String,
    pub name: Option<String>,
    pub tag: String,
    pub snapshot: SnapshotId,
    pub has_memory: bool,
    /// What it added to the store when it was written.
    pub bytes_stored: u64,
    pub defaults: Defaults,
    /// Set if it is a snapshot that a user took of a sandbox.
    pub source_sandbox: Option<SandboxId>,
    pub created_at: DateTime<Utc>,
}

impl Version {
    /// What to create a sandbox from, such as `team/name:default`.
    pub fn reference(&self) -> String {
        match &self.name {
            Some(name) => format!("{}/{name}:{}", self.team_name, self.tag),
            None => format!("{}:{}", self.template_id, self.tag),
        }
    }
}

/// `[TEAM/]NAME[:TAG]`, where the name may also be a template's ID. Names have no case.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    pub team: Option<String>,
    pub name: String,
    pub tag: Option<String>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0} is not of the form NAME or NAME:TAG, each of up to {MAX_PART_BYTES} letters, digits, '.', '_' and '-'"
)]
pub struct BadReference(String);

impl Reference {
    pub fn tag_or_default(&self) -> &str {
        self.tag.as_deref().unwrap_or(DEFAULT_TAG)
    }

    pub fn is_base(&self) -> bool {
        let (team, name) = (self.team.as_deref(), self.name.as_str());
        // The second is the image that E2B's clients build on unless told otherwise.
        matches!((team, name), (None | Some("e2bdev"), BASE))
    }
}

impl FromStr for Reference {
    type Err = BadReference;

    fn from_str(text: &str) -> Result<Self, BadReference> {
        let part = |part: &str| {
            let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
            let valid = (1..=MAX_PART_BYTES).contains(&part.len()) && part.bytes().all(plain);
            let bad = || BadReference(quoted(text));
            valid.then(|| part.to_ascii_lowercase()).ok_or_else(bad)
        };
        let (team, rest) = text.split_once('/').unzip();
        let rest = rest.unwrap_or(text);
        let (name, tag) = rest.split_once(':').unzip();
        Ok(Self {
            team: team.map(part).transpose()?,
            name: part(name.unwrap_or(rest))?,
            tag: tag.map(part).transpose()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn team_and_tag_are_optional() {
        let full: Reference = "Acme/My-App:v1.2".parse().unwrap();
        assert_eq!(full.team.as_deref(), Some("acme"));
        assert_eq!(
            (full.name.as_str(), full.tag_or_default()),
            ("my-app", "v1.2")
        );
        let bare: Reference = "base".parse().unwrap();
        assert!(bare.is_base() && !full.is_base());
        assert_eq!(bare.tag_or_default(), DEFAULT_TAG);
    }

    #[test]
    fn anything_else_is_refused() {
        for text in [
            "",
            "a b",
            "a:",
            "/a",
            "a/b/c",
            "a:b:c",
            "a\0",
            &"a".repeat(129),
        ] {
            assert!(text.parse::<Reference>().is_err(), "{text:?}");
        }
    }
}
