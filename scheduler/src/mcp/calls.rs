//! Answering a sandbox's MCP client. A call is decided and recorded before its server hears of it.

use std::time::Instant;

use berth_model::approval::HeldRequest;
use berth_model::audit::Event;
use berth_model::json::count_values;
use berth_model::limits::{self, quoted};
use berth_model::mcp::{self, Server};
use berth_model::policy::{Action, Decision};
use berth_model::{Caller, Permission, Sandbox, State};
use berth_proto::host::Verdict;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};
use tokio_util::sync::CancellationToken;

use super::link::{Link, Tool};
use super::record::{conclude, record_of};
use super::rpc::{self, Answer, INVALID_REQUEST, MAX_VALUES, SERVER_ERROR, VERSIONS};
use super::start_of;
use crate::{Error, ErrorKind, Scheduler};

/// An approver sees all of a call's arguments, or the call is refused.
const MAX_HELD_ARGUMENT_BYTES: usize = 256 << 10;

#[derive(Deserialize)]
struct Request {
    id: Value,
    method: String,
    #[serde(default)]
    params: Value,
}

/// All that is read of a request that is too large, or unsafe, to parse.
#[derive(Deserialize)]
struct Addressed<'a> {
    #[serde(borrow)]
    id: &'a RawValue,
}

#[derive(Deserialize)]
struct ToolCall {
    name: String,
    arguments: Option<Map<String, Value>>,
}

/// Who asks, and of which of a sandbox's servers.
#[derive(Clone)]
struct Client {
    scheduler: Scheduler,
    sandbox: Sandbox,
    actor: String,
    /// Empty means all of them as one.
    server: String,
}

/// A call, and the decision that lets it go.
struct Admitted {
    server: Server,
    tool: String,
    decision: Decision,
}

/// Why a call was not sent, with the outcome to record.
struct Refusal(&'static str, Error);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error.kind {
            ErrorKind::Unavailable | ErrorKind::Internal => Self("failed", error),
            _ => Self("denied", error),
        }
    }
}

impl Scheduler {
    /// Gives the response to a JSON-RPC request. Dropping this future cancels the request.
    pub(crate) async fn mcp_from_guest(
        &self,
        sandbox: Sandbox,
        server: String,
        json: &str,
    ) -> String {
        let client = Client {
            scheduler: self.clone(),
            actor: format!("sandbox:{}", sandbox.id),
            sandbox,
            server: server.to_ascii_lowercase(),
        };
        client.respond(json).await
    }

    /// Makes a request as a program in the sandbox would, under the same rules.
    pub async fn mcp_request(
        &self,
        caller: &Caller,
        sandbox: &str,
        server: &str,
        json: &str,
    ) -> Result<String, Error> {
        self.require(caller, Permission::Sandboxes).await?;
        let sandbox = self.get(caller, sandbox).await?;
        if sandbox.state() != State::Running {
            return Err(Error::not_running(&sandbox));
        }
        limits::check_text("the request", json, mcp::MAX_REQUEST_BYTES)?;
        let client = Client {
            scheduler: self.clone(),
            sandbox,
            actor: caller.actor.clone(),
            server: mcp::check_name(server)?,
        };
        Ok(client.respond(json).await)
    }
}

impl Client {
    async fn respond(&self, json: &str) -> String {
        let Request { id, method, params } = match parse(json) {
            Ok(request) => request,
            Err(reason) => {
                let id = serde_json::from_str(json).ok();
                let id = id.and_then(|Addressed { id }| rpc::read_id(id));
                let answer = Answer::error(INVALID_REQUEST, &reason);
                return answer.into_response(&id.unwrap_or_default());
            }
        };
        let answer = match method.as_str() {
            "initialize" => self.greet(&params).await,
            "tools/list" => self.list().await,
            "tools/call" => self.call(params).await,
            method => Ok(Answer::to_trivial(method)),
        };
        let answer = answer.unwrap_or_else(|error| Answer::error(SERVER_ERROR, &error.message));
        answer.into_response(&id)
    }

    /// The names of the servers that this client speaks to.
    async fn servers(&self) -> Result<Vec<String>, Error> {
        let given = self.scheduler.access_of(&self.sandbox).await?.0.mcp;
        let what = match self.server.as_str() {
            "" if given.is_empty() => "any MCP server".to_owned(),
            "" => return Ok(given),
            _ if given.contains(&self.server) => return Ok(vec![self.server.clone()]),
            name => format!("the MCP server {}", quoted(name)),
        };
        let message = format!("this sandbox was not given {what}; create one with `--mcp NAME`");
        Err(Error::new(ErrorKind::Denied, message))
    }

