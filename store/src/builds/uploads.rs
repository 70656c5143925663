//! The record of the archives that builds copy from. A row comes before its object and goes after.

use std::time::Duration;

use berth_model::TeamId;
use uuid::Uuid;

use crate::error::number;
use crate::{Store, StoreError};

impl Store {
    /// Reserves `bytes`. Gives `None` if the team would then have more than `room`.
    /// An upload counts until its object is deleted, and as a MiB at least.
    pub async fn begin_upload(
        &self,
        team: TeamId,
        digest: &str,
        bytes: u64,
        room: u64,
        kept: Duration,
    ) -> Result<Option<Uuid>, StoreError> {
        let mut transaction = self.db.begin().await?;
        super::lock_team(&mut transaction, team).await?;
        let insert = sqlx::query_scalar!(
            "INSERT INTO build_uploads (id, team, digest, bytes, kept_until)
             SELECT gen_random_uuid(), $1, $2, $3, now() + make_interval(secs => $5)
             WHERE $4::bigint >= $3::bigint + (
                 SELECT coalesce(sum(greatest(bytes, 1048576)), 0) FROM build_uploads WHERE team = $1
             )
             RETURNING id",
            team.0,
            digest,
            number::<_, i64>(bytes)?,
            number::<_, i64>(room)?,
            kept.as_secs_f64(),
        );
        let id = insert.fetch_optional(&mut *transaction).await?;
        transaction.commit().await?;
        Ok(id)
    }

    /// With `bytes` the upload is ready and replaces those of its digest. Without, it is garbage.
    pub async fn end_upload(
        &self,
        id: Uuid,
        bytes: Option<u64>,
        kept: Duration,
    ) -> Result<(), StoreError> {
        let end = sqlx::query!(
            "WITH ended AS (
                 UPDATE build_uploads SET ready = $2::bigint IS NOT NULL, bytes = coalesce($2, 0),
                     kept_until = now() + make_interval(secs => $3)
                 WHERE id = $1 RETURNING team, digest, ready
             )
             UPDATE build_uploads AS older SET kept_until = now() FROM ended
             WHERE ended.ready AND older.ready AND older.id <> $1
                 AND (older.team, older.digest) = (ended.team, ended.digest)",
            id,
            bytes.map(number::<_, i64>).transpose()?,
            bytes.map_or(0.0, |_| kept.as_secs_f64()),
        );
        end.execute(&self.db).await?;
        Ok(())
    }

    /// Finds a whole upload, and keeps it for `kept` more.
    pub async fn use_upload(
        &self,
        team: TeamId,
        digest: &str,
        kept: Duration,
    ) -> Result<Option<Uuid>, StoreError> {
        let find = sqlx::query_scalar!(
            "UPDATE build_uploads SET kept_until = now() + make_interval(secs => $3)
             WHERE team = $1 AND digest = $2 AND ready AND kept_until > now() RETURNING id",
            team.0,
            digest,
            kept.as_secs_f64(),
        );
        Ok(find.fetch_all(&self.db).await?.pop())
    }

    /// Of every team. The margin lets a build finish reading one that was just replaced.
    pub async fn expired_uploads(&self, limit: u32) -> Result<Vec<(TeamId, Uuid)>, StoreError> {
        let find = sqlx::query!(
            "SELECT team, id FROM build_uploads
             WHERE kept_until < now() - interval '10 minutes' LIMIT $1",
            i64::from(limit),
        );
        let rows = find.fetch_all(&self.db).await?.into_iter();
        Ok(rows.map(|row| (TeamId(row.team), row.id)).collect())
    }

    pub async fn forget_upload(&self, id: Uuid) -> Result<(), StoreError> {
        let forget = sqlx::query!("DELETE FROM build_uploads WHERE id = $1", id);
        forget.execute(&self.db).await?;
        Ok(())
    }
}
