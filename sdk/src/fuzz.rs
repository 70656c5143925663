//! This crate's parsers, for the fuzz targets.

use crate::folder::credentials::{self, Verdict};

/// What a sandbox gets of a file, if anything.
pub fn sent_of_file(path: &str, content: &[u8]) -> Option<Vec<u8>> {
    if credentials::by_name(path).is_some() {
        return None;
    }
    match credentials::by_content(path, content) {
        Verdict::Send => Some(content.to_vec()),
        Verdict::Redact(redacted) => Some(redacted),
        Verdict::Withhold(_) => None,
    }
}

/// What a sandbox gets of a git remote's address, if anything.
pub fn sent_of_remote(address: &str) -> Option<String> {
    credentials::public_url(address)
}
