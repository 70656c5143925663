//! Snapshots through restarts, crashes, a failing store and garbage collection.
//!
//! Each installation stores `base` once, so the cases share one and run in turn.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use berth_sdk::{Filter, Keep, Sandbox};
use berth_snapshotter::{Contents, ObjectsConfig, Snapshotter};
use futures::future::join_all;
use nix::sys::signal::Signal;

use super::{
    CHANGE_FILES, CHECK_FILES, COUNTER, ask, create, fork_one, pause_and_resume, run, serve,
};
use crate::harness::{Berth, eventually};

#[tokio::test]
async fn state_survives_every_fault() {
    let mut server = Berth::private("[scheduler]\npool_target = 0\n").await;
    a_stop_pauses_and_the_next_start_resumes(&mut server).await;
    a_pause_that_cannot_be_stored_leaves_the_sandbox_running(&server).await;
    lost_memory_is_named_and_the_files_still_boot(&server).await;
    a_crash_at_any_moment_leaves_one_usable_copy(&mut server).await;
    garbage_goes_and_live_snapshots_stay(&server).await;
}

async fn a_stop_pauses_and_the_next_start_resumes(server: &mut Berth) {
    let sandbox = create(server).await;
    serve(&sandbox, COUNTER).await;
    assert!(server.stop(Signal::SIGTERM).await.success());
    let machines = fs::read_dir(server.data_dir().join("host/machines"));
    assert_eq!(machines.unwrap().count(), 0);
    lose_cache(server);
    server.start().await;
    assert_eq!(ask(&sandbox).await, "2");
    sandbox.kill().await.unwrap();
}

async fn a_pause_that_cannot_be_stored_leaves_the_sandbox_running(server: &Berth) {
    let sandbox = create(server).await;
    serve(&sandbox, COUNTER).await;
    let (manifests, aside) = (
        objects(server).join("manifests"),
        objects(server).join("aside"),
    );
    fs::rename(&manifests, &aside).unwrap();
    fs::write(&manifests, "not a folder").unwrap();
    let error = sandbox.pause(Keep::Everything).await.unwrap_err();
    assert!(
        error.to_string().contains("the object store failed"),
        "{error}"
    );
    assert_eq!(ask(&sandbox).await, "2");

    fs::remove_file(&manifests).unwrap();
    fs::rename(&aside, &manifests).unwrap();
    sandbox.pause(Keep::Everything).await.unwrap();
    fs::rename(&manifests, &aside).unwrap();
    sandbox.resume(Keep::Everything, None).await.unwrap_err();
    fs::rename(&aside, &manifests).unwrap();
    sandbox.resume(Keep::Everything, None).await.unwrap();
    assert_eq!(ask(&sandbox).await, "3");
    sandbox.kill().await.unwrap();
}

async fn lost_memory_is_named_and_the_files_still_boot(server: &Berth) {
    let sandbox = create(server).await;
    run(&sandbox, CHANGE_FILES).await;
    sandbox.pause(Keep::Everything).await.unwrap();
    let snapshot = eventually("the pause's audit row", async || {
        let rows = server
            .cli(&["audit", "ls", "--sandbox", sandbox.id()])
            .json()
            .await;
        let pause = rows
            .as_array()?
            .iter()
            .find(|row| row["kind"] == "sandbox.pause")?;
        pause["detail"]["snapshot"].as_str()?.parse().ok()
    })
    .await;
    let store = ObjectsConfig::default().open(&objects(server)).unwrap();
    let manifest = Snapshotter::new(store).manifest(snapshot).await.unwrap();
    let Contents::Sandbox {
        memory: Some(memory),
        ..
    } = manifest.contents
    else {
        panic!("the pause kept no memory");
    };
    let chunks = memory.files.values().flat_map(|blob| &blob.chunks);
    let names: Vec<_> = chunks
        .map(|chunk| format!("{}-{}", chunk.hash, chunk.serial))
        .collect();
    let is_memory = |path: &PathBuf| names.iter().any(|name| path.ends_with(name));
    let lost = team_chunks(server).into_iter().filter(is_memory);
    lost.for_each(|path| fs::remove_file(path).unwrap());
    lose_cache(server);

    let error = sandbox.resume(Keep::Everything, None).await.unwrap_err();
    assert!(
        error
            .to_string()
            .contains(&format!("snapshot {snapshot} is damaged")),
        "{error}"
    );
    sandbox.resume(Keep::FilesOnly, None).await.unwrap();
    run(&sandbox, CHECK_FILES).await;
    // The new memory has much in common with the lost one, and must not count on its chunks.
    sandbox.pause(Keep::Everything).await.unwrap();
    lose_cache(server);
    sandbox.resume(Keep::Everything, None).await.unwrap();
    sandbox.kill().await.unwrap();
}

