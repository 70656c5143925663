//! People, their roles in teams, and the installation's operators.

use berth_model::audit::Event;
use berth_model::tenancy::{Member, Operator, Source};
use berth_model::{Role, TeamId};

use crate::audit::record;
use crate::database::Connection;
use crate::error::parse;
use crate::{Store, StoreError};

/// What the identity provider says of somebody who is signing in.
pub struct Vouched<'a> {
    pub subject: &'a str,
    pub name: &'a str,
    /// By the team's name. One that does not exist gives nothing.
    pub roles: &'a [(String, Role)],
    pub is_operator: bool,
}

/// A right that a sign-in gave, changed or took.
pub enum RightChange {
    Role(TeamId, Option<Role>),
    Operator(bool),
}

/// Drops those of `people` who have no right left, and with them their tokens.
pub(crate) async fn forget_unattached(
    connection: &mut Connection,
    people: &[String],
) -> Result<(), StoreError> {
    let delete = sqlx::query!(
        "DELETE FROM people WHERE name = ANY($1) AND operator_source IS NULL
             AND NOT EXISTS (SELECT FROM memberships WHERE person = name)",
        people,
    );
    delete.execute(connection).await?;
    Ok(())
}

/// Also locks the person's row, so that changes to one person take turns.
async fn ensure_person(connection: &mut Connection, name: &str) -> Result<(), StoreError> {
    let insert = sqlx::query!(
        "INSERT INTO people (name) VALUES ($1) ON CONFLICT (name) DO UPDATE SET name = excluded.name",
        name,
    );
    insert.execute(connection).await?;
    Ok(())
}

impl Store {
    /// In order of name.
    pub async fn members(
        &self,
        team: TeamId,
        after: &str,
        limit: u32,
    ) -> Result<Vec<Member>, StoreError> {
        let rows = sqlx::query!(
            "SELECT person, role, source, created_at FROM memberships
             WHERE team = $1 AND person > $2 ORDER BY person LIMIT $3",
            team.0,
            after,
            i64::from(limit),
        );
        let rows = rows.fetch_all(&self.db).await?.into_iter();
        rows.map(|row| {
            Ok(Member {
                name: row.person,
                role: parse(&row.role)?,
                source: parse(&row.source)?,
                created_at: row.created_at,
            })
        })
        .collect()
    }

    pub async fn set_role(
        &self,
        team: TeamId,
        person: &str,
        role: Role,
        event: &Event,
    ) -> Result<Member, StoreError> {
        let mut transaction = self.db.begin().await?;
        ensure_person(&mut transaction, person).await?;
        let upsert = sqlx::query_scalar!(
            "INSERT INTO memberships (team, person, role, source) VALUES ($1, $2, $3, 'manual')
             ON CONFLICT (team, person) DO UPDATE SET role = excluded.role, source = 'manual'
             RETURNING created_at",
            team.0,
            person,
            role.as_str(),
        );
        let created_at = upsert.fetch_one(&mut *transaction).await?;
        record(&mut *transaction, team, event).await?;
        transaction.commit().await?;
        Ok(Member {
            name: person.to_owned(),
            role,
            source: Source::Manual,
            created_at,
        })
    }

    /// Gives false if they are not in the team.
    pub async fn remove_member(
        &self,
        team: TeamId,
        person: &str,
        event: &Event,
    ) -> Result<bool, StoreError> {
        let mut transaction = self.db.begin().await?;
        ensure_person(&mut transaction, person).await?;
        let delete = sqlx::query!(
            "DELETE FROM memberships WHERE team = $1 AND person = $2",
            team.0,
            person,
        );
        if delete.execute(&mut *transaction).await?.rows_affected() == 0 {
            return Ok(false);
        }
        forget_unattached(&mut transaction, &[person.to_owned()]).await?;
        record(&mut *transaction, team, event).await?;
        transaction.commit().await?;
        Ok(true)
    }

    /// In order of name.
    pub async fn operators(&self, after: &str, limit: u32) -> Result<Vec<Operator>, StoreError> {
        let rows = sqlx::query!(
            r#"SELECT name, operator_source AS "source!" FROM people
               WHERE operator_source IS NOT NULL AND name > $1 ORDER BY name LIMIT $2"#,
            after,
            i64::from(limit),
        );
        let rows = rows.fetch_all(&self.db).await?.into_iter();
        rows.map(|row| {
            let (name, source) = (row.name, parse(&row.source)?);
            Ok(Operator { name, source })
        })
        .collect()
    }

