//! Open-loop load at hundreds of calls a second.
//!
//! [`crate::load::Schedule`] spins before each call, which at such rates would take a core from what
//! is measured. This sleeps, so a latency includes up to a millisecond of the timer's.

use std::time::Duration;

use anyhow::Result;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

/// Gives each call's answer, and its latency from when it was due. Fails if any call does.
pub async fn at_rate<T: Send + 'static>(
    per_second: u32,
    calls: impl IntoIterator<Item = impl Future<Output = Result<T>> + Send + 'static>,
) -> Result<(Vec<T>, Vec<Duration>)> {
    let (start, mut under_way) = (Instant::now(), JoinSet::new());
    for (number, call) in (0..).zip(calls) {
        let due = start + Duration::from_secs(number) / per_second;
        sleep_until(due).await;
        under_way.spawn(async move { call.await.map(|answer| (answer, due.elapsed())) });
    }
    under_way.join_all().await.into_iter().collect()
}
