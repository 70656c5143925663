//! Named groups of hosts, for the `default` and `ceiling` lists.

use std::fmt;
use std::str::FromStr;

use super::{HostPattern, PatternError};

const GIT: &[&str] = &[
    "github.com",
    "github.com:22",
    "api.github.com",
    "codeload.github.com",
    "*.githubusercontent.com",
    "gitlab.com",
    "gitlab.com:22",
    "bitbucket.org",
    "bitbucket.org:22",
    "codeberg.org",
    "codeberg.org:22",
];

const MODELS: &[&str] = &[
    "api.anthropic.com",
    "api.cohere.com",
    "api.deepseek.com",
    "api.groq.com",
    "api.mistral.ai",
    "api.openai.com",
    "api.together.xyz",
    "api.x.ai",
    "generativelanguage.googleapis.com",
    "openrouter.ai",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Preset {
    Registries,
    Git,
    Models,
}

impl Preset {
    pub const ALL: [Self; 3] = [Self::Registries, Self::Git, Self::Models];

    fn as_str(self) -> &'static str {
        match self {
            Self::Registries => "@registries",
            Self::Git => "@git",
            Self::Models => "@models",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry {
    Preset(Preset),
    Hosts(HostPattern),
}

/// Replaces presets by their hosts. A registry that is no host pattern grants nothing.
pub(super) fn expand(entries: &[Entry], registries: &[String]) -> Vec<HostPattern> {
    fn parsed(hosts: &[impl AsRef<str>]) -> Vec<HostPattern> {
        let patterns = hosts.iter().map(|host| host.as_ref().parse());
        patterns.filter_map(Result::ok).collect()
    }
    let hosts = |entry: &Entry| match entry {
        Entry::Preset(Preset::Registries) => parsed(registries),
        Entry::Preset(Preset::Git) => parsed(GIT),
        Entry::Preset(Preset::Models) => parsed(MODELS),
        Entry::Hosts(pattern) => vec![pattern.clone()],
    };
    entries.iter().flat_map(hosts).collect()
}

impl FromStr for Entry {
    type Err = PatternError;

    fn from_str(text: &str) -> Result<Self, PatternError> {
        let text = text.trim();
        if !text.starts_with('@') {
            return text.parse().map(Self::Hosts);
        }
        let problem = "is not a preset; use @registries, @git or @models";
        Preset::ALL
            .into_iter()
            .find(|preset| preset.as_str().eq_ignore_ascii_case(text))
            .map(Self::Preset)
            .ok_or_else(|| PatternError::new(text, problem))
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Preset(preset) => formatter.write_str(preset.as_str()),
            Self::Hosts(pattern) => pattern.fmt(formatter),
        }
    }
}

serde_as_text!(Entry, "a host pattern or a preset");
