//! A build's log. Writing it to the store is also what renews the build's lease.

use std::sync::Mutex;
use std::time::Duration;

use super::{BuildId, BuildLevel, BuildLine, BuildProgress, LEASE};
use crate::{Error, Scheduler, lock, now};

const MAX_LINE_BYTES: usize = 2048;
/// Of commands' output. The build's own lines are always kept.
const MAX_OUTPUT_LINES: usize = 20_000;
const MAX_OUTPUT_BYTES: usize = 4 << 20;
const REPORT_EVERY: Duration = Duration::from_millis(250);

pub struct Log {
    scheduler: Scheduler,
    build: BuildId,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    step: String,
    progress: BuildProgress,
    stored: usize,
    waiting: Vec<BuildLine>,
    output_lines: usize,
    output_bytes: usize,
}

impl State {
    fn is_full(&self) -> bool {
        self.output_lines >= MAX_OUTPUT_LINES || self.output_bytes >= MAX_OUTPUT_BYTES
    }

    fn add(&mut self, level: BuildLevel, text: &str) -> String {
        // Postgres has no way to store a NUL.
        let message = text[..text.floor_char_boundary(MAX_LINE_BYTES)].replace('\0', "\u{fffd}");
        self.waiting.push(BuildLine {
            time: now(),
            level,
            step: self.step.clone(),
            message: message.clone(),
        });
        message
    }
}

impl Log {
    pub fn new(scheduler: Scheduler, build: BuildId) -> Self {
        Self {
            scheduler,
            build,
            state: Mutex::default(),
        }
    }

    pub fn enter(&self, step: impl ToString) {
        lock(&self.state).step = step.to_string();
    }

    pub fn advance(&self, change: impl FnOnce(&mut BuildProgress)) {
        change(&mut lock(&self.state).progress);
    }

    pub fn step(&self) -> String {
        lock(&self.state).step.clone()
    }

    /// Gives the text as it is stored.
    pub fn say(&self, level: BuildLevel, text: &str) -> String {
        lock(&self.state).add(level, text)
    }

    pub fn info(&self, text: &str) {
        self.say(BuildLevel::Info, text);
    }

    /// Logs the lines that `data` completes, and leaves the start of the next in `line`.
    pub fn output(&self, line: &mut Vec<u8>, data: &[u8]) {
        let state = &mut *lock(&self.state);
        for &byte in data {
            if state.is_full() {
                return;
            }
            let ends = matches!(byte, b'\n' | b'\r');
            if !ends {
                line.push(byte);
            }
            if (ends && !line.is_empty()) || line.len() == MAX_LINE_BYTES {
                state.output_lines += 1;
                state.output_bytes += line.len();
                state.add(BuildLevel::Info, &String::from_utf8_lossy(line));
                line.clear();
                if state.is_full() {
                    let notice = "the log is full; further output of commands is left out";
                    state.add(BuildLevel::Warn, notice);
                }
            }
        }
    }

    /// Gives whether the build is still wanted. It may be cancelled and repeated.
    pub async fn report(&self) -> Result<bool, Error> {
        let (progress, first, lines) = {
            let state = lock(&self.state);
            (state.progress, state.stored, state.waiting.clone())
        };
        let store = self.scheduler.store();
        let wanted = store
            .report_build(self.build, LEASE, progress, first, &lines)
            .await?;
        let mut state = lock(&self.state);
        state.stored += lines.len();
        state.waiting.drain(..lines.len());
        Ok(wanted)
    }

    /// Returns once the template has been removed or the lease has run out.
    pub async fn report_while_wanted(&self) {
        while self.report().await != Ok(false) {
            tokio::time::sleep(REPORT_EVERY).await;
        }
    }
}
