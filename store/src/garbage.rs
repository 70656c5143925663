//! Finding the snapshots and chunks that nothing needs, across teams.
//!
//! Rows go first, under their foreign keys, and objects after. So a crash can leave an object for
//! the next round, but never a row without its object.

use std::time::Duration;

use berth_model::{SnapshotId, TeamId};

use crate::error::number;
use crate::{Store, StoreError};

/// Two collectors could each see the other's pin on a chunk, and both leave it for good.
/// A backup holds it too.
pub(crate) const COLLECTOR_LOCK: i64 = 0x6265_7274_685f_6763;

/// Far longer than an upload can still be under way after its chunk was last pinned.
const DELETE_AGAIN_AFTER: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug)]
pub struct DeadChunk {
    /// `None` for a built-in image's.
    pub team: Option<TeamId>,
    pub hash: [u8; 32],
    pub serial: u64,
}

impl Store {
    /// Removes one snapshot that nothing holds, and the chunks that only it pinned. Gives false if
    /// there is none.
    pub async fn collect_snapshot(&self) -> Result<bool, StoreError> {
        let mut transaction = self.db.begin().await?;
        let unheld = sqlx::query_scalar!(
            "SELECT id FROM snapshots
             WHERE (SELECT pg_try_advisory_xact_lock($1)) AND kept_until <= now()
                 AND NOT EXISTS (SELECT FROM snapshot_holders WHERE snapshot = id)
             LIMIT 1 FOR UPDATE SKIP LOCKED",
            COLLECTOR_LOCK,
        );
        let Some(id) = unheld.fetch_optional(&mut *transaction).await? else {
            return Ok(false);
        };
        // Locking waits for writers that are pinning these, and the next statement sees their pins.
        let unpin = sqlx::query_scalar!(
            "WITH unpinned AS (DELETE FROM chunk_pins WHERE snapshot = $1 RETURNING chunk)
             SELECT serial FROM chunks WHERE serial IN (SELECT chunk FROM unpinned)
             ORDER BY serial FOR UPDATE",
            id,
        );
        let serials = unpin.fetch_all(&mut *transaction).await?;
        let remove = sqlx::query!(
            "WITH freed AS (
                 DELETE FROM chunks WHERE serial = ANY($2)
                     AND NOT EXISTS (SELECT FROM chunk_pins WHERE chunk = serial)
                 RETURNING serial, scope, hash
             ), noted AS (INSERT INTO dead_chunks SELECT * FROM freed),
             removed AS (DELETE FROM snapshots WHERE id = $1 RETURNING team, ready)
             -- A built-in image is stored again under the same name.
             INSERT INTO dead_manifests (snapshot, again)
             SELECT $1, team IS NOT NULL AND NOT ready FROM removed ON CONFLICT DO NOTHING",
            id,
            &serials,
        );
        remove.execute(&mut *transaction).await?;
        transaction.commit().await?;
        Ok(true)
    }

    pub async fn dead_manifests(&self, limit: u32) -> Result<Vec<SnapshotId>, StoreError> {
        let ids = sqlx::query_scalar!(
            "SELECT snapshot FROM dead_manifests WHERE due_at <= now() LIMIT $1",
            i64::from(limit)
        );
        Ok(ids
            .fetch_all(&self.db)
            .await?
            .into_iter()
            .map(SnapshotId)
            .collect())
    }

    pub async fn dead_chunks(&self, limit: u32) -> Result<Vec<DeadChunk>, StoreError> {
        let rows = sqlx::query!(
            "SELECT serial, scope, hash FROM dead_chunks WHERE due_at <= now() LIMIT $1",
            i64::from(limit)
        );
        let rows = rows.fetch_all(&self.db).await?.into_iter();
        rows.map(|row| {
            Ok(DeadChunk {
                team: Some(TeamId(row.scope)).filter(|team| !team.0.is_nil()),
                hash: row.hash[..].try_into().map_err(StoreError::value)?,
                serial: number(row.serial)?,
            })
        })
        .collect()
    }

    /// For objects that the store has deleted. Those that a late upload could bring back fall due
    /// once more.
    pub async fn forget_dead(
        &self,
        manifests: &[SnapshotId],
        chunks: &[DeadChunk],
    ) -> Result<(), StoreError> {
        let manifests: Vec<_> = manifests.iter().map(|id| id.0).collect();
        let serials = chunks.iter().map(|chunk| number(chunk.serial));
        let forget = sqlx::query!(
            "WITH later_manifests AS (
                 UPDATE dead_manifests SET again = false, due_at = now() + make_interval(secs => $3)
                 WHERE snapshot = ANY($1) AND again
             ), later_chunks AS (
                 UPDATE dead_chunks SET again = false, due_at = now() + make_interval(secs => $3)
                 WHERE serial = ANY($2) AND again
             ), manifests AS (
                 DELETE FROM dead_manifests WHERE snapshot = ANY($1) AND NOT again AND due_at <= now()
             )
             DELETE FROM dead_chunks WHERE serial = ANY($2) AND NOT again AND due_at <= now()",
            &manifests,
            &serials.collect::<Result<Vec<i64>, _>>()?,
            DELETE_AGAIN_AFTER.as_secs_f64(),
        );
        forget.execute(&self.db).await?;
        Ok(())
    }
}
