//! Volumes, which take an API key, and their content, which takes a token for one volume.

use std::io;

use axum::Json;
use axum::body::Body;
use axum::extract::{FromRequestParts, State};
use axum::response::{IntoResponse, Response};
use berth_model::volume::{MountRequest, Volume, VolumeId, VolumeMount};
use berth_proto::host::{self, FileAttributes};
use berth_scheduler::{Scheduler, VolumeContent};
use chrono::{DateTime, Utc};
use futures::TryStreamExt;
use http::request::Parts;
use http::{HeaderMap, StatusCode, header};
use serde::{Deserialize, Serialize};

use super::Control;
use crate::e2b::ApiError;
use crate::e2b::extract::{Key, Name, Payload, Query, bearer, credential};
use crate::public::volumes::VolumeEntry;
use crate::{admission, guard};

type Answer<T> = Result<Json<T>, ApiError>;
type Created<T> = Result<(StatusCode, Json<T>), ApiError>;

/// E2B's own clients never send `readOnly`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Mount {
    name: String,
    path: String,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    read_only: bool,
}

impl From<Mount> for MountRequest {
    fn from(mount: Mount) -> Self {
        Self {
            volume: mount.name,
            path: mount.path,
            read_only: mount.read_only,
        }
    }
}

impl From<&VolumeMount> for Mount {
    fn from(mount: &VolumeMount) -> Self {
        Self {
            name: mount.name.clone(),
            path: mount.path.clone(),
            read_only: mount.read_only,
        }
    }
}

#[derive(Serialize)]
pub(super) struct Described {
    #[serde(rename = "volumeID")]
    id: VolumeId,
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    token: Option<String>,
}

impl From<Volume> for Described {
    fn from(Volume { id, name, .. }: Volume) -> Self {
        let token = None;
        Self { id, name, token }
    }
}

fn with_token(scheduler: &Scheduler, volume: Volume, headers: &HeaderMap) -> Answer<Described> {
    let token = scheduler.volume_token(&volume, credential(headers).unwrap_or_default())?;
    Ok(Json(Described {
        token: Some(token),
        ..volume.into()
    }))
}

#[derive(Deserialize)]
pub(super) struct NewVolume {
    name: String,
}

pub(super) async fn create(
    State(scheduler): State<Scheduler>,
    Key(caller): Key,
    headers: HeaderMap,
    Payload(new): Payload<NewVolume>,
) -> Created<Described> {
    let volume = scheduler.create_volume(&caller, &new.name, None).await?;
    let described = with_token(&scheduler, volume, &headers)?;
    Ok((StatusCode::CREATED, described))
}

pub(super) async fn list(
    State(scheduler): State<Scheduler>,
    Key(caller): Key,
) -> Answer<Vec<Described>> {
    let volumes = scheduler.volumes(&caller).await?;
    Ok(Json(volumes.into_iter().map(Into::into).collect()))
}

pub(super) async fn inspect(
    State(scheduler): State<Scheduler>,
    Key(caller): Key,
    Name(volume): Name,
    headers: HeaderMap,
) -> Answer<Described> {
    let volume = scheduler.volume(&caller, &volume).await?;
    with_token(&scheduler, volume, &headers)
}

pub(super) async fn remove(
    State(scheduler): State<Scheduler>,
    Key(caller): Key,
    Name(volume): Name,
) -> Result<StatusCode, ApiError> {
    scheduler.remove_volume(&caller, &volume).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// The volume in the path, opened by the token in the header.
pub(super) struct Content(VolumeContent);

impl FromRequestParts<Control> for Content {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, control: &Control) -> Result<Self, ApiError> {
        let Name(id) = Name::from_request_parts(parts, control).await?;
        let missing = || ApiError::unauthorized("send the volume's token as a Bearer token");
        let token = bearer(&parts.headers).ok_or_else(missing)?;
        let scheduler = &control.scheduler;
        let holder = scheduler.volume_token_holder(&id, token).await?;
        let caller = admission::admit(scheduler, holder).await?;
        Ok(Self(scheduler.open_volume(&caller, &id).await?))
    }
}