    /// Gives false if that changes nothing.
    pub async fn set_operator(
        &self,
        person: &str,
        is_operator: bool,
        trail: TeamId,
        event: &Event,
    ) -> Result<bool, StoreError> {
        let mut transaction = self.db.begin().await?;
        ensure_person(&mut transaction, person).await?;
        let update = sqlx::query!(
            "UPDATE people SET operator_source = $2
             WHERE name = $1 AND operator_source IS DISTINCT FROM $2",
            person,
            is_operator.then_some(Source::Manual.as_str()),
        );
        if update.execute(&mut *transaction).await?.rows_affected() == 0 {
            return Ok(false);
        }
        forget_unattached(&mut transaction, &[person.to_owned()]).await?;
        record(&mut *transaction, trail, event).await?;
        transaction.commit().await?;
        Ok(true)
    }

    /// Where a person starts: `preferred` if they may act there, else the first of their teams.
    /// `None` for somebody unknown.
    pub async fn home_team(
        &self,
        person: &str,
        preferred: TeamId,
    ) -> Result<Option<TeamId>, StoreError> {
        let team = sqlx::query_scalar!(
            "SELECT teams.id FROM people
             JOIN teams ON removed_at IS NULL AND (
                 teams.id = $2 AND operator_source IS NOT NULL
                 OR teams.id IN (SELECT team FROM memberships WHERE person = $1)
             )
             WHERE people.name = $1 ORDER BY teams.id = $2 DESC, teams.name LIMIT 1",
            person,
            preferred.0,
        );
        Ok(team.fetch_optional(&self.db).await?.map(TeamId))
    }

    /// Replaces the rights that the provider gave earlier, and leaves those given by hand. A
    /// subject keeps the name that it first had, which is the answer. `None` means that the name
    /// is another subject's.
    pub async fn take_vouched(
        &self,
        vouched: &Vouched<'_>,
        event: impl Fn(&str, RightChange) -> (TeamId, Event),
    ) -> Result<Option<String>, StoreError> {
        let mut transaction = self.db.begin().await?;
        let claim = sqlx::query!(
            "INSERT INTO people (name, subject)
             VALUES (coalesce((SELECT name FROM people WHERE subject = $1), $2), $1)
             ON CONFLICT (name) DO UPDATE SET subject = $1
                 WHERE people.subject IS NULL OR people.subject = $1
             RETURNING name, operator_source",
            vouched.subject,
            vouched.name,
        );
        let Some(person) = claim.fetch_optional(&mut *transaction).await? else {
            return Ok(None);
        };
        let mut changes = replace_roles(&mut transaction, &person.name, vouched.roles).await?;

        let (had, wanted) = (person.operator_source, vouched.is_operator);
        if had.as_deref() != Some(Source::Manual.as_str()) && had.is_some() != wanted {
            let update = sqlx::query!(
                "UPDATE people SET operator_source = $2 WHERE name = $1",
                person.name,
                wanted.then_some(Source::Oidc.as_str()),
            );
            update.execute(&mut *transaction).await?;
            changes.push(RightChange::Operator(wanted));
        }
        for change in changes {
            let (trail, event) = event(&person.name, change);
            record(&mut *transaction, trail, &event).await?;
        }
        forget_unattached(&mut transaction, std::slice::from_ref(&person.name)).await?;
        transaction.commit().await?;
        Ok(Some(person.name))
    }
}

async fn replace_roles(
    connection: &mut Connection,
    person: &str,
    roles: &[(String, Role)],
) -> Result<Vec<RightChange>, StoreError> {
    let (teams, roles): (Vec<_>, Vec<_>) = (roles.iter())
        .map(|(team, role)| (team.clone(), role.to_string()))
        .unzip();
    let changes = sqlx::query!(
        r#"WITH wanted AS (
               SELECT id AS team, role FROM unnest($2::text[], $3::text[]) AS given (name, role)
               JOIN teams USING (name) WHERE removed_at IS NULL
           ), taken AS (
               DELETE FROM memberships
               WHERE person = $1 AND source = 'oidc' AND team NOT IN (SELECT team FROM wanted)
               RETURNING team
           ), granted AS (
               INSERT INTO memberships (team, person, role, source)
               SELECT team, $1, role, 'oidc' FROM wanted
               ON CONFLICT (team, person) DO UPDATE SET role = excluded.role
                   WHERE memberships.source = 'oidc' AND memberships.role <> excluded.role
               RETURNING team, role
           )
           SELECT team AS "team!", role AS "role?" FROM granted
           UNION ALL SELECT team, NULL FROM taken"#,
        person,
        &teams,
        &roles,
    );
    let changes = changes.fetch_all(connection).await?.into_iter();
    changes
        .map(|row| {
            let role = row.role.as_deref().map(parse).transpose()?;
            Ok(RightChange::Role(TeamId(row.team), role))
        })
        .collect()
}
