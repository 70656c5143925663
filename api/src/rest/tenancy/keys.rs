//! Programs' keys.

use std::time::Duration;

use axum::extract::State;
use berth_model::{Permission, tenancy};
use berth_scheduler::{NewKey, Scheduler};
use chrono::{DateTime, Utc};
use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::public::{Api, Result};
use crate::rest::extract::{Auth, Json, Path, Query};
use crate::rest::{Page, PageQuery};

pub(super) fn routes() -> OpenApiRouter<Api> {
    OpenApiRouter::new()
        .routes(routes!(list_keys, create_key))
        .routes(routes!(revoke_key))
}

#[derive(Serialize, ToSchema)]
struct Key {
    id: String,
    name: String,
    #[schema(value_type = Vec<String>, examples(json!(["read", "sandboxes"])))]
    scopes: Vec<Permission>,
    /// Its last four characters.
    hint: String,
    created_by: String,
    created_at: DateTime<Utc>,
    expires_at: Option<DateTime<Utc>>,
    /// To the minute.
    last_used_at: Option<DateTime<Utc>>,
}

impl From<tenancy::Key> for Key {
    fn from(key: tenancy::Key) -> Self {
        Self {
            id: key.id.to_string(),
            name: key.name,
            scopes: key.scopes,
            hint: key.hint,
            created_by: key.created_by,
            created_at: key.created_at,
            expires_at: key.expires_at,
            last_used_at: key.last_used_at,
        }
    }
}

/// List the team's keys, as an administrator
#[utoipa::path(
    get, path = "/keys", params(PageQuery),
    responses((status = OK, body = Page<Key>, description = "In order of name"))
)]
async fn list_keys(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<Key>>> {
    let page = scheduler.keys(&caller, page.into()).await?;
    Ok(Json(Page::new(page.items, page.next)))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct CreateKey {
    /// What the audit trail calls it. The default is made up.
    name: Option<String>,
    /// Of `sandboxes`, `templates`, `volumes` and `secrets`; the default is all. Every key has `read`.
    #[schema(value_type = Option<Vec<String>>)]
    scopes: Option<Vec<Permission>>,
    /// The default is until it is revoked.
    expires_in_seconds: Option<u64>,
}

#[derive(Serialize, ToSchema)]
struct CreatedKey {
    /// The key itself, which is never shown again.
    key: String,
    #[serde(flatten)]
    about: Key,
}

/// Make a key, as an administrator
#[utoipa::path(
    post, path = "/keys", request_body = CreateKey,
    responses((status = CREATED, body = CreatedKey, description = "The new key"))
)]
async fn create_key(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Json(request): Json<CreateKey>,
) -> Result<(StatusCode, Json<CreatedKey>)> {
    let request = NewKey {
        name: request.name,
        scopes: request.scopes,
        life: request.expires_in_seconds.map(Duration::from_secs),
    };
    let (about, key) = scheduler.create_key(&caller, request).await?;
    let (about, key) = (about.into(), key.reveal());
    Ok((StatusCode::CREATED, Json(CreatedKey { key, about })))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct KeyPath {
    /// Its ID or name.
    key: String,
}

/// Revoke a key, as an administrator
#[utoipa::path(
    delete, path = "/keys/{key}", params(KeyPath),
    responses((status = NO_CONTENT, description = "Its calls under way end too"))
)]
async fn revoke_key(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<KeyPath>,
) -> Result<StatusCode> {
    scheduler.revoke_key(&caller, &path.key).await?;
    Ok(StatusCode::NO_CONTENT)
}
