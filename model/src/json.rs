//! Checks on untrusted JSON, to be made before it is parsed into a tree.

/// serde_json parses the text under such a key as a document of its own, with a new limit on depth.
/// Nested often enough, that overflows the stack.
const RESERVED_PREFIX: &str = "$serde_json::private::";
/// Longer than any of those keys with every character escaped.
const LONGEST_RESERVED_BYTES: usize = 256;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("no key may begin with {RESERVED_PREFIX:?}")]
pub struct ReservedKey;

pub fn check_keys(json: &[u8]) -> Result<(), ReservedKey> {
    count_values(json).map(drop)
}

/// About how many values a tree of this JSON would hold.
pub fn count_values(json: &[u8]) -> Result<usize, ReservedKey> {
    let (mut count, mut opened_at, mut last_text) = (0, None, &json[..0]);
    let mut bytes = json.iter().enumerate();
    while let Some((index, byte)) = bytes.next() {
        match (byte, opened_at) {
            (b'\\', Some(_)) => _ = bytes.next(),
            (b'"', Some(start)) => (last_text, opened_at) = (&json[start..=index], None),
            (b'"', None) => opened_at = Some(index),
            (b',' | b'[' | b'{', None) => count += 1,
            (b':', None) if is_reserved(std::mem::take(&mut last_text)) => return Err(ReservedKey),
            _ => {}
        }
    }
    Ok(count)
}

fn is_reserved(quoted: &[u8]) -> bool {
    (RESERVED_PREFIX.len()..=LONGEST_RESERVED_BYTES).contains(&quoted.len())
        && serde_json::from_slice::<String>(quoted)
            .is_ok_and(|key| key.starts_with(RESERVED_PREFIX))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_neither_counts_as_values_nor_hides_them() {
        assert_eq!(count_values(br#"["a,[{\",", "\\", {"b": 1}]"#), Ok(4));
    }

    #[test]
    fn a_reserved_key_is_refused_however_it_is_spelled_but_such_a_value_is_not() {
        let key = "$serde_json::private::RawValue";
        let escaped = String::from_iter(key.bytes().map(|byte| format!("\\u{byte:04x}")));
        for key in [key, &escaped] {
            let json = format!(r#"[{{"a": "\\", "b": {{"{key}" : "1"}}}}]"#);
            assert_eq!(check_keys(json.as_bytes()), Err(ReservedKey));
            let json = format!(r#"{{"a": "{key}", "b": "{{\"{key}\": 1}}"}}"#);
            assert_eq!(check_keys(json.as_bytes()), Ok(()));
        }
    }
}
