//! What `openapi.json` says of every route alike: its prefix, its token, its errors and its bodies.

use serde_json::{Value, json};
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

pub(super) fn document(routes: OpenApi) -> Value {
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
    let mut document = json!(document);
    name_unsigned_formats(&mut document);
    let components = json!({ "components": document["components"] });
    for (path, operations) in entries(&mut document["paths"]) {
        for (_, operation) in entries(operations) {
            if let Some(body) = operation.get_mut("requestBody") {
                body["required"] = has_required_field(body, &components).into();
            }
            // People read these in a browser.
            if path.starts_with(&format!("{PREFIX}/oidc/")) {
                let text = json!({ "schema": { "type": "string" } });
                operation["responses"]["default"]["content"]["text/plain"] = text;
            }
        }
    }
    document
}

fn entries(object: &mut Value) -> impl Iterator<Item = (&String, &mut Value)> {
    object.as_object_mut().into_iter().flatten()
}

/// Any other body may be left out: no JSON means `{}`, and no bytes are an empty file.
fn has_required_field(body: &Value, components: &Value) -> bool {
    let schema = &body["content"]["application/json"]["schema"];
    let target = schema["$ref"].as_str().and_then(|to| to.strip_prefix('#'));
    let named = target.and_then(|target| components.pointer(target));
    named.unwrap_or(schema).get("required").is_some()
}

/// utoipa calls a `u32` an `int32` with a minimum, which would deny the upper half of its range.
fn name_unsigned_formats(value: &mut Value) {
    if value["minimum"].as_f64().is_some_and(|least| least >= 0.0)
        && let Some(signed @ ("int32" | "int64")) = value["format"].as_str()
    {
        value["format"] = format!("u{signed}").into();
    }
    match value {
        Value::Array(items) => items.iter_mut().for_each(name_unsigned_formats),
        Value::Object(fields) => fields.values_mut().for_each(name_unsigned_formats),
        _ => {}
    }
}
