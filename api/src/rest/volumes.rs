//! Volumes, and their content without any sandbox.

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use berth_proto::host::FileAttributes;
use berth_scheduler::{Scheduler, VolumeBytes};
use futures::{StreamExt, TryStreamExt};
use http::StatusCode;
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Page;
use super::extract::{Auth, Json, Path, Query};
use super::files::{Binary, chunks, parse_mode};
use crate::public::volumes::{Volume, VolumeEntry};
use crate::public::{Api, Result};

pub(super) fn routes() -> OpenApiRouter<Api> {
    OpenApiRouter::new()
        .routes(routes!(list_volumes, create_volume))
        .routes(routes!(get_volume, remove_volume))
        .routes(routes!(
            read_volume_file,
            write_volume_file,
            remove_volume_file
        ))
        .routes(routes!(stat_volume_file, update_volume_file))
        .routes(routes!(list_volume_directory, make_volume_directory))
        .routes(routes!(make_volume_symlink))
        .routes(routes!(read_volume_archive))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct VolumePath {
    /// The volume's ID or name.
    volume: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct PathQuery {
    /// From the volume's root.
    path: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct ListQuery {
    /// From the volume's root.
    path: String,
    /// How many levels to list. The default is 1.
    depth: Option<u32>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct AttributesQuery {
    /// From the volume's root.
    path: String,
    /// Permission bits in octal. A new file has 644, and a new directory 755.
    mode: Option<String>,
    /// What is new belongs to 1000.
    uid: Option<u32>,
    /// Like `uid`.
    gid: Option<u32>,
}

impl AttributesQuery {
    fn attributes(&self) -> Result<FileAttributes> {
        Ok(FileAttributes {
            uid: self.uid,
            gid: self.gid,
            mode: self.mode.as_deref().map(parse_mode).transpose()?,
        })
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct SymlinkQuery {
    /// From the volume's root.
    path: String,
    /// What the link says.
    target: String,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct CreateVolume {
    /// Letters, digits, `_` and `-`.
    name: String,
    /// From 16 to 1048576. The default is 10240.
    size_mib: Option<u32>,
}

fn attachment(content: VolumeBytes, content_type: &'static str) -> Response {
    Binary(content.err_into().boxed()).attachment(content_type)
}

/// List volumes, by name
#[utoipa::path(
    get, path = "/volumes",
    responses((status = OK, body = Page<Volume>, description = "All of the team's"))
)]
async fn list_volumes(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
) -> Result<Json<Page<Volume>>> {
    Ok(Json(Page::whole(scheduler.volumes(&caller).await?)))
}

/// Create a volume
#[utoipa::path(
    post, path = "/volumes", request_body = CreateVolume,
    responses((status = CREATED, body = Volume, description = "It is empty, and can be mounted"))
)]
async fn create_volume(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Json(new): Json<CreateVolume>,
) -> Result<(StatusCode, Json<Volume>)> {
    let created = scheduler.create_volume(&caller, &new.name, new.size_mib);
    Ok((StatusCode::CREATED, Json(created.await?.into())))
}

/// Show a volume
#[utoipa::path(
    get, path = "/volumes/{volume}", params(VolumePath),
    responses((status = OK, body = Volume, description = "The volume"))
)]
async fn get_volume(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<VolumePath>,
) -> Result<Json<Volume>> {
    Ok(Json(scheduler.volume(&caller, &path.volume).await?.into()))
}

/// Delete a volume that no sandbox mounts
#[utoipa::path(
    delete, path = "/volumes/{volume}", params(VolumePath),
    responses((status = NO_CONTENT, description = "It is gone, with all that it held"))
)]
async fn remove_volume(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<VolumePath>,
) -> Result<StatusCode> {
    scheduler.remove_volume(&caller, &path.volume).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Download a file from a volume
#[utoipa::path(
    get, path = "/volumes/{volume}/files", params(VolumePath, PathQuery),
    responses((status = OK, body = Binary, content_type = "application/octet-stream",
        description = "Its content"))
)]
async fn read_volume_file(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<VolumePath>,
    Query(file): Query<PathQuery>,
) -> Result<Response> {
    let volume = scheduler.open_volume(&caller, &path.volume).await?;
    let content = volume.read(&file.path).await?;
    Ok(attachment(content, "application/octet-stream"))
}

