//! Templates and their tags.

use berth_model::audit::Event;
use berth_model::template::{Defaults, Reference, Version};
use berth_model::{SandboxId, SnapshotId, TeamId};
use chrono::{DateTime, Utc};
use sqlx::types::Json;

use crate::error::{number, parse};
use crate::{Store, StoreError, audit};

/// A tag to set, on a template that is made if need be.
pub struct NewVersion<'a> {
    /// `None` makes a template that is known by its ID alone.
    pub name: Option<&'a str>,
    pub tag: &'a str,
    pub snapshot: SnapshotId,
    pub defaults: &'a Defaults,
    pub source_sandbox: Option<&'a SandboxId>,
}

/// Which versions a listing holds. What is left out does not narrow it.
#[derive(Clone, Debug, Default)]
pub struct VersionFilter<'a> {
    pub reference: Option<&'a Reference>,
    /// Only snapshots that users took of sandboxes.
    pub only_snapshots: bool,
    pub source_sandbox: Option<&'a str>,
    /// The creation time and snapshot of the last version on the page before.
    pub after: Option<(DateTime<Utc>, SnapshotId)>,
}

impl Store {
    /// Gives the template's ID. The event's actor counts as its creator.
    pub async fn save_version(
        &self,
        team: TeamId,
        version: &NewVersion<'_>,
        event: &Event,
    ) -> Result<String, StoreError> {
        let mut transaction = self.db.begin().await?;
        let save = sqlx::query_scalar!(
            "WITH template AS (
                 INSERT INTO templates (id, team, name, created_by) VALUES ($1, $2, $3, $4)
                 ON CONFLICT (team, name) DO UPDATE SET name = excluded.name RETURNING id
             )
             INSERT INTO template_tags (template, tag, snapshot, defaults, source_sandbox)
             SELECT id, $5, $6, $7, $8 FROM template
             ON CONFLICT (template, tag) DO UPDATE
                 SET snapshot = $6, defaults = $7, source_sandbox = $8, created_at = now()
             RETURNING template",
            SandboxId::random().to_string(),
            team.0,
            version.name,
            event.actor,
            version.tag,
            version.snapshot.0,
            Json(version.defaults) as _,
            version.source_sandbox.map(SandboxId::as_str),
        );
        let id = save.fetch_one(&mut *transaction).await?;
        audit::record(&mut *transaction, team, event).await?;
        transaction.commit().await?;
        Ok(id)
    }

    /// The newest first. `team` is `None` only for the hosts' pools, which serve all teams.
    pub async fn versions(
        &self,
        team: Option<TeamId>,
        filter: &VersionFilter<'_>,
        limit: u32,
    ) -> Result<Vec<Version>, StoreError> {
        let (reference, (after_time, after_snapshot)) = (filter.reference, filter.after.unzip());
        let rows = sqlx::query!(
            r#"SELECT templates.id, teams.name AS team_name, templates.name, tag, snapshot, has_memory,
                   bytes_stored, defaults AS "defaults: Json<Defaults>", source_sandbox,
                   tags.created_at
               FROM templates
                   JOIN teams ON teams.id = templates.team
                   JOIN template_tags AS tags ON tags.template = templates.id
                   JOIN snapshots ON snapshots.id = tags.snapshot
               WHERE ($1::uuid IS NULL OR templates.team = $1)
                   AND ($2::text IS NULL OR teams.name = $2)
                   AND ($3::text IS NULL OR templates.id = $3 OR ($1 IS NOT NULL AND templates.name = $3))
                   AND ($4::text IS NULL OR tag = $4)
                   AND (NOT $5 OR source_sandbox IS NOT NULL)
                   AND ($6::text IS NULL OR source_sandbox = $6)
                   AND ($7::timestamptz IS NULL OR (tags.created_at, snapshot) < ($7, $8))
               ORDER BY tags.created_at DESC, snapshot DESC LIMIT $9"#,
            team.map(|team| team.0),
            reference.and_then(|reference| reference.team.as_deref()),
            reference.map(|reference| reference.name.as_str()),
            reference.and_then(|reference| reference.tag.as_deref()),
            filter.only_snapshots,
            filter.source_sandbox,
            after_time,
            after_snapshot.map(|snapshot| snapshot.0),
            i64::from(limit),
        );
        let rows = rows.fetch_all(&self.db).await?.into_iter();
        rows.map(|row| {
            Ok(Version {
                template_id: row.id,
                team_name: row.team_name,
                name: row.name,
                tag: row.tag,
                snapshot: SnapshotId(row.snapshot),
                has_memory: row.has_memory,
                bytes_stored: number(row.bytes_stored)?,
                defaults: row.defaults.0,
                source_sandbox: row.source_sandbox.as_deref().map(parse).transpose()?,
                created_at: row.created_at,
            })
        })
        .collect()
    }

    /// Removes the tag that is named, and the template with its last tag or if none is named.
    /// Gives false if there was nothing to remove.
    pub async fn remove_template(
        &self,
        team: TeamId,
        reference: &Reference,
        event: &Event,
    ) -> Result<bool, StoreError> {
        let mut transaction = self.db.begin().await?;
        let find = sqlx::query_scalar!(
            "SELECT templates.id FROM templates JOIN teams ON teams.id = team
             WHERE team = $1 AND ($2::text IS NULL OR teams.name = $2)
                 AND $3 IN (templates.id, templates.name)
             FOR UPDATE OF templates",
            team.0,
            reference.team,
            reference.name,
        );
        let Some(id) = find.fetch_optional(&mut *transaction).await? else {
            return Ok(false);
        };
        let untag = sqlx::query!(
            "DELETE FROM template_tags WHERE template = $1 AND ($2::text IS NULL OR tag = $2)",
            id,
            reference.tag,
        );
        if untag.execute(&mut *transaction).await?.rows_affected() == 0 && reference.tag.is_some() {
            return Ok(false);
        }
        let remove = sqlx::query!(
            "WITH removed AS (
                 DELETE FROM templates
                 WHERE id = $1 AND NOT EXISTS (SELECT FROM template_tags WHERE template = $1)
                 RETURNING id
             )
             DELETE FROM pool_targets WHERE template IN (SELECT id FROM removed)",
            id,
        );
        remove.execute(&mut *transaction).await?;
        audit::record(&mut *transaction, team, event).await?;
        transaction.commit().await?;
        Ok(true)
    }
}
