//! Wall-clock time as the contracts carry it.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

pub fn unix_nanos() -> i64 {
    let since = SystemTime::now().duration_since(UNIX_EPOCH);
    i64::try_from(since.unwrap_or_default().as_nanos()).unwrap_or(i64::MAX)
}

pub fn unix_micros() -> i64 {
    unix_nanos() / 1000
}

pub fn unix_ms() -> i64 {
    unix_micros() / 1000
}

/// Follows the wall clock even if it is set meanwhile.
pub async fn sleep_until(unix_ms_then: i64) {
    const LONGEST_NAP: Duration = Duration::from_secs(30);
    while let Ok(left @ 1..) = u64::try_from(unix_ms_then.saturating_sub(unix_ms())) {
        tokio::time::sleep(Duration::from_millis(left).min(LONGEST_NAP)).await;
    }
}
