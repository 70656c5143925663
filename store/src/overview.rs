//! A team's activity, counted.

use berth_model::TeamId;
use chrono::{DateTime, Utc};

use crate::{Store, StoreError};

#[derive(Clone, Debug, PartialEq)]
pub struct Overview {
    pub starting: i64,
    pub running: i64,
    pub paused: i64,
    pub waiting_approvals: i64,
    /// From a sandbox's record to its running, over all of `hours`. `None` if none started.
    pub start_ms_median: Option<f64>,
    pub start_ms_p95: Option<f64>,
    /// Oldest first, without gaps, up to the present one.
    pub hours: Vec<Hour>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hour {
    pub start: DateTime<Utc>,
    /// New sandboxes that came to run. Resumes do not count.
    pub starts: i64,
    pub pool_hits: i64,
    pub denials: i64,
}

impl Store {
    pub async fn overview(&self, team: TeamId, hours: i32) -> Result<Overview, StoreError> {
        let hours = self.last_hours(team, hours).await?;
        let totals = sqlx::query!(
            r#"SELECT
                   count(*) FILTER (WHERE state = 'starting') AS "starting!",
                   count(*) FILTER (WHERE state = 'running') AS "running!",
                   count(*) FILTER (WHERE state = 'paused') AS "paused!",
                   (SELECT count(*) FROM approvals WHERE team = $1 AND state = 'waiting')
                       AS "waiting_approvals!",
                   (SELECT percentile_cont(ARRAY[0.5, 0.95]) WITHIN GROUP (ORDER BY first_start_ms)
                       FROM sandboxes WHERE team = $1 AND created_at >= $2) AS start_ms
               FROM sandboxes WHERE team = $1 AND state IN ('starting', 'running', 'paused')"#,
            team.0,
            hours.first().map(|hour| hour.start),
        );
        let totals = totals.fetch_one(&self.db).await?;
        let start_ms = totals.start_ms.unwrap_or_default();
        Ok(Overview {
            starting: totals.starting,
            running: totals.running,
            paused: totals.paused,
            waiting_approvals: totals.waiting_approvals,
            start_ms_median: start_ms.first().copied(),
            start_ms_p95: start_ms.get(1).copied(),
            hours,
        })
    }

    async fn last_hours(&self, team: TeamId, count: i32) -> Result<Vec<Hour>, StoreError> {
        let hours = sqlx::query_as!(
            Hour,
            r#"SELECT start AS "start!", starts AS "starts!", pool_hits AS "pool_hits!",
                   denials AS "denials!"
               FROM generate_series(0, $2 - 1) AS ago,
               LATERAL (
                   SELECT date_trunc('hour', now(), 'UTC') - ago * interval '1 hour' AS start
               ) AS this_hour,
               LATERAL (
                   SELECT count(first_start_ms) AS starts,
                       count(*) FILTER (WHERE first_start_path = 'pool') AS pool_hits
                   FROM sandboxes
                   WHERE team = $1 AND created_at >= start AND created_at < start + '1 hour'
               ) AS started,
               LATERAL (
                   SELECT count(*) AS denials FROM audit
                   WHERE team = $1 AND outcome = 'denied'
                       AND time >= start AND time < start + '1 hour'
               ) AS denied
               ORDER BY start"#,
            team.0,
            count,
        );
        Ok(hours.fetch_all(&self.db).await?)
    }
}
