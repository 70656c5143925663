//! Adding, listing, inspecting and removing servers.
//!
//! Only an administrator adds one, since rules go by its name and it is handed secrets.

use berth_model::audit::Event;
use berth_model::limits::{check_count, quoted};
use berth_model::mcp::{self, Program, SERVER_WAIT, Server, ServerId, Transport};
use berth_model::policy::Decision;
use berth_model::{Caller, Permission, TeamId};
use berth_store::McpInsertion;
use serde_json::{Value, json};

use super::link::{Link, Tool};
use super::remote::Connection;
use crate::{Error, ErrorKind, NewSandbox, Scheduler, now};

/// All but `decision` is the server's own word.
pub struct McpTool {
    pub name: String,
    pub description: String,
    pub input_schema: Value,
    /// What the policy makes of a call.
    pub decision: Decision,
}

impl Scheduler {
    pub async fn add_mcp_server(
        &self,
        caller: &Caller,
        name: &str,
        transport: Transport,
    ) -> Result<Server, Error> {
        self.require(caller, Permission::Administer).await?;
        let server = Server {
            id: ServerId::random(),
            name: mcp::check_name(name)?,
            transport,
            authorized_by: None,
            created_at: Some(now()),
        };
        let mut detail = match &server.transport {
            Transport::Stdio(program) => self.check_program(caller, program).await?,
            Transport::Remote(remote) => {
                remote.check()?;
                Connection::open(self, caller.team, &server, remote).await?;
                // A query may hold a token.
                let url = remote.url.split('?').next();
                json!({ "url": url, "headers": Vec::from_iter(remote.headers.keys()) })
            }
        };
        detail["server"] = json!(server.name);
        let event = Event::new("mcp.add", &caller.actor, detail);
        let store = self.store();
        let added = store.add_mcp_server(caller.team, &server, mcp::MAX_PER_TEAM, &event);
        match added.await? {
            McpInsertion::Done => Ok(server),
            McpInsertion::NameTaken => {
                let message = format!("an MCP server named {} already exists", quoted(name));
                Err(Error::new(ErrorKind::Conflict, message))
            }
            McpInsertion::TooMany => {
                let most = mcp::MAX_PER_TEAM;
                let message = format!("a team may have {most} MCP servers; remove one");
                Err(Error::new(ErrorKind::Exhausted, message))
            }
        }
    }

    /// Refuses now what its sandbox would be refused later. Gives what is recorded of it.
    async fn check_program(&self, caller: &Caller, program: &Program) -> Result<Value, Error> {
        program.check()?;
        let request = NewSandbox {
            env: program.env.clone(),
            access: program.access(),
            volumes: program.volumes.clone(),
            ..NewSandbox::default()
        };
        let request = self.govern(caller, &request).await?;
        self.resolve_volumes(caller, request).await?;
        if let Some(template) = program.template.as_ref().filter(|_| !program.in_caller) {
            self.template(caller.team, template).await?;
        }
        Ok(json!({
            "command": program.command,
            "variables": Vec::from_iter(program.env.keys()),
            "in_caller": program.in_caller,
            "template": program.template,
            "allow_out": program.allow_out,
            "secrets": program.secrets,
            "volumes": program.volumes,
        }))
    }

    /// In order of name, with the built-in ones.
    pub async fn mcp_servers(&self, caller: &Caller) -> Result<Vec<Server>, Error> {
        let mut servers = self.store().mcp_servers(caller.team, None).await?;
        servers.extend(Server::built_in());
        servers.sort_by(|one, other| one.name.cmp(&other.name));
        servers.dedup_by(|later, earlier| later.name == earlier.name);
        Ok(servers)
    }

    pub async fn mcp_server(&self, caller: &Caller, name: &str) -> Result<Server, Error> {
        self.find_server(caller.team, name).await
    }

    pub(super) async fn find_server(&self, team: TeamId, name: &str) -> Result<Server, Error> {
        let absent = || {
            let name = quoted(name);
            let message = format!("the MCP server {name} is not registered; see `berth mcp add`");
            Error::new(ErrorKind::NotFound, message)
        };
        let name = mcp::check_name(name).map_err(|_| absent())?;
        let registered = self.store().mcp_servers(team, Some(&name)).await?;
        let mut servers = registered.into_iter().chain(Server::built_in());
        servers
            .find(|server| server.name == name)
            .ok_or_else(absent)
    }

    /// The servers that a new sandbox asks for, as they are spelled in the registry.
    pub async fn registered_names(
        &self,
        team: TeamId,
        names: &[String],
    ) -> Result<Vec<String>, Error> {
        check_count("the list of MCP servers", names.len(), mcp::MAX_PER_SANDBOX)?;
        let mut registered = Vec::new();
        for name in names {
            let server = self.find_server(team, name).await;
            let server = server.map_err(|error| match error.kind {
                ErrorKind::NotFound => Error::invalid(error.message),
                _ => error,
            })?;
            registered.push(server.name);
        }
        registered.sort();
        registered.dedup();
        Ok(registered)
    }

    /// Sandboxes lose it at once, and those that it runs in end soon after.
    pub async fn remove_mcp_server(&self, caller: &Caller, name: &str) -> Result<(), Error> {
        self.require(caller, Permission::Administer).await?;
        let server = self.find_server(caller.team, name).await?;
        if server.created_at.is_none() {
            let message = format!("{} is built in; a `deny` rule turns it off", server.name);
            return Err(Error::invalid(message));
        }
        let event = Event::new(
            "mcp.remove",
            &caller.actor,
            json!({ "server": server.name }),
        );
        Ok((self
            .store()
            .remove_mcp_server(caller.team, server.id, &event))
        .await?)
    }

    /// Asks the server for its tools. A stdio server is started for that, in a sandbox that then ends.
    pub async fn inspect_mcp_server(
        &self,
        caller: &Caller,
        name: &str,
    ) -> Result<Vec<McpTool>, Error> {
        self.require(caller, Permission::Sandboxes).await?;
        let (server, team) = (self.find_server(caller.team, name).await?, caller.team);
        let event = Event::new(
            "mcp.inspect",
            &caller.actor,
            json!({ "server": server.name }),
        );
        self.store().record(team, &event).await?;
        let (caller, policy) = (caller.clone(), self.team_policy(team).await?);
        self.mcp_exchange(team, |scheduler, hung_up| async move {
            let home = match &server.transport {
                Transport::Stdio(program) => {
                    Some((scheduler.make_home(&caller, &server, program, SERVER_WAIT, None)).await?)
                }
                Transport::Remote(_) => None,
            };
            let listing = async {
                let home = home.as_ref().map(|home| &home.id);
                let mut link = Link::for_inspection(&scheduler, team, &server, home).await?;
                link.tools(&hung_up).await
            };
            let tools = listing.await;
            if let Some(home) = home {
                // Failing that, its deadline ends it.
                scheduler.end_home(home).await.ok();
            }
            let judged = |Tool { name, mut rest }| McpTool {
                decision: policy.decide_tool(&server.name, &name),
                description: match rest.remove("description") {
                    Some(Value::String(text)) => text,
                    _ => String::new(),
                },
                input_schema: rest.remove("inputSchema").unwrap_or_else(|| json!({})),
                name,
            };
            Ok(tools?.into_iter().map(judged).collect())
        })
        .await
    }
}
