//! What a run found. Its last line is the verdict.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use super::book::Book;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Check {
    Snapshots,
    Audit,
    SingleCopy,
    Quotas,
    Leaks,
}

impl Check {
    pub const ALL: [Self; 5] = [
        Self::Snapshots,
        Self::Audit,
        Self::SingleCopy,
        Self::Quotas,
        Self::Leaks,
    ];
}

impl fmt::Display for Check {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Snapshots => "snapshots",
            Self::Audit => "audit",
            Self::SingleCopy => "single copy",
            Self::Quotas => "quotas",
            Self::Leaks => "leaks",
        })
    }
}

#[derive(Default)]
pub struct Report {
    seed: u64,
    faults: usize,
    findings: Vec<(Check, String)>,
    acknowledged: BTreeMap<String, usize>,
    /// By code: how many, and one's message.
    refused: BTreeMap<String, (usize, String)>,
    ended: Vec<String>,
}

impl Report {
    pub fn new(seed: u64, faults: usize) -> Self {
        Self {
            seed,
            faults,
            ..Self::default()
        }
    }

    pub fn add_findings(&mut self, check: Check, found: Vec<String>) {
        self.findings
            .extend(found.into_iter().map(|finding| (check, finding)));
    }

    pub(super) fn add_work(&mut self, book: &Book) {
        for action in &book.acknowledged {
            let name = format!("{action:?}");
            *self.acknowledged.entry(name).or_default() += 1;
        }
        for (code, message) in &book.refused {
            let entry = self.refused.entry(code.clone()).or_default();
            *entry = (entry.0 + 1, message.clone());
        }
        self.ended.extend_from_slice(&book.ended);
    }

    pub fn passed(&self) -> bool {
        self.findings.is_empty()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = self.acknowledged.iter();
        let counts = Vec::from_iter(counts.map(|(action, count)| format!("{count} {action}")));
        writeln!(out, "Acknowledged: {}", counts.join(", "))?;
        for (code, (count, example)) in &self.refused {
            writeln!(out, "Not acknowledged: {count} {code}, such as: {example}")?;
        }
        for reason in &self.ended {
            writeln!(out, "Ended while it ran: {reason}")?;
        }
        for (check, finding) in &self.findings {
            writeln!(out, "FAILED {check}: {finding}")?;
        }
        let failed = BTreeSet::from_iter(self.findings.iter().map(|(check, _)| check.to_string()));
        let verdict = match self.passed() {
            true => "passed".to_owned(),
            false => format!("FAILED ({})", Vec::from_iter(failed).join(", ")),
        };
        let acknowledged: usize = self.acknowledged.values().sum();
        let refused: usize = self.refused.values().map(|(count, _)| count).sum();
        write!(
            out,
            "chaos seed {}: {verdict}; {} faults, {acknowledged} calls acknowledged, {refused} not",
            self.seed, self.faults
        )
    }
}
