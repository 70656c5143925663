//! Reading sandboxes.

use std::time::Duration;

use berth_model::{HostId, Pairs, Sandbox, SandboxFilter, SandboxId, State, TeamId};
use chrono::{DateTime, Utc};
use sqlx::types::Json;

use crate::error::parse;
use crate::sandbox_row::{all, one, sandbox_query};
use crate::{Store, StoreError};

/// A sandbox's place in a listing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SandboxKey {
    pub started_at: DateTime<Utc>,
    pub id: SandboxId,
}

impl Store {
    pub async fn sandbox(
        &self,
        team: TeamId,
        id: &SandboxId,
    ) -> Result<Option<Sandbox>, StoreError> {
        let row = sandbox_query!(
            "SELECT",
            "FROM sandboxes WHERE team = $1 AND id = $2",
            team.0,
            id.as_str(),
        );
        one(row.fetch_optional(&self.db).await?)
    }

    /// The sandbox that has this name, or else the last one that had it.
    pub async fn sandbox_named(
        &self,
        team: TeamId,
        name: &str,
    ) -> Result<Option<Sandbox>, StoreError> {
        let row = sandbox_query!(
            "SELECT",
            "FROM sandboxes WHERE team = $1 AND name = $2
             ORDER BY ended_at DESC NULLS FIRST LIMIT 1",
            team.0,
            name,
        );
        one(row.fetch_optional(&self.db).await?)
    }

    /// The variables that it was created with.
    pub async fn sandbox_env(&self, team: TeamId, id: &SandboxId) -> Result<Pairs, StoreError> {
        let env = sqlx::query_scalar!(
            r#"SELECT env AS "env: Json<Pairs>" FROM sandboxes WHERE team = $1 AND id = $2"#,
            team.0,
            id.as_str(),
        );
        let env = env.fetch_optional(&self.db).await?;
        Ok(env.map(|env| env.0).unwrap_or_default())
    }

    pub async fn sandboxes(
        &self,
        team: TeamId,
        filter: &SandboxFilter,
        after: Option<&SandboxKey>,
        limit: u32,
    ) -> Result<Vec<Sandbox>, StoreError> {
        let states = match filter.states.as_slice() {
            [] => &[State::Starting, State::Running, State::Paused],
            states => states,
        };
        let states: Vec<_> = states.iter().map(State::to_string).collect();
        // Each state's page comes straight from the index, which one order over several would not.
        macro_rules! listing {
            ($past_cursor:tt, $order:tt) => {
                sandbox_query!(
                    "SELECT",
                    [
                        "FROM (SELECT DISTINCT unnest($2::text[])) AS asked (asked_state), LATERAL (
                         SELECT * FROM sandboxes
                         WHERE team = $1 AND state = asked_state AND metadata @> $3
                             AND ($4::text IS NULL OR template = $4)
                             AND ($5::timestamptz IS NULL OR started_at >= $5)
                             AND ($6::text IS NULL OR strpos(lower(concat_ws(
                                 E'\\n', id, name, template, settings->>'template_name', created_by,
                                 (SELECT string_agg(key || '=' || value, E'\\n')
                                     FROM jsonb_each_text(metadata))
                             )), lower($6)) > 0)
                             AND (started_at, id) "
                            + $past_cursor
                            + $order
                            + " LIMIT $9) AS pages "
                            + $order + " LIMIT $9"
                    ],
                    team.0,
                    &states,
                    Json(&filter.metadata) as _,
                    filter.template,
                    // Postgres's calendar starts later than ours.
                    filter.started_after.map(|at| at.max(DateTime::UNIX_EPOCH)),
                    filter.search,
                    after.map(|key| key.started_at),
                    after.map_or("", |key| key.id.as_str()),
                    i64::from(limit),
                )
                .fetch_all(&self.db)
                .await?
            };
        }
        all(match filter.oldest_first {
            true => listing!(
                "> (coalesce($7::timestamptz, '-infinity'), $8)",
                " ORDER BY started_at, id"
            ),
            false => listing!(
                "< (coalesce($7::timestamptz, 'infinity'), $8)",
                " ORDER BY started_at DESC, id DESC"
            ),
        })
    }

    /// Across teams, for hosts and for traffic that carries a sandbox's token in place of a key.
    pub async fn sandbox_of_any_team(&self, id: &SandboxId) -> Result<Option<Sandbox>, StoreError> {
        let row = sandbox_query!("SELECT", "FROM sandboxes WHERE id = $1", id.as_str());
        one(row.fetch_optional(&self.db).await?)
    }

    /// Across teams, for a signed URL that names no sandbox. The newest come first.
    pub async fn running_sandboxes(&self, limit: u32) -> Result<Vec<Sandbox>, StoreError> {
        let rows = sandbox_query!(
            "SELECT",
            "FROM sandboxes WHERE observed = 'running' AND wanted <> 'ended'
             ORDER BY started_at DESC LIMIT $1",
            i64::from(limit),
        );
        all(rows.fetch_all(&self.db).await?)
    }

    /// Across teams: those paused for a shutdown, each with the time that it had left.
    pub async fn suspended_sandboxes(&self) -> Result<Vec<(Sandbox, Duration)>, StoreError> {
        let rows = sqlx::query!(
            r#"SELECT id, paused_at AS "paused_at!" FROM sandboxes
               WHERE wanted = 'running' AND observed = 'paused'"#
        );
        let mut suspended = Vec::new();
        for row in rows.fetch_all(&self.db).await? {
            if let Some(sandbox) = self.sandbox_of_any_team(&parse(&row.id)?).await? {
                let left = (sandbox.deadline - row.paused_at)
                    .to_std()
                    .unwrap_or_default();
                suspended.push((sandbox, left));
            }
        }
        Ok(suspended)
    }

    /// Across teams: all that a host is thought to hold.
    pub async fn sandboxes_on(&self, host: HostId) -> Result<Vec<Sandbox>, StoreError> {
        let rows = sandbox_query!(
            "SELECT",
            "FROM sandboxes WHERE host = $1 AND observed IN ('starting', 'running')",
            host.0,
        );
        all(rows.fetch_all(&self.db).await?)
    }
}
