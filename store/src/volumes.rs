//! Volumes. A mount and a delete exclude each other through the lock on the volume's row.

use std::time::Duration;

use berth_model::audit::Event;
use berth_model::volume::{MAX_VOLUMES_PER_TEAM, Volume, VolumeId};
use berth_model::{HostId, SandboxId, TeamId};
use chrono::{DateTime, Utc};
use serde_json::json;
use uuid::Uuid;

use crate::error::{number, parse};
use crate::{Store, StoreError, audit};

/// Far longer than a create or a delete can take.
const SWEEP_AFTER: Duration = Duration::from_secs(600);

#[derive(Debug, PartialEq, Eq)]
pub enum VolumeInsertion {
    Done,
    NameTaken,
    TooMany,
}

#[derive(Debug, PartialEq, Eq)]
pub enum VolumeRemoval {
    Begun,
    Missing,
    MountedBy(SandboxId),
}

struct VolumeRow {
    id: Uuid,
    team: Uuid,
    name: String,
    size_mib: i32,
    created_at: DateTime<Utc>,
}

impl TryFrom<VolumeRow> for Volume {
    type Error = StoreError;

    fn try_from(row: VolumeRow) -> Result<Self, StoreError> {
        Ok(Self {
            id: VolumeId(row.id),
            team: TeamId(row.team),
            name: row.name,
            size_mib: number(row.size_mib)?,
            created_at: row.created_at,
        })
    }
}

impl Store {
    /// Takes the name. Nobody sees the volume before [`Self::publish_volume`].
    pub async fn insert_volume(&self, volume: &Volume) -> Result<VolumeInsertion, StoreError> {
        let mut transaction = self.db.begin().await?;
        sqlx::query!(
            "SELECT true AS locked FROM pg_advisory_xact_lock(hashtextextended($1, 0))",
            format!("volumes of {}", volume.team),
        )
        .fetch_one(&mut *transaction)
        .await?;
        let count = sqlx::query_scalar!(
            r#"SELECT count(*) AS "count!" FROM volumes WHERE team = $1 AND state <> 'deleting'"#,
            volume.team.0,
        );
        if count.fetch_one(&mut *transaction).await? >= i64::from(MAX_VOLUMES_PER_TEAM) {
            return Ok(VolumeInsertion::TooMany);
        }
        let insert = sqlx::query!(
            "INSERT INTO volumes (id, team, name, size_mib, state, created_at, sweep_at)
             VALUES ($1, $2, $3, $4, 'creating', $5, now() + make_interval(secs => $6))
             ON CONFLICT DO NOTHING",
            volume.id.0,
            volume.team.0,
            volume.name,
            number::<_, i32>(volume.size_mib)?,
            volume.created_at,
            SWEEP_AFTER.as_secs_f64(),
        );
        if insert.execute(&mut *transaction).await?.rows_affected() == 0 {
            return Ok(VolumeInsertion::NameTaken);
        }
        transaction.commit().await?;
        Ok(VolumeInsertion::Done)
    }

