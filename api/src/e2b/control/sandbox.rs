//! Operations on one sandbox.

use std::time::Duration;

use axum::Json;
use axum::extract::State;
use berth_model::limits::timeout_from_seconds;
use berth_scheduler::{Error, Resume};
use http::StatusCode;
use serde::Deserialize;

use super::Control;
use super::view::{Detail, Handle};
use crate::e2b::ApiError;
use crate::e2b::extract::{Key, Name, Payload};

const DEFAULT_CONNECT_SECONDS: i64 = 300;

pub(super) fn lifetime(seconds: i64) -> Result<Duration, Error> {
    Ok(timeout_from_seconds(seconds)?)
}

pub(super) async fn inspect(
    State(control): State<Control>,
    Key(caller): Key,
    Name(id): Name,
) -> Result<Json<Detail>, ApiError> {
    Ok(Json(Detail::load(&control, &caller, &id).await?))
}

pub(super) async fn kill(
    State(control): State<Control>,
    Key(caller): Key,
    Name(id): Name,
) -> Result<StatusCode, ApiError> {
    control.scheduler.kill(&caller, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
pub(super) struct ConnectRequest {
    timeout: Option<i64>,
    memory: Option<bool>,
}

pub(super) async fn connect(
    State(control): State<Control>,
    Key(caller): Key,
    Name(id): Name,
    Payload(request): Payload<ConnectRequest>,
) -> Result<(StatusCode, Json<Handle>), ApiError> {
    let at_least = lifetime(request.timeout.unwrap_or(DEFAULT_CONNECT_SECONDS))?;
    let resume = Resume {
        timeout: Some(at_least),
        cold: request.memory == Some(false),
    };
    let connected = control.scheduler.resume(&caller, &id, resume).await?;
    let status = match connected.resumed {
        true => StatusCode::CREATED,
        false => StatusCode::OK,
    };
    Ok((status, Json(Handle::new(&control, &connected.sandbox))))
}

#[derive(Deserialize)]
pub(super) struct TimeoutRequest {
    timeout: i64,
}

pub(super) async fn set_timeout(
    State(control): State<Control>,
    Key(caller): Key,
    Name(id): Name,
    Payload(request): Payload<TimeoutRequest>,
) -> Result<StatusCode, ApiError> {
    let from_now = lifetime(request.timeout)?;
    let scheduler = &control.scheduler;
    scheduler.set_timeout(&caller, &id, from_now).await?;
    Ok(StatusCode::NO_CONTENT)
}
