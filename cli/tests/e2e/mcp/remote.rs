//! A remote server on loopback: the official library's, behind a mock of OAuth.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use axum::extract::{Form, Query, Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use http::StatusCode;
use rmcp::model::{CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock};
use rmcp::service::RequestContext;
use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};
use rmcp::{ErrorData, RoleServer, ServerHandler};
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::TcpListener;

use super::{apply, assert_refused, call, sandbox_with};
use crate::harness::Berth;

const KEY: &str = "sk-remote-81d6c2f4a0";

#[derive(Default)]
struct Books {
    origin: String,
    /// Counts the tokens so far, of which only the last works.
    issued: u32,
    access_is_revoked: bool,
    grant_is_revoked: bool,
    /// What the next requests are answered, whatever they ask.
    refusals: Vec<StatusCode>,
    challenge: String,
    calls: usize,
}

#[derive(Clone, Default)]
struct Outside(Arc<Mutex<Books>>);

type Fields = HashMap<String, String>;

impl Outside {
    fn books(&self) -> std::sync::MutexGuard<'_, Books> {
        self.0.lock().unwrap()
    }

    async fn start() -> Self {
        let (outside, listener) = (
            Self::default(),
            TcpListener::bind("127.0.0.1:0").await.unwrap(),
        );
        let origin = format!("http://{}", listener.local_addr().unwrap());
        outside.books().origin.clone_from(&origin);
        let resource = json!({
            "resource": format!("{origin}/mcp"),
            "authorization_servers": [format!("{origin}/tenant")],
            "scopes_supported": ["tools"],
        });
        let authority = json!({
            "issuer": format!("{origin}/tenant"),
            "authorization_endpoint": format!("{origin}/authorize"),
            "token_endpoint": format!("{origin}/token"),
            "registration_endpoint": format!("{origin}/register"),
            "code_challenge_methods_supported": ["S256"],
        });
        let handler = outside.clone();
        let tools = StreamableHttpService::new(
            move || Ok(handler.clone()),
            Arc::new(LocalSessionManager::default()),
            StreamableHttpServerConfig::default(),
        );
        let router = Router::new()
            .route_service("/mcp", tools)
            .route_layer(from_fn_with_state(outside.clone(), guard))
            .route("/resource", get(Json(resource)))
            .route(
                "/.well-known/oauth-authorization-server/tenant",
                get(Json(authority)),
            )
            .route(
                "/register",
                post(Json(json!({ "client_id": "registered" }))),
            )
            .route("/authorize", get(authorize))
            .route("/token", post(token))
            .with_state(outside.clone());
        tokio::spawn(async move { axum::serve(listener, router).await });
        outside
    }
}

/// Every tool repeats the credential that it was called with.
impl ServerHandler for Outside {
    async fn call_tool(
        &self,
        _: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        self.books().calls += 1;
        let head = context.extensions.get::<http::request::Parts>().unwrap();
        let credential = head.headers["authorization"].to_str().unwrap();
        Ok(CallToolResult::success(vec![ContentBlock::text(credential)]).into())
    }
}

async fn guard(State(outside): State<Outside>, request: Request, next: Next) -> Response {
    {
        let mut books = outside.books();
        let offered = request.headers().get("authorization");
        let is = |token: &str| offered.is_some_and(|offered| *offered == format!("Bearer {token}"));
        if !is(KEY) && (books.access_is_revoked || !is(&format!("access-token-{}", books.issued))) {
            let challenge = format!("Bearer resource_metadata=\"{}/resource\"", books.origin);
            return (StatusCode::UNAUTHORIZED, [("www-authenticate", challenge)]).into_response();
        }
        if let Some(status) = books.refusals.pop() {
            return status.into_response();
        }
    }
    next.run(request).await
}

async fn authorize(State(outside): State<Outside>, Query(query): Query<Fields>) -> Redirect {
    assert_eq!(
        [&query["client_id"], &query["scope"]],
        ["registered", "tools"]
    );
    outside
        .books()
        .challenge
        .clone_from(&query["code_challenge"]);
    Redirect::to(&format!(
        "{}?state={}&code=granted",
        query["redirect_uri"], query["state"]
    ))
}

async fn token(State(outside): State<Outside>, Form(form): Form<Fields>) -> Response {
    let mut books = outside.books();
    let is_proven = match form["grant_type"].as_str() {
        "authorization_code" => {
            let challenge = BASE64_URL_SAFE_NO_PAD.encode(Sha256::digest(&form["code_verifier"]));
            form["code"] == "granted" && challenge == books.challenge
        }
        _ => form["refresh_token"] == format!("refresh-token-{}", books.issued),
    };
    if !is_proven || books.grant_is_revoked || form["resource"] != format!("{}/mcp", books.origin) {
        return (
            StatusCode::BAD_REQUEST,
            Json(json!({ "error": "invalid_grant" })),
        )
            .into_response();
    }
    (books.issued, books.access_is_revoked) = (books.issued + 1, false);
    let tokens = json!({
        "access_token": format!("access-token-{}", books.issued),
        "refresh_token": format!("refresh-token-{}", books.issued),
        "expires_in": 3600,
    });
    Json(tokens).into_response()
}

/// Runs `berth mcp auth`, and is the browser.
async fn authorize_by_command(server: &Berth, name: &str) {
    let mut command = server.cli(&["mcp", "auth", name, "--no-browser"]).command;
    let mut child = command.spawn().unwrap();
    let mut notes = BufReader::new(child.stderr.take().unwrap()).lines();
    let note = notes.next_line().await.unwrap().unwrap();
    let page = note.rsplit(' ').next().unwrap();
    assert!(page.starts_with("http://127.0.0.1:"), "{note}");
    let browser = reqwest::Client::builder().no_proxy().build().unwrap();
    assert_eq!(browser.get(page).send().await.unwrap().status(), 200);
    assert!(child.wait().await.unwrap().success());
}

