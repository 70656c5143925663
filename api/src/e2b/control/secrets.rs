//! Secrets. A value goes in and never comes out.

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use berth_model::{Pairs, Secret};
use berth_scheduler::{Scheduler, SecretChange};
use chrono::{DateTime, Utc};
use http::StatusCode;
use serde::{Deserialize, Serialize};

use super::list::{Paging, page};
use crate::e2b::ApiError;
use crate::e2b::extract::{Key, Name, Payload, Query};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Described {
    #[serde(rename = "secretID")]
    id: String,
    name: String,
    current_version: u32,
    metadata: Pairs,
    created_at: DateTime<Utc>,
    updated_at: DateTime<Utc>,
}

impl From<Secret> for Described {
    fn from(secret: Secret) -> Self {
        Self {
            id: secret.id.to_string(),
            name: secret.name.to_ascii_lowercase(),
            current_version: secret.version,
            metadata: secret.metadata,
            created_at: secret.created_at,
            updated_at: secret.updated_at,
        }
    }
}

#[derive(Deserialize)]
pub(super) struct NewSecret {
    name: String,
    #[serde(flatten)]
    version: NewVersion,
}

#[derive(Deserialize)]
pub(super) struct NewVersion {
    value: String,
    metadata: Option<Pairs>,
}

/// E2B's secrets have no hosts, so any that a person chose stay as they are.
impl From<NewVersion> for SecretChange {
    fn from(version: NewVersion) -> Self {
        Self {
            value: Some(version.value),
            metadata: version.metadata,
            ..Self::default()
        }
    }
}

pub(super) async fn create(
    State(scheduler): State<Scheduler>,
    Key(caller): Key,
    Payload(new): Payload<NewSecret>,
) -> Result<(StatusCode, Json<Described>), ApiError> {
    let created = scheduler.create_secret(&caller, &new.name, new.version.into());
    Ok((StatusCode::CREATED, Json(created.await?.into())))
}

pub(super) async fn list(
    State(scheduler): State<Scheduler>,
    Key(caller): Key,
    Query(paging): Query<Paging>,
) -> Result<Response, ApiError> {
    let found = scheduler.secrets(&caller, paging.request()?).await?;
    let described = found.items.into_iter().map(Described::from).collect();
    Ok(page(described, found.next))
}

pub(super) async fn inspect(
    State(scheduler): State<Scheduler>,
    Key(caller): Key,
    Name(secret): Name,
) -> Result<Json<Described>, ApiError> {
    Ok(Json(scheduler.secret(&caller, &secret).await?.into()))
}

pub(super) async fn update(
    State(scheduler): State<Scheduler>,
    Key(caller): Key,
    Name(secret): Name,
    Payload(version): Payload<NewVersion>,
) -> Result<Json<Described>, ApiError> {
    let updated = scheduler.update_secret(&caller, &secret, version.into());
    Ok(Json(updated.await?.into()))
}

pub(super) async fn remove(
    State(scheduler): State<Scheduler>,
    Key(caller): Key,
    Name(secret): Name,
) -> Result<StatusCode, ApiError> {
    scheduler.remove_secret(&caller, &secret).await?;
    Ok(StatusCode::NO_CONTENT)
}
