//! Template builds and their logs.

mod cache;
mod tags;
mod uploads;

use std::time::Duration;

use berth_model::audit::Event;
use berth_model::template::Reference;
use berth_model::{Caller, Resources, SandboxId, TeamId};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use sqlx::types::Json;

pub use self::tags::Product;
use self::tags::set_tags;
use crate::database::Connection;
use crate::error::{number, parse};
use crate::{Store, StoreError, audit};

berth_model::uuid_id!(BuildId, "build");

berth_model::word_enum! {
    BuildStatus, "build status" {
        /// For its recipe, which follows the uploads.
        Waiting = "waiting",
        Building = "building",
        Ready = "ready",
        Error = "error",
    }
}

berth_model::word_enum! {
    BuildLevel, "log level" {
        Info = "info",
        Warn = "warn",
        Error = "error",
    }
}

#[derive(Clone, Debug)]
pub struct Build {
    pub id: BuildId,
    pub template_id: String,
    pub name: String,
    pub tags: Vec<String>,
    pub resources: Resources,
    pub status: BuildStatus,
    pub progress: BuildProgress,
    pub failure: Option<String>,
    /// `base`, a step's number from 1, or `finalize`.
    pub failed_step: Option<String>,
    pub created_at: DateTime<Utc>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct BuildProgress {
    pub steps: usize,
    pub steps_done: usize,
    /// 0 unless an image has to be pulled.
    pub image_bytes: u64,
    pub bytes_pulled: u64,
}

#[derive(Clone, Copy, Debug)]
pub enum BuildFilter<'a> {
    All,
    Id(BuildId),
    Template(&'a Reference),
}

/// Stored as JSON, so a new field needs a default.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BuildLine {
    pub time: DateTime<Utc>,
    pub level: BuildLevel,
    pub step: String,
    pub message: String,
}

