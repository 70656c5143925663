//! What a tar header cannot hold: PAX records, and OCI's names for deletions.
//!
//! Stored snapshots hold these, so their meaning never changes.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

/// `.wh.NAME` says that NAME was deleted.
pub const WHITEOUT_PREFIX: &str = ".wh.";
/// Says that its directory was replaced, so that nothing in it from the image remains.
pub const OPAQUE_MARKER: &str = ".wh..wh..opq";

const MTIME: &str = "mtime";
const ATTRIBUTE: &str = "SCHILY.xattr.";
/// With name and value in hexadecimal, for the bytes that a plain record does not survive.
const ENCODED_ATTRIBUTE: &str = "BERTH.xattr.";
/// Marks a real file whose name looks like a deletion.
const LITERAL: &str = "BERTH.literal";

#[derive(Debug, Default, PartialEq)]
pub struct Records {
    /// Seconds and nanoseconds.
    pub mtime: Option<(i64, i64)>,
    pub attributes: Vec<(OsString, Vec<u8>)>,
    pub literal: bool,
}

impl Records {
    pub fn encode(&self) -> Vec<(String, Vec<u8>)> {
        let mut records = Vec::new();
        if let Some((seconds, nanos)) = self.mtime {
            records.push((MTIME.into(), format!("{seconds}.{nanos:09}").into()));
        }
        for (name, value) in &self.attributes {
            records.push(match name.to_str() {
                Some(name) if !name.contains(['=', '\n']) && !value.contains(&b'\n') => {
                    (format!("{ATTRIBUTE}{name}"), value.clone())
                }
                _ => {
                    let key = format!("{ENCODED_ATTRIBUTE}{}", hex::encode(name.as_bytes()));
                    (key, hex::encode(value).into())
                }
            });
        }
        if self.literal {
            records.push((LITERAL.into(), "1".into()));
        }
        records
    }

    /// Records that mean nothing to us are ignored, as PAX asks.
    pub fn decode(&mut self, key: &str, value: &[u8]) {
        if key == MTIME {
            self.mtime = str::from_utf8(value).ok().and_then(parse_time);
        } else if key == LITERAL {
            self.literal = true;
        } else if let Some(name) = key.strip_prefix(ATTRIBUTE) {
            self.attributes.push((name.into(), value.into()));
        } else if let Some(name) = key.strip_prefix(ENCODED_ATTRIBUTE)
            && let (Ok(name), Ok(value)) = (hex::decode(name), hex::decode(value))
        {
            self.attributes.push((OsString::from_vec(name), value));
        }
    }
}

fn parse_time(text: &str) -> Option<(i64, i64)> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let nanos: u32 = format!("{fraction:0<9.9}").parse().ok()?;
    Some((seconds.parse().ok()?, nanos.into()))
}
