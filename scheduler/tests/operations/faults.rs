//! Writes that arrive late, and parts that fall silent.

use std::path::{Path, PathBuf};
use std::time::Duration;

use berth_model::{Sandbox, SnapshotId, State};
use berth_proto::host::HostReport;
use berth_scheduler::{Error, ErrorKind, NewSandbox, Resume};
use berth_snapshotter::{ChunkHash, Scope, chunk_path, manifest_path};
use berth_store::Written;
use futures::future::join_all;
use object_store::ObjectStoreExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tonic::Status;

use crate::rig::{Rig, assert_fails, until};

const HASH: [u8; 32] = [9; 32];

impl Rig {
    async fn pause(&self, sandbox: &Sandbox) -> Result<Sandbox, Error> {
        (self
            .scheduler
            .pause(&self.caller, sandbox.id.as_str(), true))
        .await
    }

    async fn abandon_last_pause(&self) -> usize {
        let abandoned_pauses = vec![self.host.script().last_snapshot.clone()];
        let report = HostReport {
            abandoned_pauses,
            ..self.host.compose_report()
        };
        self.host.send(report).await.kill.len()
    }

    /// Gives the chunk's serial, and whether a writer could count on it.
    async fn pin(&self, snapshot: SnapshotId) -> (u64, bool) {
        let (store, hashes) = (self.scheduler.store(), [HASH.to_vec()]);
        let pins = store.pin_chunks(snapshot, &hashes, &[1]).await;
        let pin = pins.unwrap().unwrap()[0];
        (pin.serial, pin.stored)
    }

    async fn count(&self, statement: &'static str) -> i64 {
        let count = sqlx::query_scalar(statement);
        count.fetch_one(&self.db).await.unwrap()
    }
}

#[tokio::test]
async fn a_pause_is_not_recorded_once_its_host_has_let_the_sandbox_run_on() {
    let rig = Rig::fleet().await;
    let sandbox = rig.sandbox().await;
    let stall = rig.host.snapshot_gate.write().await;
    let run_on = async {
        until("the snapshot", async || {
            rig.host.script().snapshots_taken == 1
        })
        .await;
        assert_eq!(rig.abandon_last_pause().await, 0);
        drop(stall);
    };
    let (late, ()) = tokio::join!(rig.pause(&sandbox), run_on);
    assert_fails(late, ErrorKind::Unavailable, "took too long");
    assert_eq!(rig.get(&sandbox).await.unwrap().state(), State::Running);
    assert!(rig.host.held(&sandbox).is_some());

    let paused = rig.pause(&sandbox).await.unwrap();
    let newest = rig.host.script().last_snapshot.parse().ok();
    assert_eq!(paused.snapshot, newest);
}

#[tokio::test]
async fn a_host_that_abandons_a_recorded_pause_must_end_the_sandbox() {
    let rig = Rig::fleet().await;
    let sandbox = rig.sandbox().await;
    rig.host.report().await;
    rig.host.script().refusal = Some(Status::unavailable("it misses the verdict"));
    rig.pause(&sandbox).await.unwrap();
    rig.host.script().refusal = None;
    assert_eq!(rig.abandon_last_pause().await, 1);

    rig.scheduler.collect_garbage().await.unwrap();
    let resume = (rig.scheduler).resume(&rig.caller, sandbox.id.as_str(), Resume::default());
    assert!(resume.await.unwrap().resumed);
}

#[tokio::test]
async fn a_fork_that_may_have_started_is_tried_on_no_other_host() {
    let rig = Rig::fleet().await;
    let source = rig.sandbox().await;
    rig.host.script().loses_answers = true;
    let other = rig
        .add_host_with(|script| script.loses_answers = true)
        .await;
    let starts = || rig.host.script().starts_asked + other.script().starts_asked;
    let before = starts();

    let forks = rig.scheduler.fork(&rig.caller, source.id.as_str(), 1, None);
    forks.await.unwrap().remove(0).unwrap_err();
    assert_eq!((starts(), rig.rows().await), (before + 1, 1));
    // An empty sandbox does nothing until it is handed over.
    rig.create(NewSandbox::default()).await.unwrap_err();
    assert_eq!(starts(), before + 3);
}

#[tokio::test]
async fn only_lost_data_makes_a_snapshots_chunks_suspect() {
    let rig = Rig::fleet().await;
    let paused = rig.pause(&rig.sandbox().await).await.unwrap();
    let (store, snapshot) = (rig.scheduler.store(), paused.snapshot.unwrap());
    rig.pin(snapshot).await;
    let stored = store.commit_snapshot(snapshot, Written::default());
    assert!(stored.await.unwrap());

    for (refusal, is_trusted) in [
        (Status::internal("a bug"), true),
        (Status::unknown("a crash"), true),
        (Status::unavailable("the store is away"), true),
        (Status::data_loss("a chunk is missing"), false),
    ] {
        rig.host.script().refusal = Some(refusal.clone());
        let resume = (rig.scheduler).resume(&rig.caller, paused.id.as_str(), Resume::default());
        assert!(resume.await.is_err());
        assert_eq!(rig.pin(snapshot).await.1, is_trusted, "{refusal}");
    }
}

