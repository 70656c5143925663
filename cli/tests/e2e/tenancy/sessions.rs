//! The console's sign-in links, sessions and guards.

use http::header::SET_COOKIE;
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use super::browser::Browser;
use super::{operator, text};
use crate::harness::{Berth, eventually};

async fn status(request: RequestBuilder) -> u16 {
    request.send().await.unwrap().status().as_u16()
}

fn redeem(browser: &Browser, link: &str) -> RequestBuilder {
    let (origin, code) = link.trim().split_once("/sign-in#").unwrap();
    let request = browser.request(Method::POST, &format!("{origin}/berth/v1/session"));
    request.json(&json!({ "code": code }))
}

/// A browser that has used the link, and its session.
pub async fn signed_in(link: &str) -> (Browser, Value) {
    let mut browser = Browser::new();
    let response = browser.send(redeem(&browser, link)).await;
    assert_eq!(response.status(), 200);
    let cookie = response.headers()[SET_COOKIE].to_str().unwrap();
    assert!(cookie.contains("HttpOnly") && cookie.contains("SameSite=Strict"));
    (browser, response.json().await.unwrap())
}

#[tokio::test]
async fn the_link_that_berth_up_prints_works_once() {
    let server = Berth::shared().await;
    let printed = async || {
        let log = server.log();
        let link = log.lines().find(|line| line.contains("/sign-in#"));
        link.map(str::to_owned)
    };
    let link = eventually("the link", printed).await;
    let planted = redeem(&Browser::new(), &link).header("origin", "https://other.test");
    assert_eq!(status(planted).await, 403);
    let (_, session) = signed_in(&link).await;
    assert_eq!(session["me"]["operator"], true);
    assert_eq!(status(redeem(&Browser::new(), &link)).await, 401);
}

#[tokio::test]
async fn a_session_serves_only_the_consoles_own_pages() {
    let server = Berth::shared().await;
    for (team, role) in [("north", "member"), ("south", "viewer")] {
        operator(server).create_team(team).await.unwrap();
        let set = ["people", "set", "Grace@example.test", role, "--team", team];
        server.cli(&set).ok().await;
    }
    let link = server.cli(&["console", "--person", "grace@example.test"]);
    let (browser, session) = signed_in(&link.ok().await).await;
    assert_eq!(session["me"]["team"]["name"], "north");
    assert_eq!(session["me"]["teams"].as_array().unwrap().len(), 2);

    let call = |method, path: &str| browser.request(method, &format!("{}{path}", server.url()));
    let csrf = text(&session["csrf_token"]);
    let store = || call(Method::PUT, "/berth/v1/secrets/A").json(&json!({ "value": "v" }));
    let read = || call(Method::GET, "/berth/v1/secrets");
    let socket = || read().header("upgrade", "websocket");
    let (_, other) = signed_in(&server.cli(&["console"]).ok().await).await;
    let cookie = browser.cookies.values().next().unwrap();
    for (case, request, expected) in [
        ("a read", read(), 200),
        ("no CSRF token", store(), 403),
        (
            "another session's CSRF token",
            store().header("berth-csrf", text(&other["csrf_token"])),
            403,
        ),
        ("its CSRF token", store().header("berth-csrf", csrf), 200),
        (
            "a sandbox's page",
            read().header("sec-fetch-site", "same-site"),
            403,
        ),
        ("a socket from nowhere", socket(), 403),
        ("a guest's socket", socket().header("origin", "null"), 403),
        ("our socket", socket().header("origin", server.url()), 200),
        ("the cookie as a token", read().bearer_auth(cookie), 401),
    ] {
        assert_eq!(status(request).await, expected, "{case}");
    }

    let change = |method| call(method, "/berth/v1/session").header("berth-csrf", csrf);
    let switch = |team| change(Method::PATCH).json(&json!({ "team": team }));
    assert_eq!(status(switch("default")).await, 404);
    assert_eq!(status(switch("south")).await, 200);
    assert_eq!(status(store().header("berth-csrf", csrf)).await, 403);

    let mut leaving = browser.clone();
    assert_eq!(leaving.send(change(Method::DELETE)).await.status(), 204);
    assert!(leaving.cookies.is_empty());
    assert_eq!(status(read()).await, 401);
}
