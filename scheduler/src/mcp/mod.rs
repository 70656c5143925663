//! MCP servers: registering them, and carrying sandboxes' calls to them under the team's rules.
//!
//! No replica keeps a session. Postgres holds what is needed to go on, so any replica can take any
//! call. A guest never talks to a server: it is answered from here, with tools and nothing else.

mod calls;
mod homes;
pub(crate) mod lines;
mod link;
pub(crate) mod oauth;
mod record;
mod registry;
mod remote;
pub(crate) mod rpc;
mod stdio;

use std::time::Duration;

use berth_model::mcp::{SERVER_WAIT, ServerId};
use berth_model::policy::AddressGuard;
use berth_model::{SandboxId, TeamId};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

pub use self::oauth::{McpAuthorization, NewMcpAuthorization};
pub use self::registry::McpTool;
use crate::destination::Destinations;
use crate::tally::{Counted, Tally};
use crate::turns::Turn;
use crate::{Error, ErrorKind, Scheduler};

/// Each may hold an answer in memory. A team gets no more of them than then stay free.
const MAX_EXCHANGES: usize = 256;
const CONNECT_WAIT: Duration = Duration::from_secs(15);
/// In hex they have the length of a sandbox's ID.
const TURN_KEY_BYTES: usize = 10;

pub(crate) struct Broker {
    destinations: Destinations,
    client: reqwest::Client,
    exchanges: Tally<TeamId>,
}

impl Broker {
    pub(crate) fn new(guard: AddressGuard) -> Result<Self, Error> {
        let destinations = Destinations::new(guard, "mcp");
        let client = reqwest::Client::builder()
            .connect_timeout(CONNECT_WAIT)
            .user_agent(concat!("berth/", env!("CARGO_PKG_VERSION")));
        let client = destinations.confine(client).build();
        Ok(Self {
            client: client.map_err(Error::internal)?,
            destinations,
            exchanges: Tally::new(),
        })
    }

    fn enter(&self, team: TeamId) -> Result<Counted<TeamId>, Error> {
        let has_room = |own, total| own + total < MAX_EXCHANGES;
        let message = "too many calls of MCP servers are under way; try again";
        let place = self.exchanges.add_if(team, has_room);
        place.ok_or_else(|| Error::new(ErrorKind::Unavailable, message))
    }
}

impl Scheduler {
    /// Runs `work` in a task of its own, so that a server is never left half started. Its token is
    /// cancelled if the caller hangs up.
    async fn mcp_exchange<T, F>(
        &self,
        team: TeamId,
        work: impl FnOnce(Self, CancellationToken) -> F,
    ) -> Result<T, Error>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Error>> + Send + 'static,
    {
        let (place, hung_up) = (self.0.mcp.enter(team)?, self.0.shutdown.child_token());
        let _hang_up_on_drop = hung_up.clone().drop_guard();
        let work = work(self.clone(), hung_up);
        let task = tokio::spawn(berth_telemetry::carry(async move {
            let _place = place;
            work.await
        }));
        task.await.map_err(Error::internal)?
    }

    /// A turn among all replicas at one sandbox's session with a server, or without a sandbox at
    /// the server's tokens.
    async fn mcp_turn(&self, server: ServerId, sandbox: Option<&SandboxId>) -> Result<Turn, Error> {
        let subject = format!("{server} {}", sandbox.map_or("", SandboxId::as_str));
        // Turns go by IDs of this form. The sandbox's own would hold up its pause.
        let key = blake3::derive_key("berth MCP turn v1", subject.as_bytes());
        let key = hex::encode(&key[..TURN_KEY_BYTES]).parse::<SandboxId>();
        let key = key.map_err(Error::internal)?;
        let turn = timeout(SERVER_WAIT, self.0.turns.wait(&key)).await;
        turn.map_err(|_| failure("is still busy with earlier calls"))?
    }
}

/// Something that a server did or failed to do, as the rest of a sentence about it.
fn failure(what: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Conflict, format!("the MCP server {what}"))
}

/// The start of a text that may be of any length.
fn start_of(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}
