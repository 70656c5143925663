//! What `openapi.json` says of every route alike: its prefix, its token and its errors.

use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, OpenApi, Ref, ResponseBuilder};

use super::PREFIX;
use crate::public::ApiError;

#[derive(utoipa::OpenApi)]
#[openapi(
    info(title = "Berth", description = "Sandboxes for untrusted code."),
    components(schemas(ApiError)),
    security(("bearer" = []))
)]
struct Frame;

pub(super) fn document(routes: OpenApi) -> OpenApi {
    let mut document = <Frame as utoipa::OpenApi>::openapi().nest(PREFIX, routes);
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    let components = document.components.get_or_insert_default();
    components.add_security_scheme("bearer", bearer);

    let error = ResponseBuilder::new()
        .description("The call failed")
        .content(
            "application/json",
            Content::new(Some(Ref::from_schema_name("Error"))),
        )
        .build();
    for path in document.paths.paths.values_mut() {
        let operations = [
            &mut path.get,
            &mut path.put,
            &mut path.post,
            &mut path.patch,
            &mut path.delete,
        ];
        for operation in operations.into_iter().flatten() {
            let responses = &mut operation.responses.responses;
            responses.insert("default".into(), error.clone().into());
        }
    }
    document
}
