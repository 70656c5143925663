//! Open-loop load. Each call is sent at its planned time, whatever became of the others, and its
//! latency counts from that time.

use std::time::Duration;

use anyhow::Result;
use hdrhistogram::Histogram;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

pub struct Latencies(Histogram<u64>);

impl Latencies {
    pub fn new() -> Result<Self> {
        Ok(Self(Histogram::new(3)?))
    }

    pub fn milliseconds_at(&self, quantile: f64) -> f64 {
        self.0.value_at_quantile(quantile) as f64 / 1000.0
    }

    /// Fails if any call does.
    pub async fn of<T: Send + 'static>(
        &mut self,
        per_second: u32,
        calls: impl IntoIterator<Item = impl Future<Output = Result<T>> + Send + 'static>,
    ) -> Result<Vec<T>> {
        let (start, mut under_way) = (Instant::now(), JoinSet::new());
        for (number, call) in (0..).zip(calls) {
            let planned = start + Duration::from_secs(number) / per_second;
            sleep_until(planned).await;
            under_way.spawn(async move { (call.await, planned.elapsed()) });
        }
        let mut answers = Vec::new();
        for (answer, latency) in under_way.join_all().await {
            answers.push(answer?);
            self.0.record(latency.as_micros().try_into()?)?;
        }
        Ok(answers)
    }
}
