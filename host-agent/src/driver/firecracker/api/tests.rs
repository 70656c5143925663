//! Checks what the client puts on the wire against the fields of Firecracker's API.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use berth_model::Resources;
use hyper::body::Incoming;
use hyper::service::service_fn;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::UnixListener;

use super::*;
use crate::driver::firecracker::FirecrackerConfig;

const FIELDS: &str = include_str!("fields.txt");
const PATIENCE: Duration = Duration::from_secs(60);
const SIZE: Resources = Resources {
    cpus: 2,
    memory_mib: 512,
    disk_mib: 1024,
};

fn check_request(method: &str, path: &str, body: &Value) -> Result<(), String> {
    let route = match path.rsplit_once('/') {
        Some((kind @ ("/drives" | "/network-interfaces"), id)) => {
            if body["drive_id"] != id && body["iface_id"] != id {
                return Err(format!("the body does not repeat the ID {id}"));
            }
            format!("{method} {kind}/* ")
        }
        _ => format!("{method} {path} "),
    };
    let object = FIELDS.lines().find_map(|line| line.strip_prefix(&route));
    check_object(object.ok_or(format!("no route {route}"))?, body)
}

fn check_object(object: &str, value: &Value) -> Result<(), String> {
    let mut unseen = value.as_object().ok_or("not an object")?.clone();
    let rows = FIELDS.lines().filter_map(|line| {
        line.strip_prefix(object)?
            .strip_prefix('.')?
            .split_once(' ')
    });
    for (field, kind) in rows {
        let name = field.trim_end_matches('!');
        match unseen.remove(name) {
            Some(value) => check_value(kind, &value).map_err(|why| format!("{name}: {why}"))?,
            None if field.ends_with('!') => return Err(format!("{name} is missing")),
            None => {}
        }
    }
    match unseen.keys().next() {
        Some(name) => Err(format!("{name} is unknown")),
        None => Ok(()),
    }
}

fn check_value(kind: &str, value: &Value) -> Result<(), String> {
    let fits = if kind == "text" {
        value.is_string()
    } else if kind == "flag" {
        value.is_boolean()
    } else if let Some((low, high)) = kind.split_once("..") {
        let range = low.parse().unwrap_or(i64::MIN)..=high.parse().unwrap_or(i64::MAX);
        value.as_i64().is_some_and(|number| range.contains(&number))
    } else if kind.contains('|') {
        kind.split('|').any(|word| value == word)
    } else if kind.starts_with('[') {
        let mut items = value.as_array().ok_or("not a list")?.iter();
        return items.try_for_each(|item| check_value(kind.trim_matches(['[', ']']), item));
    } else {
        return check_object(kind, value);
    };
    fits.then_some(()).ok_or(format!("{value} is not {kind}"))
}

type Received = Arc<Mutex<Vec<(String, String, Value)>>>;

/// Stands in for Firecracker: gives every request the same answer, and keeps what it received.
fn serve(status: u16, answer: String) -> (TempDir, Api, Received) {
    let folder = tempfile::tempdir().unwrap();
    let listener = UnixListener::bind(folder.path().join(SOCKET)).unwrap();
    let received = Received::default();
    let log = received.clone();
    tokio::spawn(async move {
        let respond = |request: http::Request<Incoming>| async {
            let (head, body) = request.into_parts();
            let body = serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap();
            let entry = (head.method.to_string(), head.uri.to_string(), body);
            log.lock().unwrap().push(entry);
            let body = Full::new(Bytes::from(answer.clone()));
            Ok::<_, Infallible>(http::Response::builder().status(status).body(body).unwrap())
        };
        while let Ok((stream, _)) = listener.accept().await {
            let server = hyper::server::conn::http1::Builder::new();
            let connection = server.serve_connection(TokioIo::new(stream), service_fn(respond));
            connection.await.ok();
        }
    });
    let api = Api::in_folder(folder.path(), PATIENCE).unwrap();
    (folder, api, received)
}

/// A new operation does not compile until it has a place in this chain.
fn after<'a>(operation: &Operation, config: &'a FirecrackerConfig) -> Option<Operation<'a>> {
    match operation {
        Operation::Boot(..) => Some(Operation::Pause),
        Operation::Pause => Some(Operation::Snapshot(SIZE)),
        Operation::Snapshot(_) => Some(Operation::DiffSnapshot(SIZE)),
        Operation::DiffSnapshot(_) => Some(Operation::Resume),
        Operation::Resume => Some(Operation::Restore(config)),
        Operation::Restore(_) => None,
    }
}

#[tokio::test]
async fn every_request_fits_the_fields_of_firecrackers_api() {
    let (_folder, api, received) = serve(204, String::new());
    let config = FirecrackerConfig::default();
    let first = Some(Operation::Boot(SIZE, &config));
    for operation in std::iter::successors(first, |last| after(last, &config)) {
        api.perform(operation).await.unwrap();
    }
    let received = received.lock().unwrap();
    assert_eq!(received.len(), 16);
    for (method, path, body) in received.iter() {
        let verdict = check_request(method, path, body);
        assert_eq!(verdict, Ok(()), "{method} {path} {body}");
    }
}

#[test]
fn the_check_catches_each_kind_of_mistake() {
    let drive = |field: &str, value: Value| {
        let mut body = json!({"drive_id": "a", "is_root_device": false});
        body[field] = value;
        check_request("PUT", "/drives/a", &body).unwrap_err()
    };
    let mistakes = [
        (drive("rate_limiter", json!({"banwidth": {}})), "unknown"),
        (drive("rate_limiter", json!({"ops": {}})), "missing"),
        (drive("cache_type", json!("WriteBack")), "is not Unsafe|"),
        (drive("is_read_only", json!("yes")), "is not flag"),
        (drive("drive_id", json!("b")), "does not repeat"),
        (check_value("1..32", &json!(33)).unwrap_err(), "is not 1"),
        (
            check_request("PUT", "/vm", &json!({})).unwrap_err(),
            "route",
        ),
    ];
    for (message, expected) in mistakes {
        assert!(message.contains(expected), "{message}");
    }
}

#[tokio::test]
async fn a_refusal_keeps_firecrackers_own_message_and_ends_the_operation() {
    let fault = json!({"fault_message": "The memory size (MiB) is invalid.\u{1b}[2J"});
    let (_folder, api, received) = serve(400, fault.to_string());
    let config = FirecrackerConfig::default();
    let error = api.perform(Operation::Boot(SIZE, &config)).await;
    assert_eq!(
        error.unwrap_err().to_string(),
        "boot the VM: PUT /machine-config: The memory size (MiB) is invalid. [2J"
    );
    assert_eq!(received.lock().unwrap().len(), 1);
}

#[tokio::test]
async fn an_oversized_answer_is_cut_off() {
    let (_folder, api, _) = serve(400, "x".repeat(MAX_ANSWER_BYTES + 1));
    let error = api.perform(Operation::Pause).await.unwrap_err();
    assert!(error.to_string().contains("length limit"), "{error}");
}

#[tokio::test]
async fn a_process_that_never_answers_is_given_up_on() {
    let folder = tempfile::tempdir().unwrap();
    let _listener = UnixListener::bind(folder.path().join(SOCKET)).unwrap();
    let api = Api::in_folder(folder.path(), Duration::from_millis(50)).unwrap();
    let error = api.perform(Operation::Pause).await.unwrap_err();
    assert!(error.to_string().contains("did not answer"), "{error}");
}
