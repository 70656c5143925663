//! Who holds a credential, and people's tokens, sessions and sign-in codes.

use berth_model::audit::Event;
use berth_model::{Caller, CredentialHash, CredentialKind, Permissions, Role, TeamId};
use chrono::{DateTime, Utc};
use sqlx::PgExecutor;

use crate::audit::record;
use crate::database::Connection;
use crate::error::parse;
use crate::keys::scopes;
use crate::{Store, StoreError};

/// Whoever holds a credential that is neither revoked nor expired.
#[derive(Clone)]
pub struct Holder {
    /// `None` if they have no place in the team that was asked for.
    pub caller: Option<Caller>,
    pub expires_at: Option<DateTime<Utc>>,
}

/// What a token or a session lets its holder be.
pub struct SignIn {
    pub person: String,
    pub team: TeamId,
    pub expires_at: Option<DateTime<Utc>>,
}

pub struct SignInCode {
    pub hash: CredentialHash,
    pub challenge: Option<String>,
    pub expires_at: DateTime<Utc>,
    pub gives: SignIn,
}

impl Store {
    /// `team` is a name or an ID. Without one it is the credential's own.
    pub async fn holder(
        &self,
        credential: CredentialHash,
        team: Option<&str>,
    ) -> Result<Option<Holder>, StoreError> {
        let mut holder = match credential.kind {
            CredentialKind::ProgramKey => self.program(&credential.bytes, team).await?,
            CredentialKind::PersonToken | CredentialKind::Session => {
                self.person(&credential.bytes, team).await?
            }
            CredentialKind::SignInCode => None,
        };
        if let Some(caller) = holder.as_mut().and_then(|holder| holder.caller.as_mut()) {
            caller.credential = Some(credential);
        }
        Ok(holder)
    }

