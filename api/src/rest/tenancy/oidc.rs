//! The two addresses that a browser passes when it signs in through the identity provider.
//!
//! People read their answers, so those are plain text, which no browser takes for markup.

use std::num::NonZeroU16;

use axum::extract::State;
use axum::response::{IntoResponse, Redirect, Response};
use berth_scheduler::{OidcOutcome, OidcPurpose, Scheduler};
use http::HeaderMap;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::browser::{Jar, SetCookies};
use crate::public::{Api, ApiError};
use crate::rest::extract::{Json, Query};

pub(super) fn routes() -> OpenApiRouter<Api> {
    OpenApiRouter::new()
        .routes(routes!(get_sign_in))
        .routes(routes!(start_oidc))
        .routes(routes!(finish_oidc))
}

#[derive(Serialize, ToSchema)]
struct SignInMethods {
    /// Whether an identity provider is configured.
    oidc: bool,
    /// The origin at which a browser must start.
    public_url: String,
}

/// Show how people can sign in
#[utoipa::path(
    get, path = "/sign-in", security(),
    responses((status = OK, body = SignInMethods, description = "Links always work"))
)]
async fn get_sign_in(State(scheduler): State<Scheduler>) -> Json<SignInMethods> {
    Json(SignInMethods {
        oidc: scheduler.has_oidc(),
        public_url: scheduler.public_url().to_owned(),
    })
}

struct Failure(ApiError);

impl From<berth_scheduler::Error> for Failure {
    fn from(error: berth_scheduler::Error) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let text = format!("Berth could not sign you in.\n\n{}\n", self.0.message);
        (self.0.into_response().status(), text).into_response()
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct StartQuery {
    /// The console's path to end at, with a session. The default is `/`.
    return_to: Option<String>,
    /// Ends with a code for `/tokens` in place of a session: a verifier's SHA-256, in hex.
    challenge: Option<String>,
    /// Sends that code to `http://127.0.0.1:PORT/?code=`, where it is otherwise shown.
    #[param(value_type = Option<u16>)]
    port: Option<NonZeroU16>,
}

/// Send a browser to the identity provider
#[utoipa::path(
    get, path = "/oidc/start", params(StartQuery), security(),
    responses((status = SEE_OTHER, description = "To the provider's page"))
)]
async fn start_oidc(
    State(scheduler): State<Scheduler>,
    Query(query): Query<StartQuery>,
) -> Result<Response, Failure> {
    let (port, return_to) = (query.port, query.return_to.unwrap_or_else(|| "/".into()));
    let purpose = match query.challenge {
        Some(challenge) => OidcPurpose::Token { challenge, port },
        None => OidcPurpose::Console { return_to },
    };
    let start = scheduler.start_oidc(purpose).await?;
    let cookies = SetCookies::of([Jar::SignIn.holding(&scheduler, start.cookie)]);
    Ok((cookies, Redirect::to(&start.url)).into_response())
}

/// Providers add fields of their own.
#[derive(Default, Deserialize, IntoParams)]
#[serde(default)]
#[into_params(parameter_in = Query)]
struct CallbackQuery {
    state: String,
    code: Option<String>,
    error: Option<String>,
}

/// Take a browser back from the identity provider
#[utoipa::path(
    get, path = "/oidc/callback", params(CallbackQuery), security(),
    responses(
        (status = SEE_OTHER, description = "To the console, or to `berth login`"),
        (status = OK, body = String, description = "A code to paste into `berth login`"),
    )
)]
async fn finish_oidc(
    State(scheduler): State<Scheduler>,
    headers: HeaderMap,
    Query(query): Query<CallbackQuery>,
) -> Result<Response, Failure> {
    let flow = Jar::SignIn.read(&scheduler, &headers).unwrap_or_default();
    let error = query.error.as_deref().unwrap_or("no code");
    let answer = query.code.as_deref().ok_or(error);
    let mut cookies = vec![Jar::SignIn.emptied(&scheduler)];
    let page = match scheduler.finish_oidc(&flow, &query.state, answer).await? {
        OidcOutcome::Session { session, return_to } => {
            cookies.push(Jar::Session.holding(&scheduler, session.reveal()));
            // After our own origin, no path leads to another site.
            Redirect::to(&format!("{}{return_to}", scheduler.public_url())).into_response()
        }
        OidcOutcome::Code {
            code,
            port: Some(port),
        } => Redirect::to(&format!("http://127.0.0.1:{port}/?code={}", code.reveal()))
            .into_response(),
        OidcOutcome::Code { code, port: None } => format!(
            "Paste this code into the `berth login` that you started yourself.\n\
             Give it to nobody: it signs them in as you.\n\n{}\n",
            code.reveal()
        )
        .into_response(),
    };
    Ok((SetCookies::of(cookies), page).into_response())
}
