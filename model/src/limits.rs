//! What a request may hold. Each error names the field and its limit.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::{Ingress, Pairs, Resources, SandboxId};

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);
pub const MAX_TIMEOUT: Duration = Duration::from_secs(30 * 24 * 3600);
pub const MAX_NAME_BYTES: usize = 63;
pub const MAX_TEMPLATE_NAME_BYTES: usize = 255;
pub const MAX_IDEMPOTENCY_KEY_BYTES: usize = 255;
pub const MAX_MASK_HOST_BYTES: usize = 300;
pub const MAX_HTTPS_PORTS: usize = 64;
/// Firecracker has no more.
pub const CPUS: RangeInclusive<u32> = 1..=32;
pub const MEMORY_MIB: RangeInclusive<u32> = 128..=262_144;
pub const POOL_TARGET: RangeInclusive<u32> = 0..=256;
pub const PAGE_ITEMS: RangeInclusive<u32> = 1..=100;

pub struct PairLimits {
    noun: &'static str,
    count: usize,
    key_bytes: usize,
    value_bytes: usize,
    total_bytes: usize,
}

pub const METADATA: PairLimits = PairLimits {
    noun: "metadata",
    count: 128,
    key_bytes: 256,
    value_bytes: 16 << 10,
    total_bytes: 64 << 10,
};

