//! The hosts, and how they join and leave. They belong to no team.

use berth_model::placement::HostFacts;
use berth_model::{HostId, SnapshotId};
use chrono::{DateTime, Utc};

use crate::error::{number, parse};
use crate::{Store, StoreError};

#[derive(Clone, Debug)]
pub struct SeenHost {
    pub facts: HostFacts,
    /// `None` until its first report, and until then its facts are blank but for ID and name.
    pub seen_at: Option<DateTime<Utc>>,
    pub standing: Standing,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Standing {
    pub draining: bool,
    pub lost: bool,
    pub removed: bool,
}

/// What a host is thought to hold.
#[derive(Clone, Copy, Debug, Default)]
pub struct Holdings {
    pub sandboxes: u64,
    pub memory_mib: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Joining {
    /// With a token that this actor made.
    Done(String),
    BadToken,
    /// The ID is that of a removed host, or of one with another key.
    BadHost,
}

impl Store {
    /// Only with `may_add` does a host need not have joined. It does not wait for the disk, since
    /// the host's next report says it all again.
    pub async fn save_host(&self, facts: &HostFacts, may_add: bool) -> Result<(), StoreError> {
        sqlx::query!(
            "INSERT INTO hosts (id, name, address, isolation, runtime_version, templates, registries,
                 platform, max_sandboxes, memory_mib)
             SELECT $1, $2, $3, $4, $5, $6, $7, $8, $9, $10
             WHERE commit_durably(false) AND ($11 OR EXISTS (SELECT FROM hosts WHERE id = $1))
             ON CONFLICT (id) DO UPDATE SET
                 name = $2, address = $3, isolation = $4, runtime_version = $5, templates = $6,
                 registries = $7, platform = $8, max_sandboxes = $9, memory_mib = $10",
            facts.id.0,
            facts.name,
            facts.address,
            facts.isolation.as_str(),
            facts.runtime_version,
            &facts.templates,
            &facts.registries,
            facts.platform,
            i64::from(facts.max_sandboxes),
            i64::try_from(facts.memory_mib).unwrap_or(i64::MAX),
            may_add,
        )
        .execute(&self.db)
        .await?;
        Ok(())
    }

    /// Removed ones too, by name.
    pub async fn hosts(&self) -> Result<Vec<SeenHost>, StoreError> {
        let rows = sqlx::query!(
            "SELECT id, name, address, isolation, runtime_version, templates, registries, platform,
                 max_sandboxes, memory_mib, seen_at, draining, lost, removed_at
             FROM hosts ORDER BY name, id",
        );
        let hosts = rows.fetch_all(&self.db).await?.into_iter().map(|row| {
            Ok(SeenHost {
                facts: HostFacts {
                    id: HostId(row.id),
                    name: row.name,
                    address: row.address,
                    isolation: parse(&row.isolation)?,
                    runtime_version: row.runtime_version,
                    templates: row.templates,
                    registries: row.registries,
                    platform: row.platform,
                    max_sandboxes: number(row.max_sandboxes)?,
                    memory_mib: number(row.memory_mib)?,
                },
                seen_at: row.seen_at,
                standing: Standing {
                    draining: row.draining,
                    lost: row.lost,
                    removed: row.removed_at.is_some(),
                },
            })
        });
        hosts.collect()
    }

    /// Of one host or of all, leaving out those that hold nothing.
    pub async fn holdings(
        &self,
        only: Option<HostId>,
    ) -> Result<Vec<(HostId, Holdings)>, StoreError> {
        let rows = sqlx::query!(
            r#"SELECT host, count(*) AS "sandboxes!", sum(memory_mib) AS "memory_mib!" FROM sandboxes
               WHERE observed IN ('starting', 'running') AND ($1::uuid IS NULL OR host = $1)
               GROUP BY host"#,
            only.map(|host| host.0),
        );
        let holdings = rows.fetch_all(&self.db).await?.into_iter().map(|row| {
            let (sandboxes, memory_mib) = (number(row.sandboxes)?, number(row.memory_mib)?);
            Ok((
                HostId(row.host),
                Holdings {
                    sandboxes,
                    memory_mib,
                },
            ))
        });
        holdings.collect()
    }

