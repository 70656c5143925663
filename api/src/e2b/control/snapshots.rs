//! Keeping a sandbox's state: pauses, forks and snapshots.

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use berth_model::template::Version;
use berth_scheduler::{Scheduler, SnapshotFilter};
use http::StatusCode;
use serde::{Deserialize, Serialize};

use super::list::{Paging, page};
use super::view::Handle;
use super::{Control, sandbox};
use crate::e2b::ApiError;
use crate::e2b::extract::{Key, Name, Payload, Query};

const DEFAULT_FORK_SECONDS: i64 = 15;

/// `requireHealthyGuest` asks for what always holds: the guest's agent takes part in every pause.
#[derive(Deserialize)]
pub(super) struct PauseRequest {
    memory: Option<bool>,
}

pub(super) async fn pause(
    State(scheduler): State<Scheduler>,
    Key(caller): Key,
    Name(id): Name,
    Payload(request): Payload<PauseRequest>,
) -> Result<StatusCode, ApiError> {
    let memory = request.memory.unwrap_or(true);
    scheduler.pause(&caller, &id, memory).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
pub(super) struct ForkRequest {
    count: Option<u32>,
    timeout: Option<i64>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Fork {
    Sandbox(Handle),
    Error(ApiError),
}

pub(super) async fn fork(
    State(control): State<Control>,
    Key(caller): Key,
    Name(id): Name,
    Payload(request): Payload<ForkRequest>,
) -> Result<(StatusCode, Json<Vec<Fork>>), ApiError> {
    let lifetime = sandbox::lifetime(request.timeout.unwrap_or(DEFAULT_FORK_SECONDS))?;
    let count = request.count.unwrap_or(1);
    let outcomes = control.scheduler.fork(&caller, &id, count, Some(lifetime));
    let forks = outcomes.await?.into_iter().map(|outcome| match outcome {
        Ok(sandbox) => Fork::Sandbox(Handle::new(&control, &sandbox)),
        Err(error) => Fork::Error(error.into()),
    });
    Ok((StatusCode::CREATED, Json(forks.collect())))
}

#[derive(Deserialize)]
pub(super) struct SnapshotRequest {
    name: Option<String>,
    memory: Option<bool>,
}

#[derive(Serialize)]
pub(super) struct Snapshot {
    /// Serves as a `templateID`.
    #[serde(rename = "snapshotID")]
    id: String,
    names: Vec<String>,
}

impl From<Version> for Snapshot {
    fn from(version: Version) -> Self {
        let id = version.reference();
        let names = version.name.map(|_| id.clone()).into_iter().collect();
        Self { id, names }
    }
}

pub(super) async fn take(
    State(scheduler): State<Scheduler>,
    Key(caller): Key,
    Name(id): Name,
    Payload(request): Payload<SnapshotRequest>,
) -> Result<(StatusCode, Json<Snapshot>), ApiError> {
    let (name, memory) = (request.name.as_deref(), request.memory.unwrap_or(true));
    let version = scheduler.snapshot(&caller, &id, name, memory).await?;
    Ok((StatusCode::CREATED, Json(version.into())))
}

#[derive(Deserialize)]
pub(super) struct Filter {
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
}

pub(super) async fn list(
    State(scheduler): State<Scheduler>,
    Key(caller): Key,
    Query(Filter { sandbox, name }): Query<Filter>,
    Query(paging): Query<Paging>,
) -> Result<Response, ApiError> {
    let filter = SnapshotFilter { sandbox, name };
    let found = scheduler
        .snapshots(&caller, filter, paging.request()?)
        .await?;
    let snapshots = found.items.into_iter().map(Snapshot::from).collect();
    Ok(page(snapshots, found.next))
}

/// To E2B a snapshot is a template, and one route deletes both.
pub(super) async fn remove(
    State(scheduler): State<Scheduler>,
    Key(caller): Key,
    Name(reference): Name,
) -> Result<StatusCode, ApiError> {
    scheduler.remove_template(&caller, &reference).await?;
    Ok(StatusCode::NO_CONTENT)
}
