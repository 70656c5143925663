//! Teams' secrets. Values arrive and leave sealed.

use berth_model::audit::Event;
use berth_model::{Pairs, Secret, SecretId, TeamId, secret};
use chrono::{DateTime, Utc};
use serde_json::Value;
use sqlx::PgExecutor;
use sqlx::types::Json;
use uuid::Uuid;

use crate::audit::record;
use crate::database::Transaction;
use crate::error::number;
use crate::rules::outdate_rules;
use crate::{Store, StoreError};

pub struct SealedSecret {
    pub secret: Secret,
    pub sealed: Vec<u8>,
}

struct SecretRow {
    id: Uuid,
    name: String,
    version: i32,
    sealed: Vec<u8>,
    hosts: Vec<String>,
    metadata: Value,
    expires_at: Option<DateTime<Utc>>,
    created_at: DateTime<Utc>,
    updated_at: DateTime<Utc>,
}

macro_rules! secret_query {
    ($rest:tt $(, $argument:expr)* $(,)?) => {
        sqlx::query_as!(
            SecretRow,
            "SELECT id, name, version, sealed, hosts, metadata, expires_at, created_at, updated_at
             FROM secrets " + $rest
            $(, $argument)*
        )
    };
}

impl TryFrom<SecretRow> for SealedSecret {
    type Error = StoreError;

    fn try_from(row: SecretRow) -> Result<Self, StoreError> {
        let secret = Secret {
            id: SecretId(row.id),
            name: row.name,
            version: number(row.version)?,
            hosts: row.hosts,
            metadata: serde_json::from_value::<Pairs>(row.metadata).map_err(StoreError::value)?,
            expires_at: row.expires_at,
            created_at: row.created_at,
            updated_at: row.updated_at,
        };
        Ok(Self {
            secret,
            sealed: row.sealed,
        })
    }
}

async fn find(
    executor: impl PgExecutor<'_>,
    team: TeamId,
    id_or_name: &str,
) -> Result<Option<SealedSecret>, StoreError> {
    // Postgres refuses NUL, and no secret has it in its name.
    let name = id_or_name.to_ascii_lowercase().replace('\0', " ");
    let id = id_or_name.parse::<SecretId>().ok().map(|id| id.0);
    let row = secret_query!(
        "WHERE team = $1 AND (id = $2 OR folded_name = $3)",
        team.0,
        id,
        name
    );
    row.fetch_optional(executor)
        .await?
        .map(TryInto::try_into)
        .transpose()
}

impl Store {
    pub async fn secret(
        &self,
        team: TeamId,
        id_or_name: &str,
    ) -> Result<Option<Secret>, StoreError> {
        Ok(find(&self.db, team, id_or_name)
            .await?
            .map(|found| found.secret))
    }

    /// In order of name.
    pub async fn secrets(
        &self,
        team: TeamId,
        after_name: &str,
        limit: u32,
    ) -> Result<Vec<Secret>, StoreError> {
        let rows = secret_query!(
            "WHERE team = $1 AND folded_name > $2 ORDER BY folded_name LIMIT $3",
            team.0,
            after_name.to_ascii_lowercase(),
            i64::from(limit),
        );
        let rows = rows.fetch_all(&self.db).await?.into_iter();
        rows.map(|row| Ok(SealedSecret::try_from(row)?.secret))
            .collect()
    }

    /// Those of these lower-case names that exist.
    pub async fn sealed_secrets(
        &self,
        team: TeamId,
        names: &[String],
    ) -> Result<Vec<SealedSecret>, StoreError> {
        if names.is_empty() {
            return Ok(Vec::new());
        }
        let rows = secret_query!("WHERE team = $1 AND folded_name = ANY($2)", team.0, names);
        rows.fetch_all(&self.db)
            .await?
            .into_iter()
            .map(TryInto::try_into)
            .collect()
    }

    /// Until the edit ends, nobody else changes the team's secrets.
    pub async fn edit_secrets(&self, team: TeamId) -> Result<SecretEdit, StoreError> {
        let mut transaction = self.db.begin().await?;
        outdate_rules(&mut transaction, team).await?;
        Ok(SecretEdit { transaction, team })
    }
}

/// Dropping it changes nothing.
pub struct SecretEdit {
    transaction: Transaction,
    team: TeamId,
}

impl SecretEdit {
    pub async fn find(&mut self, id_or_name: &str) -> Result<Option<SealedSecret>, StoreError> {
        find(&mut *self.transaction, self.team, id_or_name).await
    }

    pub async fn has_room(&mut self) -> Result<bool, StoreError> {
        let count =
            sqlx::query_scalar!("SELECT count(*) FROM secrets WHERE team = $1", self.team.0);
        Ok(count.fetch_one(&mut *self.transaction).await? < Some(secret::MAX_PER_TEAM))
    }

    pub async fn save(mut self, stored: &SealedSecret, event: &Event) -> Result<(), StoreError> {
        let secret = &stored.secret;
        sqlx::query!(
            "INSERT INTO secrets
                 (id, team, name, version, sealed, hosts, metadata, expires_at, created_at, updated_at)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)
             ON CONFLICT (team, folded_name) DO UPDATE SET
                 version = $4, sealed = $5, hosts = $6, metadata = $7, expires_at = $8, updated_at = $10",
            secret.id.0,
            self.team.0,
            secret.name,
            number::<_, i32>(secret.version)?,
            stored.sealed,
            &secret.hosts,
            Json(&secret.metadata) as _,
            secret.expires_at,
            secret.created_at,
            secret.updated_at,
        )
        .execute(&mut *self.transaction)
        .await?;
        self.commit(event).await
    }

    pub async fn remove(mut self, id: SecretId, event: &Event) -> Result<(), StoreError> {
        sqlx::query!(
            "DELETE FROM secrets WHERE team = $1 AND id = $2",
            self.team.0,
            id.0
        )
        .execute(&mut *self.transaction)
        .await?;
        self.commit(event).await
    }

    async fn commit(mut self, event: &Event) -> Result<(), StoreError> {
        record(&mut *self.transaction, self.team, event).await?;
        Ok(self.transaction.commit().await?)
    }
}