#[tokio::test]
async fn an_upload_that_lands_after_its_snapshot_was_collected_is_deleted() {
    let rig = Rig::fleet().await;
    let (store, team, snapshot) = (rig.scheduler.store(), rig.caller.team, SnapshotId::random());
    let kept = Duration::from_secs(600);
    store.begin_snapshot(team, snapshot, kept).await.unwrap();
    let (serial, _) = rig.pin(snapshot).await;
    store.release_snapshot(team, snapshot).await.unwrap();
    let collect_until = async |statement, count| {
        until("the collector", async || {
            rig.scheduler.collect_garbage().await.unwrap();
            rig.count(statement).await == count
        })
        .await;
    };
    collect_until("SELECT count(*) FROM dead_chunks WHERE NOT again", 1).await;
    collect_until("SELECT count(*) FROM dead_manifests WHERE NOT again", 1).await;

    let objects = &rig.config.objects;
    let chunk = chunk_path(Scope::Team(team), ChunkHash(HASH), serial);
    let late = [chunk, manifest_path(snapshot)];
    for path in &late {
        objects.put(path, "late".into()).await.unwrap();
    }
    rig.sql("UPDATE dead_chunks SET due_at = now(); UPDATE dead_manifests SET due_at = now()")
        .await;
    collect_until("SELECT count(*) FROM dead_chunks", 0).await;
    collect_until("SELECT count(*) FROM dead_manifests", 0).await;
    for path in &late {
        objects.head(path).await.unwrap_err();
    }
}

#[tokio::test]
async fn a_volumes_image_that_its_deletion_missed_is_deleted_later() {
    let rig = Rig::fleet().await;
    let away = rig.add_host_with(|_| {}).await;
    let volume = rig.scheduler.create_volume(&rig.caller, "data", None).await;
    let id = volume.unwrap().id.to_string();
    (rig.scheduler.remove_volume(&rig.caller, &id).await).unwrap();
    // As after a format that was slow, and on a host that was out of touch.
    for host in [&rig.host, &away] {
        host.script().volumes.insert(id.clone());
    }
    let sweep_until = async |statement| {
        until("a sweep", async || {
            tokio::join!(rig.host.report(), away.report());
            rig.sql("UPDATE dead_volumes SET due_at = now()").await;
            rig.scheduler.clone().sweep_volumes().await.unwrap();
            rig.count(statement).await == 0
        })
        .await;
    };

    away.script().refusal = Some(Status::unavailable("it is away"));
    sweep_until("SELECT count(*) FROM dead_volumes WHERE cardinality(unconfirmed) > 1").await;
    assert!(rig.host.script().volumes.is_empty());
    away.script().refusal = None;
    sweep_until("SELECT count(*) FROM dead_volumes").await;
    assert!(away.script().volumes.is_empty());
}

/// Passes connections on to Postgres. One that has met `silent` stays open, and silent for good.
fn relay(folder: &Path, postgres: PathBuf, silent: watch::Receiver<bool>) {
    let listener = UnixListener::bind(folder.join(postgres.file_name().unwrap())).unwrap();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let (postgres, mut silent) = (postgres.clone(), silent.clone());
            tokio::spawn(async move {
                let mut server = UnixStream::connect(postgres).await.unwrap();
                tokio::select! {
                    biased;
                    _ = silent.wait_for(|silent| *silent) => {}
                    _ = tokio::io::copy_bidirectional(&mut client, &mut server) => return,
                }
                drop(server);
                std::future::pending::<()>().await;
            });
        }
    });
}

#[tokio::test]
async fn a_silent_postgres_fails_calls_and_its_dead_connections_are_replaced() {
    let (rig, folder) = (Rig::new().await, tempfile::tempdir().unwrap());
    let options = rig.db.connect_options();
    let socket = options.get_socket().unwrap().join(".s.PGSQL.5432");
    let silent = watch::Sender::new(false);
    relay(folder.path(), socket, silent.subscribe());
    let (replica, _running) = rig.replica_through(folder.path()).await;
    let calls = || join_all((0..32).map(|_| replica.volumes(&rig.caller)));
    calls().await;

    silent.send_replace(true);
    let refusals = tokio::time::timeout(Duration::from_secs(120), calls()).await;
    for refusal in refusals.expect("calls hang") {
        assert_fails(refusal, ErrorKind::Unavailable, "database is unavailable");
    }
    silent.send_replace(false);
    let all_work = async || calls().await.iter().all(Result::is_ok);
    until("calls to work again", all_work).await;
}
