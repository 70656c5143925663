//! Teams' MCP servers, and each sandbox's sessions with them.

use berth_model::audit::Event;
use berth_model::mcp::{Server, ServerId, Transport};
use berth_model::{SandboxId, TeamId};
use sqlx::types::Json;

use crate::error::parse;
use crate::{Store, StoreError, audit};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct McpSession {
    /// The sandbox that was made for the server.
    pub home: Option<SandboxId>,
    /// `None` until the server has been initialised.
    pub protocol_version: Option<String>,
    pub remote_id: Option<String>,
}

pub enum McpInsertion {
    Done,
    NameTaken,
    TooMany,
}

impl Store {
    pub async fn add_mcp_server(
        &self,
        team: TeamId,
        server: &Server,
        most: u32,
        event: &Event,
    ) -> Result<McpInsertion, StoreError> {
        let mut transaction = self.db.begin().await?;
        let turn = sqlx::query!("SELECT FROM teams WHERE id = $1 FOR NO KEY UPDATE", team.0);
        turn.execute(&mut *transaction).await?;
        let insert = sqlx::query_scalar!(
            r#"INSERT INTO mcp_servers (id, team, name, transport, created_at)
               VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING
               RETURNING (SELECT count(*) FROM mcp_servers WHERE team = $2) AS "others!""#,
            server.id.0,
            team.0,
            server.name,
            Json(&server.transport) as _,
            server.created_at,
        );
        match insert.fetch_optional(&mut *transaction).await? {
            None => return Ok(McpInsertion::NameTaken),
            Some(others) if others >= i64::from(most) => return Ok(McpInsertion::TooMany),
            Some(_) => {}
        }
        audit::record(&mut *transaction, team, event).await?;
        transaction.commit().await?;
        Ok(McpInsertion::Done)
    }

    /// All of the team's, or the one of this name.
    pub async fn mcp_servers(
        &self,
        team: TeamId,
        name: Option<&str>,
    ) -> Result<Vec<Server>, StoreError> {
        let rows = sqlx::query!(
            r#"SELECT id, name, transport AS "transport: Json<Transport>", authorized_by, created_at
               FROM mcp_servers WHERE team = $1 AND ($2::text IS NULL OR name = $2)"#,
            team.0,
            name,
        );
        let rows = rows.fetch_all(&self.db).await?.into_iter();
        let servers = rows.map(|row| Server {
            id: ServerId(row.id),
            name: row.name,
            transport: row.transport.0,
            authorized_by: row.authorized_by,
            created_at: Some(row.created_at),
        });
        Ok(servers.collect())
    }

    pub async fn remove_mcp_server(
        &self,
        team: TeamId,
        id: ServerId,
        event: &Event,
    ) -> Result<(), StoreError> {
        let remove = sqlx::query!(
            "WITH removed AS (DELETE FROM mcp_servers WHERE team = $1 AND id = $2 RETURNING team)
             INSERT INTO audit_inbox (team, event) SELECT team, $3 FROM removed",
            team.0,
            id.0,
            audit::to_json(event)?,
        );
        remove.execute(&self.db).await?;
        Ok(())
    }

    pub async fn sealed_mcp_grant(
        &self,
        team: TeamId,
        id: ServerId,
    ) -> Result<Option<Vec<u8>>, StoreError> {
        let sealed = sqlx::query_scalar!(
            "SELECT sealed FROM mcp_servers WHERE team = $1 AND id = $2",
            team.0,
            id.0,
        );
        Ok(sealed.fetch_optional(&self.db).await?.flatten())
    }

    /// Takes the sealed grant with the person who gave it, or `None` to forget it.
    pub async fn set_mcp_grant(
        &self,
        team: TeamId,
        id: ServerId,
        grant: Option<(&[u8], &str)>,
        event: &Event,
    ) -> Result<(), StoreError> {
        let (sealed, person) = grant.unzip();
        let update = sqlx::query!(
            "WITH changed AS (
                 UPDATE mcp_servers SET sealed = $3, authorized_by = $4
                 WHERE team = $1 AND id = $2 RETURNING team
             )
             INSERT INTO audit_inbox (team, event) SELECT team, $5 FROM changed",
            team.0,
            id.0,
            sealed,
            person,
            audit::to_json(event)?,
        );
        update.execute(&self.db).await?;
        Ok(())
    }

    /// An empty one if there is none yet.
    pub async fn mcp_session(
        &self,
        sandbox: &SandboxId,
        server: ServerId,
    ) -> Result<McpSession, StoreError> {
        let row = sqlx::query!(
            "SELECT home, protocol_version, remote_id FROM mcp_sessions
             WHERE sandbox = $1 AND server = $2",
            sandbox.as_str(),
            server.0,
        );
        let Some(row) = row.fetch_optional(&self.db).await? else {
            return Ok(McpSession::default());
        };
        Ok(McpSession {
            home: row.home.as_deref().map(parse).transpose()?,
            protocol_version: row.protocol_version,
            remote_id: row.remote_id,
        })
    }

    pub async fn save_mcp_session(
        &self,
        sandbox: &SandboxId,
        server: ServerId,
        session: &McpSession,
    ) -> Result<(), StoreError> {
        let save = sqlx::query!(
            "INSERT INTO mcp_sessions (sandbox, server, home, protocol_version, remote_id)
             VALUES ($1, $2, $3, $4, $5)
             ON CONFLICT (sandbox, server) DO UPDATE
             SET home = $3, protocol_version = $4, remote_id = $5",
            sandbox.as_str(),
            server.0,
            session.home.as_ref().map(SandboxId::as_str),
            session.protocol_version,
            session.remote_id,
        );
        save.execute(&self.db).await?;
        Ok(())
    }

    /// Across teams: servers' sandboxes whose caller was paused or has ended, or whose server was
    /// removed. Each comes after its caller.
    pub async fn unneeded_mcp_homes(
        &self,
        limit: u32,
    ) -> Result<Vec<(SandboxId, SandboxId)>, StoreError> {
        let rows = sqlx::query!(
            r#"SELECT sandbox, home AS "home!" FROM mcp_sessions JOIN sandboxes ON id = sandbox
               WHERE home IS NOT NULL
                   AND (wanted <> 'running' OR server NOT IN (SELECT id FROM mcp_servers))
               LIMIT $1"#,
            i64::from(limit),
        );
        let rows = rows.fetch_all(&self.db).await?.into_iter();
        rows.map(|row| Ok((parse(&row.sandbox)?, parse(&row.home)?)))
            .collect()
    }

    pub async fn forget_mcp_home(
        &self,
        sandbox: &SandboxId,
        home: &SandboxId,
    ) -> Result<(), StoreError> {
        let forget = sqlx::query!(
            "DELETE FROM mcp_sessions WHERE sandbox = $1 AND home = $2",
            sandbox.as_str(),
            home.as_str(),
        );
        forget.execute(&self.db).await?;
        Ok(())
    }
}
