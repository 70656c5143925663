//! Snapshots and the chunks that they pin. Hosts and the collector work across teams.
//!
//! Chunk rows are always locked in one order, so writers and the collector cannot deadlock.

use std::collections::HashMap;
use std::time::Duration;

use berth_model::{HostId, SnapshotId, TeamId};
use uuid::Uuid;

use crate::error::number;
use crate::{Store, StoreError};

/// The collector can remove a chunk between the two steps of pinning it.
const PIN_ATTEMPTS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PinnedChunk {
    pub serial: u64,
    pub stored: bool,
}

/// What a host has finished writing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Written {
    pub root: Option<SnapshotId>,
    pub has_memory: bool,
    pub bytes_stored: u64,
}

impl Store {
    /// Lets a host write the snapshot, and keeps it for `kept` even if nothing holds it.
    pub async fn begin_snapshot(
        &self,
        team: TeamId,
        id: SnapshotId,
        kept: Duration,
    ) -> Result<(), StoreError> {
        let insert = sqlx::query!(
            "INSERT INTO snapshots (id, team, kept_until)
             SELECT $1, $2, now() + make_interval(secs => $3) WHERE commit_durably(false)",
            id.0,
            team.0,
            kept.as_secs_f64(),
        );
        insert.execute(&self.db).await?;
        Ok(())
    }

    /// Across teams: keeps for at least `kept` more those that have not been released.
    pub async fn renew_snapshots(
        &self,
        ids: &[SnapshotId],
        kept: Duration,
    ) -> Result<(), StoreError> {
        let ids: Vec<_> = ids.iter().map(|id| id.0).collect();
        let renew = sqlx::query!(
            "UPDATE snapshots SET kept_until = greatest(kept_until, now() + make_interval(secs => $2))
             WHERE id = ANY($1) AND kept_until > clock_timestamp() AND commit_durably(false)",
            &ids,
            kept.as_secs_f64(),
        );
        renew.execute(&self.db).await?;
        Ok(())
    }

    /// Gives whether the built-in image is stored, or `None` while an old copy is being deleted.
    pub async fn begin_image(
        &self,
        id: SnapshotId,
        kept: Duration,
    ) -> Result<Option<bool>, StoreError> {
        let mut transaction = self.db.begin().await?;
        let upsert = sqlx::query_scalar!(
            "INSERT INTO snapshots (id, kept_until)
             SELECT $1, now() + make_interval(secs => $2) WHERE commit_durably(false)
             ON CONFLICT (id) DO UPDATE SET kept_until = excluded.kept_until
             RETURNING ready",
            id.0,
            kept.as_secs_f64(),
        );
        let ready = upsert.fetch_one(&mut *transaction).await?;
        // A statement of its own, so that it sees a collection which the first one waited for.
        let dying = sqlx::query!(
            "SELECT snapshot FROM dead_manifests WHERE snapshot = $1",
            id.0
        );
        if !ready && dying.fetch_optional(&mut *transaction).await?.is_some() {
            return Ok(None);
        }
        transaction.commit().await?;
        Ok(Some(ready))
    }

