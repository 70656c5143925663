//! Metrics, each declared as a `static` beside the code that it measures.
//!
//! A label's values must come from a fixed set: never an ID, a name or a path. Should one not,
//! [`MAX_SERIES`] still bounds the memory.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{LazyLock, OnceLock, PoisonError, RwLock};
use std::time::{Duration, SystemTime};

use prometheus_client::encoding::{EncodeMetric, text};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::{TypedMetric, counter, gauge, histogram};
use prometheus_client::registry::{self, Registry};

/// For each metric. Label values that would make one more are not counted.
const MAX_SERIES: usize = 2000;
const BUCKET_SECONDS: [f64; 14] = [
    0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0, 600.0,
];

static ENABLED: AtomicBool = AtomicBool::new(false);
static REGISTRY: LazyLock<RwLock<Registry>> =
    LazyLock::new(|| RwLock::new(Registry::with_prefix("berth")));

/// Whether anybody can read metrics, and so whether it is worth asking for a gauge's value.
pub fn enabled() -> bool {
    ENABLED.load(Ordering::Relaxed)
}

pub(crate) fn enable() {
    ENABLED.store(true, Ordering::Relaxed);
}

/// In the OpenMetrics text format.
pub(crate) fn render() -> String {
    let mut page = String::new();
    let registry = REGISTRY.read().unwrap_or_else(PoisonError::into_inner);
    text::encode(&mut page, &registry).expect("writing to a string cannot fail");
    page
}

/// Its name gets `_total` added.
pub type Counter<const LABELS: usize> = Metric<counter::Counter, LABELS>;
pub type Gauge<const LABELS: usize> = Metric<gauge::Gauge<f64, AtomicU64>, LABELS>;
/// A histogram of durations.
pub type Timings<const LABELS: usize> = Metric<histogram::Histogram, LABELS>;

type Labels<const LABELS: usize> = [(&'static str, String); LABELS];

pub struct Metric<K, const LABELS: usize> {
    name: &'static str,
    help: &'static str,
    labels: [&'static str; LABELS],
    series: OnceLock<Family<Labels<LABELS>, K>>,
    series_asked_for: AtomicUsize,
}

pub trait Kind: registry::Metric + EncodeMetric + TypedMetric {
    fn empty() -> Self;
}

impl Kind for counter::Counter {
    fn empty() -> Self {
        Self::default()
    }
}

impl Kind for gauge::Gauge<f64, AtomicU64> {
    fn empty() -> Self {
        Self::default()
    }
}

impl Kind for histogram::Histogram {
    fn empty() -> Self {
        Self::new(BUCKET_SECONDS)
    }
}

impl<K: Kind, const LABELS: usize> Metric<K, LABELS> {
    /// `name` gets `berth_` in front.
    pub const fn new(
        name: &'static str,
        help: &'static str,
        labels: [&'static str; LABELS],
    ) -> Self {
        Self {
            name,
            help,
            labels,
            series: OnceLock::new(),
            series_asked_for: AtomicUsize::new(0),
        }
    }

    fn update(&self, values: [&str; LABELS], change: impl FnOnce(&K)) {
        if !enabled() {
            return;
        }
        let series = self.series.get_or_init(|| {
            let series = Family::new_with_constructor(K::empty as fn() -> K);
            let mut registry = REGISTRY.write().unwrap_or_else(PoisonError::into_inner);
            registry.register(self.name, self.help, series.clone());
            series
        });
        let labels = std::array::from_fn(|index| (self.labels[index], values[index].to_owned()));
        if let Some(known) = series.get(&labels) {
            return change(&known);
        }
        if self.series_asked_for.fetch_add(1, Ordering::Relaxed) < MAX_SERIES {
            change(&series.get_or_create(&labels));
        }
    }
}

impl<const LABELS: usize> Counter<LABELS> {
    pub fn add(&self, labels: [&str; LABELS], amount: u64) {
        self.update(labels, |counter| _ = counter.inc_by(amount));
    }
}

impl<const LABELS: usize> Gauge<LABELS> {
    pub fn set(&self, labels: [&str; LABELS], value: f64) {
        self.update(labels, |gauge| _ = gauge.set(value));
    }

    /// For a gauge whose name ends in `_timestamp_seconds`.
    pub fn set_time(&self, labels: [&str; LABELS], time: SystemTime) {
        let since_epoch = time.duration_since(SystemTime::UNIX_EPOCH);
        self.set(labels, since_epoch.unwrap_or_default().as_secs_f64());
    }
}

impl<const LABELS: usize> Timings<LABELS> {
    pub fn observe(&self, labels: [&str; LABELS], took: Duration) {
        self.update(labels, |histogram| histogram.observe(took.as_secs_f64()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_kept_while_off_and_no_label_grows_without_bound() {
        static CARELESS: Counter<1> = Counter::new("careless", "Has an ID for a label", ["id"]);
        CARELESS.add(["0"], 1);
        assert_eq!(render(), "# EOF\n");

        enable();
        for id in (0..MAX_SERIES + 10).chain([0]) {
            CARELESS.add([&id.to_string()], 1);
        }
        let page = render();
        assert_eq!(page.matches("berth_careless_total{").count(), MAX_SERIES);
        assert!(page.contains("berth_careless_total{id=\"0\"} 2\n"));
    }
}
