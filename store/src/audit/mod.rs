//! The audit trail: an inbox that anyone appends to, and the chain that is built from it.

mod chain;

use berth_model::TeamId;
use berth_model::audit::{Event, Filter, Row};
use chrono::DateTime;
use sqlx::PgExecutor;

use crate::{Store, StoreError};

/// Rows that one statement prunes, so that none runs for long.
const PRUNE_BATCH: u32 = 10_000;

pub(crate) fn to_json(event: &Event) -> Result<String, StoreError> {
    serde_json::to_string(event).map_err(StoreError::value)
}

/// Within a transaction, this makes a change and its record stand or fall together.
pub(crate) async fn record(
    executor: impl PgExecutor<'_>,
    team: TeamId,
    event: &Event,
) -> Result<(), StoreError> {
    let insert = sqlx::query!(
        "INSERT INTO audit_inbox (team, event) VALUES ($1, $2)",
        team.0,
        to_json(event)?,
    );
    insert.execute(executor).await?;
    Ok(())
}

impl Store {
    pub async fn record(&self, team: TeamId, event: &Event) -> Result<(), StoreError> {
        record(&self.db, team, event).await
    }

    /// Across teams, for hosts.
    pub async fn record_all(&self, events: &[(TeamId, Event)]) -> Result<(), StoreError> {
        let teams: Vec<_> = events.iter().map(|(team, _)| team.0).collect();
        let events = events.iter().map(|(_, event)| to_json(event));
        let insert = sqlx::query!(
            "INSERT INTO audit_inbox (team, event) SELECT * FROM unnest($1::uuid[], $2::text[])",
            &teams,
            &events.collect::<Result<Vec<_>, _>>()?,
        );
        insert.execute(&self.db).await?;
        Ok(())
    }

    pub async fn audit_rows(
        &self,
        team: TeamId,
        filter: &Filter,
        limit: u32,
    ) -> Result<Vec<Row>, StoreError> {
        // Postgres's calendar starts later than ours.
        let known = |time: DateTime<_>| time.max(DateTime::UNIX_EPOCH);
        // Built for each filter, since only a plain condition and order let Postgres use an index.
        let mut query = sqlx::QueryBuilder::new(
            "SELECT seq, id, time, kind, actor, sandbox, outcome, detail, hash FROM audit",
        );
        query.push(" WHERE team = ").push_bind(team.0);
        let texts = [
            (" AND sandbox = ", &filter.sandbox),
            (" AND actor = ", &filter.actor),
            (" AND outcome = ", &filter.outcome),
        ];
        for (condition, text) in texts {
            if let Some(text) = text {
                query.push(condition).push_bind(text);
            }
        }
        for (condition, time) in [
            (" AND time >= ", filter.since),
            (" AND time < ", filter.until),
        ] {
            if let Some(time) = time {
                query.push(condition).push_bind(known(time));
            }
        }
        let seqs = [
            (" AND seq > ", filter.after_seq),
            (" AND seq < ", filter.before_seq),
        ];
        for (condition, seq) in seqs {
            if let Some(seq) = seq {
                query.push(condition).push_bind(seq);
            }
        }
        if let Some(kind) = &filter.kind {
            let condition = match kind.contains('.') {
                true => " AND kind = ",
                false => " AND split_part(kind, '.', 1) = ",
            };
            query.push(condition).push_bind(kind);
        }
        query.push(if filter.newest_first {
            " ORDER BY seq DESC"
        } else {
            " ORDER BY seq"
        });
        query.push(" LIMIT ").push_bind(i64::from(limit));

        // Planned anew each time, since the best index depends on how rare each value is.
        let query = query.build_query_as().persistent(false);
        let rows = query.fetch_all(&self.db).await?;
        let rows = rows.into_iter().map(
            |(seq, id, time, kind, actor, sandbox, outcome, detail, hash)| {
                let event = Event {
                    id,
                    time,
                    kind,
                    actor,
                    sandbox,
                    outcome,
                    detail,
                };
                Row { seq, event, hash }
            },
        );
        Ok(rows.collect())
    }

    pub async fn prune_audit(&self, team: TeamId, through_seq: i64) -> Result<(), StoreError> {
        loop {
            let delete = sqlx::query!(
                "DELETE FROM audit WHERE team = $1 AND seq IN (
                     SELECT seq FROM audit WHERE team = $1 AND seq <= $2 ORDER BY seq LIMIT $3
                 )",
                team.0,
                through_seq,
                i64::from(PRUNE_BATCH),
            );
            if delete.execute(&self.db).await?.rows_affected() < u64::from(PRUNE_BATCH) {
                return Ok(());
            }
        }
    }
}
