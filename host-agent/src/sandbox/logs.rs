//! The latest things that happened in a sandbox, as lines for people to read.

use std::collections::VecDeque;
use std::sync::Mutex;

use berth_proto::host::LogLine;
use serde_json::Value;

use crate::{clock, lock};

const MAX_LINES: usize = 1000;
const MAX_LINE_BYTES: usize = 500;

#[derive(Default)]
pub struct Logs(Mutex<VecDeque<LogLine>>);

impl Logs {
    pub fn push(&self, level: &str, mut message: String) {
        if message.len() > MAX_LINE_BYTES {
            message = format!(
                "{}…",
                &message[..message.floor_char_boundary(MAX_LINE_BYTES)]
            );
        }
        let mut lines = lock(&self.0);
        if lines.len() == MAX_LINES {
            lines.pop_front();
        }
        lines.push_back(LogLine {
            unix_ms: clock::unix_ms(),
            level: level.into(),
            message,
        });
    }

    /// Keeps those audit events that help to see what a sandbox did and why it failed.
    pub(super) fn note(&self, kind: &str, outcome: &str, detail: &Value) {
        if matches!(outcome, "denied" | "failed" | "expired") {
            self.push("warn", format!("{kind} {outcome} {detail}"));
        } else if matches!(kind, "command.start" | "command.exit" | "terminal.start") {
            self.push("info", format!("{kind} {detail}"));
        }
    }

    pub fn since(&self, unix_ms: i64) -> Vec<LogLine> {
        let lines = lock(&self.0);
        let recent = lines.iter().filter(|line| line.unix_ms >= unix_ms);
        recent.cloned().collect()
    }
}
