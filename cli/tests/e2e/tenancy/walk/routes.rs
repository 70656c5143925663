//! Finds every route: the paths in the server's own routers, and the methods that each one takes.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use super::rule::with_parameters;
use super::world::World;

/// Has the server log its routers.
pub const LOG_FILTER: &str = "warn,berth=info,berth_routes=trace";
pub const GRPC: &str = "GRPC";
pub const ENVD: &str = "envd:";
const METHODS: [&str; 5] = ["GET", "POST", "PUT", "PATCH", "DELETE"];

pub async fn discover(world: &World) -> Vec<(&'static str, String)> {
    let log = world.server.log();
    let routers = log.lines().find(|line| line.contains("every route"));
    let (control, envd) = routers.unwrap().split_once(" envd=").unwrap();
    let mut routes = Vec::new();
    for (prefix, router) in [("", control), (ENVD, envd)] {
        for path in paths_in(router) {
            let calls = calls_of_service(path);
            if prefix.is_empty() && !calls.is_empty() {
                routes.extend(calls.into_iter().map(|call| (GRPC, call)));
                continue;
            }
            let itself = calls.is_empty().then(|| path.to_owned());
            for path in calls.into_iter().chain(itself) {
                routes.extend(methods_of(world, format!("{prefix}{path}")).await);
            }
        }
    }
    routes
}

/// A router's `Debug` text quotes each of its paths.
fn paths_in(router: &str) -> BTreeSet<&str> {
    let quoted = router.split('"').skip(1).step_by(2);
    quoted.filter(|text| text.starts_with('/')).collect()
}

async fn methods_of(world: &World, path: String) -> Vec<(&'static str, String)> {
    let (target, mut routes) = (with_parameters(&path, |_| "x"), Vec::new());
    for method in METHODS {
        let answer = world.call(method, &target, "", &[]).await;
        if answer.status != 405 && !answer.body.contains("there is no route") {
            routes.push((method, path.clone()));
        }
    }
    routes
}

/// For the path of an RPC service in one of our `.proto` files, the path of each of its calls.
fn calls_of_service(path: &str) -> Vec<String> {
    let mut calls = Vec::new();
    if let Some(service) = path.strip_suffix("/{method}") {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../proto/proto");
        gather_calls(&folder, &mut calls);
        calls.retain(|call| call.rsplit_once('/').unwrap().0 == service);
    }
    calls
}

fn gather_calls(path: &Path, calls: &mut Vec<String>) {
    if path.is_dir() {
        for entry in fs::read_dir(path).unwrap() {
            gather_calls(&entry.unwrap().path(), calls);
        }
        return;
    }
    let (text, mut package, mut service) = (fs::read_to_string(path).unwrap(), "", "");
    for line in text.lines() {
        let mut words = line.trim().split([' ', ';', '(']);
        match (words.next(), words.next()) {
            (Some("package"), Some(name)) => package = name,
            (Some("service"), Some(name)) => service = name,
            (Some("rpc"), Some(name)) => calls.push(format!("/{package}.{service}/{name}")),
            _ => {}
        }
    }
}
