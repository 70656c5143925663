//! The sandboxes that stdio servers run in. Each serves one caller, and ends when that stops running.

use std::time::Duration;

use berth_model::limits::MAX_TIMEOUT;
use berth_model::mcp::{Program, SERVER_WAIT, Server};
use berth_model::{Caller, EndCause, Pairs, Sandbox, SandboxId, State};
use berth_store::{DeadlineChange, McpSession};

use crate::access::longest_life;
use crate::lifecycle::ending;
use crate::{Error, NewSandbox, Scheduler};

/// For people, who see these sandboxes listed. Nothing is decided by them.
const SERVER_LABEL: &str = "berth.mcp.server";
const CALLER_LABEL: &str = "berth.mcp.caller";
const SWEEP_EVERY: Duration = Duration::from_secs(2);
const SWEPT_AT_ONCE: u32 = 100;

/// Who starts a server and makes its sandbox, in the audit trail.
pub fn actor_of(server: &Server) -> String {
    format!("mcp:{}", server.name)
}

impl Scheduler {
    pub(crate) fn start_mcp_upkeep(&self) {
        self.every(SWEEP_EVERY, "end MCP servers", Self::sweep_homes);
    }

    /// The caller holds the session's turn.
    pub(super) async fn home(
        &self,
        caller: &Sandbox,
        server: &Server,
        program: &Program,
        session: &mut McpSession,
    ) -> Result<SandboxId, Error> {
        let keeper = Caller {
            actor: actor_of(server),
            ..Caller::program(caller.team, &server.name)
        };
        // The sweep ends it with its caller, whose own deadline may move at any time.
        let (life, extend) = (MAX_TIMEOUT, DeadlineChange::OnlyExtend);
        let known = match &session.home {
            Some(id) => self.store().sandbox(caller.team, id).await?,
            None => None,
        };
        if let Some(home) = known.filter(|home| home.state() != State::Ended) {
            let id = home.id.clone();
            if home.state() == State::Paused {
                self.connect(&keeper, id.as_str(), Some(life)).await?;
            } else if home.deadline < caller.deadline {
                self.move_deadline(&keeper, home, life, extend).await?;
            }
            return Ok(id);
        }
        // A short life at first, since the sweep misses one that a crash left unrecorded.
        let home = self.make_home(&keeper, server, program, SERVER_WAIT, Some(caller));
        let home = home.await?;
        let id = home.id.clone();
        *session = McpSession {
            home: Some(id.clone()),
            ..McpSession::default()
        };
        (self
            .store()
            .save_mcp_session(&caller.id, server.id, session))
        .await?;
        self.move_deadline(&keeper, home, life, extend).await?;
        Ok(id)
    }

    pub(super) async fn make_home(
        &self,
        creator: &Caller,
        server: &Server,
        program: &Program,
        life: Duration,
        caller: Option<&Sandbox>,
    ) -> Result<Sandbox, Error> {
        let longest = longest_life(&self.team_policy(creator.team).await?);
        let longest = longest.unwrap_or(Duration::MAX).min(MAX_TIMEOUT);
        let mut metadata = Pairs::from([(SERVER_LABEL.to_owned(), server.name.clone())]);
        metadata.extend(caller.map(|caller| (CALLER_LABEL.to_owned(), caller.id.to_string())));
        let mut request = NewSandbox {
            template: program.template.clone(),
            timeout: Some(life.min(longest)),
            metadata,
            memory_mib: program.memory_mib,
            access: program.access(),
            volumes: program.volumes.clone(),
            ..NewSandbox::default()
        };
        request.settings.ingress.private_ports = true;
        request.settings.min_isolation = caller.and_then(|caller| caller.settings.min_isolation);
        self.create(creator, request).await.map_err(|error| {
            let message = format!("the MCP server has no sandbox to run in: {error}");
            Error::new(error.kind, message)
        })
    }

    pub(super) async fn end_home(&self, home: Sandbox) -> Result<(), Error> {
        let reason = "its MCP server is no longer needed".to_owned();
        self.end(home, &ending(EndCause::Killed, reason)).await
    }

    async fn sweep_homes(self) -> Result<(), Error> {
        let store = self.store();
        for (caller, id) in store.unneeded_mcp_homes(SWEPT_AT_ONCE).await? {
            let home = store.sandbox_of_any_team(&id).await?;
            match home.filter(|home| home.state() != State::Ended) {
                // The next sweep sees whether this worked.
                Some(home) => {
                    let scheduler = self.clone();
                    self.spawn(None, async move { scheduler.end_home(home).await })?;
                }
                None => store.forget_mcp_home(&caller, &id).await?,
            }
        }
        Ok(())
    }
}
