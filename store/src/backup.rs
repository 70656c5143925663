//! What a backup and a restore ask of Postgres. Neither needs Redis.

use berth_model::{SnapshotId, TeamId};
use sqlx::{Connection, PgConnection};

use crate::StoreError;
use crate::error::number;
use crate::garbage::COLLECTOR_LOCK;

/// Rows that one call gives.
const PAGE: i64 = 1000;

#[derive(Clone, Copy, Debug)]
pub struct StoredChunk {
    /// `None` for a built-in image's.
    pub team: Option<TeamId>,
    pub hash: [u8; 32],
    pub serial: u64,
}

/// The database as it was at one instant. While this lives, no snapshot is collected.
pub struct Instant {
    connection: PgConnection,
    /// With this `pg_dump --snapshot` sees the same instant.
    pub name: String,
}

impl Instant {
    /// Waits for any other backup to end.
    pub async fn take(postgres_url: &str) -> Result<Self, StoreError> {
        let mut connection = PgConnection::connect(postgres_url).await?;
        let patience = "SET statement_timeout = 0; SET idle_in_transaction_session_timeout = 0";
        sqlx::raw_sql(patience).execute(&mut connection).await?;
        // Before the instant, so that no collection falls between the two.
        let lock = sqlx::query!("SELECT FROM pg_advisory_lock($1)", COLLECTOR_LOCK);
        lock.execute(&mut connection).await?;
        let begin = sqlx::raw_sql("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY");
        begin.execute(&mut connection).await?;
        let name = sqlx::query_scalar!(r#"SELECT pg_export_snapshot() AS "name!""#);
        let name = name.fetch_one(&mut connection).await?;
        Ok(Self { connection, name })
    }

    /// The number of the last migration that had run.
    pub async fn schema(&mut self) -> Result<i64, StoreError> {
        // The table is the migrator's own, so it is absent where queries are checked.
        let last = sqlx::query_scalar("SELECT max(version) FROM _sqlx_migrations");
        Ok(last.fetch_one(&mut self.connection).await?)
    }

    /// The next snapshots that have a manifest in the object store.
    pub async fn snapshots_after(
        &mut self,
        last: Option<SnapshotId>,
    ) -> Result<Vec<SnapshotId>, StoreError> {
        let ids = sqlx::query_scalar!(
            "SELECT id FROM snapshots WHERE ready AND id > $1 ORDER BY id LIMIT $2",
            last.map(|id| id.0).unwrap_or_default(),
            PAGE,
        );
        let ids = ids.fetch_all(&mut self.connection).await?;
        Ok(ids.into_iter().map(SnapshotId).collect())
    }

    /// The next chunks that are in the object store.
    pub async fn chunks_after(&mut self, serial: u64) -> Result<Vec<StoredChunk>, StoreError> {
        let rows = sqlx::query!(
            "SELECT serial, scope, hash FROM chunks WHERE stored AND serial > $1
             ORDER BY serial LIMIT $2",
            number::<_, i64>(serial)?,
            PAGE,
        );
        let rows = rows.fetch_all(&mut self.connection).await?.into_iter();
        rows.map(|row| {
            Ok(StoredChunk {
                team: Some(TeamId(row.scope)).filter(|team| !team.0.is_nil()),
                hash: row.hash[..].try_into().map_err(StoreError::value)?,
                serial: number(row.serial)?,
            })
        })
        .collect()
    }
}

/// The number of the last migration that this program has.
pub fn newest_schema() -> i64 {
    let migrations = sqlx::migrate!("../migrations");
    let numbers = migrations.iter().map(|migration| migration.version);
    numbers.max().unwrap_or_default()
}

/// Whether the database has no tables where ours would go.
pub async fn is_empty(postgres_url: &str) -> Result<bool, StoreError> {
    let mut connection = PgConnection::connect(postgres_url).await?;
    let empty = sqlx::query_scalar!(
        r#"SELECT NOT EXISTS (SELECT FROM pg_tables WHERE schemaname = current_schema()) AS "empty!""#
    );
    Ok(empty.fetch_one(&mut connection).await?)
}
