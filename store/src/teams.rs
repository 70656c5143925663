//! Teams, and the policy of the organisation above them.

use berth_model::TeamId;
use berth_model::audit::Event;
use berth_model::tenancy::Team;
use uuid::Uuid;

use crate::audit::{record, to_json};
use crate::error::{number, parse};
use crate::people::forget_unattached;
use crate::{Store, StoreError};

/// Which teams a listing holds.
#[derive(Clone, Copy, Default)]
pub struct TeamFilter<'a> {
    /// Whose roles are shown.
    pub person: Option<&'a str>,
    /// Leaves out those in which `person` has no role.
    pub only_theirs: bool,
    /// A name or an ID. This finds a removed team too.
    pub named: Option<&'a str>,
    /// The name that the page before ended with.
    pub after: &'a str,
}

pub enum TeamRemoval {
    Removed,
    Absent,
    /// What it still has, in the plural.
    Holds(String),
}

impl Store {
    /// The team of this name, which is made if there is none.
    pub async fn ensure_team(&self, name: &str) -> Result<TeamId, StoreError> {
        let id = sqlx::query_scalar!(
            "INSERT INTO teams (id, name) VALUES ($1, $2)
             ON CONFLICT (name) DO UPDATE SET name = excluded.name RETURNING id",
            Uuid::new_v4(),
            name,
        );
        Ok(TeamId(id.fetch_one(&self.db).await?))
    }

    /// Gives false if the name is taken.
    pub async fn add_team(&self, team: &Team, event: &Event) -> Result<bool, StoreError> {
        let mut transaction = self.db.begin().await?;
        let insert = sqlx::query!(
            "INSERT INTO teams (id, name, created_at) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
            team.id.0,
            team.name,
            team.created_at,
        );
        if insert.execute(&mut *transaction).await?.rows_affected() == 0 {
            return Ok(false);
        }
        record(&mut *transaction, team.id, event).await?;
        transaction.commit().await?;
        Ok(true)
    }

    /// In order of name.
    pub async fn teams(&self, filter: TeamFilter<'_>, limit: u32) -> Result<Vec<Team>, StoreError> {
        let rows = sqlx::query!(
            r#"SELECT id, name, teams.created_at, role AS "role?"
               FROM teams LEFT JOIN memberships ON team = id AND person = $1
               WHERE (NOT $2 OR role IS NOT NULL) AND name > $4
                   AND CASE WHEN $3::text IS NULL THEN removed_at IS NULL ELSE $3 IN (name, id::text) END
               ORDER BY name LIMIT $5"#,
            filter.person,
            filter.only_theirs,
            filter.named,
            filter.after,
            i64::from(limit),
        );
        let rows = rows.fetch_all(&self.db).await?.into_iter();
        rows.map(|row| {
            Ok(Team {
                id: TeamId(row.id),
                name: row.name,
                role: row.role.as_deref().map(parse).transpose()?,
                created_at: row.created_at,
            })
        })
        .collect()
    }

    /// Its keys, people and secrets go with it, unless it holds something that would be lost.
    pub async fn remove_team(
        &self,
        team: TeamId,
        event: &Event,
    ) -> Result<TeamRemoval, StoreError> {
        let mut transaction = self.db.begin().await?;
        let update = sqlx::query_scalar!(
            "UPDATE teams SET removed_at = now() WHERE id = $1 AND removed_at IS NULL
             RETURNING CASE
                 WHEN EXISTS (SELECT FROM sandboxes WHERE team = $1 AND wanted <> 'ended')
                     THEN 'sandboxes'
                 WHEN EXISTS (SELECT FROM templates JOIN template_tags ON template = id WHERE team = $1)
                     THEN 'snapshots or templates'
                 WHEN EXISTS (SELECT FROM volumes WHERE team = $1 AND state <> 'deleting')
                     THEN 'volumes'
                 WHEN EXISTS (
                     SELECT FROM templates JOIN builds ON template = templates.id
                     WHERE team = $1 AND status = 'building'
                 ) THEN 'builds under way'
             END",
            team.0,
        );
        match update.fetch_optional(&mut *transaction).await? {
            None => return Ok(TeamRemoval::Absent),
            Some(Some(things)) => return Ok(TeamRemoval::Holds(things)),
            Some(None) => {}
        }
        let people = sqlx::query_scalar!(
            "WITH revoked AS (
                 UPDATE api_keys SET revoked_at = now() WHERE team = $1 AND revoked_at IS NULL
             ), erased AS (
                 DELETE FROM secrets WHERE team = $1
             ), unhooked AS (
                 DELETE FROM webhooks WHERE team = $1
             ), unregistered AS (
                 DELETE FROM mcp_servers WHERE team = $1
             ), emptied AS (
                 DELETE FROM pool_targets WHERE team = $1
             )
             DELETE FROM memberships WHERE team = $1 RETURNING person",
            team.0,
        );
        let people = people.fetch_all(&mut *transaction).await?;
        forget_unattached(&mut transaction, &people).await?;
        record(&mut *transaction, team, event).await?;
        transaction.commit().await?;
        Ok(TeamRemoval::Removed)
    }

    /// With its version. `None` until one has been applied.
    pub async fn organisation_policy(&self) -> Result<(Option<String>, u64), StoreError> {
        let row = sqlx::query!("SELECT policy, policy_version FROM organisation");
        let row = row.fetch_one(&self.db).await?;
        Ok((row.policy, number(row.policy_version)?))
    }

    /// Outdates every team's rules, and records the change in each one's trail. Gives the new
    /// version and the teams.
    pub async fn replace_organisation_policy(
        &self,
        text: &str,
        event: impl FnOnce(u64) -> Event,
    ) -> Result<(u64, Vec<TeamId>), StoreError> {
        let mut transaction = self.db.begin().await?;
        let update = sqlx::query_scalar!(
            "UPDATE organisation SET policy = $1, policy_version = policy_version + 1
             RETURNING policy_version",
            text,
        );
        let version = number(update.fetch_one(&mut *transaction).await?)?;
        let teams = sqlx::query_scalar!(
            "WITH outdated AS (UPDATE teams SET rules_version = rules_version + 1 RETURNING id)
             INSERT INTO audit_inbox (team, event) SELECT id, $1 FROM outdated RETURNING team",
            to_json(&event(version))?,
        );
        let teams = teams.fetch_all(&mut *transaction).await?;
        transaction.commit().await?;
        Ok((version, teams.into_iter().map(TeamId).collect()))
    }
}
