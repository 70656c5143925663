//! Operations on one sandbox.

use std::time::Duration;

use axum::Json;
use axum::extract::State;
use berth_model::limits::timeout_from_seconds;
use berth_scheduler::Error;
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
    let sandbox = control.scheduler.get(&caller, &id).await?;
    let egress = control.scheduler.network(&caller, &id).await?;
    // The token runs commands, so somebody who may only look does not get it.
    let route = control.scheduler.access(&caller, &id).await.ok();
    let token = route.map(|route| route.tokens.access);
    Ok(Json(Detail::new(&control, &sandbox, egress, token)))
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
}

pub(super) async fn connect(
    State(control): State<Control>,
    Key(caller): Key,
    Name(id): Name,
    Payload(request): Payload<ConnectRequest>,
) -> Result<(StatusCode, Json<Handle>), ApiError> {
    let at_least = lifetime(request.timeout.unwrap_or(DEFAULT_CONNECT_SECONDS))?;
    let connected = control.scheduler.connect(&caller, &id, Some(at_least));
    let connected = connected.await?;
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