#[derive(Deserialize)]
pub(super) struct ContentQuery {
    path: String,
    depth: Option<u32>,
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
    #[serde(default)]
    force: bool,
}

impl ContentQuery {
    fn attributes(&self) -> FileAttributes {
        let Self { uid, gid, mode, .. } = *self;
        FileAttributes { uid, gid, mode }
    }
}

#[derive(Deserialize)]
pub(super) struct Update {
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
}

#[derive(Serialize)]
pub(super) struct Entry {
    name: String,
    #[serde(rename = "type")]
    kind: &'static str,
    path: String,
    size: u64,
    mode: u32,
    uid: u32,
    gid: u32,
    atime: DateTime<Utc>,
    mtime: DateTime<Utc>,
    ctime: DateTime<Utc>,
    #[serde(skip_serializing_if = "Option::is_none")]
    target: Option<String>,
}

impl From<host::VolumeEntry> for Entry {
    fn from(entry: host::VolumeEntry) -> Self {
        let atime = DateTime::from_timestamp_nanos(entry.accessed_unix_nanos);
        let ctime = DateTime::from_timestamp_nanos(entry.changed_unix_nanos);
        let entry = VolumeEntry::from(entry);
        Self {
            name: entry.name,
            kind: entry.kind,
            path: entry.path,
            size: entry.size,
            mode: entry.mode,
            uid: entry.uid,
            gid: entry.gid,
            atime,
            mtime: entry.modified_at,
            ctime,
            target: entry.symlink_target,
        }
    }
}

pub(super) async fn read_file(
    Content(volume): Content,
    Query(file): Query<ContentQuery>,
) -> Result<Response, ApiError> {
    let content = Body::from_stream(volume.read(&file.path).await?);
    let headers = [(header::CONTENT_TYPE, "application/octet-stream")];
    let mut response = (headers, content).into_response();
    guard::confine(response.headers_mut());
    Ok(response)
}

pub(super) async fn write_file(
    Content(volume): Content,
    Query(file): Query<ContentQuery>,
    body: Body,
) -> Created<Entry> {
    let content = body.into_data_stream().map_err(io::Error::other);
    let written = volume.write(&file.path, file.attributes(), file.force, content);
    Ok((StatusCode::CREATED, Json(written.await?.into())))
}

pub(super) async fn list_dir(
    Content(volume): Content,
    Query(dir): Query<ContentQuery>,
) -> Answer<Vec<Entry>> {
    let entries = volume.list(&dir.path, dir.depth).await?;
    Ok(Json(entries.into_iter().map(Into::into).collect()))
}

pub(super) async fn make_dir(
    Content(volume): Content,
    Query(dir): Query<ContentQuery>,
) -> Created<Entry> {
    let made = volume.make_dir(&dir.path, dir.attributes(), dir.force);
    Ok((StatusCode::CREATED, Json(made.await?.into())))
}

pub(super) async fn stat(
    Content(volume): Content,
    Query(at): Query<ContentQuery>,
) -> Answer<Entry> {
    Ok(Json(volume.stat(&at.path).await?.into()))
}

pub(super) async fn update(
    Content(volume): Content,
    Query(at): Query<ContentQuery>,
    Payload(Update { uid, gid, mode }): Payload<Update>,
) -> Answer<Entry> {
    let updated = volume.update(&at.path, FileAttributes { uid, gid, mode });
    Ok(Json(updated.await?.into()))
}

pub(super) async fn remove_path(
    Content(volume): Content,
    Query(at): Query<ContentQuery>,
) -> Result<StatusCode, ApiError> {
    volume.remove(&at.path).await?;
    Ok(StatusCode::NO_CONTENT)
}
