//! What a sandbox's rules are made from: its team's policy, and the access that it asked for.
//!
//! Versions only grow, and each is read together with what it describes. So whoever holds rules of
//! the newest version holds the newest rules.

use berth_model::audit::Event;
use berth_model::{HostId, Sandbox, SandboxId, TeamId};

use crate::audit::record;
use crate::database::Connection;
use crate::error::{number, parse};
use crate::{Store, StoreError};

pub struct StoredPolicy {
    /// `None` until a policy has been applied.
    pub text: Option<String>,
    /// The policy that caps it, if one has been applied.
    pub organisation: Option<String>,
    /// Counts the policies that have been applied.
    pub version: u64,
    /// That of a sandbox whose access has never changed.
    pub rules_version: u64,
}

/// A sandbox that a host holds, with all that its rules need but the secrets.
pub struct RulesSource {
    pub sandbox: SandboxId,
    pub team: TeamId,
    pub host: HostId,
    pub generation: u64,
    pub rules_version: u64,
    pub policy: Option<String>,
    pub organisation_policy: Option<String>,
    pub sealed_access: Option<Vec<u8>>,
}

pub struct StoredAccess {
    pub sealed: Option<Vec<u8>>,
    pub version: i64,
}

/// Marks the rules of all the team's sandboxes as old. It also makes the team's changes take turns.
pub(crate) async fn outdate_rules(
    connection: &mut Connection,
    team: TeamId,
) -> Result<(), StoreError> {
    sqlx::query!(
        "UPDATE teams SET rules_version = rules_version + 1 WHERE id = $1",
        team.0
    )
    .execute(connection)
    .await?;
    Ok(())
}

impl Store {
    pub async fn policy(&self, team: TeamId) -> Result<StoredPolicy, StoreError> {
        let row = sqlx::query!(
            "SELECT policy, policy_version, rules_version,
                 (SELECT policy FROM organisation) AS organisation
             FROM teams WHERE id = $1",
            team.0,
        );
        let row = row.fetch_one(&self.db).await?;
        Ok(StoredPolicy {
            text: row.policy,
            organisation: row.organisation,
            version: number(row.policy_version)?,
            rules_version: number(row.rules_version)?,
        })
    }

    /// Gives false if the policy is no longer at `version`.
    pub async fn replace_policy(
        &self,
        team: TeamId,
        version: u64,
        text: &str,
        event: &Event,
    ) -> Result<bool, StoreError> {
        let mut transaction = self.db.begin().await?;
        let update = sqlx::query!(
            "UPDATE teams SET policy = $3, policy_version = $2 + 1, rules_version = rules_version + 1
             WHERE id = $1 AND policy_version = $2::bigint",
            team.0,
            number::<_, i64>(version)?,
            text,
        );
        if update.execute(&mut *transaction).await?.rows_affected() == 0 {
            return Ok(false);
        }
        record(&mut *transaction, team, event).await?;
        transaction.commit().await?;
        Ok(true)
    }

    /// Makes the ports of all the team's sandboxes demand a token, and names those that changed.
    pub async fn close_ports(&self, team: TeamId) -> Result<Vec<SandboxId>, StoreError> {
        let ids = sqlx::query_scalar!(
            "UPDATE sandboxes SET settings = jsonb_set(settings, '{ingress,private_ports}', 'true')
             WHERE team = $1 AND wanted <> 'ended' AND settings #> '{ingress,private_ports}' = 'false'
             RETURNING id",
            team.0,
        );
        ids.fetch_all(&self.db)
            .await?
            .iter()
            .map(|id| parse(id))
            .collect()
    }

    pub async fn access(&self, sandbox: &Sandbox) -> Result<StoredAccess, StoreError> {
        let access = sqlx::query_as!(
            StoredAccess,
            "SELECT access AS sealed, access_version AS version FROM sandboxes
             WHERE team = $1 AND id = $2",
            sandbox.team.0,
            sandbox.id.as_str(),
        );
        let access = access.fetch_optional(&self.db).await?;
        Ok(access.unwrap_or(StoredAccess {
            sealed: None,
            version: 0,
        }))
    }

    /// Gives false if the sandbox has ended, or its access is no longer at `version`.
    pub async fn replace_access(
        &self,
        sandbox: &Sandbox,
        version: i64,
        sealed: Option<&[u8]>,
        event: &Event,
    ) -> Result<bool, StoreError> {
        let mut transaction = self.db.begin().await?;
        let update = sqlx::query!(
            "UPDATE sandboxes SET access = $4, access_version = access_version + 1
             WHERE team = $1 AND id = $2 AND access_version = $3 AND wanted <> 'ended'",
            sandbox.team.0,
            sandbox.id.as_str(),
            version,
            sealed,
        );
        if update.execute(&mut *transaction).await?.rows_affected() == 0 {
            return Ok(false);
        }
        record(&mut *transaction, sandbox.team, event).await?;
        transaction.commit().await?;
        Ok(true)
    }

    /// Across teams, for hosts. `None` once the sandbox is no longer wanted.
    pub async fn rules_source(&self, id: &SandboxId) -> Result<Option<RulesSource>, StoreError> {
        let row = sqlx::query!(
            r#"SELECT team, host, generation, access, policy,
                   (SELECT policy FROM organisation) AS organisation,
                   rules_version + access_version AS "rules_version!"
               FROM sandboxes JOIN teams ON teams.id = team
               WHERE sandboxes.id = $1 AND wanted <> 'ended'"#,
            id.as_str(),
        );
        let Some(row) = row.fetch_optional(&self.db).await? else {
            return Ok(None);
        };
        Ok(Some(RulesSource {
            sandbox: id.clone(),
            team: TeamId(row.team),
            host: HostId(row.host),
            generation: number(row.generation)?,
            rules_version: number(row.rules_version)?,
            policy: row.policy,
            organisation_policy: row.organisation,
            sealed_access: row.access,
        }))
    }

    /// The version of the rules that each sandbox on a host, or of a team, should be under.
    pub async fn rules_versions(
        &self,
        host: Option<HostId>,
        team: Option<TeamId>,
    ) -> Result<Vec<(SandboxId, u64)>, StoreError> {
        let rows = sqlx::query!(
            r#"SELECT sandboxes.id, rules_version + access_version AS "version!"
               FROM sandboxes JOIN teams ON teams.id = team
               WHERE observed IN ('starting', 'running') AND wanted <> 'ended'
                   AND (host = $1 OR team = $2)"#,
            host.map(|host| host.0),
            team.map(|team| team.0),
        );
        let rows = rows.fetch_all(&self.db).await?.into_iter();
        rows.map(|row| Ok((parse(&row.id)?, number(row.version)?)))
            .collect()
    }
}
