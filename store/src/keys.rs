//! Programs' keys.

use berth_model::audit::Event;
use berth_model::tenancy::{Key, KeyId};
use berth_model::{CredentialHash, Permission, TeamId};

use crate::audit::record;
use crate::database::Connection;
use crate::error::parse;
use crate::{Store, StoreError};

pub(crate) fn scopes(words: &[String]) -> Result<Vec<Permission>, StoreError> {
    words.iter().map(|word| parse(word)).collect()
}

impl Store {
    /// Gives false if the team has a key of that name.
    pub async fn add_key(
        &self,
        team: TeamId,
        key: &Key,
        hash: CredentialHash,
        event: &Event,
    ) -> Result<bool, StoreError> {
        let mut transaction = self.db.begin().await?;
        if !insert_key(&mut transaction, team, key, hash).await? {
            return Ok(false);
        }
        record(&mut *transaction, team, event).await?;
        transaction.commit().await?;
        Ok(true)
    }

    /// Adds a key in place of the one of its name. Gives true if the team ever had such a one.
    pub async fn replace_key(
        &self,
        team: TeamId,
        key: &Key,
        hash: CredentialHash,
    ) -> Result<bool, StoreError> {
        let mut transaction = self.db.begin().await?;
        let revoke = sqlx::query!(
            "UPDATE api_keys SET revoked_at = coalesce(revoked_at, now())
             WHERE team = $1 AND name = $2",
            team.0,
            key.name,
        );
        let earlier = revoke.execute(&mut *transaction).await?.rows_affected();
        if !insert_key(&mut transaction, team, key, hash).await? {
            return Err(StoreError::value("the key is being replaced already"));
        }
        transaction.commit().await?;
        Ok(earlier > 0)
    }

    /// Those that are not revoked, in order of name.
    pub async fn keys(
        &self,
        team: TeamId,
        after: &str,
        limit: u32,
    ) -> Result<Vec<Key>, StoreError> {
        let rows = sqlx::query!(
            "SELECT id, name, hint, scopes, created_by, created_at, expires_at, last_used_at
             FROM api_keys WHERE team = $1 AND revoked_at IS NULL AND name > $2
             ORDER BY name LIMIT $3",
            team.0,
            after,
            i64::from(limit),
        );
        let rows = rows.fetch_all(&self.db).await?.into_iter();
        rows.map(|row| {
            Ok(Key {
                id: KeyId(row.id),
                name: row.name,
                scopes: scopes(&row.scopes)?,
                hint: row.hint,
                created_by: row.created_by,
                created_at: row.created_at,
                expires_at: row.expires_at,
                last_used_at: row.last_used_at,
            })
        })
        .collect()
    }

    /// Gives false if the team has no such key.
    pub async fn revoke_key(
        &self,
        team: TeamId,
        id_or_name: &str,
        event: impl FnOnce(KeyId, &str) -> Event,
    ) -> Result<bool, StoreError> {
        let mut transaction = self.db.begin().await?;
        let update = sqlx::query!(
            "UPDATE api_keys SET revoked_at = now()
             WHERE team = $1 AND $2 IN (name, id::text) AND revoked_at IS NULL RETURNING id, name",
            team.0,
            id_or_name,
        );
        let Some(key) = update.fetch_optional(&mut *transaction).await? else {
            return Ok(false);
        };
        record(&mut *transaction, team, &event(KeyId(key.id), &key.name)).await?;
        transaction.commit().await?;
        Ok(true)
    }
}

async fn insert_key(
    connection: &mut Connection,
    team: TeamId,
    key: &Key,
    hash: CredentialHash,
) -> Result<bool, StoreError> {
    let insert = sqlx::query!(
            "INSERT INTO api_keys (id, team, name, hash, hint, scopes, created_by, created_at, expires_at)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)
             ON CONFLICT (team, name) WHERE revoked_at IS NULL DO NOTHING",
            key.id.0,
            team.0,
            key.name,
            &hash.bytes[..],
            key.hint,
            &Vec::from_iter(key.scopes.iter().map(Permission::to_string)),
            key.created_by,
            key.created_at,
            key.expires_at,
        );
    Ok(insert.execute(connection).await?.rows_affected() > 0)
}
