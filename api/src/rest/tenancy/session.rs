//! Sign-in links, the sessions and tokens that they give, and signing out.

use axum::Extension;
use axum::extract::State;
use berth_model::Caller;
use berth_scheduler::Scheduler;
use chrono::{DateTime, Utc};
use http::StatusCode;
use http::request::Parts;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::browser::{Jar, SetCookies, require_own_origin};
use super::teams::Me;
use crate::public::{Api, Result};
use crate::rest::extract::{Auth, Json};

pub(super) fn routes() -> OpenApiRouter<Api> {
    OpenApiRouter::new()
        .routes(routes!(create_sign_in_link))
        .routes(routes!(create_token))
        .routes(routes!(start_session, get_session, switch_team, sign_out))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct CreateSignInLink {
    /// The default is the caller. Only an operator can name somebody else.
    person: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct SignInLink {
    /// The code is what follows `#`.
    url: String,
    expires_at: DateTime<Utc>,
}

/// Make a link that signs a person in, once
#[utoipa::path(
    post, path = "/sign-in-links", request_body = CreateSignInLink,
    responses((status = CREATED, body = SignInLink, description = "For the console or `berth login`"))
)]
async fn create_sign_in_link(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Json(request): Json<CreateSignInLink>,
) -> Result<(StatusCode, Json<SignInLink>)> {
    let link = scheduler.sign_in_link(&caller, request.person.as_deref());
    let berth_scheduler::SignInLink { url, expires_at } = link.await?;
    Ok((StatusCode::CREATED, Json(SignInLink { url, expires_at })))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct CreateToken {
    /// That of a sign-in link, or the one that `/oidc/start` led to.
    code: String,
    /// For the latter, the text whose SHA-256 was the `challenge`.
    verifier: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct CreatedToken {
    token: String,
}

/// Exchange a sign-in code for a person's bearer token
#[utoipa::path(
    post, path = "/tokens", request_body = CreateToken, security(),
    responses((status = CREATED, body = CreatedToken, description = "The code is used up"))
)]
async fn create_token(
    State(scheduler): State<Scheduler>,
    Json(request): Json<CreateToken>,
) -> Result<(StatusCode, Json<CreatedToken>)> {
    let token = scheduler.issue_token(&request.code, request.verifier.as_deref());
    let token = token.await?.reveal();
    Ok((StatusCode::CREATED, Json(CreatedToken { token })))
}

#[derive(Serialize, ToSchema)]
struct Session {
    /// Send it as `Berth-CSRF` with every method but GET and HEAD. Empty for a bearer token.
    csrf_token: String,
    me: Me,
}

async fn session_of(scheduler: &Scheduler, caller: &Caller) -> Result<Json<Session>> {
    Ok(Json(Session {
        csrf_token: scheduler.csrf_token(caller).unwrap_or_default(),
        me: scheduler.me(caller).await?.into(),
    }))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct StartSession {
    /// That of a sign-in link.
    code: String,
}

/// Exchange a sign-in link's code for the console's cookie
#[utoipa::path(
    post, path = "/session", request_body = StartSession, security(),
    responses((status = OK, body = Session, description = "The code is used up"))
)]
async fn start_session(
    State(scheduler): State<Scheduler>,
    parts: Parts,
    Json(request): Json<StartSession>,
) -> Result<(Extension<SetCookies>, Json<Session>)> {
    // Or another site could sign its visitor in as somebody else, and read what they then store.
    require_own_origin(&scheduler, &parts)?;
    let session = scheduler.start_session(&request.code).await?.reveal();
    let caller = scheduler.authenticate_session(&session, None).await?;
    let cookies = SetCookies::of([Jar::Session.holding(&scheduler, session)]);
    Ok((cookies, session_of(&scheduler, &caller).await?))
}

/// Show the console's session
#[utoipa::path(
    get, path = "/session",
    responses((status = OK, body = Session, description = "Who is signed in"))
)]
async fn get_session(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
) -> Result<Json<Session>> {
    session_of(&scheduler, &caller).await
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct SwitchTeam {
    /// Its ID or name.
    team: String,
}

/// Choose where this session or token acts when a call names no team
#[utoipa::path(
    patch, path = "/session", request_body = SwitchTeam,
    responses((status = OK, body = Session, description = "The session in that team"))
)]
async fn switch_team(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Json(request): Json<SwitchTeam>,
) -> Result<Json<Session>> {
    let caller = scheduler.switch_team(&caller, &request.team).await?;
    session_of(&scheduler, &caller).await
}

/// End this session or token
#[utoipa::path(
    delete, path = "/session",
    responses((status = NO_CONTENT, description = "Its calls under way end too"))
)]
async fn sign_out(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
) -> Result<(Extension<SetCookies>, StatusCode)> {
    scheduler.sign_out(&caller).await?;
    let cookies = SetCookies::of([Jar::Session.emptied(&scheduler)]);
    Ok((cookies, StatusCode::NO_CONTENT))
}
