//! Building templates from images that were pushed to a real registry.

use http::Method;
use serde_json::{Value, json};
use tar::EntryType;

use super::registry::{self, Layer, PASSWORD, Registry, USER, WITH_PASSWORD, WITH_TOKEN, config};
use super::{Project, create, log_of, run_in};
use crate::harness::{Berth, Cli, eventually, run};

async fn start() -> (Registry, Berth) {
    let registry = Registry::start().await;
    let settings = "scheduler.pool_target = 0\nhost.max_image_mib = 100";
    let berth = Berth::private(&format!("{settings}\n{}", registry.egress)).await;
    (registry, berth)
}

fn from(image: &str, steps: &str) -> Project {
    Project::new(&[("Dockerfile", &format!("FROM {image}\n{steps}"))])
}

fn logged_in(build: Cli, password: &str) -> Cli {
    let build = build.arg("--registry-user").arg(USER);
    build.env("BERTH_REGISTRY_PASSWORD", password)
}

#[tokio::test]
async fn a_pushed_image_becomes_a_template_that_runs_and_fills_a_pool() {
    let (registry, berth) = start().await;
    let lower = Layer::busybox()
        .file("data/gone", 0, b"")
        .file("data/opaque/old", 0, b"")
        .file("data/owned", 4242, b"mine");
    let upper = Layer::new()
        .file("data/.wh.gone", 0, b"")
        .file("data/opaque/new", 0, b"")
        .file("data/opaque/.wh..wh..opq", 0, b"")
        .link(EntryType::Link, "data/twin", "data/owned");
    let top = Layer::new().file(
        "etc/profile",
        0,
        b"PATH=/bin\nfor part in /etc/profile.d/*; do . $part; done",
    );
    let settings =
        json!({ "Env": ["PATH=/opt:/bin", "A=b=c"], "WorkingDir": "/work", "User": "4242" });
    let layers = [lower.gzip(), upper.zstd(), top.plain()];
    let entries = [
        registry
            .push("app", config("s390x", Value::Null), &layers[2..])
            .await,
        registry
            .push("app", config("amd64", settings), &layers)
            .await,
    ];
    registry.push_index("app", &entries).await;

    let project = from(&format!("{}/app", registry.open), "RUN id -u > /tmp/by");
    let log = log_of(project.build(&berth, "app")).await;
    assert!(
        log.contains("has no bash") && log.contains("added the user user"),
        "{log}"
    );
    berth.cli(&["pool", "set", "app", "1"]).ok().await;
    eventually("a full pool", async || {
        let mut pools = berth.client().pools().await.unwrap().into_iter();
        pools.find(|pool| pool.template == "app" && pool.ready == 1)
    })
    .await;

    let sandbox = create(&berth, "app").await;
    assert_eq!(sandbox.info().started_from.as_deref(), Some("pool"));
    assert_eq!(sandbox.info().template_name.as_deref(), Some("app"));
    let script = "ls /data /data/opaque; stat -c '%u:%g %h' /data/twin; cat /tmp/by; \
                  echo $PWD $PATH $A; /usr/bin/sudo -u user id -un";
    let expected = "/data:\nopaque\nowned\ntwin\n\n/data/opaque:\nnew\n4242:4242 2\n4242\n\
                    /work /opt:/bin b=c\nuser\n";
    assert_eq!(run(&sandbox, script).await, expected);

    let log = log_of(project.build(&berth, "app")).await;
    assert_eq!(log.matches("CACHED").count(), 5, "{log}");
    let moved = [Layer::busybox().file("version", 0, b"2").zstd()];
    registry
        .push("app", config("amd64", Value::Null), &moved)
        .await;
    log_of(project.build(&berth, "app:next")).await;
    let seen = run_in(&berth, "app:next", "cat /version; id -un; pwd").await;
    assert_eq!(seen, "2user\n/home/user\n");

    // Not zeros, which are stored as a hole.
    let steps = "RUN yes | head -c 70000000 > /big && ln /big /twin && chown 7:8 /big \
                 && chmod 4755 /big && rm /version && : > /.wh.real";
    let log = log_of(from("app:next", steps).build(&berth, "large")).await;
    assert!(log.contains("Merging 66 MiB"), "{log}");
    let script = "stat -c '%u:%g %a %h %s' /twin; ls /.wh.real /home; test ! -e /version && \
                  /usr/bin/sudo test ! -e /run/berth/private/disk/upper/big";
    let expected = "7:8 4755 2 70000000\n/.wh.real\n\n/home:\nuser\n";
    assert_eq!(run_in(&berth, "large", script).await, expected);

    // A build that goes on from that step starts from the merged image.
    let more = format!("{steps}\nRUN test ! -e /run/berth/private/disk/upper/big");
    log_of(from("app:next", &more).build(&berth, "larger")).await;
}

