//! What one worker has been promised. A call that failed promises nothing, and may yet take effect.

use std::collections::BTreeMap;

use berth_sdk::Sandbox;

use super::Check;
use super::work::Action;

/// Words that a sandbox was told to keep, each written once in the whole run.
#[derive(Clone, Default)]
pub struct Marks {
    pub in_files: Vec<String>,
    pub in_memory: Vec<String>,
    /// A pause without memory went unanswered, so the sandbox may boot at any later time.
    pub may_boot: bool,
}

impl Marks {
    pub fn missing_from(&self, text: &str) -> Vec<&String> {
        let in_memory = self.in_memory.iter().filter(|_| !self.may_boot);
        let owed = self.in_files.iter().chain(in_memory);
        owed.filter(|mark| !text.contains(mark.as_str())).collect()
    }
}

pub struct Held {
    pub sandbox: Sandbox,
    pub marks: Marks,
    /// From an acknowledged pause to the next acknowledged resume.
    pub is_paused: bool,
    /// Since a call failed, or it was paused.
    pub needs_resume: bool,
    /// A resume went unanswered, so it may run, and be lost with its host, at any later time.
    pub may_wake: bool,
}

/// A row that the audit trail must have.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct OwedRow {
    pub kind: &'static str,
    pub sandbox: String,
    /// Somewhere in its detail.
    pub text: String,
}

#[derive(Default)]
pub struct Book {
    pub sandboxes: Vec<Held>,
    /// By ID, the oldest first.
    pub snapshots: Vec<(String, Marks)>,
    pub rows: BTreeMap<OwedRow, usize>,
    pub acknowledged: Vec<Action>,
    /// Codes and messages.
    pub refused: Vec<(String, String)>,
    /// The running sandboxes that were lost with a silent host, as a fault may rightly cause.
    pub ended: Vec<String>,
    findings: Vec<(Check, String)>,
}

impl Book {
    pub fn expect_row(&mut self, kind: &'static str, sandbox: &Sandbox, text: &str) {
        let row = OwedRow {
            kind,
            sandbox: sandbox.id().to_owned(),
            text: text.to_owned(),
        };
        *self.rows.entry(row).or_default() += 1;
    }

    pub fn add_finding(&mut self, check: Check, finding: String) {
        self.findings.push((check, finding));
    }

    pub fn take_findings(&mut self, check: Check) -> Vec<String> {
        let taken = self.findings.extract_if(.., |(of, _)| *of == check);
        taken.map(|(_, finding)| finding).collect()
    }
}
