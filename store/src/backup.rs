//! What a backup and a restore ask of Postgres. Neither needs Redis.

use berth_model::{SnapshotId, TeamId};
use futures::TryStreamExt;
use sqlx::{Connection, PgConnection};
use uuid::Uuid;

use crate::error::number;
use crate::garbage::COLLECTOR_LOCK;
use crate::{MIGRATIONS, StoreError};

/// What the database says is kept outside it.
pub struct Contents {
    /// Those that have a manifest.
    pub snapshots: Vec<SnapshotId>,
    pub chunks: Vec<StoredChunk>,
    /// The ID and the name of each volume that has an image.
    pub volumes: Vec<(Uuid, String)>,
}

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

    /// Ends the instant, which would otherwise keep Postgres from vacuuming while files are copied.
    /// Snapshots stay uncollected for as long as `self` lives.
    pub async fn contents(&mut self) -> Result<Contents, StoreError> {
        let snapshots = sqlx::query_scalar!("SELECT id FROM snapshots WHERE ready");
        let snapshots = snapshots.fetch_all(&mut self.connection).await?;
        let volumes =
            sqlx::query!("SELECT id, name FROM volumes WHERE state = 'ready' ORDER BY id");
        let volumes = volumes.fetch_all(&mut self.connection).await?;
        let rows = sqlx::query!("SELECT serial, scope, hash FROM chunks WHERE stored");
        let (mut rows, mut chunks) = (rows.fetch(&mut self.connection), Vec::new());
        while let Some(row) = rows.try_next().await? {
            chunks.push(StoredChunk {
                team: Some(TeamId(row.scope)).filter(|team| !team.0.is_nil()),
                hash: row.hash[..].try_into().map_err(StoreError::value)?,
                serial: number(row.serial)?,
            });
        }
        drop(rows);
        sqlx::raw_sql("COMMIT")
            .execute(&mut self.connection)
            .await?;
        Ok(Contents {
            snapshots: snapshots.into_iter().map(SnapshotId).collect(),
            chunks,
            volumes: volumes.into_iter().map(|row| (row.id, row.name)).collect(),
        })
    }
}

/// The number of the last migration that this program has.
pub fn newest_schema() -> i64 {
    let numbers = MIGRATIONS.iter().map(|migration| migration.version);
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
