//! The changes in a sandbox's copy of a user's folder.

use axum::extract::State;
use berth_model::limits::quoted;
use http::StatusCode;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::extract::{Auth, Json, Path, Query};
use super::sandboxes::SandboxPath;
use crate::public::changes::views::Changes;
use crate::public::changes::{Report, Selection};
use crate::public::{Api, ApiError, Result};

pub(super) fn routes() -> OpenApiRouter<Api> {
    OpenApiRouter::new()
        .routes(routes!(get_changes))
        .routes(routes!(apply_changes))
        .routes(routes!(report_apply))
}

/// Review the changes in a sandbox's copy of a folder
#[utoipa::path(
    get, path = "/sandboxes/{sandbox}/changes",
    params(
        SandboxPath,
        ("path" = Option<Vec<String>>, Query, description = "Only these files and folders"),
        ("exclude" = Option<Vec<String>>, Query, description = "Not these"),
        ("commits" = Option<bool>, Query, description = "The commits, in place of the files"),
        ("all" = Option<bool>, Query, description = "Also what was applied before"),
    ),
    responses((status = OK, body = Changes, description = "With patches, without contents"))
)]
async fn get_changes(
    State(api): State<Api>,
    Auth(caller): Auth,
    Path(path): Path<SandboxPath>,
    Query(query): Query<Vec<(String, String)>>,
) -> Result<Json<Changes>> {
    let selection = selection(query)?;
    api.changes(&caller, &path.sandbox, &selection)
        .await
        .map(Json)
}

/// By hand, since a parameter may be repeated.
fn selection(query: Vec<(String, String)>) -> Result<Selection> {
    let mut selection = Selection::default();
    for (name, value) in query {
        let flag = || {
            let fault = |_| ApiError::invalid(format!("malformed query: {name} is true or false"));
            value.parse().map_err(fault)
        };
        match name.as_str() {
            "path" => selection.paths.push(value),
            "exclude" => selection.exclude.push(value),
            "commits" => selection.commits = flag()?,
            "all" => selection.all = flag()?,
            _ => {
                let message = format!("malformed query: unknown field {}", quoted(&name));
                return Err(ApiError::invalid(message));
            }
        }
    }
    Ok(selection)
}

/// Take changes, to apply them to your folder
///
/// Fails if any of them has a `refusal`. Merge each from `old_content` to `content`, without
/// following a symlink, and then report the outcome.
#[utoipa::path(
    post, path = "/sandboxes/{sandbox}/changes/apply", params(SandboxPath),
    request_body = Selection,
    responses((status = OK, body = Changes, description = "With their contents"))
)]
async fn apply_changes(
    State(api): State<Api>,
    Auth(caller): Auth,
    Path(path): Path<SandboxPath>,
    Json(selection): Json<Selection>,
) -> Result<Json<Changes>> {
    api.take_changes(&caller, &path.sandbox, &selection)
        .await
        .map(Json)
}

/// Report what came of an apply
///
/// Files that were applied no longer count as changed.
#[utoipa::path(
    post, path = "/sandboxes/{sandbox}/changes/outcome", params(SandboxPath),
    request_body = Report,
    responses((status = NO_CONTENT, description = "It is in the audit trail"))
)]
async fn report_apply(
    State(api): State<Api>,
    Auth(caller): Auth,
    Path(path): Path<SandboxPath>,
    Json(report): Json<Report>,
) -> Result<StatusCode> {
    api.report_apply(&caller, &path.sandbox, report).await?;
    Ok(StatusCode::NO_CONTENT)
}