/// Upload a file to a volume, making missing parents
#[utoipa::path(
    put, path = "/volumes/{volume}/files", params(VolumePath, AttributesQuery),
    request_body(content = Binary, content_type = "application/octet-stream"),
    responses((status = OK, body = VolumeEntry, description = "The whole file is on the disk"))
)]
async fn write_volume_file(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<VolumePath>,
    Query(file): Query<AttributesQuery>,
    body: Body,
) -> Result<Json<VolumeEntry>> {
    let volume = scheduler.open_volume(&caller, &path.volume).await?;
    let written = volume.write(&file.path, file.attributes()?, true, chunks(body));
    Ok(Json(written.await?.into()))
}

/// Remove a file from a volume, or a directory with all in it
#[utoipa::path(
    delete, path = "/volumes/{volume}/files", params(VolumePath, PathQuery),
    responses((status = NO_CONTENT, description = "It is gone"))
)]
async fn remove_volume_file(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<VolumePath>,
    Query(file): Query<PathQuery>,
) -> Result<StatusCode> {
    let volume = scheduler.open_volume(&caller, &path.volume).await?;
    volume.remove(&file.path).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Describe a file, a directory or a symlink in a volume
#[utoipa::path(
    get, path = "/volumes/{volume}/stat", params(VolumePath, PathQuery),
    responses((status = OK, body = VolumeEntry, description = "What is at the path"))
)]
async fn stat_volume_file(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<VolumePath>,
    Query(file): Query<PathQuery>,
) -> Result<Json<VolumeEntry>> {
    let volume = scheduler.open_volume(&caller, &path.volume).await?;
    Ok(Json(volume.stat(&file.path).await?.into()))
}

/// Change the owner or the mode of a file or a directory in a volume
#[utoipa::path(
    patch, path = "/volumes/{volume}/stat", params(VolumePath, AttributesQuery),
    responses((status = OK, body = VolumeEntry, description = "What is at the path now"))
)]
async fn update_volume_file(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<VolumePath>,
    Query(file): Query<AttributesQuery>,
) -> Result<Json<VolumeEntry>> {
    let volume = scheduler.open_volume(&caller, &path.volume).await?;
    let updated = volume.update(&file.path, file.attributes()?);
    Ok(Json(updated.await?.into()))
}

/// List a directory in a volume
#[utoipa::path(
    get, path = "/volumes/{volume}/directory", params(VolumePath, ListQuery),
    responses((status = OK, body = Page<VolumeEntry>, description = "All of its entries, by path"))
)]
async fn list_volume_directory(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<VolumePath>,
    Query(directory): Query<ListQuery>,
) -> Result<Json<Page<VolumeEntry>>> {
    let volume = scheduler.open_volume(&caller, &path.volume).await?;
    let entries = volume.list(&directory.path, directory.depth).await?;
    Ok(Json(Page::whole(entries)))
}

/// Make a directory in a volume, and its missing parents
#[utoipa::path(
    put, path = "/volumes/{volume}/directory", params(VolumePath, AttributesQuery),
    responses((status = OK, body = VolumeEntry, description = "It is there, or was already"))
)]
async fn make_volume_directory(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<VolumePath>,
    Query(directory): Query<AttributesQuery>,
) -> Result<Json<VolumeEntry>> {
    let volume = scheduler.open_volume(&caller, &path.volume).await?;
    let made = volume.make_dir(&directory.path, directory.attributes()?, true);
    Ok(Json(made.await?.into()))
}

/// Make a symlink in a volume, in place of any file or symlink
#[utoipa::path(
    put, path = "/volumes/{volume}/symlink", params(VolumePath, SymlinkQuery),
    responses((status = OK, body = VolumeEntry, description = "The link"))
)]
async fn make_volume_symlink(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<VolumePath>,
    Query(link): Query<SymlinkQuery>,
) -> Result<Json<VolumeEntry>> {
    let volume = scheduler.open_volume(&caller, &path.volume).await?;
    let made = volume.make_symlink(&link.path, link.target);
    Ok(Json(made.await?.into()))
}

/// Download a directory's contents from a volume as a tar archive
///
/// Sandboxes choose what is in it, so unpack it as you would any untrusted one.
#[utoipa::path(
    get, path = "/volumes/{volume}/archive", params(VolumePath, PathQuery),
    responses((status = OK, body = Binary, content_type = "application/x-tar",
        description = "The archive"))
)]
async fn read_volume_archive(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<VolumePath>,
    Query(directory): Query<PathQuery>,
) -> Result<Response> {
    let volume = scheduler.open_volume(&caller, &path.volume).await?;
    let archive = volume.read_archive(&directory.path).await?;
    Ok(attachment(archive, "application/x-tar"))
}