async fn a_crash_at_any_moment_leaves_one_usable_copy(server: &mut Berth) {
    let sandbox = create(server).await;
    serve(&sandbox, COUNTER).await;
    for (round, delay_ms) in [30, 150, 400, 900].into_iter().enumerate() {
        let cycling = async {
            loop {
                pause_and_resume(&sandbox, Keep::Everything).await;
            }
        };
        tokio::time::timeout(Duration::from_millis(delay_ms), cycling)
            .await
            .unwrap_err();
        server.stop(Signal::SIGKILL).await;
        server.start().await;
        eventually("the sandbox to run", async || {
            sandbox.resume(Keep::Everything, None).await.ok()
        })
        .await;
        assert_eq!(ask(&sandbox).await, (round + 2).to_string());
        let records = || {
            fs::read_dir(server.data_dir().join("host/machines"))
                .unwrap()
                .count()
        };
        eventually("one machine, with its two records", async || {
            (records() == 2).then_some(())
        })
        .await;
    }
    sandbox.kill().await.unwrap();
}

async fn garbage_goes_and_live_snapshots_stay(server: &Berth) {
    let source = create(server).await;
    serve(&source, COUNTER).await;
    let churn = async |sandbox: Sandbox| {
        let first = ask(&sandbox).await.parse::<u32>().unwrap();
        let mut rounds = 0;
        // Long enough for the collector to come round twice, and to find garbage each time.
        let until = tokio::time::Instant::now() + Duration::from_secs(11);
        while tokio::time::Instant::now() < until {
            fork_one(&sandbox).await.kill().await.unwrap();
            sandbox.pause(Keep::Everything).await.unwrap();
            sandbox.resume(Keep::Everything, None).await.unwrap();
            rounds += 1;
            assert_eq!(ask(&sandbox).await, (first + rounds).to_string());
        }
        sandbox.pause(Keep::Everything).await.unwrap();
        (sandbox, first + rounds + 1)
    };
    let paused = join_all([fork_one(&source).await, source].map(churn)).await;
    lose_cache(server);
    for (sandbox, count) in paused {
        sandbox.resume(Keep::Everything, None).await.unwrap();
        assert_eq!(ask(&sandbox).await, count.to_string());
    }

    let held = team_chunks(server).len();
    for sandbox in server.client().list(&Filter::default()).await.unwrap() {
        sandbox.kill().await.unwrap();
    }
    let is_empty = async || team_chunks(server).is_empty().then_some(());
    eventually(&format!("all {held} chunks to be freed"), is_empty).await;
}

fn objects(server: &Berth) -> PathBuf {
    server.data_dir().join("objects")
}

pub fn lose_cache(server: &Berth) {
    fs::remove_dir_all(server.data_dir().join("host/snapshot-cache")).unwrap();
}

fn team_chunks(server: &Berth) -> Vec<PathBuf> {
    let paths = |dir| {
        fs::read_dir(dir)
            .unwrap()
            .map(|entry| entry.unwrap().path())
    };
    let scopes = paths(objects(server).join("chunks"));
    scopes
        .filter(|scope| !scope.ends_with("built-in"))
        .flat_map(paths)
        .collect()
}