    /// Gives false if the volume has been given up meanwhile.
    pub async fn publish_volume(&self, volume: &Volume, event: &Event) -> Result<bool, StoreError> {
        let published = sqlx::query!(
            "WITH published AS (
                 UPDATE volumes SET state = 'ready', sweep_at = NULL
                 WHERE team = $1 AND id = $2 AND state = 'creating' RETURNING team)
             INSERT INTO audit_inbox (team, event) SELECT team, $3 FROM published",
            volume.team.0,
            volume.id.0,
            audit::to_json(event)?,
        );
        Ok(published.execute(&self.db).await?.rows_affected() == 1)
    }

    /// Frees the name of a volume that could not be made. Gives false if it was made after all.
    pub async fn abandon_volume(&self, volume: &Volume) -> Result<bool, StoreError> {
        let abandon = sqlx::query!(
            "UPDATE volumes SET state = 'deleting'
             WHERE team = $1 AND id = $2 AND state = 'creating'",
            volume.team.0,
            volume.id.0,
        );
        Ok(abandon.execute(&self.db).await?.rows_affected() == 1)
    }

    pub async fn volume(
        &self,
        team: TeamId,
        id_or_name: &str,
    ) -> Result<Option<Volume>, StoreError> {
        let row = sqlx::query_as!(
            VolumeRow,
            "SELECT id, team, name, size_mib, created_at FROM volumes
             WHERE team = $1 AND (name = $2 OR id = $3) AND state = 'ready'",
            team.0,
            id_or_name,
            id_or_name.parse::<Uuid>().ok(),
        );
        let row = row.fetch_optional(&self.db).await?;
        row.map(Volume::try_from).transpose()
    }

    /// All of them, by name: a team has only so many.
    pub async fn volumes(&self, team: TeamId) -> Result<Vec<Volume>, StoreError> {
        let rows = sqlx::query_as!(
            VolumeRow,
            "SELECT id, team, name, size_mib, created_at FROM volumes
             WHERE team = $1 AND state = 'ready' ORDER BY name",
            team.0,
        );
        let rows = rows.fetch_all(&self.db).await?;
        rows.into_iter().map(Volume::try_from).collect()
    }

    /// Ask once the sandbox that mounts it is recorded. This waits for a delete that has not seen
    /// the sandbox, and any later one will see it.
    pub async fn volume_stands(&self, team: TeamId, id: VolumeId) -> Result<bool, StoreError> {
        let found = sqlx::query_scalar!(
            "SELECT id FROM volumes WHERE team = $1 AND id = $2 AND state = 'ready' FOR SHARE",
            team.0,
            id.0,
        );
        Ok(found.fetch_optional(&self.db).await?.is_some())
    }

    /// The host of a running sandbox that mounts the volume.
    pub async fn volume_in_use_on(
        &self,
        team: TeamId,
        id: VolumeId,
    ) -> Result<Option<HostId>, StoreError> {
        let host = sqlx::query_scalar!(
            "SELECT host FROM sandboxes WHERE team = $1 AND state = 'running' AND settings @> $2
             LIMIT 1",
            team.0,
            mounting(id),
        );
        Ok(host.fetch_optional(&self.db).await?.map(HostId))
    }

    /// Hides the volume, unless a sandbox that has not ended mounts it.
    pub async fn begin_volume_removal(
        &self,
        volume: &Volume,
        event: &Event,
    ) -> Result<VolumeRemoval, StoreError> {
        let mut transaction = self.db.begin().await?;
        let hide = sqlx::query!(
            "UPDATE volumes SET state = 'deleting', sweep_at = now() + make_interval(secs => $3)
             WHERE team = $1 AND id = $2 AND state = 'ready'",
            volume.team.0,
            volume.id.0,
            SWEEP_AFTER.as_secs_f64(),
        );
        if hide.execute(&mut *transaction).await?.rows_affected() == 0 {
            return Ok(VolumeRemoval::Missing);
        }
        let user = sqlx::query_scalar!(
            "SELECT id FROM sandboxes
             WHERE team = $1 AND state IN ('starting', 'running', 'paused') AND settings @> $2
             LIMIT 1",
            volume.team.0,
            mounting(volume.id),
        );
        if let Some(sandbox) = user.fetch_optional(&mut *transaction).await? {
            transaction.rollback().await?;
            return Ok(VolumeRemoval::MountedBy(parse(&sandbox)?));
        }
        audit::record(&mut *transaction, volume.team, event).await?;
        transaction.commit().await?;
        Ok(VolumeRemoval::Begun)
    }

    /// Across teams: claims the volumes whose create or delete was cut short.
    pub async fn volumes_to_sweep(&self) -> Result<Vec<VolumeId>, StoreError> {
        let claimed = sqlx::query_scalar!(
            "UPDATE volumes SET state = 'deleting', sweep_at = now() + make_interval(secs => $1)
             WHERE sweep_at < now() RETURNING id",
            SWEEP_AFTER.as_secs_f64(),
        );
        let claimed = claimed.fetch_all(&self.db).await?;
        Ok(claimed.into_iter().map(VolumeId).collect())
    }

    /// Across teams, once its image is gone. Every host is asked again later.
    pub async fn forget_volume(&self, id: VolumeId) -> Result<(), StoreError> {
        let forget = sqlx::query!(
            "WITH gone AS (DELETE FROM volumes WHERE id = $1 AND state = 'deleting' RETURNING id)
             INSERT INTO dead_volumes
             SELECT id, ARRAY(SELECT id FROM hosts WHERE removed_at IS NULL),
                 now() + make_interval(secs => $2)
             FROM gone",
            id.0,
            SWEEP_AFTER.as_secs_f64(),
        );
        forget.execute(&self.db).await?;
        Ok(())
    }

    /// Across teams: claims the deleted volumes that are due, each with the hosts still to ask.
    pub async fn dead_volumes(&self) -> Result<Vec<(VolumeId, Vec<HostId>)>, StoreError> {
        let claimed = sqlx::query!(
            "UPDATE dead_volumes SET due_at = now() + make_interval(secs => $1), unconfirmed = ARRAY(
                 SELECT id FROM hosts WHERE id = ANY(unconfirmed) AND removed_at IS NULL
             )
             WHERE due_at < now() RETURNING id, unconfirmed",
            SWEEP_AFTER.as_secs_f64(),
        );
        let claimed = claimed.fetch_all(&self.db).await?.into_iter();
        let hosts = |ids: Vec<Uuid>| ids.into_iter().map(HostId).collect();
        Ok(claimed
            .map(|row| (VolumeId(row.id), hosts(row.unconfirmed)))
            .collect())
    }

    /// Notes which hosts have yet to say that they see no image. With none, it is forgotten.
    pub async fn await_hosts(&self, id: VolumeId, hosts: &[HostId]) -> Result<(), StoreError> {
        let hosts: Vec<_> = hosts.iter().map(|host| host.0).collect();
        let note = sqlx::query!(
            "WITH done AS (DELETE FROM dead_volumes WHERE id = $1 AND cardinality($2::uuid[]) = 0)
             UPDATE dead_volumes SET unconfirmed = $2 WHERE id = $1 AND cardinality($2) > 0",
            id.0,
            &hosts,
        );
        note.execute(&self.db).await?;
        Ok(())
    }
}

/// What the settings of a sandbox that mounts the volume contain.
fn mounting(id: VolumeId) -> serde_json::Value {
    json!({ "volumes": [{ "volume": id }] })
}
