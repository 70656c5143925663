//! The team's MCP servers, and requests to them on a sandbox's behalf.

use std::collections::BTreeMap;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use berth_model::mcp::{self, Transport};
use berth_scheduler::{NewMcpAuthorization, Scheduler};
use chrono::{DateTime, Utc};
use http::StatusCode;
use http::header::CONTENT_TYPE;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Page;
use super::extract::{Auth, Json, Path};
use crate::public::volumes::VolumeMount;
use crate::public::{Api, ApiError, Result};

pub(super) fn routes() -> OpenApiRouter<Api> {
    OpenApiRouter::new()
        .routes(routes!(list_mcp_servers, add_mcp_server))
        .routes(routes!(get_mcp_server, remove_mcp_server))
        .routes(routes!(inspect_mcp_server))
        .routes(routes!(begin_mcp_authorization, finish_mcp_authorization))
        .routes(routes!(send_mcp_request))
}

/// It takes either `stdio` or `remote`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewMcpServer {
    /// Up to 32 letters, digits, `_` and `-`. Case makes no difference.
    name: String,
    stdio: Option<McpProgram>,
    remote: Option<McpRemote>,
}

/// A server that speaks on its standard input and output.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct McpProgram {
    /// The program and its arguments. No shell reads them.
    command: Vec<String>,
    /// The whole team can read these.
    #[serde(default)]
    env: BTreeMap<String, String>,
    /// Run it in the sandbox that calls it, and not in one of its own.
    #[serde(default)]
    in_caller: bool,
    /// The default is `base`. With `in_caller`, only an inspection starts from it.
    template: Option<String>,
    /// All that its sandbox may reach.
    #[serde(default)]
    allow_out: Vec<String>,
    /// Each secret's placeholder is put in the variable of that name.
    #[serde(default)]
    secrets: Vec<String>,
    #[serde(default)]
    volumes: Vec<VolumeMount>,
    memory_mib: Option<u32>,
}

/// A server that speaks streamable HTTP.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct McpRemote {
    url: String,
    /// `${e2b.secrets.NAME}` in a value stands for that secret.
    #[serde(default)]
    headers: BTreeMap<String, String>,
}

#[derive(Serialize, ToSchema)]
struct McpServer {
    name: String,
    stdio: Option<McpProgram>,
    remote: Option<McpRemote>,
    /// The person whose OAuth grant it is used with.
    authorized_by: Option<String>,
    /// Null for a built-in server.
    created_at: Option<DateTime<Utc>>,
}

impl From<McpProgram> for Transport {
    fn from(program: McpProgram) -> Self {
        Self::Stdio(mcp::Program {
            command: program.command,
            env: program.env,
            in_caller: program.in_caller,
            template: program.template,
            allow_out: program.allow_out,
            secrets: program.secrets,
            volumes: program.volumes.into_iter().map(Into::into).collect(),
            memory_mib: program.memory_mib,
        })
    }
}

impl From<mcp::Program> for McpProgram {
    fn from(program: mcp::Program) -> Self {
        let volumes = program.volumes.into_iter().map(|mount| VolumeMount {
            name: mount.volume,
            path: mount.path,
            read_only: mount.read_only,
        });
        Self {
            command: program.command,
            env: program.env,
            in_caller: program.in_caller,
            template: program.template,
            allow_out: program.allow_out,
            secrets: program.secrets,
            volumes: volumes.collect(),
            memory_mib: program.memory_mib,
        }
    }
}

impl From<mcp::Server> for McpServer {
    fn from(server: mcp::Server) -> Self {
        let (stdio, remote) = match server.transport {
            Transport::Stdio(program) => (Some(program.into()), None),
            Transport::Remote(mcp::Remote { url, headers }) => {
                // A query may hold a token, with which the server could be called past every rule.
                let url = match url.split_once('?') {
                    Some((start, _)) => format!("{start}?***"),
                    None => url,
                };
                (None, Some(McpRemote { url, headers }))
            }
        };
        Self {
            name: server.name,
            stdio,
            remote,
            authorized_by: server.authorized_by,
            created_at: server.created_at,
        }
    }
}

/// Its name, description and schema are the server's own words.
#[derive(Serialize, ToSchema)]
struct McpTool {
    name: String,
    description: String,
    input_schema: Value,
    /// What policy makes of a call: `allow`, `ask` or `deny`.
    action: &'static str,
    /// The rule that says so, if one does.
    rule: Option<String>,
}

impl From<berth_scheduler::McpTool> for McpTool {
    fn from(tool: berth_scheduler::McpTool) -> Self {
        Self {
            name: tool.name,
            description: tool.description,
            input_schema: tool.input_schema,
            action: tool.decision.action.as_str(),
            rule: tool.decision.rule,
        }
    }
}

/// List the team's MCP servers, and the built-in ones
#[utoipa::path(
    get, path = "/mcp/servers",
    responses((status = OK, body = Page<McpServer>, description = "All of them"))
)]
async fn list_mcp_servers(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
) -> Result<Json<Page<McpServer>>> {
    Ok(Json(Page::whole(scheduler.mcp_servers(&caller).await?)))
}