    async fn program(&self, hash: &[u8], team: Option<&str>) -> Result<Option<Holder>, StoreError> {
        let key = sqlx::query!(
            r#"WITH found AS (
                   SELECT api_keys.*, teams.name AS team_name
                   FROM api_keys JOIN teams ON teams.id = team
                   WHERE hash = $1 AND revoked_at IS NULL AND removed_at IS NULL
                       AND (expires_at IS NULL OR expires_at > now())
               ), used AS (
                   UPDATE api_keys SET last_used_at = now()
                   WHERE id = (SELECT id FROM found) AND commit_durably(false)
                       AND (last_used_at IS NULL OR last_used_at < now() - interval '1 minute')
               )
               SELECT team, name, scopes, expires_at,
                   $2::text IS NULL OR $2 IN (team_name, team::text) AS "belongs!"
               FROM found"#,
            hash,
            team,
        );
        let Some(key) = key.fetch_optional(&self.db).await? else {
            return Ok(None);
        };
        let caller = Caller {
            permissions: Permissions::of_scopes(&scopes(&key.scopes)?),
            ..Caller::program(TeamId(key.team), &key.name)
        };
        Ok(Some(Holder {
            caller: key.belongs.then_some(caller),
            expires_at: key.expires_at,
        }))
    }

    async fn person(&self, hash: &[u8], team: Option<&str>) -> Result<Option<Holder>, StoreError> {
        let row = sqlx::query!(
            r#"SELECT people.name, operator_source, expires_at, teams.id AS "team?", role AS "role?"
               FROM person_tokens JOIN people ON people.name = person_tokens.person
               LEFT JOIN teams ON coalesce($2, person_tokens.team::text) IN (teams.name, teams.id::text)
               LEFT JOIN memberships ON memberships.team = teams.id
                   AND memberships.person = people.name AND removed_at IS NULL
               WHERE hash = $1 AND (expires_at IS NULL OR expires_at > now())"#,
            hash,
            team,
        );
        let Some(row) = row.fetch_optional(&self.db).await? else {
            return Ok(None);
        };
        let caller = match (row.team.map(TeamId), &row.operator_source, &row.role) {
            (Some(team), Some(_), _) => {
                Some(Caller::person(team, &row.name, Role::Administrator).into_operator())
            }
            (Some(team), None, Some(role)) => Some(Caller::person(team, &row.name, parse(role)?)),
            _ => None,
        };
        let expires_at = row.expires_at;
        Ok(Some(Holder { caller, expires_at }))
    }

    pub async fn add_token(
        &self,
        token: CredentialHash,
        sign_in: &SignIn,
        event: &Event,
    ) -> Result<(), StoreError> {
        let mut transaction = self.db.begin().await?;
        insert_token(&mut *transaction, token, sign_in).await?;
        record(&mut *transaction, sign_in.team, event).await?;
        Ok(transaction.commit().await?)
    }

    /// Makes a person an operator whose only token is this one. Gives true if they were known.
    pub async fn replace_operator_token(
        &self,
        token: CredentialHash,
        sign_in: &SignIn,
    ) -> Result<bool, StoreError> {
        let mut transaction = self.db.begin().await?;
        let known = sqlx::query_scalar!(
            r#"WITH person AS (
                   INSERT INTO people (name, operator_source) VALUES ($1, 'manual')
                   ON CONFLICT (name) DO UPDATE SET operator_source = 'manual'
               )
               SELECT EXISTS (SELECT FROM people WHERE name = $1) AS "known!""#,
            sign_in.person,
        );
        let known = known.fetch_one(&mut *transaction).await?;
        delete_tokens_of(&mut transaction, &sign_in.person).await?;
        insert_token(&mut *transaction, token, sign_in).await?;
        transaction.commit().await?;
        Ok(known)
    }

    pub async fn set_token_team(
        &self,
        token: CredentialHash,
        team: TeamId,
    ) -> Result<(), StoreError> {
        let update = sqlx::query!(
            "UPDATE person_tokens SET team = $2 WHERE hash = $1",
            &token.bytes[..],
            team.0,
        );
        update.execute(&self.db).await?;
        Ok(())
    }

    pub async fn revoke_token(
        &self,
        token: CredentialHash,
        team: TeamId,
        event: &Event,
    ) -> Result<(), StoreError> {
        let mut transaction = self.db.begin().await?;
        let hash = &token.bytes[..];
        let delete = sqlx::query!("DELETE FROM person_tokens WHERE hash = $1", hash);
        delete.execute(&mut *transaction).await?;
        record(&mut *transaction, team, event).await?;
        Ok(transaction.commit().await?)
    }

    /// Ends all of a person's tokens, sessions and sign-in codes.
    pub async fn revoke_tokens_of(
        &self,
        person: &str,
        trail: TeamId,
        event: &Event,
    ) -> Result<(), StoreError> {
        let mut transaction = self.db.begin().await?;
        delete_tokens_of(&mut transaction, person).await?;
        record(&mut *transaction, trail, event).await?;
        Ok(transaction.commit().await?)
    }

    pub async fn add_sign_in_code(
        &self,
        code: &SignInCode,
        event: &Event,
    ) -> Result<(), StoreError> {
        let mut transaction = self.db.begin().await?;
        let insert = sqlx::query!(
            "INSERT INTO sign_in_codes (hash, person, team, challenge, expires_at, token_expires_at)
             VALUES ($1, $2, $3, $4, $5, $6)",
            &code.hash.bytes[..],
            code.gives.person,
            code.gives.team.0,
            code.challenge,
            code.expires_at,
            code.gives.expires_at,
        );
        insert.execute(&mut *transaction).await?;
        record(&mut *transaction, code.gives.team, event).await?;
        Ok(transaction.commit().await?)
    }

    /// Turns a code into `token`. Gives false if it is unknown, used, expired or another's.
    pub async fn exchange_sign_in_code(
        &self,
        code: CredentialHash,
        challenge: Option<&str>,
        token: CredentialHash,
        event: impl FnOnce(&SignIn) -> Event,
    ) -> Result<bool, StoreError> {
        let mut transaction = self.db.begin().await?;
        let delete = sqlx::query!(
            "DELETE FROM sign_in_codes
             WHERE hash = $1 AND challenge IS NOT DISTINCT FROM $2 AND expires_at > now()
             RETURNING person, team, token_expires_at",
            &code.bytes[..],
            challenge,
        );
        let Some(code) = delete.fetch_optional(&mut *transaction).await? else {
            return Ok(false);
        };
        let sign_in = SignIn {
            person: code.person,
            team: TeamId(code.team),
            expires_at: Some(code.token_expires_at),
        };
        insert_token(&mut *transaction, token, &sign_in).await?;
        record(&mut *transaction, sign_in.team, &event(&sign_in)).await?;
        transaction.commit().await?;
        Ok(true)
    }

    /// Across teams.
    pub async fn prune_sign_ins(&self) -> Result<(), StoreError> {
        let delete = sqlx::query!(
            "WITH codes AS (DELETE FROM sign_in_codes WHERE expires_at < now())
             DELETE FROM person_tokens WHERE expires_at < now()"
        );
        delete.execute(&self.db).await?;
        Ok(())
    }
}

async fn insert_token(
    executor: impl PgExecutor<'_>,
    token: CredentialHash,
    sign_in: &SignIn,
) -> Result<(), StoreError> {
    let insert = sqlx::query!(
        "INSERT INTO person_tokens (hash, person, team, expires_at) VALUES ($1, $2, $3, $4)",
        &token.bytes[..],
        sign_in.person,
        sign_in.team.0,
        sign_in.expires_at,
    );
    insert.execute(executor).await?;
    Ok(())
}

async fn delete_tokens_of(connection: &mut Connection, person: &str) -> Result<(), StoreError> {
    // Codes go first: this waits for one that is being exchanged, whose token then goes too.
    let codes = sqlx::query!("DELETE FROM sign_in_codes WHERE person = $1", person);
    codes.execute(&mut *connection).await?;
    let tokens = sqlx::query!("DELETE FROM person_tokens WHERE person = $1", person);
    tokens.execute(&mut *connection).await?;
    Ok(())
}
