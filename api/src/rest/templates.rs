//! Templates, the builds that make them, and the files that builds copy.

use std::collections::BTreeMap;

use axum::extract::{Request, State};
use berth_model::Permission;
use berth_scheduler::Scheduler;
use berth_scheduler::builds::{self, Login, NewBuild, Recipe, Tagged, Uploader};
use chrono::{DateTime, Utc};
use http::StatusCode;
use http_body::Body as _;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Page;
use super::extract::{Auth, Json, Path, Query};
use crate::public::{Api, ApiError, ErrorCode, Result};

pub(super) fn routes() -> OpenApiRouter<Api> {
    OpenApiRouter::new()
        .routes(routes!(list_templates))
        .routes(routes!(remove_template))
        .routes(routes!(tag_template))
        .routes(routes!(find_context, upload_context))
        .routes(routes!(start_build, list_builds))
        .routes(routes!(get_build))
        .routes(routes!(build_built_in))
        .routes(routes!(clear_build_cache))
}

/// One tag of a template.
#[derive(Serialize, ToSchema)]
struct Template {
    /// What to create a sandbox from.
    id: String,
    name: Option<String>,
    tag: String,
    /// Null for a snapshot of a sandbox.
    build: Option<String>,
    cpus: u32,
    memory_mib: u32,
    created_at: DateTime<Utc>,
}

impl From<Tagged> for Template {
    fn from(Tagged { version, build }: Tagged) -> Self {
        Self {
            id: version.reference(),
            name: version.name,
            tag: version.tag,
            build: build.map(|build| build.to_string()),
            cpus: version.defaults.resources.cpus,
            memory_mib: version.defaults.resources.memory_mib,
            created_at: version.created_at,
        }
    }
}

/// List the team's templates
#[utoipa::path(
    get, path = "/templates",
    responses((status = OK, body = Page<Template>, description = "Every tag, the newest first"))
)]
async fn list_templates(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
) -> Result<Json<Page<Template>>> {
    Ok(Json(Page::whole(scheduler.templates(&caller).await?)))
}

/// Remove a tag, or a whole template and its builds
#[utoipa::path(
    delete, path = "/templates/{template}", params(("template" = String, Path)),
    responses((status = NO_CONTENT, description = "Its sandboxes are untouched"))
)]
async fn remove_template(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(template): Path<String>,
) -> Result<StatusCode> {
    scheduler.remove_template(&caller, &template).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewTags {
    tags: Vec<String>,
}

/// Make tags stand for what `NAME` or `NAME:TAG` stands for
#[utoipa::path(
    post, path = "/templates/{template}/tags", params(("template" = String, Path)),
    request_body = NewTags,
    responses((status = OK, body = Page<Template>, description = "Every tag of that template"))
)]
async fn tag_template(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(template): Path<String>,
    Json(NewTags { tags }): Json<NewTags>,
) -> Result<Json<Page<Template>>> {
    let (tagged, _) = scheduler.tag_template(&caller, &template, &tags).await?;
    let tags = scheduler.template_tags(&caller, &tagged.version.template_id);
    Ok(Json(Page::whole(tags.await?)))
}

/// Ask whether a build's files are already here
#[utoipa::path(
    get, path = "/contexts/{digest}", params(("digest" = String, Path)),
    responses((status = NO_CONTENT, description = "They are"))
)]
async fn find_context(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(digest): Path<String>,
) -> Result<StatusCode> {
    let absent = || ApiError::new(ErrorCode::NotFound, "nothing has this digest");
    let present = scheduler.has_upload(&caller, &digest).await?;
    present.then_some(StatusCode::NO_CONTENT).ok_or_else(absent)
}

/// Upload a build's files as a tar, under a digest of your choice
#[utoipa::path(
    put, path = "/contexts/{digest}", params(("digest" = String, Path)),
    request_body(content = String, content_type = "application/x-tar"),
    responses((status = NO_CONTENT, description = "They are stored"))
)]
async fn upload_context(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(digest): Path<String>,
    request: Request,
) -> Result<StatusCode> {
    let body = request.into_body();
    let (length, content) = (body.size_hint().exact(), body.into_data_stream());
    (scheduler.upload(Uploader::Caller(&caller), &digest, length, content)).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct StartBuild {
    /// `NAME` or `NAME:TAG`.
    name: String,
    /// The Dockerfile's text.
    dockerfile: String,
    /// The digest of the files that `COPY` reads.
    context: Option<String>,
    #[serde(default)]
    tags: Vec<String>,
    /// Values for `ARG`.
    #[serde(default)]
    args: BTreeMap<String, String>,
    cpus: Option<u32>,
    memory_mib: Option<u32>,
    disk_mib: Option<u32>,
    /// In place of `ENTRYPOINT` and `CMD`. Empty means none.
    start_command: Option<String>,
    /// In place of `HEALTHCHECK`. Empty means none.
    ready_command: Option<String>,
    #[serde(default)]
    no_cache: bool,
    registry_login: Option<RegistryLogin>,
}

/// For the image that `FROM` names. It is not stored.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct RegistryLogin {
    username: String,
    password: String,
}