/// Linux starts no program that has a variable of over 128 KiB, name included.
pub const VARIABLES: PairLimits = PairLimits {
    noun: "environment",
    count: 1024,
    key_bytes: 256,
    value_bytes: 127 << 10,
    total_bytes: 512 << 10,
};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum LimitError {
    #[error("{what} is {size} bytes long; the limit is {limit}")]
    TooLong {
        what: String,
        size: usize,
        limit: usize,
    },
    #[error("{what} has {count} entries; the limit is {limit}")]
    TooMany {
        what: &'static str,
        count: usize,
        limit: usize,
    },
    #[error("{what} is {value}; it must be from {} to {}", .range.start(), .range.end())]
    OutOfRange {
        what: &'static str,
        value: u32,
        range: RangeInclusive<u32>,
    },
    #[error("{what} {rule}")]
    Malformed { what: String, rule: &'static str },
    #[error("the timeout is {0} seconds; it must not be negative")]
    NegativeTimeout(i64),
    #[error("the timeout is {0} seconds; the limit is {limit}", limit = MAX_TIMEOUT.as_secs())]
    LongTimeout(u64),
}

/// A user's text for a message: escaped, in quotes, and cut short.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(MAX_NAME_BYTES) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

pub(crate) fn require(holds: bool, what: &str, rule: &'static str) -> Result<(), LimitError> {
    holds.then_some(()).ok_or_else(|| LimitError::Malformed {
        what: what.to_owned(),
        rule,
    })
}

fn check_size(what: &str, size: usize, limit: usize) -> Result<(), LimitError> {
    if size > limit {
        let what = what.to_owned();
        return Err(LimitError::TooLong { what, size, limit });
    }
    Ok(())
}

pub fn check_count(what: &'static str, count: usize, limit: usize) -> Result<(), LimitError> {
    if count > limit {
        return Err(LimitError::TooMany { what, count, limit });
    }
    Ok(())
}

/// Neither Postgres nor a process's environment can hold a NUL.
pub fn check_text(what: &str, text: &str, limit: usize) -> Result<(), LimitError> {
    check_size(what, text.len(), limit)?;
    require(!text.contains('\0'), what, "must not hold a NUL character")
}

/// Like `check_text`, for text that must not be empty.
pub fn check_label(what: &str, text: &str, limit: usize) -> Result<(), LimitError> {
    require(!text.is_empty(), what, "must not be empty")?;
    check_text(what, text, limit)
}

pub fn check_range(
    what: &'static str,
    value: u32,
    range: RangeInclusive<u32>,
) -> Result<u32, LimitError> {
    if !range.contains(&value) {
        return Err(LimitError::OutOfRange { what, value, range });
    }
    Ok(value)
}

pub fn timeout_from_seconds(seconds: i64) -> Result<Duration, LimitError> {
    let seconds = u64::try_from(seconds).map_err(|_| LimitError::NegativeTimeout(seconds))?;
    check_timeout(Duration::from_secs(seconds))
}

pub fn check_timeout(timeout: Duration) -> Result<Duration, LimitError> {
    if timeout > MAX_TIMEOUT {
        return Err(LimitError::LongTimeout(timeout.as_secs()));
    }
    Ok(timeout)
}

pub fn check_sandbox_name(name: &str) -> Result<(), LimitError> {
    let what = format!("the name {}", quoted(name));
    check_label(&what, name, MAX_NAME_BYTES)?;
    let allowed = |letter: char| letter.is_ascii_alphanumeric() || "._-".contains(letter);
    require(
        name.starts_with(|first: char| first.is_ascii_alphanumeric()) && name.chars().all(allowed),
        &what,
        "must start with a letter or digit and hold only ASCII letters, digits, '.', '_' and '-'",
    )?;
    // Either is accepted wherever a sandbox is named, so they must never be confused.
    require(
        name.parse::<SandboxId>().is_err(),
        &what,
        "has the form of a sandbox ID (20 lower-case letters and digits); add a '-'",
    )
}

pub fn check_pairs(pairs: &Pairs, limits: &PairLimits) -> Result<(), LimitError> {
    let noun = limits.noun;
    check_count(noun, pairs.len(), limits.count)?;
    for (key, value) in pairs {
        let what = format!("the {noun} key {}", quoted(key));
        check_label(&what, key, limits.key_bytes)?;
        check_text(&format!("the value of {what}"), value, limits.value_bytes)?;
    }
    let total = pairs.iter().map(|(key, value)| key.len() + value.len());
    check_size(&format!("the {noun}"), total.sum(), limits.total_bytes)
}

pub fn check_variables(variables: &Pairs) -> Result<(), LimitError> {
    check_pairs(variables, &VARIABLES)?;
    variables.keys().try_for_each(|name| {
        let what = format!("the environment key {}", quoted(name));
        require(!name.contains('='), &what, "must not hold '='")
    })
}

pub fn check_resources(resources: Resources) -> Result<(), LimitError> {
    check_range("the number of CPUs", resources.cpus, CPUS)?;
    check_range("the memory in MiB", resources.memory_mib, MEMORY_MIB)?;
    Ok(())
}

pub fn check_ingress(ingress: &Ingress) -> Result<(), LimitError> {
    let ports = &ingress.https_ports;
    check_count("the list of HTTPS ports", ports.len(), MAX_HTTPS_PORTS)?;
    require(!ports.contains(&0), "an HTTPS port", "must not be 0")?;
    let Some(mask) = &ingress.mask_host else {
        return Ok(());
    };
    let what = "the host mask";
    check_label(what, mask, MAX_MASK_HOST_BYTES)?;
    let allowed = |letter: char| letter.is_ascii_alphanumeric() || ".-_:[]".contains(letter);
    require(
        mask.replace("${PORT}", "").chars().all(allowed),
        what,
        "must be an ASCII host name with an optional port, such as localhost:${PORT}",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(count: usize, value_bytes: usize) -> Pairs {
        let pair = |number| (format!("k{number}"), "v".repeat(value_bytes));
        (0..count).map(pair).collect()
    }

    #[test]
    fn a_name_is_plain_and_unlike_an_id() {
        for name in ["a", "My_app-2.0", &"n".repeat(MAX_NAME_BYTES)] {
            assert_eq!(check_sandbox_name(name), Ok(()));
        }
        let (long, id) = ("n".repeat(MAX_NAME_BYTES + 1), SandboxId::random());
        for name in [
            "",
            "-rf",
            "..",
            "a b",
            "a/b",
            "a\0",
            "é",
            &long,
            id.as_str(),
        ] {
            assert!(check_sandbox_name(name).is_err(), "{name:?}");
        }
    }

    #[test]
    fn pairs_are_taken_up_to_each_limit_and_refused_past_it() {
        let refusal = |pairs| check_pairs(&pairs, &METADATA).unwrap_err().to_string();
        assert_eq!(check_pairs(&pairs(128, 1), &METADATA), Ok(()));
        assert_eq!(check_pairs(&pairs(3, 16 << 10), &METADATA), Ok(()));
        assert_eq!(
            refusal(pairs(129, 1)),
            "metadata has 129 entries; the limit is 128"
        );
        assert_eq!(
            refusal(pairs(1, (16 << 10) + 1)),
            r#"the value of the metadata key "k0" is 16385 bytes long; the limit is 16384"#
        );
        assert!(refusal(pairs(4, 16 << 10)).ends_with("the limit is 65536"));
    }

    #[test]
    fn a_variable_must_fit_into_an_environment() {
        let check =
            |name: &str, value: &str| check_variables(&[(name.into(), value.into())].into());
        assert_eq!(check("odd name", "a=b\n\u{1f980}"), Ok(()));
        for (name, value) in [("", "v"), ("A=B", "v"), ("A\0", "v"), ("A", "v\0")] {
            assert!(check(name, value).is_err(), "{name:?}={value:?}");
        }
    }

    #[test]
    fn a_timeout_is_neither_negative_nor_endless() {
        assert_eq!(timeout_from_seconds(2_592_000), Ok(MAX_TIMEOUT));
        assert_eq!(
            timeout_from_seconds(-1),
            Err(LimitError::NegativeTimeout(-1))
        );
        assert!(timeout_from_seconds(2_592_001).is_err());
        assert!(timeout_from_seconds(i64::MAX).is_err());
    }

    #[test]
    fn a_host_mask_cannot_carry_another_header() {
        let check = |mask: &str| {
            check_ingress(&Ingress {
                mask_host: Some(mask.into()),
                ..Ingress::default()
            })
        };
        assert_eq!(check("app.example.test:${PORT}"), Ok(()));
        assert!(check("a\r\nCookie: b").is_err());
    }

    #[test]
    fn quoted_text_is_short_and_holds_no_control_character() {
        let shown = quoted(&"\u{1b}é".repeat(1000));
        assert!(shown.len() < 400 && !shown.contains('\u{1b}'), "{shown}");
    }
}
