//! Figures, their targets, and the verdict on a run.

use std::fmt;

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use crate::Options;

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
}

impl Figure {
    pub fn new(name: impl Into<String>, value: f64, unit: &'static str) -> Self {
        Self {
            name: name.into(),
            value,
            unit,
            target: None,
            met: None,
        }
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
        write!(
            formatter,
            "{:56} {:9.2} {}",
            self.name, self.value, self.unit
        )?;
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
        format!("bench {word}: {met} of {all} targets met{broken}")
    }

    pub fn to_json(&self, options: &Options) -> Result<String> {
        let report = json!({
            "version": FORMAT_VERSION,
            "passed": self.passed(),
            "cpus": std::thread::available_parallelism()?,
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
}
