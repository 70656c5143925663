//! Values as people type and read them: durations, sizes and pairs.

use std::time::Duration;

use chrono::{DateTime, NaiveDate, NaiveTime, TimeDelta, Utc};

const TIME_UNITS: [(&str, u64); 4] = [("d", 86_400), ("h", 3600), ("m", 60), ("s", 1)];

/// Whole seconds, or a number with one of the units s, m, h and d.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let seconds = scaled(text, &TIME_UNITS).map(Duration::from_secs);
    seconds.ok_or_else(|| "give a positive time such as 90s, 15m, 2h or 1d".into())
}

/// A time, a date in UTC, or how long ago.
pub fn parse_time(text: &str) -> Result<DateTime<Utc>, &'static str> {
    // A bare number could as well be a year or a Unix time.
    let span = || {
        parse_duration(text)
            .ok()
            .filter(|_| text.parse::<u64>().is_err())
    };
    let ago = || Utc::now().checked_sub_signed(TimeDelta::from_std(span()?).ok()?);
    let day = || {
        Some(
            text.parse::<NaiveDate>()
                .ok()?
                .and_time(NaiveTime::MIN)
                .and_utc(),
        )
    };
    let time = text.parse().ok().or_else(day).or_else(ago);
    time.ok_or("give a time such as 2h, 2026-01-31 or 2026-01-31T09:00:00Z")
}

/// MiB, or a number with the unit M or G.
pub fn parse_mib(text: &str) -> Result<u32, String> {
    let text = text.to_ascii_lowercase();
    let text = text.strip_suffix("ib").unwrap_or(&text);
    let mib = scaled(text, &[("g", 1024), ("m", 1)]).and_then(|mib| mib.try_into().ok());
    mib.ok_or_else(|| "give a positive size such as 512M or 2G".into())
}

pub fn parse_pair(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((name, value)) if !name.is_empty() => Ok((name.into(), value.into())),
        _ => Err("write it as NAME=VALUE".into()),
    }
}

fn scaled(text: &str, units: &[(&str, u64)]) -> Option<u64> {
    let (number, factor) = units
        .iter()
        .find_map(|(unit, factor)| Some((text.strip_suffix(unit)?, *factor)))
        .unwrap_or((text, 1));
    let value = number.parse::<u64>().ok()?.checked_mul(factor)?;
    (value > 0).then_some(value)
}

/// Rounded down, to the largest unit of which there are at least two.
pub fn show_duration(span: chrono::TimeDelta) -> String {
    let seconds = u64::try_from(span.num_seconds()).unwrap_or(0);
    let (unit, factor) = TIME_UNITS
        .into_iter()
        .find(|(_, factor)| seconds >= 2 * factor)
        .unwrap_or(("s", 1));
    format!("{}{unit}", seconds / factor)
}

pub fn show_expiry(expires_at: Option<chrono::DateTime<chrono::Utc>>) -> String {
    match expires_at.map(|at| at - chrono::Utc::now()) {
        None => "never".to_owned(),
        Some(left) if left <= chrono::TimeDelta::zero() => "expired".to_owned(),
        Some(left) => format!("in {}", show_duration(left)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_scale_and_nonsense_is_refused() {
        assert_eq!(parse_duration("90"), Ok(Duration::from_secs(90)));
        assert_eq!(parse_duration("2h"), Ok(Duration::from_secs(7200)));
        assert_eq!(parse_mib("2GiB"), Ok(2048));
        assert_eq!(parse_mib("512"), Ok(512));
        for text in ["", "0", "-5", "1.5h", "m", "9999999999999999999d"] {
            assert!(parse_duration(text).is_err(), "{text}");
            assert!(parse_mib(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_span_is_shown_in_one_unit() {
        let shown = [-3, 119, 299, 7200].map(|n| show_duration(chrono::TimeDelta::seconds(n)));
        assert_eq!(shown, ["0s", "119s", "4m", "2h"]);
    }
}