    pub async fn set_draining(&self, host: HostId, draining: bool) -> Result<(), StoreError> {
        let update = sqlx::query!(
            "UPDATE hosts SET draining = $2 WHERE id = $1",
            host.0,
            draining
        );
        update.execute(&self.db).await?;
        Ok(())
    }

    pub async fn remove_host(&self, host: HostId) -> Result<(), StoreError> {
        let update = sqlx::query!("UPDATE hosts SET removed_at = now() WHERE id = $1", host.0);
        update.execute(&self.db).await?;
        Ok(())
    }

    /// Also forgets the tokens that have expired.
    pub async fn add_join_token(
        &self,
        hash: &[u8],
        actor: &str,
        expires_at: DateTime<Utc>,
    ) -> Result<(), StoreError> {
        let insert = sqlx::query!(
            "WITH pruned AS (DELETE FROM join_tokens WHERE expires_at < now())
             INSERT INTO join_tokens (hash, created_by, expires_at) VALUES ($1, $2, $3)",
            hash,
            actor,
            expires_at,
        );
        insert.execute(&self.db).await?;
        Ok(())
    }

    /// Uses up the token, unless the host is refused.
    pub async fn join_host(
        &self,
        token_hash: &[u8],
        host: HostId,
        name: &str,
        public_key: &[u8],
    ) -> Result<Joining, StoreError> {
        let mut transaction = self.db.begin().await?;
        let token = sqlx::query_scalar!(
            "UPDATE join_tokens SET used_by = $2
             WHERE hash = $1 AND expires_at > now() AND coalesce(used_by, $2) = $2
             RETURNING created_by",
            token_hash,
            host.0,
        );
        let Some(inviter) = token.fetch_optional(&mut *transaction).await? else {
            return Ok(Joining::BadToken);
        };
        let insert = sqlx::query!(
            "INSERT INTO hosts
                 (id, name, public_key, address, isolation, runtime_version, templates, registries)
             VALUES ($1, $2, $3, '', 'gvisor', '', '{}', '{}')
             ON CONFLICT (id) DO UPDATE SET name = $2
             WHERE hosts.public_key = $3 AND hosts.removed_at IS NULL",
            host.0,
            name,
            public_key,
        );
        if insert.execute(&mut *transaction).await?.rows_affected() == 0 {
            return Ok(Joining::BadHost);
        }
        transaction.commit().await?;
        Ok(Joining::Done(inviter))
    }

    /// The key of a host that has joined and has not been removed.
    pub async fn host_key(&self, host: HostId) -> Result<Option<Vec<u8>>, StoreError> {
        let key = sqlx::query_scalar!(
            "SELECT public_key FROM hosts WHERE id = $1 AND removed_at IS NULL",
            host.0
        );
        Ok(key.fetch_optional(&self.db).await?.flatten())
    }

    /// Lets this host, and no other, write a snapshot that has been begun.
    pub async fn assign_snapshot(
        &self,
        snapshot: SnapshotId,
        host: HostId,
    ) -> Result<(), StoreError> {
        let update = sqlx::query!(
            "UPDATE snapshots SET writer = $2, platform = (SELECT platform FROM hosts WHERE id = $2)
             WHERE id = $1 AND commit_durably(false)",
            snapshot.0,
            host.0,
        );
        update.execute(&self.db).await?;
        Ok(())
    }

    /// Whether a team's snapshot of this ID is complete, or is another host's to write.
    pub async fn is_closed_to(
        &self,
        snapshot: SnapshotId,
        host: HostId,
    ) -> Result<bool, StoreError> {
        let closed = sqlx::query!(
            "SELECT id FROM snapshots
             WHERE id = $1 AND team IS NOT NULL AND (ready OR writer IS DISTINCT FROM $2)",
            snapshot.0,
            host.0,
        );
        Ok(closed.fetch_optional(&self.db).await?.is_some())
    }

    /// The platform that saved a snapshot's memory, if it has any.
    pub async fn snapshot_platform(
        &self,
        snapshot: SnapshotId,
    ) -> Result<Option<String>, StoreError> {
        let platform = sqlx::query_scalar!(
            "SELECT platform FROM snapshots WHERE id = $1 AND has_memory",
            snapshot.0
        );
        Ok(platform.fetch_optional(&self.db).await?.flatten())
    }
}
