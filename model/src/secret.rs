//! What is known of a secret, which is everything but its value.

use std::fmt;
use std::str::FromStr;

use chrono::{DateTime, Utc};
use uuid::Uuid;

use crate::limits::{LimitError, check_label, quoted, require};
use crate::{IdError, Pairs};

pub const MAX_NAME_BYTES: usize = 128;
/// Servers refuse headers much longer than this.
pub const MAX_VALUE_BYTES: usize = 16 << 10;
pub const MAX_HOSTS: usize = 64;
pub const MAX_PER_TEAM: i64 = 1000;
const ID_PREFIX: &str = "sec_";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SecretId(pub Uuid);

impl SecretId {
    pub fn random() -> Self {
        Self(Uuid::new_v4())
    }
}

impl fmt::Display for SecretId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{ID_PREFIX}{}", self.0.simple())
    }
}

impl FromStr for SecretId {
    type Err = IdError;

    fn from_str(text: &str) -> Result<Self, IdError> {
        let id = text.strip_prefix(ID_PREFIX).and_then(|id| id.parse().ok());
        id.map(Self).ok_or(IdError("secret"))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Secret {
    pub id: SecretId,
    /// As it was first typed. Case does not tell two secrets apart.
    pub name: String,
    /// Counts the values that it has had.
    pub version: u32,
    /// Patterns for the hosts that may receive it. With none, any host may.
    pub hosts: Vec<String>,
    pub metadata: Pairs,
    pub expires_at: Option<DateTime<Utc>>,
    pub created_at: DateTime<Utc>,
    pub updated_at: DateTime<Utc>,
}

impl Secret {
    pub fn has_expired(&self, now: DateTime<Utc>) -> bool {
        self.expires_at.is_some_and(|expiry| expiry <= now)
    }
}

pub fn check_name(name: &str) -> Result<(), LimitError> {
    let what = format!("the secret name {}", quoted(name));
    check_label(&what, name, MAX_NAME_BYTES)?;
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
    let rule = "must hold only ASCII letters, digits, '_' and '-'";
    require(name.bytes().all(allowed), &what, rule)?;
    let looks_like_id = name.to_ascii_lowercase().starts_with(ID_PREFIX);
    require(!looks_like_id, &what, "must not start with sec_, as IDs do")
}

/// The error never quotes the value.
pub fn check_value(value: &str) -> Result<(), LimitError> {
    let what = "the secret's value";
    check_label(what, value, MAX_VALUE_BYTES)?;
    let breaks_header = |letter: char| letter.is_ascii_control() && letter != '\t';
    let rule = "must be one line without control characters, since it goes into an HTTP header";
    require(!value.contains(breaks_header), what, rule)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_never_taken_for_an_id() {
        let id = SecretId::random();
        assert_eq!(id.to_string().parse(), Ok(id));
        assert!(check_name("OPENAI_API-key2").is_ok());
        for name in ["", "a b", "é", "a}", "SEC_x", &id.to_string()] {
            assert!(check_name(name).is_err(), "{name}");
        }
    }

    #[test]
    fn a_value_that_could_add_a_header_is_refused_without_being_shown() {
        let error = check_value("hunter2\r\nHost: other").unwrap_err();
        assert!(!error.to_string().contains("hunter2"));
    }
}
