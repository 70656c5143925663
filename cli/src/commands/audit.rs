//! `audit`: reading, following, exporting and verifying the team's trail.

use std::pin::pin;

use anyhow::{Result, ensure};
use berth_sdk::{AuditFilter, AuditFormat, AuditRow, Client};
use chrono::{DateTime, SecondsFormat, Utc};
use clap::{Args, Subcommand, ValueEnum};
use futures::TryStreamExt;
use serde_json::Value;

use super::values::parse_time;
use crate::output::{self, Output};

/// Of a row's detail as text. `--json` has all of it.
const MAX_DETAIL_CHARS: usize = 200;

#[derive(Subcommand)]
pub enum Audit {
    /// List the latest rows, oldest first
    Ls {
        #[command(flatten)]
        filter: Filter,
        /// How many rows at most
        #[arg(short = 'n', long, value_name = "N", default_value_t = 1000)]
        limit: u32,
    },
    /// Print rows as they are written; with --json, one object on each line
    Tail {
        #[command(flatten)]
        filter: Filter,
        /// How many earlier rows to start with
        #[arg(short = 'n', long, value_name = "N", default_value_t = 10)]
        limit: u32,
    },
    /// Write every matching row to standard output
    Export {
        #[command(flatten)]
        filter: Filter,
        #[arg(long, value_enum, default_value_t = Format::Jsonl)]
        format: Format,
    },
    /// Check that no row was changed, removed or cut from the end
    Verify,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Jsonl,
    Csv,
}

#[derive(Args)]
pub struct Filter {
    /// Only this sandbox, by ID or name
    #[arg(long)]
    sandbox: Option<String>,
    /// Only this kind, such as egress.request, or family, such as egress
    #[arg(long)]
    kind: Option<String>,
    /// Only this actor, such as key:default
    #[arg(long)]
    actor: Option<String>,
    /// Only this outcome, such as denied
    #[arg(long)]
    outcome: Option<String>,
    /// From this time on: 2h (ago), 2026-01-31 (UTC) or 2026-01-31T09:00:00+01:00
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<DateTime<Utc>>,
    /// Before this time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<DateTime<Utc>>,
}

impl From<Filter> for AuditFilter {
    fn from(
        Filter {
            sandbox,
            kind,
            actor,
            outcome,
            since,
            until,
        }: Filter,
    ) -> Self {
        Self {
            sandbox,
            kind,
            actor,
            outcome,
            since,
            until,
        }
    }
}

impl Audit {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        match self {
            Self::Ls { filter, limit } => {
                list(client, &filter.into(), limit as usize, output).await
            }
            Self::Tail { filter, limit } => {
                tail(client, &filter.into(), limit as usize, output).await
            }
            Self::Export { filter, format } => {
                let format = match format {
                    Format::Jsonl => AuditFormat::Jsonl,
                    Format::Csv => AuditFormat::Csv,
                };
                let mut pieces = pin!(client.export_audit(&filter.into(), format).await?);
                while let Some(bytes) = pieces.try_next().await? {
                    output::write_bytes(&bytes)?;
                }
                Ok(())
            }
            Self::Verify => verify(client, output).await,
        }
    }
}

async fn list(client: &Client, filter: &AuditFilter, limit: usize, output: Output) -> Result<()> {
    let rows = client.audit(filter, limit + 1).await?;
    let headings = [
        "SEQ", "TIME", "KIND", "ACTOR", "SANDBOX", "OUTCOME", "DETAIL",
    ];
    output.table(&rows[rows.len().saturating_sub(limit)..], headings, cells)?;
    if rows.len() > limit {
        output::note("there are earlier rows; raise --limit, or use `berth audit export`");
    }
    Ok(())
}

async fn tail(client: &Client, filter: &AuditFilter, limit: usize, output: Output) -> Result<()> {
    let mut rows = client.audit(filter, limit.max(1)).await?;
    let mut seen = rows.last().map_or(0, |row| row.seq);
    rows.truncate(limit);
    loop {
        for row in &rows {
            output.item(row, line(row))?;
            seen = row.seq;
        }
        rows = client.audit_after(filter, seen).await?;
    }
}

async fn verify(client: &Client, output: Output) -> Result<()> {
    let found = client.verify_audit().await?;
    let (first, last) = (found.pruned_through + 1, found.last_seq);
    let verdict = match found.intact {
        true if last < first => "The audit trail is intact, and holds no rows.".to_owned(),
        true => format!("The audit trail is intact: rows {first} to {last}."),
        false => found.faults.join("; "),
    };
    output.item(&found, verdict)?;
    ensure!(found.intact, "the audit trail has been tampered with");
    Ok(())
}

pub fn line(row: &AuditRow) -> String {
    cells(row).join("  ")
}

fn cells(row: &AuditRow) -> [String; 7] {
    [
        row.seq.to_string(),
        row.time.to_rfc3339_opts(SecondsFormat::Secs, true),
        row.kind.clone(),
        row.actor.clone(),
        row.sandbox.as_deref().unwrap_or("-").to_owned(),
        row.outcome.clone(),
        brief(&row.detail),
    ]
}

pub(super) fn brief(detail: &Value) -> String {
    let fields = detail
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(_, value)| !value.is_null());
    let mut fields = Vec::from_iter(fields);
    // Or a call's arguments would crowd out its tool.
    fields.sort_by_key(|(name, _)| !["server", "tool"].contains(&name.as_str()));
    let fields: Vec<_> = fields
        .into_iter()
        .map(|(name, value)| format!("{name}={value}"))
        .collect();
    let mut text = fields.join(" ");
    if let Some((end, _)) = text.char_indices().nth(MAX_DETAIL_CHARS) {
        text.replace_range(end.., "…");
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_a_span_a_day_or_an_instant() {
        let midnight = parse_time("2026-01-31").unwrap();
        assert_eq!(parse_time("2026-01-31T01:00:00+01:00"), Ok(midnight));
        assert_eq!((Utc::now() - parse_time("121m").unwrap()).num_hours(), 2);
        for text in [
            "2026",
            "01/02/2026",
            "2026-01-31T09:00:00",
            "99999999999999d",
        ] {
            assert!(parse_time(text).is_err(), "{text}");
        }
    }
}