#[derive(Serialize, ToSchema)]
struct Build {
    id: String,
    name: String,
    tags: Vec<String>,
    /// `waiting`, `building`, `ready` or `error`.
    status: String,
    error: Option<String>,
    created_at: DateTime<Utc>,
    progress: BuildProgress,
    log: Vec<BuildLine>,
}

#[derive(Serialize, ToSchema)]
struct BuildProgress {
    steps: usize,
    steps_done: usize,
    /// 0 unless an image has to be pulled.
    image_bytes: u64,
    bytes_pulled: u64,
}

#[derive(Serialize, ToSchema)]
struct BuildLine {
    time: DateTime<Utc>,
    /// `info`, `warn` or `error`.
    level: String,
    /// `base`, a step's number from 1, or `finalize`.
    step: String,
    message: String,
}

impl Build {
    fn new(build: builds::Build, log: Vec<builds::BuildLine>) -> Self {
        let line = |line: builds::BuildLine| BuildLine {
            time: line.time,
            level: line.level.to_string(),
            step: line.step,
            message: line.message,
        };
        Self {
            id: build.id.to_string(),
            name: build.name,
            tags: build.tags,
            status: build.status.to_string(),
            error: build.failure,
            created_at: build.created_at,
            progress: BuildProgress {
                steps: build.progress.steps,
                steps_done: build.progress.steps_done,
                image_bytes: build.progress.image_bytes,
                bytes_pulled: build.progress.bytes_pulled,
            },
            log: log.into_iter().map(line).collect(),
        }
    }
}

/// Build a template from a Dockerfile
#[utoipa::path(
    post, path = "/builds", request_body = StartBuild,
    responses((status = ACCEPTED, body = Build, description = "The build, which goes on"))
)]
async fn start_build(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Json(request): Json<StartBuild>,
) -> Result<(StatusCode, Json<Build>)> {
    // Before the work of reading the Dockerfile.
    scheduler.require(&caller, Permission::Templates).await?;
    let context = request.context.as_deref();
    let mut recipe = Recipe::from_dockerfile(&request.dockerfile, context, &request.args)?;
    let argv = |text: String| (!text.is_empty()).then(|| Recipe::login_shell(text));
    recipe.start = request.start_command.map_or(recipe.start, argv);
    recipe.ready = request.ready_command.map_or(recipe.ready, argv);
    recipe.force = request.no_cache;
    recipe.login = (request.registry_login)
        .map(|RegistryLogin { username, password }| Login { username, password });
    let new = NewBuild {
        name: request.name,
        tags: request.tags,
        cpus: request.cpus,
        memory_mib: request.memory_mib,
        disk_mib: request.disk_mib,
    };
    let id = scheduler.request_build(&caller, new).await?.id.to_string();
    let build = scheduler.start_build(&caller, &id, recipe).await?;
    Ok((StatusCode::ACCEPTED, Json(Build::new(build, Vec::new()))))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct BuildBuiltIn {
    /// Runs every step, cached or not.
    #[serde(default)]
    no_cache: bool,
}

/// Build the team's copy of a built-in template
#[utoipa::path(
    post, path = "/templates/{template}/build", params(("template" = String, Path)),
    request_body = BuildBuiltIn,
    responses((status = ACCEPTED, body = Build, description = "A new build, or the one under way"))
)]
async fn build_built_in(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(template): Path<String>,
    Json(request): Json<BuildBuiltIn>,
) -> Result<(StatusCode, Json<Build>)> {
    let build = scheduler.build_built_in(&caller, &template, request.no_cache);
    let build = Build::new(build.await?, Vec::new());
    Ok((StatusCode::ACCEPTED, Json(build)))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct LogStart {
    /// How many lines of the log to leave out.
    skip: Option<u32>,
}

/// Read a build and its log
#[utoipa::path(
    get, path = "/builds/{build}", params(("build" = String, Path), LogStart),
    responses((status = OK, body = Build, description = "With up to 1000 lines"))
)]
async fn get_build(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(id): Path<String>,
    Query(LogStart { skip }): Query<LogStart>,
) -> Result<Json<Build>> {
    let build = scheduler.build(&caller, &id).await?;
    let log = scheduler.build_log(&build, skip.unwrap_or(0), None).await?;
    Ok(Json(Build::new(build, log)))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct BuildQuery {
    /// `NAME` or `NAME:TAG`.
    template: Option<String>,
}

/// List the newest builds
#[utoipa::path(
    get, path = "/builds", params(BuildQuery),
    responses((status = OK, body = Page<Build>, description = "Up to 100, without their logs"))
)]
async fn list_builds(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Query(BuildQuery { template }): Query<BuildQuery>,
) -> Result<Json<Page<Build>>> {
    let builds = scheduler.builds(&caller, template.as_deref()).await?;
    let builds = builds
        .into_iter()
        .map(|build| Build::new(build, Vec::new()));
    Ok(Json(Page::new(builds, None)))
}

/// Forget the team's cached steps, images and uploads
#[utoipa::path(
    delete, path = "/build-cache",
    responses((status = NO_CONTENT, description = "Templates are untouched"))
)]
async fn clear_build_cache(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
) -> Result<StatusCode> {
    scheduler.clear_build_cache(&caller).await?;
    Ok(StatusCode::NO_CONTENT)
}
