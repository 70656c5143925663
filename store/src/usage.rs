//! The meter, which turns changes in what teams use into hours of use, and its readings.

use std::time::Duration;

use berth_model::TeamId;
use berth_model::quota::{Usage, UsageFilter};
use chrono::{DateTime, Utc};

use crate::error::number;
use crate::{Store, StoreError};

/// Two meters would lock the same rows in different orders.
const METER_LOCK: i64 = 0x6265_7274_685f_756d;

impl Store {
    /// Across teams: meters those whose use has changed, or was last metered more than `rest` ago.
    ///
    /// Each change is charged from its own time until now, and then replaced by a sum dated now.
    /// So the result is the same however late a change commits, and however seldom this runs.
    pub async fn meter(&self, rest: Duration) -> Result<(), StoreError> {
        let mut transaction = self.db.begin().await?;
        let lock = sqlx::query!(
            "SELECT FROM pg_advisory_xact_lock($1) WHERE commit_durably(false)",
            METER_LOCK
        );
        lock.execute(&mut *transaction).await?;
        let fold = sqlx::query!(
            "WITH taken AS (
                 DELETE FROM use_changes WHERE at <= statement_timestamp() AND team IN (
                     SELECT team FROM use_changes GROUP BY team, metered
                     HAVING count(*) > 1
                         OR min(at) <= statement_timestamp() - make_interval(secs => $1)
                 ) RETURNING *
             ), charged AS (
                 INSERT INTO usage_hours AS kept
                 SELECT team, hour, sum(CASE WHEN hour <= at THEN sandboxes_created ELSE 0 END),
                     sum(sandboxes * seconds), sum(cpus * seconds), sum(memory_mib * seconds),
                     sum(stored_bytes * seconds)
                 FROM taken JOIN teams ON teams.id = team,
                     generate_series(
                         date_trunc('hour', at, 'UTC'), statement_timestamp(), interval '1 hour'
                     ) AS hour,
                     LATERAL (SELECT extract(epoch FROM
                         least(statement_timestamp(), hour + interval '1 hour') - greatest(at, hour)
                     )::numeric AS seconds) AS span
                 WHERE metered GROUP BY team, hour
                 ON CONFLICT (team, hour) DO UPDATE SET
                     sandboxes_created = kept.sandboxes_created + excluded.sandboxes_created,
                     sandbox_seconds = kept.sandbox_seconds + excluded.sandbox_seconds,
                     cpu_seconds = kept.cpu_seconds + excluded.cpu_seconds,
                     memory_mib_seconds = kept.memory_mib_seconds + excluded.memory_mib_seconds,
                     stored_byte_seconds = kept.stored_byte_seconds + excluded.stored_byte_seconds
             )
             INSERT INTO use_changes (team, at, metered, sandboxes, cpus, memory_mib, stored_bytes)
             SELECT team, statement_timestamp(), metered,
                 sum(sandboxes), sum(cpus), sum(memory_mib), sum(stored_bytes)
             FROM taken GROUP BY team, metered
             HAVING (sum(sandboxes), sum(cpus), sum(memory_mib), sum(stored_bytes)) <> (0, 0, 0, 0)",
            rest.as_secs_f64(),
        );
        fold.execute(&mut *transaction).await?;
        Ok(transaction.commit().await?)
    }

    /// Oldest first, leaving out periods without use. With `all_teams` it is across teams.
    pub async fn usage(
        &self,
        team: TeamId,
        filter: UsageFilter,
        after: Option<(DateTime<Utc>, TeamId)>,
        limit: u32,
    ) -> Result<Vec<Usage>, StoreError> {
        // Postgres's calendar starts later than ours.
        let known = |time: DateTime<Utc>| time.max(DateTime::UNIX_EPOCH);
        let since = filter.since.max(after.map(|(start, _)| start));
        let rows = sqlx::query!(
            r#"SELECT team, name, start AS "start!", sum(sandboxes_created)::bigint AS "created!",
                   round(sum(sandbox_seconds) / 3600, 9)::float8 AS "sandbox_hours!",
                   round(sum(cpu_seconds) / 3600, 9)::float8 AS "cpu_hours!",
                   round(sum(memory_mib_seconds) / 1024 / 3600, 9)::float8 AS "memory_gib_hours!",
                   round(sum(stored_byte_seconds) / 1073741824 / 3600, 9)::float8
                       AS "stored_gib_hours!"
               FROM usage_hours JOIN teams ON teams.id = team, date_trunc($3, hour, 'UTC') AS start
               WHERE (team = $1 OR $2) AND hour >= $4 AND (hour < $5 OR $5 IS NULL)
                   AND ((start, team) > ($6, $7) OR $6 IS NULL)
                   AND (sandbox_seconds, stored_byte_seconds, sandboxes_created) <> (0, 0, 0)
               GROUP BY start, team, name ORDER BY start, team LIMIT $8"#,
            team.0,
            filter.all_teams,
            filter.step.as_str(),
            known(since.unwrap_or_default()),
            filter.until.map(known),
            after.map(|(start, _)| start),
            after.map(|(_, team)| team.0),
            i64::from(limit),
        );
        let rows = rows.fetch_all(&self.db).await?.into_iter();
        rows.map(|row| {
            Ok(Usage {
                team: TeamId(row.team),
                team_name: row.name,
                start: row.start,
                sandboxes_created: number(row.created)?,
                sandbox_hours: row.sandbox_hours,
                cpu_hours: row.cpu_hours,
                memory_gib_hours: row.memory_gib_hours,
                stored_gib_hours: row.stored_gib_hours,
            })
        })
        .collect()
    }
}
