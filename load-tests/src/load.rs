//! Open-loop load, and the histograms that it fills.
//!
//! Each request leaves at its own time, whatever became of earlier ones, and is timed from then. So
//! a stall counts against every request that it delays.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::try_join_all;
use hdrhistogram::Histogram;
use serde::{Serialize, Serializer};
use serde_json::json;

/// Tokio's timers fire up to this late, which would be a tenth of the shortest latencies.
const TIMER_SLACK: Duration = Duration::from_millis(2);
const SIGNIFICANT_DIGITS: u8 = 3;

#[derive(Clone, Copy)]
pub struct Schedule {
    first: Instant,
    interval: Duration,
    count: u32,
}

impl Schedule {
    pub fn every(interval: Duration, count: u32) -> Self {
        Self {
            first: Instant::now() + interval,
            interval,
            count,
        }
    }

    /// The same, later by a share of the interval. A baseline runs in the gaps of what it is compared
    /// with, so that a change in the machine's load touches both.
    pub fn shifted(self, share: f64) -> Self {
        let first = self.first + self.interval.mul_f64(share);
        Self { first, ..self }
    }

    /// Each request is told when it was due. The first error ends them all.
    pub async fn run<T>(self, request: impl AsyncFn(Instant) -> Result<T>) -> Result<Vec<T>> {
        let request = &request;
        try_join_all((0..self.count).map(|turn| async move {
            let due = self.first + self.interval * turn;
            wait_until(due).await;
            request(due).await
        }))
        .await
    }
}

async fn wait_until(due: Instant) {
    tokio::time::sleep_until((due - TIMER_SLACK).into()).await;
    while Instant::now() < due {
        tokio::task::yield_now().await;
    }
}

/// In microseconds.
#[derive(Clone)]
pub struct Latencies(Histogram<u64>);

impl Latencies {
    pub fn of(samples: impl IntoIterator<Item = Duration>) -> Result<Self> {
        let mut histogram = Histogram::new(SIGNIFICANT_DIGITS)?;
        for sample in samples {
            histogram.record(sample.as_micros().try_into()?)?;
        }
        Ok(Self(histogram))
    }

    pub fn count(&self) -> u64 {
        self.0.len()
    }

    pub fn median_ms(&self) -> f64 {
        self.quantile_ms(0.5)
    }

    pub fn p99_ms(&self) -> f64 {
        self.quantile_ms(0.99)
    }

    /// Not a number if there are no samples, which meets no target.
    fn quantile_ms(&self, quantile: f64) -> f64 {
        match self.0.is_empty() {
            true => f64::NAN,
            false => self.0.value_at_quantile(quantile) as f64 / 1000.0,
        }
    }
}

impl Serialize for Latencies {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let buckets = self.0.iter_recorded();
        let buckets = buckets.map(|bucket| [bucket.value_iterated_to(), bucket.count_at_value()]);
        json!({
            "count": self.count(),
            "p50_ms": self.median_ms(),
            "p90_ms": self.quantile_ms(0.9),
            "p99_ms": self.p99_ms(),
            "max_ms": self.quantile_ms(1.0),
            "microseconds_and_counts": buckets.collect::<Vec<_>>(),
        })
        .serialize(serializer)
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::Barrier;

    use super::*;

    #[tokio::test]
    async fn requests_leave_on_time_although_none_is_answered_before_the_last() {
        let (interval, all_sent) = (Duration::from_millis(5), Barrier::new(4));
        let answered = Schedule::every(interval, 4).run(async |due| {
            all_sent.wait().await;
            Ok((due, due.elapsed()))
        });
        let answered = answered.await.unwrap();
        assert_eq!(answered[3].0 - answered[0].0, 3 * interval);
        assert!(answered[0].1 >= 3 * interval);
    }

    #[test]
    fn the_json_holds_every_sample() {
        let samples = [1000, 1000, 2000].map(Duration::from_micros);
        let json = json!(Latencies::of(samples).unwrap());
        assert_eq!(
            json["microseconds_and_counts"],
            json!([[1000, 2], [2000, 1]])
        );
        assert_eq!(
            (&json["p50_ms"], &json["p99_ms"]),
            (&json!(1.0), &json!(2.0))
        );
        assert!(Latencies::of([]).unwrap().median_ms().is_nan());
    }
}
