//! Teams, and who the caller is.

use axum::extract::State;
use berth_model::{Permission, Role, tenancy};
use berth_scheduler::Scheduler;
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
        .routes(routes!(get_me))
        .routes(routes!(list_teams, create_team))
        .routes(routes!(remove_team))
}

#[derive(Serialize, ToSchema)]
struct Team {
    id: String,
    name: String,
    /// The caller's. Null for a key, and for an operator who is not in the team.
    #[schema(value_type = Option<String>, examples("member"))]
    role: Option<Role>,
    created_at: DateTime<Utc>,
}

impl From<tenancy::Team> for Team {
    fn from(team: tenancy::Team) -> Self {
        Self {
            id: team.id.to_string(),
            name: team.name,
            role: team.role,
            created_at: team.created_at,
        }
    }
}

#[derive(Serialize, ToSchema)]
pub(super) struct Me {
    /// `key:NAME` or `person:NAME`, as the audit trail shows it.
    actor: String,
    /// Where this call acted.
    team: Team,
    /// Null for a key. An operator is an administrator of every team.
    #[schema(value_type = Option<String>, examples("member"))]
    role: Option<Role>,
    operator: bool,
    #[schema(value_type = Vec<String>, examples(json!(["read", "sandboxes"])))]
    permissions: Vec<Permission>,
    /// Those that the caller can act in.
    teams: Vec<Team>,
    /// Of the credential.
    expires_at: Option<DateTime<Utc>>,
}

impl From<berth_scheduler::Me> for Me {
    fn from(me: berth_scheduler::Me) -> Self {
        Self {
            operator: me.caller.may(Permission::Operate),
            permissions: me.caller.permissions.iter().collect(),
            role: me.caller.person,
            actor: me.caller.actor,
            team: me.team.into(),
            teams: me.teams.into_iter().map(Team::from).collect(),
            expires_at: me.expires_at,
        }
    }
}

/// Show who the caller is, and what they may do
#[utoipa::path(get, path = "/me", responses((status = OK, body = Me, description = "The caller")))]
async fn get_me(State(scheduler): State<Scheduler>, Auth(caller): Auth) -> Result<Json<Me>> {
    Ok(Json(scheduler.me(&caller).await?.into()))
}

/// List the teams that the caller can act in
#[utoipa::path(
    get, path = "/teams", params(PageQuery),
    responses((status = OK, body = Page<Team>, description = "In order of name"))
)]
async fn list_teams(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<Team>>> {
    let page = scheduler.teams(&caller, page.into()).await?;
    Ok(Json(Page::new(page.items, page.next)))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct CreateTeam {
    /// Up to 32 of a-z, 0-9, `_` and `-`.
    name: String,
}

/// Make a team, as an operator
#[utoipa::path(
    post, path = "/teams", request_body = CreateTeam,
    responses((status = CREATED, body = Team, description = "It has no people and no keys yet"))
)]
async fn create_team(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Json(request): Json<CreateTeam>,
) -> Result<(StatusCode, Json<Team>)> {
    let team = scheduler.create_team(&caller, &request.name).await?;
    Ok((StatusCode::CREATED, Json(team.into())))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct TeamPath {
    /// Its ID or name.
    team: String,
}

/// Remove a team that holds nothing but keys, people and secrets, as an operator
#[utoipa::path(
    delete, path = "/teams/{team}", params(TeamPath),
    responses((status = NO_CONTENT, description = "Its name stays taken, and its trail stays"))
)]
async fn remove_team(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<TeamPath>,
) -> Result<StatusCode> {
    scheduler.remove_team(&caller, &path.team).await?;
    Ok(StatusCode::NO_CONTENT)
}
