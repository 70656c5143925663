//! Backing up a running installation, and restoring it into an empty one.

use std::fs;
use std::path::Path;

use berth_sdk::{Command, Keep, NewSandbox};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::{Berth, Cli, berth, eventually, run};

const NO_POOL: &str = "[scheduler]\npool_target = 0\n";

fn with_folder(command: &str, folder: &Path, server: &Berth) -> Cli {
    let command = berth(&[command]).arg(folder).slow();
    let command = command.arg("--data-dir").arg(server.data_dir());
    command.arg("--config").arg(server.config_file())
}

/// Has a restore meet a backup in which `name` has been replaced, or else removed.
async fn refusal_with(folder: &Path, name: &str, content: Option<&[u8]>, into: &Berth) -> String {
    let (path, kept) = (folder.join(name), folder.join("kept"));
    fs::rename(&path, &kept).unwrap();
    if let Some(content) = content {
        fs::write(&path, content).unwrap();
    }
    let error = with_folder("restore", folder, into).fails().await;
    fs::rename(kept, path).unwrap();
    assert!(!into.data_dir().exists(), "{error}");
    error
}

async fn damage_is_refused(folder: &Path, into: &Berth) {
    let index = fs::read_to_string(folder.join("files.jsonl")).unwrap();
    let (shortened, last) = index.trim_end().rsplit_once('\n').unwrap();
    let last: Value = serde_json::from_str(last).unwrap();
    let chunk = last["path"].as_str().unwrap();
    let newer = |field: &str| {
        let summary = fs::read(folder.join("backup.json")).unwrap();
        let mut summary: Value = serde_json::from_slice(&summary).unwrap();
        summary[field] = json!(1_000_000);
        summary.to_string()
    };
    let (format, schema) = (newer("format"), newer("schema"));
    for (name, content, cause) in [
        ("backup.json", None, "never finished"),
        ("backup.json", Some(&format[..]), "newer Berth"),
        ("backup.json", Some(&schema[..]), "newer Berth"),
        ("files.jsonl", Some(shortened), "files.jsonl is damaged"),
        ("database.dump", Some(""), "database.dump is damaged"),
        (chunk, None, chunk),
    ] {
        let error = refusal_with(folder, name, content.map(str::as_bytes), into).await;
        assert!(error.contains(cause), "{error}");
    }
}

#[tokio::test]
async fn a_backup_of_a_busy_installation_resumes_a_sandbox_and_verifies_its_trail() {
    let mut old = Berth::private(NO_POOL).await;
    let secret = old.cli(&["secret", "set", "TOKEN", "--host", "api.example.test"]);
    secret.input("sk-live-1").ok().await;
    old.cli(&["volume", "create", "data"]).ok().await;
    let create = ["create", "--name", "paused", "--volume", "data:/data"];
    old.cli(&create).ok().await;
    let paused = old.client().get("paused").await.unwrap();
    let sleeper = paused.start(Command::new("sleep").arg("7777")).await;
    let sleeper = sleeper.unwrap().pid;
    run(&paused, "echo own > file && echo shared > /data/file").await;

    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path().join("a backup");
    paused.pause(Keep::Everything).await.unwrap();
    let new = NewSandbox {
        name: Some("busy".into()),
        timeout_seconds: Some(3600),
        ..NewSandbox::default()
    };
    let busy = old.client().create(&new).await.unwrap();
    // Each round leaves the collector a snapshot, and the trail more rows to checkpoint.
    let churn = async {
        loop {
            run(&busy, "head -c 1M /dev/urandom > noise").await;
            busy.snapshot(Some("latest"), Keep::FilesOnly)
                .await
                .unwrap();
        }
    };
    tokio::select! {
        summary = with_folder("backup", &folder, &old).json() => {
            assert_eq!(summary["busy_volumes"], json!([]));
        }
        () = churn => {}
    }
    let error = with_folder("backup", &folder, &old).fails().await;
    assert!(error.contains("is not empty"), "{error}");
    let error = with_folder("restore", &folder, &old).fails().await;
    assert!(error.contains("needs an empty installation"), "{error}");
    let key = old.program_key().to_owned();
    old.stop(Signal::SIGQUIT).await;
    drop(old);

    let mut new = Berth::unstarted(NO_POOL);
    damage_is_refused(&folder, &new).await;
    // The database comes last, so this restore is cut short.
    let obstacle = new.data_dir().join("lock");
    fs::create_dir_all(&obstacle).unwrap();
    with_folder("restore", &folder, &new).fails().await;
    fs::remove_dir(obstacle).unwrap();
    let up = berth(&["up", "--listen", "127.0.0.1:0", "--data-dir"]).arg(new.data_dir());
    let error = up.fails().await;
    assert!(error.contains("run `berth restore` again"), "{error}");
    with_folder("restore", &folder, &new).ok().await;

    new.start().await;
    assert_eq!(new.program_key(), key);
    assert_eq!(new.cli(&["secret", "ls"]).json().await[0]["name"], "TOKEN");
    let paused = new.client().get("paused").await.unwrap();
    paused.resume(Keep::Everything, None).await.unwrap();
    let script = format!("cat file /data/file /proc/{sleeper}/comm");
    assert_eq!(run(&paused, &script).await, "own\nshared\nsleep\n");
    new.cli(&["audit", "verify"]).ok().await;
    let trail = new.cli(&["audit", "ls", "--sandbox", "paused"]).ok().await;
    assert!(trail.contains("sandbox.pause"), "{trail}");
    let checkpoints = fs::read_to_string(folder.join("files.jsonl")).unwrap();
    assert!(checkpoints.contains("/checkpoints/"));
    eventually("the sandbox that ran to end", async || {
        let listed = new.cli(&["ls"]).ok().await;
        (!listed.contains("busy")).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_lost_or_busy_volume_is_reported_and_the_rest_is_saved() {
    let mut server = Berth::private(NO_POOL).await;
    let mut images = Vec::new();
    for name in ["lost", "busy"] {
        let volume = server.cli(&["volume", "create", name]).json().await;
        let image = format!("host/volumes/{}.ext4", volume["id"].as_str().unwrap());
        images.push(server.data_dir().join(image));
    }
    server.stop(Signal::SIGTERM).await;
    fs::remove_file(&images[0]).unwrap();
    let in_use = fs::File::open(&images[1]).unwrap();
    in_use.lock().unwrap();

    let folder = tempfile::tempdir().unwrap();
    let backup = with_folder("backup", folder.path(), &server).arg("--busy-volumes");
    let error = backup.fails().await;
    assert!(error.contains("lacked 1 files"), "{error}");
    let check = || berth(&["restore", "--check"]).arg(folder.path());
    let error = check().fails().await;
    assert!(error.contains("--incomplete"), "{error}");
    let summary = check().arg("--incomplete").json().await;
    assert_eq!(summary["busy_volumes"], json!(["busy"]));
}

#[tokio::test]
async fn a_folder_with_no_installation_is_not_backed_up_as_an_empty_one() {
    let (nothing, scratch) = (Berth::unstarted(""), tempfile::tempdir().unwrap());
    let error = with_folder("backup", scratch.path(), &nothing)
        .fails()
        .await;
    assert!(error.contains("holds no installation"), "{error}");
}
