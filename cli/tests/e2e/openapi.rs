//! Where schemathesis has found `openapi.json` to contradict the server.

use reqwest::header::CONTENT_TYPE;
use reqwest::{Method, StatusCode};
use serde_json::Value;

use crate::harness::Berth;
use crate::rest::{anonymous, answer, call};

async fn operation(berth: &Berth, method: &str, path: &str) -> Value {
    let mut document = answer(anonymous(berth, Method::GET, "/openapi.json")).await;
    document["paths"][format!("/berth/v1{path}")][method].take()
}

#[tokio::test]
async fn a_body_is_documented_as_required_only_where_it_is() {
    let berth = Berth::shared().await;
    for (path, is_required) in [("/sandboxes", false), ("/volumes", true)] {
        let documented = &operation(berth, "post", path).await["requestBody"];
        assert_eq!(documented["required"], is_required, "{path}");
        let response = call(berth, Method::POST, path).send().await.unwrap();
        assert_eq!(response.status().is_success(), !is_required, "{path}");
        if let Some(id) = response.json::<Value>().await.unwrap()["id"].as_str() {
            let removal = call(berth, Method::DELETE, &format!("{path}/{id}"));
            assert_eq!(
                removal.send().await.unwrap().status(),
                StatusCode::NO_CONTENT
            );
        }
    }
    let upload = operation(berth, "put", "/sandboxes/{sandbox}/files").await;
    assert_eq!(upload["requestBody"]["required"], false);
}

#[tokio::test]
async fn an_unsigned_number_is_documented_with_its_whole_range() {
    let listing = operation(Berth::shared().await, "get", "/audit").await;
    let parameters = listing["parameters"].as_array().unwrap();
    for (name, format) in [("wait_seconds", "uint32"), ("cursor", "int64")] {
        let parameter = parameters.iter().find(|each| each["name"] == name);
        assert_eq!(parameter.unwrap()["schema"]["format"], format);
    }
}

#[tokio::test]
async fn the_sign_in_pages_fail_in_a_documented_type() {
    let berth = Berth::shared().await;
    for path in ["/oidc/start", "/oidc/callback"] {
        let response = anonymous(berth, Method::GET, path).send().await.unwrap();
        assert!(response.status().is_client_error(), "{path}");
        let sent = response.headers()[CONTENT_TYPE].to_str().unwrap();
        let documented = &operation(berth, "get", path).await["responses"]["default"]["content"];
        let kind = sent.split(';').next().unwrap();
        assert!(documented.get(kind).is_some(), "{path} sent {sent}");
    }
}