    /// One pin for each hash, in order, or `None` if there is no such snapshot.
    ///
    /// It waits for the disk: a serial that was handed out must never be handed out again.
    pub async fn pin_chunks(
        &self,
        snapshot: SnapshotId,
        hashes: &[Vec<u8>],
        lengths: &[u32],
    ) -> Result<Option<Vec<PinnedChunk>>, StoreError> {
        let mut transaction = self.db.begin().await?;
        let owner = sqlx::query_scalar!(
            "SELECT team FROM snapshots WHERE id = $1 FOR KEY SHARE",
            snapshot.0
        );
        let Some(team) = owner.fetch_optional(&mut *transaction).await? else {
            return Ok(None);
        };
        let scope = team.unwrap_or(Uuid::nil());
        let lengths = lengths.iter().copied().map(number);
        let lengths = lengths.collect::<Result<Vec<i32>, _>>()?;
        for _ in 0..PIN_ATTEMPTS {
            let add = sqlx::query!(
                "INSERT INTO chunks (scope, hash, bytes)
                 SELECT DISTINCT $1::uuid, hash, bytes
                 FROM unnest($2::bytea[], $3::integer[]) AS given (hash, bytes) ORDER BY hash
                 ON CONFLICT DO NOTHING",
                scope,
                hashes,
                &lengths,
            );
            add.execute(&mut *transaction).await?;
            let pin = sqlx::query!(
                "WITH found AS (
                     SELECT serial, hash, stored, suspect FROM chunks
                     WHERE scope = $1 AND hash = ANY($2) ORDER BY serial FOR KEY SHARE
                 ), pinned AS (
                     INSERT INTO chunk_pins SELECT $3, serial FROM found ON CONFLICT DO NOTHING
                 )
                 SELECT serial, hash, stored, suspect FROM found",
                scope,
                hashes,
                snapshot.0,
            );
            let mut found = HashMap::new();
            for row in pin.fetch_all(&mut *transaction).await? {
                let (serial, stored) = (number(row.serial)?, row.stored && !row.suspect);
                found.insert(row.hash, PinnedChunk { serial, stored });
            }
            let pins: Option<Vec<_>> = hashes.iter().map(|hash| found.get(hash).copied()).collect();
            if pins.is_some() {
                transaction.commit().await?;
                return Ok(pins);
            }
        }
        Err(StoreError::value(
            "chunks kept vanishing while they were pinned",
        ))
    }

    /// Gives false if the snapshot has been collected. It does not wait for the disk, since the
    /// write that first refers to the snapshot does.
    pub async fn commit_snapshot(
        &self,
        id: SnapshotId,
        written: Written,
    ) -> Result<bool, StoreError> {
        let commit = sqlx::query!(
            "WITH fresh AS (
                 UPDATE chunks SET stored = true, suspect = false WHERE serial IN (
                     SELECT serial FROM chunks JOIN chunk_pins ON chunk = serial
                     WHERE snapshot = $1 AND (suspect OR NOT stored)
                     ORDER BY serial FOR NO KEY UPDATE OF chunks
                 )
             )
             UPDATE snapshots SET ready = true, root = $2, has_memory = $3, bytes_stored = $4
             WHERE id = $1 AND commit_durably(false)",
            id.0,
            written.root.map(|root| root.0),
            written.has_memory,
            number::<_, i64>(written.bytes_stored)?,
        );
        Ok(commit.execute(&self.db).await?.rows_affected() == 1)
    }

    /// Across teams: has the next writer of each of these chunks store it again, in place of
    /// counting on a copy that may be damaged.
    pub async fn distrust_chunks(&self, id: SnapshotId) -> Result<(), StoreError> {
        let distrust = sqlx::query!(
            "UPDATE chunks SET suspect = true WHERE serial IN (
                 SELECT serial FROM chunks JOIN chunk_pins ON chunk = serial
                 WHERE snapshot = $1 ORDER BY serial FOR NO KEY UPDATE OF chunks
             )",
            id.0,
        );
        distrust.execute(&self.db).await?;
        Ok(())
    }

    /// Once this returns, each of these pauses has either been recorded or never will be.
    pub async fn abandon_pauses(&self, host: HostId, ids: &[SnapshotId]) -> Result<(), StoreError> {
        let ids: Vec<_> = ids.iter().map(|id| id.0).collect();
        let abandon = sqlx::query!(
            "UPDATE snapshots SET abandoned = true, kept_until = now()
             WHERE writer = $1 AND id = ANY($2)",
            host.0,
            &ids,
        );
        abandon.execute(&self.db).await?;
        Ok(())
    }

    /// From now on the snapshot lasts only while something holds it.
    pub async fn release_snapshot(&self, team: TeamId, id: SnapshotId) -> Result<(), StoreError> {
        let release = sqlx::query!(
            "UPDATE snapshots SET kept_until = now()
             WHERE team = $1 AND id = $2 AND commit_durably(false)",
            team.0,
            id.0,
        );
        release.execute(&self.db).await?;
        Ok(())
    }

    pub async fn snapshot_has_memory(
        &self,
        team: TeamId,
        id: SnapshotId,
    ) -> Result<bool, StoreError> {
        let found = sqlx::query_scalar!(
            "SELECT has_memory FROM snapshots WHERE team = $1 AND id = $2",
            team.0,
            id.0,
        );
        Ok(found.fetch_optional(&self.db).await?.unwrap_or(false))
    }
}
