//! Teams, people and keys, and signing in and out.

mod browser;
mod keys;
mod oidc;
mod people;
mod session;
mod teams;

use utoipa_axum::router::OpenApiRouter;

pub(super) use self::browser::{SetCookies, caller};
use crate::public::Api;

pub(super) fn routes() -> OpenApiRouter<Api> {
    OpenApiRouter::new()
        .merge(teams::routes())
        .merge(keys::routes())
        .merge(people::routes())
        .merge(session::routes())
        .merge(oidc::routes())
}
