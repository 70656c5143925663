//! `logs`, once or followed.

use std::time::Duration;

use anyhow::Result;
use berth_sdk::{Client, LogLine, Sandbox};
use chrono::{DateTime, SecondsFormat, Utc};
use clap::Args;

use crate::output::{self, Output};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Args)]
pub struct Logs {
    /// Its ID or name
    sandbox: String,
    /// Keep printing until the sandbox ends; with --json, one object a line
    #[arg(short, long)]
    follow: bool,
}

impl Logs {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let sandbox = client.get(&self.sandbox).await?;
        if self.follow {
            return follow(&sandbox, output).await;
        }
        let lines = sandbox.logs(None).await?;
        output.lines(&lines, lines.iter().map(show))
    }
}

async fn follow(sandbox: &Sandbox, output: Output) -> Result<()> {
    let mut position = Position::default();
    loop {
        let lines = match sandbox.logs(position.time).await {
            Err(error) if error.is_not_found() => {
                output::note(&error.to_string());
                return Ok(());
            }
            lines => lines?,
        };
        let printed = position.advance(lines.iter().map(|line| line.time));
        for line in &lines[printed..] {
            output.item(line, show(line))?;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

fn show(line: &LogLine) -> String {
    let time = line.time.to_rfc3339_opts(SecondsFormat::Millis, true);
    format!("{time} {:5} {}", line.level, line.message)
}

/// Lines can share a time, so each poll asks for the last time again and skips what it has seen.
#[derive(Default)]
struct Position {
    time: Option<DateTime<Utc>>,
    lines_at_that_time: usize,
}

impl Position {
    /// Takes the times of a poll's lines, and says how many at its start were seen before.
    fn advance(&mut self, times: impl Iterator<Item = DateTime<Utc>> + Clone) -> usize {
        let count_at = |time| times.clone().filter(|each| Some(*each) == time).count();
        let seen = count_at(self.time).min(self.lines_at_that_time);
        if let Some(last) = times.clone().last() {
            self.time = Some(last);
            self.lines_at_that_time = count_at(self.time);
        }
        seen
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_that_share_a_time_are_printed_once_each() {
        let mut position = Position::default();
        let mut poll = |times: &[i64]| {
            let time = |ms: &i64| DateTime::from_timestamp_millis(*ms).unwrap();
            position.advance(times.iter().map(time))
        };
        assert_eq!(poll(&[1, 2, 2]), 0);
        assert_eq!(poll(&[2, 2, 2, 3]), 2);
        assert_eq!(poll(&[3]), 1);
        assert_eq!(poll(&[]), 0);
    }
}
