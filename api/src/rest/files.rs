//! Files and directories, streamed in both directions.

use std::io;

use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use berth_model::limits::quoted;
use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use http::StatusCode;
use http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Page;
use super::extract::{Auth, Json, Path, Query};
use super::sandboxes::SandboxPath;
use crate::public::files::{self, Content};
use crate::public::views::FileInfo;
use crate::public::{Api, ApiError, Result};

pub(super) fn routes() -> OpenApiRouter<Api> {
    OpenApiRouter::new()
        .routes(routes!(read_file, write_file, remove_file))
        .routes(routes!(read_archive, write_archive))
        .routes(routes!(stat_file))
        .routes(routes!(list_directory))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct FileQuery {
    /// `~` and relative paths start at the user's home.
    path: String,
    /// The account to act for.
    #[serde(default)]
    user: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct WriteQuery {
    /// `~` and relative paths start at the user's home.
    path: String,
    /// The account to act for.
    #[serde(default)]
    user: String,
    /// Permission bits in octal, such as 755.
    mode: Option<String>,
}

/// Raw bytes, of any length.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
pub(super) struct Binary(pub Content);

impl Binary {
    /// With no length, since a file can change as it is read. A cut transfer breaks the response.
    pub fn attachment(self, content_type: &'static str) -> Response {
        let headers = [
            (CONTENT_TYPE, content_type),
            (CONTENT_DISPOSITION, "attachment"),
        ];
        (headers, Body::from_stream(self.0)).into_response()
    }
}

pub(super) fn chunks(body: Body) -> impl Stream<Item = io::Result<Bytes>> {
    body.into_data_stream().map_err(io::Error::other)
}

/// Download a file
#[utoipa::path(
    get, path = "/sandboxes/{sandbox}/files", params(SandboxPath, FileQuery),
    responses((status = OK, body = Binary, content_type = "application/octet-stream",
        description = "Its content"))
)]
async fn read_file(
    State(api): State<Api>,
    Auth(caller): Auth,
    Path(path): Path<SandboxPath>,
    Query(file): Query<FileQuery>,
) -> Result<Response> {
    let guest = api.enter(&caller, &path.sandbox, &file.user).await?;
    let content = files::read(&guest, file.path).await?;
    Ok(Binary(content).attachment("application/octet-stream"))
}

/// Upload a file, making missing parents
#[utoipa::path(
    put, path = "/sandboxes/{sandbox}/files", params(SandboxPath, WriteQuery),
    request_body(content = Binary, content_type = "application/octet-stream"),
    responses((status = OK, body = FileInfo, description = "The file as written"))
)]
async fn write_file(
    State(api): State<Api>,
    Auth(caller): Auth,
    Path(path): Path<SandboxPath>,
    Query(file): Query<WriteQuery>,
    body: Body,
) -> Result<Json<FileInfo>> {
    let mode = file.mode.as_deref().map(parse_mode).transpose()?;
    let guest = api.enter(&caller, &path.sandbox, &file.user).await?;
    files::write(&guest, file.path, mode, chunks(body))
        .await
        .map(Json)
}

pub(super) fn parse_mode(text: &str) -> Result<u32> {
    u32::from_str_radix(text, 8).map_err(|_| {
        ApiError::invalid(format!("the mode {} is not octal, as 755 is", quoted(text)))
    })
}

/// Remove a file, or a directory with all in it
#[utoipa::path(
    delete, path = "/sandboxes/{sandbox}/files", params(SandboxPath, FileQuery),
    responses((status = NO_CONTENT, description = "It is gone, or never was there"))
)]
async fn remove_file(
    State(api): State<Api>,
    Auth(caller): Auth,
    Path(path): Path<SandboxPath>,
    Query(file): Query<FileQuery>,
) -> Result<StatusCode> {
    let guest = api.enter(&caller, &path.sandbox, &file.user).await?;
    files::remove(&guest, file.path).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Download a directory's contents as a tar archive
///
/// The sandbox makes the archive, so unpack it as you would any untrusted one.
#[utoipa::path(
    get, path = "/sandboxes/{sandbox}/archive", params(SandboxPath, FileQuery),
    responses((status = OK, body = Binary, content_type = "application/x-tar",
        description = "The archive"))
)]
async fn read_archive(
    State(api): State<Api>,
    Auth(caller): Auth,
    Path(path): Path<SandboxPath>,
    Query(directory): Query<FileQuery>,
) -> Result<Response> {
    let guest = api.enter(&caller, &path.sandbox, &directory.user).await?;
    let archive = files::read_archive(&guest, directory.path).await?;
    Ok(Binary(archive).attachment("application/x-tar"))
}

/// Unpack an uncompressed tar archive into a directory
#[utoipa::path(
    put, path = "/sandboxes/{sandbox}/archive", params(SandboxPath, FileQuery),
    request_body(content = Binary, content_type = "application/x-tar"),
    responses((status = NO_CONTENT, description = "All of it was unpacked"))
)]
async fn write_archive(
    State(api): State<Api>,
    Auth(caller): Auth,
    Path(path): Path<SandboxPath>,
    Query(directory): Query<FileQuery>,
    body: Body,
) -> Result<StatusCode> {
    let guest = api.enter(&caller, &path.sandbox, &directory.user).await?;
    files::write_archive(&guest, directory.path, chunks(body)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Describe a file or a directory
#[utoipa::path(
    get, path = "/sandboxes/{sandbox}/stat", params(SandboxPath, FileQuery),
    responses((status = OK, body = FileInfo, description = "What the path leads to"))
)]
async fn stat_file(
    State(api): State<Api>,
    Auth(caller): Auth,
    Path(path): Path<SandboxPath>,
    Query(file): Query<FileQuery>,
) -> Result<Json<FileInfo>> {
    let guest = api.enter(&caller, &path.sandbox, &file.user).await?;
    files::stat(&guest, file.path).await.map(Json)
}

/// List a directory
#[utoipa::path(
    get, path = "/sandboxes/{sandbox}/directory", params(SandboxPath, FileQuery),
    responses((status = OK, body = Page<FileInfo>, description = "All of its entries"))
)]
async fn list_directory(
    State(api): State<Api>,
    Auth(caller): Auth,
    Path(path): Path<SandboxPath>,
    Query(directory): Query<FileQuery>,
) -> Result<Json<Page<FileInfo>>> {
    let guest = api.enter(&caller, &path.sandbox, &directory.user).await?;
    Ok(Json(Page::whole(
        files::list(&guest, directory.path).await?,
    )))
}
