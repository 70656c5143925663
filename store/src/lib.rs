//! Every SQL and Redis statement.
//!
//! Postgres is the truth. Redis only saves time, so its failures are never errors. Every query on
//! behalf of a caller names the team; the few that serve hosts or token-carrying traffic say so.

mod approvals;
mod audit;
pub mod backup;
mod builds;
mod census;
mod credentials;
mod database;
mod error;
mod garbage;
mod hints;
mod hosts;
mod keys;
mod leases;
pub mod local;
mod mcp;
mod overview;
mod people;
mod pools;
mod quotas;
mod reports;
mod rules;
mod sandbox_row;
mod sandboxes;
mod secrets;
mod snapshots;
mod teams;
mod templates;
mod transitions;
mod usage;
mod vault;
mod volumes;
mod wakeups;
mod webhooks;

use std::sync::Arc;

use sqlx::Connection;

pub use approvals::approval_event;
pub use builds::{
    Build, BuildFilter, BuildId, BuildLevel, BuildLine, BuildProgress, BuildStatus, Product,
};
pub use credentials::{Holder, SignIn, SignInCode};
pub use error::StoreError;
pub use garbage::DeadChunk;
pub use hints::StoredRoute;
pub use hosts::{Holdings, Joining, SeenHost, Standing};
pub use mcp::{McpInsertion, McpSession};
pub use overview::{Hour, Overview};
pub use people::{RightChange, Vouched};
pub use reports::{Contact, Tally};
pub use rules::{RulesSource, StoredAccess, StoredPolicy};
pub use sandboxes::SandboxKey;
pub use secrets::{SealedSecret, SecretEdit};
pub use snapshots::{PinnedChunk, Written};
pub use teams::{TeamFilter, TeamRemoval};
pub use templates::{NewVersion, VersionFilter};
pub use transitions::{Admission, Change, DeadlineChange, Idempotency, Insertion};
pub use vault::{Place, Vault};
pub use volumes::{VolumeInsertion, VolumeRemoval};
pub use wakeups::Wakeup;

static MIGRATIONS: sqlx::migrate::Migrator = sqlx::migrate!("../migrations");

/// Cheap to clone.
#[derive(Clone)]
pub struct Store {
    db: database::Database,
    hints: Arc<hints::Hints>,
    lanes: Arc<quotas::Lanes>,
    wakeups: Arc<wakeups::Wakeups>,
}

impl Store {
    /// `namespace` keeps apart the installations that share a Redis. Redis need not be up yet.
    pub async fn connect(
        postgres_url: &str,
        redis_url: &str,
        namespace: &str,
    ) -> Result<Self, StoreError> {
        let db = database::Database::connect(postgres_url).await?;
        let redis = redis::Client::open(redis_url)?;
        let hints = Arc::new(hints::Hints::new(redis.clone(), namespace)?);
        let wakeups = Arc::new(wakeups::Wakeups::listen(redis, hints.key("wakeups")));
        let lanes = Arc::new(quotas::Lanes::new());
        Ok(Self {
            db,
            hints,
            lanes,
            wakeups,
        })
    }

    pub async fn migrate(&self) -> Result<(), StoreError> {
        let mut connection = self.db.unbounded().await?;
        sqlx::query!("SET statement_timeout = 0")
            .execute(&mut connection)
            .await?;
        // `run` would keep this future from being sent between threads.
        MIGRATIONS.run_direct(None, &mut connection, false).await?;
        Ok(connection.close().await?)
    }

    /// Whether every migration that this build knows has been applied. Later ones may have been too.
    pub async fn is_migrated(&self) -> Result<bool, StoreError> {
        // Not checked at build time, since sqlx itself makes this table.
        let exists = sqlx::query_scalar("SELECT to_regclass('_sqlx_migrations') IS NOT NULL");
        if !exists.fetch_one(&self.db).await? {
            return Ok(false);
        }
        let applied = sqlx::query_scalar("SELECT version FROM _sqlx_migrations WHERE success");
        let applied: Vec<i64> = applied.fetch_all(&self.db).await?;
        Ok(MIGRATIONS
            .iter()
            .all(|known| applied.contains(&known.version)))
    }

    /// Whether anything has been encrypted under a master key yet.
    pub async fn has_keys(&self) -> Result<bool, StoreError> {
        let any = sqlx::query!("SELECT name FROM installation_keys LIMIT 1");
        Ok(any.fetch_optional(&self.db).await?.is_some())
    }

    /// Whether Postgres answers.
    pub async fn ping(&self) -> Result<(), StoreError> {
        Ok(self.db.ping().await?)
    }
}
