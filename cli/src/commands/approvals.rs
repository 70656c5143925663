//! `approvals`: deciding the requests that policy holds.

use anyhow::Result;
use berth_sdk::{Approval, ApprovalScope, Client};
use chrono::Utc;
use clap::Subcommand;

use super::values::show_duration;
use crate::output::Output;

#[derive(Subcommand)]
pub enum Approvals {
    /// Show the requests that wait, with their headers and the start of their bodies
    Ls,
    /// Let a request go
    Approve {
        id: String,
        /// Also let go whatever the same rule holds, for the life of this sandbox
        #[arg(long)]
        for_sandbox: bool,
    },
    /// Refuse a request
    Deny { id: String },
}

impl Approvals {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let decided = match self {
            Self::Ls => {
                let waiting = client.approvals().await?;
                let mut lines: Vec<_> = waiting.iter().flat_map(describe).collect();
                if lines.is_empty() {
                    lines.push("No request is waiting.".to_owned());
                }
                return output.lines(&waiting, &lines);
            }
            Self::Approve {
                id,
                for_sandbox: false,
            } => client.approve(&id, ApprovalScope::Once).await?,
            Self::Approve {
                id,
                for_sandbox: true,
            } => client.approve(&id, ApprovalScope::Sandbox).await?,
            Self::Deny { id } => client.deny(&id).await?,
        };
        output.item(
            &decided,
            format!("{}: {}", decided.state, headline(&decided)),
        )
    }
}

pub(super) fn headline(approval: &Approval) -> String {
    match &approval.tool {
        Some(tool) => format!("tool {} of the MCP server {}", tool.name, tool.server),
        None => format!("{} {}", approval.method, approval.url),
    }
}

/// What the guest wrote stands behind a bar, so that it cannot pass for another request.
pub(super) fn describe(approval: &Approval) -> Vec<String> {
    let left = show_duration(approval.expires_at - Utc::now());
    let mut lines = vec![
        format!("{}  expires in {left}", approval.id),
        format!(
            "  sandbox {} of {}, held by the rule `{}`",
            approval.sandbox, approval.started_by, approval.rule
        ),
        format!("  | {}", headline(approval)),
    ];
    lines.extend(
        approval
            .headers
            .iter()
            .map(|(name, value)| format!("  | {name}: {value}")),
    );
    if !approval.body_start.is_empty() {
        lines.push("  |".to_owned());
        lines.extend(
            approval
                .body_start
                .lines()
                .map(|line| format!("  | {line}")),
        );
    }
    if approval.body_continues {
        lines.push("  The body goes on beyond what is shown.".to_owned());
    }
    lines.push(String::new());
    lines
}
