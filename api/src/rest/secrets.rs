//! The team's secrets. No route gives a value back.

use axum::extract::State;
use berth_model::Pairs;
use berth_scheduler::{Scheduler, SecretChange};
use chrono::{DateTime, Utc};
use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::extract::{Auth, Json, Path, Query};
use super::{Page, PageQuery};
use crate::public::{Api, Result};

pub(super) fn routes() -> OpenApiRouter<Api> {
    OpenApiRouter::new()
        .routes(routes!(list_secrets))
        .routes(routes!(get_secret, set_secret, remove_secret))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct SecretPath {
    /// The secret's ID, or its name in any case.
    secret: String,
}

#[derive(Serialize, ToSchema)]
struct Secret {
    id: String,
    name: String,
    /// Counts the values that it has had.
    version: u32,
    /// The hosts that may receive it. With none, any key of the team can read it.
    hosts: Vec<String>,
    #[schema(value_type = BTreeMap<String, String>)]
    metadata: Pairs,
    expires_at: Option<DateTime<Utc>>,
    created_at: DateTime<Utc>,
    updated_at: DateTime<Utc>,
}

impl From<berth_model::Secret> for Secret {
    fn from(secret: berth_model::Secret) -> Self {
        Self {
            id: secret.id.to_string(),
            name: secret.name,
            version: secret.version,
            hosts: secret.hosts,
            metadata: secret.metadata,
            expires_at: secret.expires_at,
            created_at: secret.created_at,
            updated_at: secret.updated_at,
        }
    }
}

/// List secrets, by name
#[utoipa::path(
    get, path = "/secrets", params(PageQuery),
    responses((status = OK, body = Page<Secret>, description = "One page"))
)]
async fn list_secrets(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<Secret>>> {
    let page = scheduler.secrets(&caller, page.into()).await?;
    Ok(Json(Page::new(page.items, page.next)))
}

/// Show a secret, without its value
#[utoipa::path(
    get, path = "/secrets/{secret}", params(SecretPath),
    responses((status = OK, body = Secret, description = "The secret"))
)]
async fn get_secret(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<SecretPath>,
) -> Result<Json<Secret>> {
    Ok(Json(scheduler.secret(&caller, &path.secret).await?.into()))
}

/// What is left out stays as it is.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct SetSecret {
    /// Makes a new version.
    value: Option<String>,
    /// Of that value, which otherwise never expires.
    expires_at: Option<DateTime<Utc>>,
    /// Only an administrator can change these.
    hosts: Option<Vec<String>>,
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    metadata: Option<Pairs>,
}

/// Create or change a secret
#[utoipa::path(
    put, path = "/secrets/{secret}", params(SecretPath), request_body = SetSecret,
    responses((status = OK, body = Secret, description = "Running sandboxes use it"))
)]
async fn set_secret(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<SecretPath>,
    Json(request): Json<SetSecret>,
) -> Result<Json<Secret>> {
    let change = SecretChange {
        value: request.value,
        expires_at: request.expires_at,
        metadata: request.metadata,
        hosts: request.hosts,
    };
    Ok(Json(
        scheduler
            .set_secret(&caller, &path.secret, change)
            .await?
            .into(),
    ))
}

/// Remove a secret
#[utoipa::path(
    delete, path = "/secrets/{secret}", params(SecretPath),
    responses((status = NO_CONTENT, description = "Running sandboxes have lost it"))
)]
async fn remove_secret(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<SecretPath>,
) -> Result<StatusCode> {
    scheduler.remove_secret(&caller, &path.secret).await?;
    Ok(StatusCode::NO_CONTENT)
}
