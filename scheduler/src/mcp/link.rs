//! A session with a server, of either kind, taken up for one exchange.

use std::collections::HashSet;
use std::time::Duration;

use berth_model::json::count_values;
use berth_model::mcp::{self, Program, SERVER_WAIT, Server, Transport};
use berth_model::{Sandbox, SandboxId, TeamId};
use berth_store::McpSession;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::remote::Connection;
use super::rpc::{Answer, MAX_VALUES, Request, VERSIONS, notification};
use super::stdio::Process;
use super::{failure, start_of};
use crate::turns::Turn;
use crate::{Error, ErrorKind, Scheduler};

const CANCEL_WAIT: Duration = Duration::from_secs(5);
/// A list is parsed, unlike a result, and so it is held to less.
const MAX_LIST_BYTES: usize = 1 << 20;
const MAX_LIST_PAGES: usize = 32;
const SHOWN_ERROR_BYTES: usize = 512;

enum Wire {
    Stdio(Box<Process>),
    Remote(Box<Connection>),
}

pub struct Link {
    scheduler: Scheduler,
    server: Server,
    /// Whose session it is. An inspection's is nobody's, and is not kept.
    caller: Option<SandboxId>,
    session: McpSession,
    wire: Wire,
    /// A process has one input, so it takes one exchange at a time.
    _turn: Option<Turn>,
}

