//! `berth up`, `down` and `env`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use berth_sdk::{Command, NewSandbox};
use berth_store::local::{LocalPostgres, LocalRedis};
use nix::sys::signal::Signal;

use crate::harness::{Berth, Cli, berth, eventually};

fn at(installation: &Berth, args: &[&str]) -> Cli {
    berth(args).arg("--data-dir").arg(installation.data_dir())
}

#[track_caller]
fn assert_one_line(message: &str, remedy: &str) {
    assert!(
        message.lines().count() == 1 && message.contains(remedy),
        "{message}"
    );
}

#[tokio::test]
async fn env_prints_the_variables_that_only_root_can_read() {
    let shared = Berth::shared().await;
    let file = shared.data_dir().join("env");
    assert_eq!(
        fs::metadata(&file).unwrap().permissions().mode() & 0o777,
        0o600
    );
    assert_eq!(
        at(shared, &["env"]).ok().await,
        fs::read_to_string(file).unwrap()
    );

    let variables = at(shared, &["env"]).json().await;
    for name in [
        "E2B_API_URL",
        "E2B_SANDBOX_URL",
        "E2B_VOLUME_API_URL",
        "BERTH_URL",
    ] {
        assert_eq!(variables[name], shared.url());
    }
    assert!(variables["E2B_DOMAIN"].is_string());
    assert_ne!(variables["E2B_API_KEY"], variables["BERTH_TOKEN"]);
    assert!(!shared.log().contains(shared.admin_token()));
}

#[tokio::test]
async fn what_stops_a_start_gets_one_line_with_the_remedy() {
    let shared = Berth::shared().await;
    let up = ["up", "--listen", "127.0.0.1:0"];
    assert_one_line(&at(shared, &up).fails().await, "already running");
    assert!(shared.data_dir().join("env").exists());

    let other = Berth::unstarted("[host]\nmax_sandbox = 1\n");
    let taken = shared.url().trim_start_matches("http://");
    assert_one_line(
        &at(&other, &["up", "--listen", taken]).fails().await,
        "--listen",
    );
    let misspelt = at(&other, &up).arg("--config").arg(other.config_file());
    assert_one_line(
        &misspelt.fails().await,
        "line 2: unknown field `max_sandbox`",
    );
    let bare = at(&other, &up).env("PATH", "/nonexistent");
    assert_one_line(&bare.fails().await, "apt-get install");
    assert_one_line(&at(&other, &["env"]).fails().await, "berth up");
}

#[test]
fn without_root_it_says_to_use_sudo() {
    use std::os::unix::process::CommandExt;
    // The build folder may be closed to other users, but an open descriptor is not.
    let binary = fs::File::open(crate::harness::binary()).unwrap();
    let mut command = std::process::Command::new("/proc/self/fd/0");
    let output = command.arg("up").stdin(binary).uid(65534).output().unwrap();
    assert_one_line(&String::from_utf8_lossy(&output.stderr), "sudo berth up");
}

#[tokio::test]
async fn sandboxes_and_keys_outlive_the_server_until_down() {
    let mut server = Berth::private("").await;
    let client = server.client();
    let sandbox = client.create(&NewSandbox::default()).await.unwrap();
    sandbox
        .exec(Command::shell("echo kept > note"))
        .await
        .unwrap();
    let postgres_socket = format!(
        "/run/berth/{}/postgres/.s.PGSQL.5432",
        server.installation()
    );

    for signal in [Signal::SIGKILL, Signal::SIGINT] {
        assert!(Path::new(&postgres_socket).exists());
        assert_eq!(
            server.stop(signal).await.success(),
            signal == Signal::SIGINT
        );
        let gone = async || (!Path::new(&postgres_socket).exists()).then_some(());
        eventually("Postgres to follow its parent", gone).await;
        server.start().await;
        let note = sandbox.exec(Command::shell("cat note")).await.unwrap();
        assert_eq!(note.stdout, "kept\n");
    }

    at(&server, &["down"]).ok().await;
    assert!(server.ended().await.success());
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
    assert!(!mounts.contains(&server.installation()), "{mounts}");
    assert!(!Path::new("/run/berth").join(server.installation()).exists());
    at(&server, &["down"]).ok().await;

    server.start().await;
    let forgotten = async || client.get(sandbox.id()).await.err();
    eventually("the sandbox to be known as ended", forgotten).await;

    let paused = client.create(&NewSandbox::default()).await.unwrap();
    server.stop(Signal::SIGTERM).await;
    at(&server, &["down", "--config", "/nonexistent"])
        .ok()
        .await;
    server.start().await;
    let error = client.get(paused.id()).await.err().unwrap();
    assert!(error.to_string().contains("berth down"), "{error}");
}

#[tokio::test]
async fn the_operators_own_postgres_and_redis_are_used() {
    let scratch = tempfile::tempdir().unwrap();
    let dir = scratch.path();
    let postgres = LocalPostgres::start(&dir.join("p"), dir).await.unwrap();
    let redis = LocalRedis::start(&dir.join("r"), dir).await.unwrap();
    let (postgres_url, redis_url) = (postgres.url(), redis.url());
    let config = format!("[database]\npostgres_url = '{postgres_url}'\nredis_url = '{redis_url}'");

    let server = Berth::private(&config).await;
    server
        .client()
        .create(&NewSandbox::default())
        .await
        .unwrap();
    assert!(!server.data_dir().join("postgres").exists());
    assert!(!server.data_dir().join("redis").exists());
    drop(server);
    tokio::join!(postgres.stop(), redis.stop());
}
