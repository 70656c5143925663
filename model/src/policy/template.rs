//! Header values that name secrets and identity tokens, to be filled in at the gateway.

use std::fmt;

use serde::{Deserialize, Serialize};

const REFERENCE_START: &str = "${e2b.";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece<'a> {
    Text(&'a str),
    /// `${e2b.secrets.NAME}`. Secrets' names ignore case; this one is in lower case.
    Secret(String),
    /// `${e2b.identity.tokens.NAME}`.
    IdentityToken(&'a str),
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct HeaderTemplate(pub String);

impl HeaderTemplate {
    /// `None` if a reference is unfinished or of an unknown kind.
    pub fn pieces(&self) -> Option<Vec<Piece<'_>>> {
        let mut pieces = Vec::new();
        let mut rest = self.0.as_str();
        while let Some((text, reference)) = rest.split_once(REFERENCE_START) {
            let (reference, after) = reference.split_once('}')?;
            let named = |kind| reference.strip_prefix(kind).filter(|name| !name.is_empty());
            pieces.push(Piece::Text(text));
            pieces.push(match named("secrets.") {
                Some(name) => Piece::Secret(name.to_ascii_lowercase()),
                None => Piece::IdentityToken(named("identity.tokens.")?),
            });
            rest = after;
        }
        pieces.push(Piece::Text(rest));
        Some(pieces)
    }
}

/// A caller may have written a credential straight into the value.
impl fmt::Debug for HeaderTemplate {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("HeaderTemplate(***)")
    }
}