/// Register an MCP server, as an administrator
#[utoipa::path(
    post, path = "/mcp/servers", request_body = NewMcpServer,
    responses((status = CREATED, body = McpServer, description = "It has not been started or called"))
)]
async fn add_mcp_server(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Json(new): Json<NewMcpServer>,
) -> Result<(StatusCode, Json<McpServer>)> {
    let transport = match (new.stdio, new.remote) {
        (Some(program), None) => program.into(),
        (None, Some(McpRemote { url, headers })) => Transport::Remote(mcp::Remote { url, headers }),
        _ => return Err(ApiError::invalid("give either `stdio` or `remote`")),
    };
    let server = scheduler.add_mcp_server(&caller, &new.name, transport);
    Ok((StatusCode::CREATED, Json(server.await?.into())))
}

/// Show an MCP server
#[utoipa::path(
    get, path = "/mcp/servers/{server}", params(("server" = String, Path)),
    responses((status = OK, body = McpServer, description = "As it was registered"))
)]
async fn get_mcp_server(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(server): Path<String>,
) -> Result<Json<McpServer>> {
    Ok(Json(scheduler.mcp_server(&caller, &server).await?.into()))
}

/// Remove an MCP server, as an administrator
#[utoipa::path(
    delete, path = "/mcp/servers/{server}", params(("server" = String, Path)),
    responses((status = NO_CONTENT, description = "Sandboxes have lost it, and its tokens are erased"))
)]
async fn remove_mcp_server(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(server): Path<String>,
) -> Result<StatusCode> {
    scheduler.remove_mcp_server(&caller, &server).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Ask an MCP server for its tools, starting it if need be
#[utoipa::path(
    post, path = "/mcp/servers/{server}/inspect", params(("server" = String, Path)),
    responses((status = OK, body = Page<McpTool>, description = "All of them, the denied ones too"))
)]
async fn inspect_mcp_server(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(server): Path<String>,
) -> Result<Json<Page<McpTool>>> {
    let tools = scheduler.inspect_mcp_server(&caller, &server).await?;
    Ok(Json(Page::whole(tools)))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct BeginMcpAuthorization {
    /// Where the person's browser is to bring the answer.
    redirect_uri: String,
    /// The default is what the server asks for.
    scope: Option<String>,
    /// Without one, Berth registers a client.
    client_id: Option<String>,
    client_secret: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct McpAuthorization {
    /// For the person to open.
    url: String,
    /// To be handed back with the answer, by the same person and within ten minutes.
    attempt: String,
}

/// Begin OAuth with a remote MCP server, as an administrator
#[utoipa::path(
    post, path = "/mcp/servers/{server}/authorization", params(("server" = String, Path)),
    request_body = BeginMcpAuthorization,
    responses((status = OK, body = McpAuthorization, description = "Nothing is stored yet"))
)]
async fn begin_mcp_authorization(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(server): Path<String>,
    Json(request): Json<BeginMcpAuthorization>,
) -> Result<Json<McpAuthorization>> {
    let request = NewMcpAuthorization {
        redirect_uri: request.redirect_uri,
        scope: request.scope,
        client_id: request.client_id,
        client_secret: request.client_secret,
    };
    let begun = scheduler.begin_mcp_authorization(&caller, &server, request);
    let berth_scheduler::McpAuthorization { url, attempt } = begun.await?;
    Ok(Json(McpAuthorization { url, attempt }))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct FinishMcpAuthorization {
    attempt: String,
    /// The query that the browser brought to the redirect URI.
    query: String,
}

/// Finish OAuth with a remote MCP server, as the administrator who began it
#[utoipa::path(
    put, path = "/mcp/servers/{server}/authorization", params(("server" = String, Path)),
    request_body = FinishMcpAuthorization,
    responses((status = OK, body = McpServer, description = "Its tokens are stored, and never shown"))
)]
async fn finish_mcp_authorization(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(server): Path<String>,
    Json(FinishMcpAuthorization { attempt, query }): Json<FinishMcpAuthorization>,
) -> Result<Json<McpServer>> {
    let finished = scheduler.finish_mcp_authorization(&caller, &server, &attempt, &query);
    Ok(Json(finished.await?.into()))
}

/// Send a JSON-RPC request to one of a sandbox's MCP servers, under the same rules as the sandbox
#[utoipa::path(
    post, path = "/sandboxes/{sandbox}/mcp/{server}",
    params(("sandbox" = String, Path), ("server" = String, Path)), request_body = Object,
    responses((status = OK, body = Object, description = "The JSON-RPC response, also to a call that was refused"))
)]
async fn send_mcp_request(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path((sandbox, server)): Path<(String, String)>,
    Json(request): Json<Box<RawValue>>,
) -> Result<Response> {
    let response = scheduler.mcp_request(&caller, &sandbox, &server, request.get());
    Ok(([(CONTENT_TYPE, "application/json")], response.await?).into_response())
}
