//! Figures, their targets, and the verdict on a run.

use std::fmt;

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use crate::Options;
use crate::load::Latencies;

const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    AtMost(f64),
    Under(f64),
    AtLeast(f64),
}

#[derive(Serialize)]
pub struct Figure {
    name: String,
    value: f64,
    unit: &'static str,
    target: Option<Target>,
    met: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    histogram: Option<Latencies>,
    /// Why it was not measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    skipped: Option<&'static str>,
}

impl Figure {
    pub fn new(name: impl Into<String>, value: f64, unit: &'static str) -> Self {
        Self {
            name: name.into(),
            value,
            unit,
            target: None,
            met: None,
            histogram: None,
            skipped: None,
        }
    }

    /// The median, with every sample behind it.
    pub fn latency(name: impl Into<String>, latencies: &Latencies) -> Self {
        Self {
            histogram: Some(latencies.clone()),
            ..Self::new(name, latencies.median_ms(), "ms")
        }
    }

    /// What cannot be measured from outside a server. It neither meets nor misses a target.
    pub fn skipped(name: impl Into<String>) -> Self {
        Self {
            skipped: Some("it needs a Berth of the benchmark's own"),
            ..Self::new(name, f64::NAN, "")
        }
    }

    pub fn with_target_if(self, target: Option<Target>) -> Self {
        target.into_iter().fold(self, Self::with_target)
    }

    pub fn with_target(self, target: Target) -> Self {
        let met = match target {
            Target::AtMost(bound) => self.value <= bound,
            Target::Under(bound) => self.value < bound,
            Target::AtLeast(bound) => self.value >= bound,
        };
        Self {
            target: Some(target),
            met: Some(met && self.value.is_finite()),
            ..self
        }
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:68} ", self.name)?;
        if let Some(reason) = self.skipped {
            return write!(formatter, "skipped: {reason}");
        }
        write!(formatter, "{:9.2} {}", self.value, self.unit)?;
        if let Some(latencies) = &self.histogram {
            let (p99, count) = (latencies.p99_ms(), latencies.count());
            write!(formatter, "  (p99 {p99:.2}, of {count})")?;
        }
        let (relation, bound) = match self.target {
            None => return Ok(()),
            Some(Target::AtMost(bound)) => ("at most", bound),
            Some(Target::Under(bound)) => ("under", bound),
            Some(Target::AtLeast(bound)) => ("at least", bound),
        };
        let verdict = if self.met == Some(true) {
            "met"
        } else {
            "MISSED"
        };
        write!(formatter, "  (target: {relation} {bound}) {verdict}")
    }
}

#[derive(Serialize)]
struct Outcome {
    name: String,
    figures: Vec<Figure>,
    error: Option<String>,
}

#[derive(Default)]
pub struct Report {
    outcomes: Vec<Outcome>,
}

impl Report {
    /// Prints a benchmark's outcome, and keeps it.
    pub fn add(&mut self, name: &str, outcome: Result<Vec<Figure>>) {
        let error = outcome.as_ref().err().map(|error| format!("{error:#}"));
        let figures = outcome.unwrap_or_default();
        println!("{name}");
        figures.iter().for_each(|figure| println!("  {figure}"));
        if let Some(error) = &error {
            println!("  FAILED: {error}");
        }
        let name = name.to_owned();
        self.outcomes.push(Outcome {
            name,
            figures,
            error,
        });
    }

    pub fn passed(&self) -> bool {
        self.verdicts().all(|met| met) && self.broken() == 0
    }

    pub fn verdict(&self) -> String {
        let word = if self.passed() { "passed" } else { "FAILED" };
        let (met, all) = (
            self.verdicts().filter(|met| *met).count(),
            self.verdicts().count(),
        );
        let broken = match self.broken() {
            0 => String::new(),
            count => format!(
                ", {count} of {} benchmarks did not finish",
                self.outcomes.len()
            ),
        };
        let figures = self.outcomes.iter().flat_map(|outcome| &outcome.figures);
        let skipped = match figures.filter(|figure| figure.skipped.is_some()).count() {
            0 => String::new(),
            count => format!(", {count} skipped"),
        };
        format!("bench {word}: {met} of {all} targets met{skipped}{broken}")
    }

    pub fn to_json(&self, options: &Options) -> Result<String> {
        let report = json!({
            "version": FORMAT_VERSION,
            "passed": self.passed(),
            "cpus": std::thread::available_parallelism()?,
            "cpu": system_fact("/proc/cpuinfo", "model name"),
            "memory": system_fact("/proc/meminfo", "MemTotal"),
            "kernel": nix::sys::utsname::uname()?.release().to_string_lossy(),
            "optimised": !cfg!(debug_assertions),
            "isolation": crate::server::isolation_seen(),
            "api_url": options.foreign.api_url,
            "interval_ms": options.interval_ms,
            "samples": options.samples,
            "transfer_mib": options.transfer_mib,
            "benchmarks": self.outcomes,
        });
        Ok(format!("{report:#}\n"))
    }

    fn verdicts(&self) -> impl Iterator<Item = bool> {
        let figures = self.outcomes.iter().flat_map(|outcome| &outcome.figures);
        figures.filter_map(|figure| figure.met)
    }

    fn broken(&self) -> usize {
        self.outcomes
            .iter()
            .filter(|outcome| outcome.error.is_some())
            .count()
    }
}

fn system_fact(file: &str, key: &str) -> Option<String> {
    let text = std::fs::read_to_string(file).ok()?;
    let line = text.lines().find(|line| line.starts_with(key))?;
    Some(line.split_once(':')?.1.trim().to_owned())
}

/// Not a number if there are no samples, which meets no target.
pub fn median(samples: &[f64]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    match sorted.len() {
        0 => f64::NAN,
        count => f64::midpoint(sorted[(count - 1) / 2], sorted[count / 2]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(outcome: Result<Vec<Figure>>) -> String {
        let mut report = Report::default();
        report.add("example", outcome);
        report.verdict()
    }

    #[test]
    fn a_miss_a_broken_benchmark_and_a_missing_value_each_fail_the_run() {
        let ratio = |value| {
            Ok(vec![
                Figure::new("ratio", value, "x").with_target(Target::AtMost(2.0)),
            ])
        };
        assert_eq!(
            verdict(ratio(median(&[3.0, 1.0]))),
            "bench passed: 1 of 1 targets met"
        );
        assert_eq!(verdict(ratio(2.01)), "bench FAILED: 0 of 1 targets met");
        assert_eq!(
            verdict(ratio(median(&[]))),
            "bench FAILED: 0 of 1 targets met"
        );
        assert!(verdict(Err(anyhow::anyhow!("no server"))).starts_with("bench FAILED"));
    }

    #[test]
    fn what_was_skipped_is_counted_and_fails_nothing() {
        assert_eq!(
            verdict(Ok(vec![Figure::skipped("ratio")])),
            "bench passed: 0 of 0 targets met, 1 skipped"
        );
    }
}