/// Builds as E2B's clients do, and gives the last status.
async fn build_steps(berth: &Berth, name: &str, recipe: Value) -> Value {
    let send = async |method, path: &str, body: &Value| {
        let request = registry::client().request(method, format!("{}{path}", berth.url()));
        let request = request.header("X-API-Key", berth.program_key()).json(body);
        registry::succeed(request)
            .await
            .json::<Value>()
            .await
            .unwrap()
    };
    let build = send(Method::POST, "/v3/templates", &json!({ "name": name })).await;
    let path = format!(
        "/templates/{name}/builds/{}",
        build["buildID"].as_str().unwrap()
    );
    send(Method::POST, &format!("/v2{path}"), &recipe).await;
    eventually("the build's end", async || {
        let status = send(Method::GET, &format!("{path}/status"), &Value::Null).await;
        (status["status"] != "building").then_some(status)
    })
    .await
}

#[tokio::test]
async fn a_registry_is_logged_in_to_and_a_bad_image_is_refused_with_the_reason() {
    let (registry, berth) = start().await;
    let ours = || config("amd64", Value::Null);
    registry
        .push("private", ours(), &[Layer::busybox().zstd()])
        .await;
    for host in [WITH_PASSWORD, WITH_TOKEN] {
        let project = from(&format!("{host}/private"), "");
        let build = || project.build(&berth, "private");
        log_of(logged_in(build(), PASSWORD)).await;
        // The image is cached by now, which must not stand in for a login.
        assert!(build().fails().await.contains("needs a login"));
        let error = logged_in(build(), "wrong").fails().await;
        assert!(error.contains("refuses the login"), "{error}");
    }
    let recipe = json!({
        "fromImage": format!("{WITH_TOKEN}/private"),
        "fromImageRegistry": { "type": "registry", "username": USER, "password": PASSWORD },
        "steps": [{ "type": "RUN", "args": ["id -un > by; cat /home/user/by"] }],
    });
    let status = build_steps(&berth, "by-steps", recipe).await;
    let mut lines = status["logEntries"].as_array().unwrap().iter();
    assert!(
        status["status"] == "ready" && lines.any(|line| line["message"] == "user"),
        "{status}"
    );
    let trail = berth.cli(&["audit", "ls", "--json"]).ok().await;
    assert!(trail.contains(WITH_TOKEN) && !(trail + &berth.log()).contains(PASSWORD));

    let one_file = |path, content: &[u8]| Layer::new().file(path, 0, content);
    let intact = one_file("a", b"intact").plain();
    for (name, layer) in [
        ("escaping", one_file("../outside", b"").plain()),
        ("bomb", one_file("zeros", &vec![0; 101 << 20]).zstd()),
        ("shell-less", one_file("server", b"").plain()),
        ("damaged", intact.clone()),
    ] {
        registry.push(name, ours(), &[layer]).await;
    }
    registry.replace_blob(&intact, &one_file("a", b"forged").plain());
    registry
        .push("foreign", config("s390x", Value::Null), &[intact])
        .await;
    for (name, cause) in [
        ("escaping", "layer 1: the entry \"../outside\" leaves"),
        ("bomb", "limit of 100 MiB"),
        ("shell-less", "it has no /bin/sh"),
        ("damaged", "has another digest"),
        ("foreign", "not built for linux/amd64"),
        ("absent", "has no such image"),
        ("Upper Case", "FROM NAME"),
    ] {
        let project = from(&format!("{}/{name}", registry.open), "");
        let error = project.build(&berth, "bad").fails().await;
        assert!(error.contains(cause), "{name}: {error}");
    }
}
