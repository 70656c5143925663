//! Every acknowledged call has its row, and each team's chain is intact.

use anyhow::Result;
use berth_sdk::{AuditFilter, AuditRow};

use super::Chaos;
use super::book::OwedRow;

pub async fn check(chaos: &Chaos) -> Result<Vec<String>> {
    let mut found = Vec::new();
    for (index, team) in chaos.teams.iter().enumerate() {
        let trail = team
            .client
            .audit(&AuditFilter::default(), usize::MAX)
            .await?;
        let books = chaos.workers_of(index).iter().map(|worker| &worker.book);
        for (owed, count) in books.flat_map(|book| &book.rows) {
            let present = trail.iter().filter(|row| answers(row, owed)).count();
            if present < *count {
                let OwedRow {
                    kind,
                    sandbox,
                    text,
                } = owed;
                found.push(format!(
                    "sandbox {sandbox} has {present} of {count} rows {kind} {text}"
                ));
            }
        }
        let faults = team.client.verify_audit().await?.faults;
        found.extend(
            faults
                .iter()
                .map(|fault| format!("the chain is broken: {fault}")),
        );
    }
    Ok(found)
}

fn answers(row: &AuditRow, owed: &OwedRow) -> bool {
    row.kind == owed.kind
        && row.sandbox.as_ref() == Some(&owed.sandbox)
        && matches!(row.outcome.as_str(), "ok" | "allowed")
        && row.detail.to_string().contains(&owed.text)
}