    async fn server(&self, name: &str) -> Result<Server, Error> {
        self.scheduler.find_server(self.sandbox.team, name).await
    }

    async fn greet(&self, params: &Value) -> Result<Answer, Error> {
        self.servers().await?;
        let mut known = VERSIONS.into_iter();
        let asked = known.find(|version| params["protocolVersion"] == *version);
        Ok(Answer::result(&json!({
            "protocolVersion": asked.unwrap_or(VERSIONS[0]),
            "capabilities": { "tools": {} },
            "serverInfo": rpc::implementation(),
        })))
    }

    async fn list(&self) -> Result<Answer, Error> {
        let servers = self.servers().await?;
        let policy = self.scheduler.team_policy(self.sandbox.team).await?;
        let lists = servers.iter().map(|name| self.tools_of(name));
        let lists = futures::future::join_all(Vec::from_iter(lists)).await;
        // One broken server must not take the others' tools away.
        if let Some(Err(error)) = lists.first().filter(|_| lists.iter().all(Result::is_err)) {
            return Err(error.clone());
        }
        let mut shown = Vec::new();
        for (server, tools) in servers.iter().zip(lists) {
            for Tool { name, mut rest } in tools.unwrap_or_default() {
                let shown_name = match self.server.is_empty() {
                    true => mcp::qualify(server, &name),
                    false => name.clone(),
                };
                let leads_back =
                    self.split(&servers, &shown_name) == Some((server.as_str(), name.as_str()));
                if leads_back && policy.decide_tool(server, &name).action != Action::Deny {
                    rest.insert("name".to_owned(), shown_name.into());
                    shown.push(rest);
                }
            }
        }
        let answer = Answer::result(&json!({ "tools": shown }));
        super::lines::check_size(answer.json().len())?;
        Ok(answer)
    }

    async fn tools_of(&self, name: &str) -> Result<Vec<Tool>, Error> {
        let (server, sandbox) = (self.server(name).await?, self.sandbox.clone());
        let listing =
            (self.scheduler).mcp_exchange(sandbox.team, |scheduler, hung_up| async move {
                let mut link = Link::of_sandbox(&scheduler, &sandbox, &server, &hung_up).await?;
                link.tools(&hung_up).await
            });
        let named = |error: Error| Error::new(error.kind, format!("{name}: {error}"));
        listing.await.map_err(named)
    }

