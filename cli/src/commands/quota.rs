//! `quota show`, `quota set` and `usage`.

use anyhow::{Context, Result, ensure};
use berth_sdk::{Client, QuotaLimits, UsageFilter};
use chrono::{DateTime, Utc};
use clap::{Args, Subcommand};

use super::values::{parse_mib, parse_time};
use crate::output::{self, Output};

const NO_LIMIT: &str = "none";

#[derive(Subcommand)]
pub enum Quota {
    /// Show the team's limits, and how much of each is in use
    Show,
    /// Change some of the team's limits; `none` lifts one
    Set(Limits),
}

#[derive(Clone, Copy)]
struct Limit(Option<u32>);

#[derive(Args)]
pub struct Limits {
    /// The most sandboxes that may run at once
    #[arg(long, value_name = "N", value_parser = parse_count)]
    max_sandboxes: Option<Limit>,
    /// The most CPUs that they may have together
    #[arg(long, value_name = "N", value_parser = parse_count)]
    max_cpus: Option<Limit>,
    /// The most memory that they may have together, such as 64G
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_memory: Option<Limit>,
    /// The most that paused sandboxes, snapshots, templates and volumes may take
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_stored: Option<Limit>,
    /// The most API requests in a second
    #[arg(long, value_name = "N", value_parser = parse_count)]
    max_requests: Option<Limit>,
}

fn parse_count(text: &str) -> Result<Limit, String> {
    match text.parse() {
        Ok(count) => Ok(Limit(Some(count))),
        Err(_) if text == NO_LIMIT => Ok(Limit(None)),
        Err(_) => Err(format!("give a whole number, or {NO_LIMIT}")),
    }
}

fn parse_size(text: &str) -> Result<Limit, String> {
    parse_count(text).or_else(|_| Ok(Limit(Some(parse_mib(text)?))))
}

impl Limits {
    /// Changes the limits that were given. Makes no call, and gives `None`, if none was.
    pub async fn apply(&self, client: &Client) -> Result<Option<berth_sdk::Quota>> {
        if !self.lay_over(&mut QuotaLimits::default()) {
            return Ok(None);
        }
        let mut limits = client.quota().await?.limits;
        self.lay_over(&mut limits);
        Ok(Some(client.set_quota(limits).await?))
    }

    /// Gives whether any limit was given.
    fn lay_over(&self, limits: &mut QuotaLimits) -> bool {
        let mut any = false;
        for (given, limit) in [
            (self.max_sandboxes, &mut limits.sandboxes),
            (self.max_cpus, &mut limits.cpus),
            (self.max_memory, &mut limits.memory_mib),
            (self.max_stored, &mut limits.stored_mib),
            (self.max_requests, &mut limits.requests_per_second),
        ] {
            if let Some(Limit(value)) = given {
                (*limit, any) = (value, true);
            }
        }
        any
    }
}

impl Quota {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let quota = match self {
            Self::Show => client.quota().await?,
            Self::Set(limits) => {
                let changed = limits.apply(client).await?;
                changed.context("name a limit to change, such as --max-sandboxes 100")?
            }
        };
        if output.is_json() {
            return output.item(&quota, "");
        }
        let (limits, used) = (quota.limits, quota.in_use);
        let rows = [
            ("sandboxes", Some(used.sandboxes), limits.sandboxes),
            ("CPUs", Some(used.cpus), limits.cpus),
            ("memory, MiB", Some(used.memory_mib), limits.memory_mib),
            ("stored, MiB", Some(used.stored_mib), limits.stored_mib),
            ("requests a second", None, limits.requests_per_second),
        ];
        output.table(&rows, ["WHAT", "IN USE", "LIMIT"], |(what, used, limit)| {
            let used = used.map(|used| used.to_string()).unwrap_or_default();
            let limit = limit.map_or(NO_LIMIT.to_owned(), |limit| limit.to_string());
            [(*what).to_owned(), used, limit]
        })
    }
}

#[derive(Args)]
pub struct Usage {
    /// From a date or time, or from so long ago: 2026-12-01, 30d
    #[arg(long, value_name = "WHEN", value_parser = parse_time)]
    since: Option<DateTime<Utc>>,
    /// Up to a date or time, which is left out
    #[arg(long, value_name = "WHEN", value_parser = parse_time)]
    until: Option<DateTime<Utc>>,
    /// The length of a period, in UTC
    #[arg(long, value_parser = ["hour", "day", "month"], default_value = "day")]
    step: String,
    /// Every team's, for an operator
    #[arg(long)]
    all_teams: bool,
    /// Print CSV, for a spreadsheet
    #[arg(long)]
    csv: bool,
}

impl Usage {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let filter = UsageFilter {
            since: self.since,
            until: self.until,
            step: Some(self.step),
            all_teams: self.all_teams,
        };
        if self.csv {
            ensure!(!output.is_json(), "give --csv or --json, not both");
            return output::write_bytes(&client.export_usage(&filter).await?);
        }
        let headings = [
            "FROM (UTC)",
            "TEAM",
            "CREATED",
            "SANDBOX HOURS",
            "CPU HOURS",
            "MEMORY GiB HOURS",
            "STORED GiB HOURS",
        ];
        output.table(&client.usage(&filter).await?, headings, |usage| {
            [
                usage.start.format("%F %R").to_string(),
                usage.team.clone(),
                usage.sandboxes_created.to_string(),
                format!("{:.2}", usage.sandbox_hours),
                format!("{:.2}", usage.cpu_hours),
                format!("{:.2}", usage.memory_gib_hours),
                format!("{:.2}", usage.stored_gib_hours),
            ]
        })
    }
}