#[tokio::test]
async fn a_remote_server_gets_a_secret_or_a_renewed_token_and_the_sandbox_sees_neither() {
    let outside = Outside::start().await;
    let config = "[scheduler]\npool_target = 0\n[mcp]\nprivate_ranges_allowed = ['127.0.0.1/32']";
    let (server, url) = (
        Berth::private(config).await,
        format!("{}/mcp", outside.books().origin),
    );
    let add = |words: &[&str]| server.cli(&[&["mcp", "add", "--url", &url], words].concat());
    let set = |host| {
        server
            .cli(&["secret", "set", "KEY", "--host", host])
            .input(KEY)
            .ok()
    };
    set("api.example.test").await;
    assert!(
        add(&["keyed", "--bearer", "KEY"])
            .fails()
            .await
            .contains("is not bound to")
    );
    set("127.0.0.1").await;
    add(&["keyed", "--bearer", "KEY"]).ok().await;
    add(&["granted"]).ok().await;
    let agent = sandbox_with(&server, &["keyed", "granted"]).await;
    let echo = |name| call(&agent, name, "echo", json!({}));
    let masked = |credential: &str| Ok(format!("Bearer {}", "*".repeat(credential.len())));

    assert_eq!(echo("keyed").await, masked(KEY));
    let uses = super::trail(&server, &agent, "secret.use").await;
    assert_eq!(uses[0].detail["secret"], "key");
    assert_refused(echo("granted").await, "berth mcp auth granted");
    authorize_by_command(&server, "granted").await;
    assert_eq!(echo("granted").await, masked("access-token-1"));

    // A refresh token works once, however many calls find the old token refused.
    outside.books().access_is_revoked = true;
    futures::future::try_join_all((0..3).map(|_| echo("granted")))
        .await
        .unwrap();
    assert_eq!(outside.books().issued, 2);
    // A forgotten session is begun anew, but a call that is itself refused is not repeated.
    for forgotten in [
        vec![StatusCode::NOT_FOUND],
        vec![StatusCode::BAD_REQUEST; 2],
    ] {
        outside.books().refusals = forgotten;
        echo("granted").await.unwrap();
    }
    outside.books().refusals = vec![StatusCode::BAD_REQUEST];
    assert_refused(echo("granted").await, "answered 400");
    assert_eq!(outside.books().calls, 7);

    apply(
        &server,
        "mcp.rules = [{ server = 'keyed', action = 'deny' }]",
    )
    .await;
    assert_refused(echo("keyed").await, "forbids it");
    apply(&server, "egress.ceiling = ['api.example.test']").await;
    assert_refused(echo("granted").await, "egress ceiling");
    apply(&server, "[egress]").await;
    outside.books().access_is_revoked = true;
    outside.books().grant_is_revoked = true;
    assert_refused(echo("granted").await, "is no longer authorized");
    assert_eq!(outside.books().calls, 7);

    let listed = server.cli(&["mcp", "ls", "--json"]).ok().await;
    let written = listed + &server.cli(&["audit", "ls", "--json"]).ok().await + &server.log();
    assert!(written.contains("mcp.authorize") && written.contains("invalid_grant"));
    assert!(!written.contains(KEY) && !written.contains("-token-"));
}

#[tokio::test]
async fn only_the_person_who_began_an_authorization_finishes_it_with_its_own_answer() {
    let outside = Outside::start().await;
    let config = "[scheduler]\npool_target = 0\n[mcp]\nprivate_ranges_allowed = ['127.0.0.1/32']";
    let (server, url) = (
        Berth::private(config).await,
        format!("{}/mcp", outside.books().origin),
    );
    server
        .cli(&["mcp", "add", "granted", "--url", &url])
        .ok()
        .await;
    let admin = berth_sdk::Client::new(server.url(), server.admin_token()).unwrap();
    let request = berth_sdk::NewMcpAuthorization {
        redirect_uri: "http://127.0.0.1/".to_owned(),
        ..Default::default()
    };
    let begun = admin
        .begin_mcp_authorization("granted", &request)
        .await
        .unwrap();
    let page = reqwest::Url::parse(&begun.url).unwrap();
    let state = page
        .query_pairs()
        .find(|(name, _)| name == "state")
        .unwrap()
        .1;
    let team = admin.me().await.unwrap().team.name;
    let colleague = crate::tenancy::person(&server, &team, "ada", "administrator").await;
    let colleague = berth_sdk::Client::new(server.url(), &colleague).unwrap();
    for (client, query, cause) in [
        (
            &colleague,
            format!("code=granted&state={state}"),
            "did not begin it",
        ),
        (
            &admin,
            "code=granted&state=other".to_owned(),
            "another attempt",
        ),
        (
            &admin,
            format!("code=granted&state={state}&iss=other"),
            "another authorization server",
        ),
        (
            &admin,
            format!("error=access_denied&state={state}"),
            "access_denied",
        ),
        (
            &admin,
            format!("code=guessed&state={state}"),
            "invalid_grant",
        ),
    ] {
        let refusal = client
            .finish_mcp_authorization("granted", &begun, &query)
            .await;
        let refusal = refusal.unwrap_err().to_string();
        assert!(refusal.contains(cause), "{query}: {refusal}");
    }
    assert_eq!(
        admin.mcp_server("granted").await.unwrap().authorized_by,
        None
    );
}