impl Store {
    /// Records a build that waits, and makes its template if need be.
    pub async fn register_build(
        &self,
        caller: &Caller,
        name: &str,
        tags: &[String],
        resources: Resources,
        patience: Duration,
    ) -> Result<BuildId, StoreError> {
        let id = BuildId::random();
        let insert = sqlx::query!(
            "WITH template AS (
                 INSERT INTO templates (id, team, name, created_by) VALUES ($1, $2, $3, $4)
                 ON CONFLICT (team, name) DO UPDATE SET name = excluded.name RETURNING id
             )
             INSERT INTO builds (id, template, tags, resources, alive_until)
             SELECT $5, id, $6, $7, now() + make_interval(secs => $8) FROM template",
            SandboxId::random().to_string(),
            caller.team.0,
            name,
            caller.actor,
            id.0,
            tags,
            Json(resources) as _,
            patience.as_secs_f64(),
        );
        insert.execute(&self.db).await?;
        Ok(id)
    }

    /// The newest first.
    pub async fn builds(
        &self,
        team: TeamId,
        filter: BuildFilter<'_>,
        limit: u32,
    ) -> Result<Vec<Build>, StoreError> {
        let (id, reference) = match filter {
            BuildFilter::All => (None, None),
            BuildFilter::Id(id) => (Some(id.0), None),
            BuildFilter::Template(reference) => (None, Some(reference)),
        };
        let find = sqlx::query!(
            r#"SELECT builds.id, template, name, tags, resources AS "resources: Json<Resources>",
                   status, progress AS "progress: Json<BuildProgress>", failure, failed_step,
                   builds.created_at
               FROM builds JOIN templates ON templates.id = template
               WHERE team = $1 AND ($2::uuid IS NULL OR builds.id = $2)
                   AND ($3::text IS NULL OR $3 IN (template, name))
                   AND ($4::text IS NULL OR $4 = ANY(tags))
               ORDER BY builds.created_at DESC LIMIT $5"#,
            team.0,
            id,
            reference.map(|reference| reference.name.as_str()),
            reference.and_then(|reference| reference.tag.as_deref()),
            i64::from(limit),
        );
        let rows = find.fetch_all(&self.db).await?.into_iter();
        rows.map(|row| {
            Ok(Build {
                id: BuildId(row.id),
                template_id: row.template,
                name: row.name.unwrap_or_default(),
                tags: row.tags,
                resources: row.resources.0,
                status: parse(&row.status)?,
                progress: row.progress.0,
                failure: row.failure,
                failed_step: row.failed_step,
                created_at: row.created_at,
            })
        })
        .collect()
    }

    /// Gives false if the build does not wait, or the team already runs `most` builds.
    pub async fn start_build(
        &self,
        team: TeamId,
        id: BuildId,
        most: u32,
        lease: Duration,
        event: &Event,
    ) -> Result<bool, StoreError> {
        let mut transaction = self.db.begin().await?;
        lock_team(&mut transaction, team).await?;
        let start = sqlx::query!(
            "UPDATE builds SET status = 'building', alive_until = now() + make_interval(secs => $3)
             WHERE id = $2 AND status = 'waiting' AND $4 > (
                 SELECT count(*) FROM builds JOIN templates ON templates.id = template
                 WHERE team = $1 AND status = 'building'
             )",
            team.0,
            id.0,
            lease.as_secs_f64(),
            i64::from(most),
        );
        if start.execute(&mut *transaction).await?.rows_affected() == 0 {
            return Ok(false);
        }
        audit::record(&mut *transaction, team, event).await?;
        transaction.commit().await?;
        Ok(true)
    }

    /// Renews the lease and stores lines from the number `first`. Gives false if the build is over.
    pub async fn report_build(
        &self,
        id: BuildId,
        lease: Duration,
        progress: BuildProgress,
        first: usize,
        lines: &[BuildLine],
    ) -> Result<bool, StoreError> {
        let report = sqlx::query!(
            "WITH alive AS (
                 UPDATE builds SET alive_until = now() + make_interval(secs => $2), progress = $5
                 WHERE id = $1 AND status = 'building' AND commit_durably(false) RETURNING id
             ), logged AS (
                 INSERT INTO build_logs
                 SELECT id, $3::integer + place - 1, line
                 FROM alive, jsonb_array_elements($4) WITH ORDINALITY AS lines (line, place)
                 ON CONFLICT DO NOTHING
             )
             SELECT id FROM alive",
            id.0,
            lease.as_secs_f64(),
            number::<_, i32>(first)?,
            Json(lines) as _,
            Json(progress) as _,
        );
        Ok(report.fetch_optional(&self.db).await?.is_some())
    }

    /// For a build that the caller has found in its team.
    pub async fn build_log(
        &self,
        id: BuildId,
        first: u32,
        limit: u32,
    ) -> Result<Vec<BuildLine>, StoreError> {
        let lines = sqlx::query_scalar!(
            r#"SELECT line AS "line: Json<BuildLine>" FROM build_logs
               WHERE build = $1 AND number >= $2::bigint ORDER BY number LIMIT $3"#,
            id.0,
            i64::from(first),
            i64::from(limit),
        );
        let lines = lines.fetch_all(&self.db).await?;
        Ok(lines.into_iter().map(|line| line.0).collect())
    }

    /// Sets the build's tags, unless it has been given up.
    pub async fn complete_build(
        &self,
        team: TeamId,
        build: &Build,
        product: &Product,
        event: &Event,
    ) -> Result<(), StoreError> {
        let mut transaction = self.db.begin().await?;
        let complete = sqlx::query!(
            "UPDATE builds SET status = 'ready', snapshot = $2 WHERE id = $1 AND status = 'building'",
            build.id.0,
            product.snapshot.0,
        );
        if complete.execute(&mut *transaction).await?.rows_affected() == 1 {
            set_tags(&mut transaction, &build.template_id, &build.tags, product).await?;
            audit::record(&mut *transaction, team, event).await?;
        }
        Ok(transaction.commit().await?)
    }

    pub async fn fail_build(
        &self,
        id: BuildId,
        step: &str,
        failure: &str,
    ) -> Result<(), StoreError> {
        let fail = sqlx::query!(
            "UPDATE builds SET status = 'error', failed_step = $2, failure = $3
             WHERE id = $1 AND status = 'building'",
            id.0,
            step,
            failure,
        );
        fail.execute(&self.db).await?;
        Ok(())
    }

    /// Fails every team's builds whose time has run out, and gives them.
    pub async fn fail_silent_builds(&self) -> Result<Vec<(TeamId, BuildId)>, StoreError> {
        let fail = sqlx::query!(
            "UPDATE builds SET status = 'error', failure = CASE status
                 WHEN 'waiting' THEN 'the build was never started'
                 ELSE 'the build was interrupted; run it again' END
             FROM templates
             WHERE templates.id = template AND status IN ('waiting', 'building')
                 AND alive_until < now()
             RETURNING team, builds.id"
        );
        let rows = fail.fetch_all(&self.db).await?.into_iter();
        Ok(rows
            .map(|row| (TeamId(row.team), BuildId(row.id)))
            .collect())
    }

    /// Forgets old builds, and templates of which nothing is left. A build that a tag stands for
    /// loses only its log.
    pub async fn prune_builds(&self, before: DateTime<Utc>) -> Result<(), StoreError> {
        let logs = sqlx::query!(
            "DELETE FROM build_logs USING builds WHERE id = build AND created_at < $1",
            before,
        );
        logs.execute(&self.db).await?;
        let builds = sqlx::query!(
            "DELETE FROM builds WHERE created_at < $1 AND NOT EXISTS (
                 SELECT FROM template_tags AS tags
                 WHERE tags.template = builds.template AND tags.snapshot = builds.snapshot
             )",
            before,
        );
        builds.execute(&self.db).await?;
        let templates = sqlx::query!(
            "DELETE FROM templates WHERE id IN (
                 SELECT id FROM templates WHERE created_at < $1
                     AND NOT EXISTS (SELECT FROM builds WHERE template = templates.id)
                     AND NOT EXISTS (SELECT FROM template_tags WHERE template = templates.id)
                 FOR UPDATE SKIP LOCKED
             )",
            before,
        );
        templates.execute(&self.db).await?;
        Ok(())
    }
}

/// Lets one transaction at a time count what the team has, and add to it.
async fn lock_team(connection: &mut Connection, team: TeamId) -> Result<(), StoreError> {
    let lock = sqlx::query!(
        "SELECT id FROM teams WHERE id = $1 FOR NO KEY UPDATE",
        team.0
    );
    lock.fetch_one(connection).await?;
    Ok(())
}
