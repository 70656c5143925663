//! The token with which a host joins a fleet.
//!
//! It carries the authority's certificate, so a host gives its secret to no server but the fleet's.

use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

const PREFIX: &str = "berth_join1_";
const SECRET_BYTES: usize = 20;
const CHECK_BYTES: usize = 4;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the join token is malformed or cut short; `berth hosts token` prints one")]
pub struct MalformedJoinToken;

#[derive(Clone)]
pub struct JoinToken {
    pub secret: [u8; SECRET_BYTES],
    /// In DER.
    pub authority: Vec<u8>,
}

impl JoinToken {
    pub fn random(authority: Vec<u8>) -> Self {
        let secret = rand::random();
        Self { secret, authority }
    }

    /// All that is stored of a secret.
    pub fn hash(secret: &[u8]) -> [u8; 32] {
        blake3::derive_key("berth join token v1", secret)
    }

    pub fn reveal(&self) -> String {
        let content = [&self.secret[..], &self.authority].concat();
        let checked = [&check(&content)[..], &content].concat();
        format!("{PREFIX}{}", URL_SAFE_NO_PAD.encode(checked))
    }
}

/// A token is long enough to be damaged in copying, which would otherwise look like a bad server.
fn check(content: &[u8]) -> Vec<u8> {
    blake3::hash(content).as_bytes()[..CHECK_BYTES].to_vec()
}

impl FromStr for JoinToken {
    type Err = MalformedJoinToken;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let text = text.trim_start_matches('\u{feff}').trim();
            let bytes = URL_SAFE_NO_PAD.decode(text.strip_prefix(PREFIX)?).ok()?;
            let (given, content) = bytes.split_at_checked(CHECK_BYTES)?;
            let (secret, authority) = content.split_first_chunk()?;
            (given == check(content)).then(|| Self {
                secret: *secret,
                authority: authority.to_vec(),
            })
        };
        parse().ok_or(MalformedJoinToken)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_parses_from_any_editors_file_and_only_when_whole() {
        let token = JoinToken::random(vec![7; 300]);
        let text = token.reveal();
        let parsed: JoinToken = format!("\u{feff}{text}\r\n").parse().unwrap();
        assert_eq!(
            (parsed.secret, parsed.authority),
            (token.secret, token.authority)
        );
        for length in 0..text.len() {
            assert!(text[..length].parse::<JoinToken>().is_err());
        }
    }
}
