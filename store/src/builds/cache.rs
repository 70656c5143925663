//! The snapshots that earlier builds' steps made.

use std::time::Duration;

use berth_model::{SnapshotId, TeamId};

use crate::{Store, StoreError};

impl Store {
    /// Keeps the entry for `kept` more, and its snapshot for `in_use` even if the entry is replaced.
    pub async fn cached_step(
        &self,
        team: TeamId,
        key: &[u8],
        kept: Duration,
        in_use: Duration,
    ) -> Result<Option<SnapshotId>, StoreError> {
        let find = sqlx::query_scalar!(
            "WITH found AS (
                 UPDATE build_cache SET kept_until = now() + make_interval(secs => $3)
                 WHERE team = $1 AND key = $2 AND commit_durably(false) RETURNING snapshot
             )
             UPDATE snapshots SET kept_until = now() + make_interval(secs => $4)
             FROM found WHERE id = found.snapshot RETURNING id",
            team.0,
            key,
            kept.as_secs_f64(),
            in_use.as_secs_f64(),
        );
        Ok(find.fetch_optional(&self.db).await?.map(SnapshotId))
    }

    pub async fn cache_step(
        &self,
        team: TeamId,
        key: &[u8],
        snapshot: SnapshotId,
        kept: Duration,
    ) -> Result<(), StoreError> {
        let save = sqlx::query!(
            "INSERT INTO build_cache VALUES ($1, $2, $3, now() + make_interval(secs => $4))
             ON CONFLICT (team, key) DO UPDATE SET snapshot = $3, kept_until = excluded.kept_until",
            team.0,
            key,
            snapshot.0,
            kept.as_secs_f64(),
        );
        save.execute(&self.db).await?;
        Ok(())
    }

    /// While the team has a build under way, the snapshots last as long as that may need them.
    pub async fn clear_build_cache(&self, team: TeamId) -> Result<(), StoreError> {
        let clear = sqlx::query!(
            "WITH cleared AS (DELETE FROM build_cache WHERE team = $1 RETURNING snapshot),
             expired AS (UPDATE build_uploads SET kept_until = now() WHERE team = $1 AND ready)
             UPDATE snapshots SET kept_until = now()
             WHERE id IN (SELECT snapshot FROM cleared) AND NOT EXISTS (
                 SELECT FROM builds JOIN templates ON templates.id = template
                 WHERE templates.team = $1 AND status = 'building'
             )",
            team.0,
        );
        clear.execute(&self.db).await?;
        Ok(())
    }

    pub async fn prune_build_cache(&self) -> Result<(), StoreError> {
        let prune = sqlx::query!("DELETE FROM build_cache WHERE kept_until < now()");
        prune.execute(&self.db).await?;
        Ok(())
    }
}