#[derive(Deserialize)]
pub struct Tool {
    pub name: String,
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ToolPage {
    tools: Vec<Tool>,
    next_cursor: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Greeting {
    protocol_version: String,
}

impl Link {
    /// Starts the server if need be.
    pub async fn of_sandbox(
        scheduler: &Scheduler,
        caller: &Sandbox,
        server: &Server,
        hung_up: &CancellationToken,
    ) -> Result<Self, Error> {
        let turn = hung_up.run_until_cancelled(scheduler.mcp_turn(server.id, Some(&caller.id)));
        let turn = turn.await.ok_or_else(given_up)??;
        if scheduler.find_server(caller.team, &server.name).await?.id != server.id {
            return Err(failure("was replaced while the call waited; call again"));
        }
        let mut session = scheduler.store().mcp_session(&caller.id, server.id).await?;
        let wire = match &server.transport {
            Transport::Remote(remote) => {
                let connection = Connection::open(scheduler, caller.team, server, remote);
                let mut connection = connection.await?;
                connection.record_secrets(&caller.id).await?;
                Wire::Remote(Box::new(connection))
            }
            Transport::Stdio(program) => {
                let home = match program.in_caller {
                    true => caller.id.clone(),
                    false => (scheduler.home(caller, server, program, &mut session)).await?,
                };
                Wire::in_sandbox(scheduler, &home, server, program, &mut session).await?
            }
        };
        let caller = Some(caller.id.clone());
        let mut link = Self::over(scheduler, server, caller, session, wire).await?;
        link._turn = matches!(link.wire, Wire::Stdio(_)).then_some(turn);
        Ok(link)
    }

    /// A stdio server needs a `home` to start in.
    pub async fn for_inspection(
        scheduler: &Scheduler,
        team: TeamId,
        server: &Server,
        home: Option<&SandboxId>,
    ) -> Result<Self, Error> {
        let mut session = McpSession::default();
        let wire = match (&server.transport, home) {
            (Transport::Remote(remote), _) => Wire::Remote(Box::new(
                Connection::open(scheduler, team, server, remote).await?,
            )),
            (Transport::Stdio(program), Some(home)) => {
                Wire::in_sandbox(scheduler, home, server, program, &mut session).await?
            }
            (Transport::Stdio(_), None) => return Err(Error::internal("a server has no sandbox")),
        };
        Self::over(scheduler, server, None, session, wire).await
    }

    async fn over(
        scheduler: &Scheduler,
        server: &Server,
        caller: Option<SandboxId>,
        session: McpSession,
        wire: Wire,
    ) -> Result<Self, Error> {
        let mut link = Self {
            scheduler: scheduler.clone(),
            server: server.clone(),
            caller,
            session,
            wire,
            _turn: None,
        };
        if link.session.protocol_version.is_none() {
            let started = timeout(SERVER_WAIT, link.initialize()).await;
            started.map_err(|_| late("start"))??;
        }
        Ok(link)
    }

    async fn initialize(&mut self) -> Result<(), Error> {
        (self.session.protocol_version, self.session.remote_id) = (None, None);
        // Or a process that failed here would be taken for a ready one.
        self.save().await?;
        let answer = self.send(&Request::initialize()).await?;
        let greeting: Greeting = read(&answer.ok_or_else(forgetful)?, "initialize")?;
        if !VERSIONS.contains(&greeting.protocol_version.as_str()) {
            let version = berth_model::limits::quoted(&greeting.protocol_version);
            return Err(failure(format!("speaks the unknown version {version}")));
        }
        self.session.protocol_version = Some(greeting.protocol_version);
        self.notify("notifications/initialized", &json!({})).await?;
        self.save().await
    }

    async fn save(&mut self) -> Result<(), Error> {
        if let Some(caller) = &self.caller {
            let store = self.scheduler.store();
            (store.save_mcp_session(caller, self.server.id, &self.session)).await?;
        }
        Ok(())
    }

    async fn send(&mut self, request: &Request) -> Result<Option<Answer>, Error> {
        match &mut self.wire {
            Wire::Stdio(process) => process.ask(request).await.map(Some),
            Wire::Remote(connection) => connection.ask(&mut self.session, request).await,
        }
    }

    async fn notify(&mut self, method: &str, params: &Value) -> Result<(), Error> {
        let json = notification(method, params);
        match &mut self.wire {
            Wire::Stdio(process) => process.notify(&json).await,
            Wire::Remote(connection) => connection.notify(&self.session, &json).await,
        }
    }

    /// Nothing is sent once `hung_up` is cancelled, and what is under way is cancelled too.
    pub async fn ask(
        &mut self,
        method: &str,
        params: &Value,
        hung_up: &CancellationToken,
    ) -> Result<Answer, Error> {
        let request = Request::new(method, params);
        let asking = async {
            if let Some(answer) = self.send(&request).await? {
                return Ok(answer);
            }
            self.initialize().await?;
            self.send(&request).await?.ok_or_else(forgetful)
        };
        let error = tokio::select! {
            biased;
            () = hung_up.cancelled() => given_up(),
            () = sleep(SERVER_WAIT) => late("answer"),
            answer = asking => return answer,
        };
        let params = json!({ "requestId": request.id });
        let cancelling = self.notify("notifications/cancelled", &params);
        timeout(CANCEL_WAIT, cancelling).await.ok();
        Err(error)
    }

    /// Leaves out those whose names no rule could tell apart.
    pub async fn tools(&mut self, hung_up: &CancellationToken) -> Result<Vec<Tool>, Error> {
        let (mut tools, mut params) = (Vec::<Tool>::new(), json!({}));
        let (mut bytes, mut values) = (0, 0);
        for _ in 0..MAX_LIST_PAGES {
            let answer = self.ask("tools/list", &params, hung_up).await?;
            bytes += answer.json().len();
            values += count_values(answer.json().as_bytes())
                .map_err(|error| failure(format!("lists a malformed tool: {error}")))?;
            if bytes > MAX_LIST_BYTES || values > MAX_VALUES {
                break;
            }
            let page: ToolPage = read(&answer, "tools/list")?;
            tools.extend(page.tools);
            let Some(cursor) = page.next_cursor else {
                let mut seen = HashSet::new();
                tools.retain(|tool| {
                    mcp::check_tool_name(&tool.name).is_ok() && seen.insert(tool.name.clone())
                });
                return Ok(tools);
            };
            params = json!({ "cursor": cursor });
        }
        Err(failure(format!(
            "lists over {} MiB, {MAX_VALUES} values or {MAX_LIST_PAGES} pages of tools",
            MAX_LIST_BYTES >> 20
        )))
    }
}

impl Wire {
    async fn in_sandbox(
        scheduler: &Scheduler,
        home: &SandboxId,
        server: &Server,
        program: &Program,
        session: &mut McpSession,
    ) -> Result<Self, Error> {
        let route = scheduler.route(home).await?;
        if session.protocol_version.is_some()
            && let Some(process) = Process::attach(scheduler, &route, server).await?
        {
            return Ok(Self::Stdio(Box::new(process)));
        }
        session.protocol_version = None;
        let process = Process::start(scheduler, &route, server, program).await?;
        Ok(Self::Stdio(Box::new(process)))
    }
}

fn read<T: DeserializeOwned>(answer: &Answer, method: &str) -> Result<T, Error> {
    match answer {
        Answer::Result(result) => serde_json::from_str(result.get())
            .map_err(|_| failure(format!("sent a malformed answer to {method}"))),
        Answer::Error(error) => {
            let shown = start_of(error.get(), SHOWN_ERROR_BYTES);
            Err(failure(format!("refused {method}: {shown}")))
        }
    }
}

fn late(verb: &str) -> Error {
    let seconds = SERVER_WAIT.as_secs();
    failure(format!("did not {verb} within {seconds} s"))
}

fn forgetful() -> Error {
    failure("refuses the request, also in a new session")
}

fn given_up() -> Error {
    Error::new(ErrorKind::Conflict, "its client gave it up")
}
