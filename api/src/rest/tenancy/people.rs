//! The people in a team, and the installation's operators.

use axum::extract::State;
use berth_model::Role;
use berth_model::tenancy::{self, Source};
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
        .routes(routes!(list_people))
        .routes(routes!(set_role, remove_person))
        .routes(routes!(sign_out_everywhere))
        .routes(routes!(list_operators))
        .routes(routes!(add_operator, remove_operator))
}

#[derive(Serialize, ToSchema)]
struct Person {
    name: String,
    #[schema(value_type = String, examples("member"))]
    role: Role,
    /// `manual`, or `oidc` for a role that follows the person's groups.
    #[schema(value_type = String)]
    source: Source,
    created_at: DateTime<Utc>,
}

impl From<tenancy::Member> for Person {
    fn from(member: tenancy::Member) -> Self {
        Self {
            name: member.name,
            role: member.role,
            source: member.source,
            created_at: member.created_at,
        }
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct PersonPath {
    /// An email address or a user name, as the identity provider gives it.
    person: String,
}

/// List the team's people, as an administrator
#[utoipa::path(
    get, path = "/people", params(PageQuery),
    responses((status = OK, body = Page<Person>, description = "In order of name"))
)]
async fn list_people(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<Person>>> {
    let page = scheduler.people(&caller, page.into()).await?;
    Ok(Json(Page::new(page.items, page.next)))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct SetRole {
    /// `viewer`, `member`, `approver` or `administrator`.
    #[schema(value_type = String)]
    role: Role,
}

/// Add a person to the team or change their role, as an administrator
#[utoipa::path(
    put, path = "/people/{person}", params(PersonPath), request_body = SetRole,
    responses((status = OK, body = Person, description = "Their groups no longer decide the role"))
)]
async fn set_role(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<PersonPath>,
    Json(request): Json<SetRole>,
) -> Result<Json<Person>> {
    let member = scheduler.set_role(&caller, &path.person, request.role);
    Ok(Json(member.await?.into()))
}

/// Take a person out of the team, as an administrator
#[utoipa::path(
    delete, path = "/people/{person}", params(PersonPath),
    responses((status = NO_CONTENT, description = "Their calls under way end too"))
)]
async fn remove_person(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<PersonPath>,
) -> Result<StatusCode> {
    scheduler.remove_person(&caller, &path.person).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// End all of a person's tokens, sessions and sign-in links, as an operator
#[utoipa::path(
    post, path = "/people/{person}/sign-out", params(PersonPath),
    responses((status = NO_CONTENT, description = "They keep their roles"))
)]
async fn sign_out_everywhere(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<PersonPath>,
) -> Result<StatusCode> {
    scheduler.sign_out_everywhere(&caller, &path.person).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Serialize, ToSchema)]
struct Operator {
    name: String,
    /// `manual`, or `oidc` for somebody whose groups make them one.
    #[schema(value_type = String)]
    source: Source,
}

impl From<tenancy::Operator> for Operator {
    fn from(tenancy::Operator { name, source }: tenancy::Operator) -> Self {
        Self { name, source }
    }
}

/// List the installation's operators, as one of them
#[utoipa::path(
    get, path = "/operators", params(PageQuery),
    responses((status = OK, body = Page<Operator>, description = "In order of name"))
)]
async fn list_operators(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<Operator>>> {
    let page = scheduler.operators(&caller, page.into()).await?;
    Ok(Json(Page::new(page.items, page.next)))
}

/// Make a person an operator, as one
#[utoipa::path(
    put, path = "/operators/{person}", params(PersonPath),
    responses((status = OK, body = Operator, description = "They can do everything in every team"))
)]
async fn add_operator(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<PersonPath>,
) -> Result<Json<Operator>> {
    let operator = scheduler.add_operator(&caller, &path.person).await?;
    Ok(Json(operator.into()))
}

/// Take an operator's rights away, as an operator
#[utoipa::path(
    delete, path = "/operators/{person}", params(PersonPath),
    responses((status = NO_CONTENT, description = "They keep their roles in teams"))
)]
async fn remove_operator(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(path): Path<PersonPath>,
) -> Result<StatusCode> {
    scheduler.remove_operator(&caller, &path.person).await?;
    Ok(StatusCode::NO_CONTENT)
}