    /// The server and the tool that this client means by a name.
    fn split<'a>(&'a self, servers: &'a [String], name: &'a str) -> Option<(&'a str, &'a str)> {
        match self.server.as_str() {
            "" => mcp::unqualify(servers, name),
            server => Some((server, name)),
        }
    }

    async fn call(&self, params: Value) -> Result<Answer, Error> {
        let malformed = |_| Error::invalid("a call needs a name, and an object of arguments");
        let ToolCall { name, arguments } = serde_json::from_value(params).map_err(malformed)?;
        // What is shown, recorded and sent is this one reading of what the guest wrote.
        let arguments = Value::Object(arguments.unwrap_or_default());
        let mut detail = record_of(&arguments);
        detail["call"] = json!(format!("{:016x}", rand::random::<u64>()));
        detail["server"] = json!(self.server);
        detail["tool"] = json!(start_of(&name, mcp::MAX_TOOL_NAME_BYTES));
        let admitted = match self.admit(&name, &arguments, &mut detail).await {
            Ok(admitted) => admitted,
            Err(Refusal(outcome, error)) => {
                detail["reason"] = json!(error.message);
                self.record("mcp.call", outcome, detail).await?;
                return Ok(tool_error(&format!("Berth refused this call: {error}")));
            }
        };
        let sent = self.send(admitted, arguments, detail).await;
        Ok(sent.unwrap_or_else(|error| tool_error(&format!("This call failed: {error}"))))
    }

    async fn admit(
        &self,
        name: &str,
        arguments: &Value,
        detail: &mut Value,
    ) -> Result<Admitted, Refusal> {
        let servers = self.servers().await?;
        let unknown = || Error::invalid(format!("no server has the tool {}", quoted(name)));
        let (server, tool) = self.split(&servers, name).ok_or_else(unknown)?;
        mcp::check_tool_name(tool).map_err(Error::from)?;
        detail["server"] = json!(server);
        detail["tool"] = json!(tool);
        let (server, tool) = (self.server(server).await?, tool.to_owned());
        let decision = self.decide(&server, &tool).await?;
        if let Some(rule) = &decision.rule {
            detail["rule"] = json!(rule);
        }
        let admitted = Admitted {
            server,
            tool,
            decision,
        };
        match admitted.decision.action {
            Action::Allow => {}
            Action::Deny => return Err(denial(admitted.decision).into()),
            Action::Ask => {
                self.hold(&admitted, arguments, detail).await?;
                self.confirm(&admitted).await?;
            }
        }
        Ok(admitted)
    }

    async fn decide(&self, server: &Server, tool: &str) -> Result<Decision, Error> {
        let policy = self.scheduler.team_policy(self.sandbox.team).await?;
        Ok(policy.decide_tool(&server.name, tool))
    }

    /// After a wait, in which the rules may have changed.
    async fn confirm(&self, admitted: &Admitted) -> Result<(), Error> {
        let now = self.decide(&admitted.server, &admitted.tool).await?;
        match now.action {
            Action::Deny => Err(denial(now)),
            Action::Ask if now.rule != admitted.decision.rule => {
                let message = "its rule was changed while it waited; call again";
                Err(Error::new(ErrorKind::Denied, message))
            }
            Action::Allow | Action::Ask => Ok(()),
        }
    }

    async fn hold(
        &self,
        admitted: &Admitted,
        arguments: &Value,
        detail: &mut Value,
    ) -> Result<(), Refusal> {
        let shown = format!("{arguments:#}");
        let what = "it needs approval, and the text of its arguments";
        limits::check_text(what, &shown, MAX_HELD_ARGUMENT_BYTES).map_err(Error::from)?;
        let rule = admitted.decision.rule.clone().unwrap_or_default();
        let request = HeldRequest::of_tool_call(rule, &admitted.server.name, &admitted.tool, shown);
        let answer = self
            .scheduler
            .ask_about(self.sandbox.clone(), request)
            .await?;
        detail["approval"] = json!(answer.approval);
        let (outcome, why) = match answer.verdict() {
            Verdict::Approved => return Ok(()),
            Verdict::Denied => ("denied", "a person denied it"),
            Verdict::Expired => (
                "expired",
                "it needs a person's approval, and nobody gave it in time",
            ),
        };
        Err(Refusal(outcome, Error::new(ErrorKind::Denied, why)))
    }

    async fn send(
        &self,
        admitted: Admitted,
        arguments: Value,
        detail: Value,
    ) -> Result<Answer, Error> {
        let (server, tool) = (&admitted.server.name, &admitted.tool);
        let result = json!({ "call": detail["call"], "server": server, "tool": tool });
        let mut params = json!({ "name": tool });
        params["arguments"] = arguments;
        let client = self.clone();
        let sending = self
            .scheduler
            .mcp_exchange(self.sandbox.team, |_, hung_up| async move {
                client.record("mcp.call", "allowed", detail).await?;
                let began = Instant::now();
                let answer = client.deliver(&admitted, &params, &hung_up).await;
                let (outcome, result) = conclude(result, began, &answer);
                // The tool has already run, so there is nothing left to refuse.
                client.record("mcp.result", outcome, result).await.ok();
                answer
            });
        sending.await
    }

    async fn deliver(
        &self,
        admitted: &Admitted,
        params: &Value,
        hung_up: &CancellationToken,
    ) -> Result<Answer, Error> {
        let link = Link::of_sandbox(&self.scheduler, &self.sandbox, &admitted.server, hung_up);
        let mut link = link.await?;
        self.confirm(admitted).await?;
        link.ask("tools/call", params, hung_up).await
    }

    async fn record(&self, kind: &str, outcome: &str, detail: Value) -> Result<(), Error> {
        let event = Event::new(kind, &self.actor, detail).of_sandbox(&self.sandbox.id);
        let event = event.with_outcome(outcome);
        Ok(self
            .scheduler
            .store()
            .record(self.sandbox.team, &event)
            .await?)
    }
}

fn denial(decision: Decision) -> Error {
    Error::new(ErrorKind::Denied, decision.reason)
}

fn parse(json: &str) -> Result<Request, String> {
    if count_values(json.as_bytes()).map_err(|error| error.to_string())? > MAX_VALUES {
        return Err(format!("a request may hold {MAX_VALUES} values"));
    }
    serde_json::from_str(json).map_err(|error| format!("the request is malformed: {error}"))
}

/// As a result and not as an error of the protocol, so that the model reads it.
fn tool_error(text: &str) -> Answer {
    Answer::result(&json!({ "content": [{ "type": "text", "text": text }], "isError": true }))
}
