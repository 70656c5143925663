//! Teams, programs' keys and people's tokens.

use berth_model::{Caller, Credential, CredentialKind, Role, TeamId};
use uuid::Uuid;

use crate::error::parse;
use crate::{Store, StoreError};

impl Store {
    /// The team of this name, which is made if there is none.
    pub async fn ensure_team(&self, name: &str) -> Result<TeamId, StoreError> {
        let id = sqlx::query_scalar!(
            "INSERT INTO teams (id, name) VALUES ($1, $2)
             ON CONFLICT (name) DO UPDATE SET name = excluded.name RETURNING id",
            Uuid::new_v4(),
            name,
        );
        Ok(TeamId(id.fetch_one(&self.db).await?))
    }

    /// Issues a key, and revokes the one that had its name.
    pub async fn replace_key(&self, team: TeamId, name: &str) -> Result<Credential, StoreError> {
        let key = Credential::random(CredentialKind::ProgramKey);
        let mut transaction = self.db.begin().await?;
        sqlx::query!(
            "UPDATE api_keys SET revoked_at = now()
             WHERE team = $1 AND name = $2 AND revoked_at IS NULL",
            team.0,
            name,
        )
        .execute(&mut *transaction)
        .await?;
        sqlx::query!(
            "INSERT INTO api_keys (id, team, name, hash) VALUES ($1, $2, $3, $4)",
            Uuid::new_v4(),
            team.0,
            name,
            &key.hash()[..],
        )
        .execute(&mut *transaction)
        .await?;
        transaction.commit().await?;
        Ok(key)
    }

    /// Gives a person a role and a token, and revokes the tokens that they had.
    pub async fn replace_token(
        &self,
        team: TeamId,
        person: &str,
        role: Role,
    ) -> Result<Credential, StoreError> {
        let token = Credential::random(CredentialKind::PersonToken);
        sqlx::query!(
            "WITH person AS (
                 INSERT INTO people (team, name, role) VALUES ($1, $2, $3)
                 ON CONFLICT (team, name) DO UPDATE SET role = excluded.role
             ), revoked AS (
                 UPDATE person_tokens SET revoked_at = now()
                 WHERE team = $1 AND person = $2 AND revoked_at IS NULL
             )
             INSERT INTO person_tokens (id, team, person, hash) VALUES ($4, $1, $2, $5)",
            team.0,
            person,
            role.as_str(),
            Uuid::new_v4(),
            &token.hash()[..],
        )
        .execute(&self.db)
        .await?;
        Ok(token)
    }

    /// Who holds a credential that is neither revoked nor expired.
    pub async fn caller(&self, credential: &Credential) -> Result<Option<Caller>, StoreError> {
        match credential.kind() {
            CredentialKind::ProgramKey => self.program(&credential.hash()).await,
            CredentialKind::PersonToken => self.person(&credential.hash()).await,
        }
    }

    async fn program(&self, hash: &[u8]) -> Result<Option<Caller>, StoreError> {
        let key = sqlx::query!(
            "SELECT team, name FROM api_keys
             WHERE hash = $1 AND revoked_at IS NULL AND (expires_at IS NULL OR expires_at > now())",
            hash,
        );
        let key = key.fetch_optional(&self.db).await?;
        Ok(key.map(|key| Caller::program(TeamId(key.team), &key.name)))
    }

    async fn person(&self, hash: &[u8]) -> Result<Option<Caller>, StoreError> {
        let person = sqlx::query!(
            "SELECT people.team, name, role FROM person_tokens
             JOIN people ON people.team = person_tokens.team AND name = person
             WHERE hash = $1 AND revoked_at IS NULL AND (expires_at IS NULL OR expires_at > now())",
            hash,
        );
        let Some(person) = person.fetch_optional(&self.db).await? else {
            return Ok(None);
        };
        let caller = Caller::person(TeamId(person.team), &person.name, parse(&person.role)?);
        // The first administrator is the only person so far, and runs the installation.
        Ok(Some(match caller.person {
            Some(Role::Administrator) => caller.into_operator(),
            _ => caller,
        }))
    }
}
