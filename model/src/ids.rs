//! Identifiers, each with a type of its own so that one cannot stand in for another.

use std::fmt;
use std::str::FromStr;

use rand::seq::IndexedRandom;
use serde::{Deserialize, Serialize};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("not a valid {0} ID")]
pub struct IdError(pub &'static str);

/// Declares an identifier that is a UUID.
#[macro_export]
macro_rules! uuid_id {
    ($name:ident, $noun:literal) => {
        #[derive(
            Clone,
            Copy,
            Debug,
            PartialEq,
            Eq,
            PartialOrd,
            Ord,
            Hash,
            serde::Serialize,
            serde::Deserialize,
        )]
        pub struct $name(pub uuid::Uuid);

        impl $name {
            pub fn random() -> Self {
                Self(uuid::Uuid::new_v4())
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.fmt(formatter)
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::IdError;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                text.parse().map(Self).map_err(|_| $crate::IdError($noun))
            }
        }
    };
}

uuid_id!(TeamId, "team");
uuid_id!(HostId, "host");
uuid_id!(SnapshotId, "snapshot");

/// Twenty characters of `[a-z0-9]`: it becomes part of a host name that is split at `-`, and it
/// cannot be guessed, since it is all that guards a public port.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct SandboxId(String);

impl SandboxId {
    const ALPHABET: &[u8] = b"abcdefghijklmnopqrstuvwxyz0123456789";
    const LENGTH: usize = 20;

    pub fn random() -> Self {
        let mut rng = rand::rng();
        let letters = std::iter::from_fn(|| Self::ALPHABET.choose(&mut rng).copied());
        Self(letters.take(Self::LENGTH).map(char::from).collect())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for SandboxId {
    type Error = IdError;

    fn try_from(text: String) -> Result<Self, IdError> {
        let known = |byte| Self::ALPHABET.contains(&byte);
        let valid = text.len() == Self::LENGTH && text.bytes().all(known);
        valid.then_some(Self(text)).ok_or(IdError("sandbox"))
    }
}

impl FromStr for SandboxId {
    type Err = IdError;

    fn from_str(text: &str) -> Result<Self, IdError> {
        text.to_owned().try_into()
    }
}

impl fmt::Display for SandboxId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_random_sandbox_id_parses_and_nothing_else_does() {
        let id = SandboxId::random();
        assert_eq!(id.as_str().parse(), Ok(id));
        for text in ["", "short", "ABCDEFGHIJKLMNOPQRST", "../../../../../etc/a"] {
            assert_eq!(text.parse::<SandboxId>(), Err(IdError("sandbox")));
        }
    }
}
