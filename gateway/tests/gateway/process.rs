use std::fs;
use std::path::Path;

use berth_gateway::{Gateway, GatewayError};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::client::echoes;
use crate::rig::{Rig, Terms, egress, eventually};

fn wildcard() -> Terms {
    let operator = "private_ranges_allowed = ['127.0.0.9/32']";
    Terms {
        operator,
        ..egress("default = ['*.internal.test:2222']")
    }
}

fn signal_child(rig: &Rig, signal: Signal) -> u32 {
    let child = rig.gateway().process_id().unwrap();
    kill(Pid::from_raw(child.try_into().unwrap()), signal).unwrap();
    child
}

#[tokio::test]
async fn every_thread_of_the_child_is_confined() {
    let rig = Rig::start(egress("default = ['*']")).await;
    rig.get("http://api.test/").await.expect(200, "ok");
    let child = rig.gateway().process_id().unwrap();
    for thread in fs::read_dir(format!("/proc/{child}/task")).unwrap() {
        let status = fs::read_to_string(thread.unwrap().path().join("status")).unwrap();
        for line in [
            "Uid:\t65530\t65530\t65530",
            "Gid:\t65530\t65530",
            "CapPrm:\t0000000000000000",
            "NoNewPrivs:\t1",
            "Seccomp:\t2",
        ] {
            assert!(status.contains(line), "{line} in {status}");
        }
    }
    // The kernel hands these files to root when a process is not dumpable.
    let memory = fs::metadata(format!("/proc/{child}/mem")).unwrap();
    assert_eq!(std::os::unix::fs::MetadataExt::uid(&memory), 0);
}

#[tokio::test]
async fn a_killed_child_is_replaced_and_cached_answers_stay_right() {
    let rig = Rig::start(wildcard()).await;
    let cached = rig.resolve("db.internal.test").await.to_string();
    let mut before = rig.greeted(&cached).await.unwrap();
    signal_child(&rig, Signal::SIGKILL);
    assert!(!echoes(&mut before).await);
    assert!(rig.greeted(&cached).await.is_some());
}

#[tokio::test]
async fn a_frozen_child_is_replaced_with_the_rules_that_it_missed() {
    let rig = Rig::start(egress("default = ['other.test:2222']")).await;
    let mut before = rig.greeted("other.test").await.unwrap();
    let frozen = signal_child(&rig, Signal::SIGSTOP);
    // Threads stop one by one, and one that still ran would take the update.
    eventually("every thread has stopped", || {
        let threads = fs::read_dir(format!("/proc/{frozen}/task"))
            .into_iter()
            .flatten()
            .flatten();
        let mut states =
            threads.filter_map(|thread| fs::read_to_string(thread.path().join("status")).ok());
        states
            .all(|status| status.contains("State:\tT"))
            .then_some(())
    })
    .await;
    rig.update(egress("default = ['api.test']")).await;
    assert!(!Path::new(&format!("/proc/{frozen}")).exists());
    assert!(!echoes(&mut before).await);
    rig.get("https://api.test/").await.expect(200, "ok");
}

#[tokio::test]
async fn without_its_parent_nothing_leaves_and_a_new_parent_knows_the_old_answers() {
    let mut rig = Rig::start(wildcard()).await;
    let cached = rig.resolve("db.internal.test").await.to_string();
    let child = format!("/proc/{}", rig.gateway().process_id().unwrap());
    rig.stop_gateway();
    eventually("the child has ended", || {
        (!Path::new(&child).exists()).then_some(())
    })
    .await;
    assert!(rig.greeted(&cached).await.is_none());
    rig.start_gateway().await;
    assert!(rig.greeted(&cached).await.is_some());
}

#[tokio::test]
async fn a_reset_leaves_the_sandbox_attached_and_a_detach_leaves_nothing() {
    let rig = Rig::start(wildcard()).await;
    let mut first = rig.greeted("db.internal.test").await.unwrap();
    rig.gateway().reset_connections(&rig.sandbox).await;
    assert!(!echoes(&mut first).await);

    let mut second = rig.greeted("db.internal.test").await.unwrap();
    rig.gateway().detach(&rig.sandbox).await;
    assert!(!echoes(&mut second).await);
    eventually("the sockets are closed", || rig.namespaces.sockets()).await;
    assert_eq!(
        fs::read_dir(rig.folder.path().join("answers-v1"))
            .unwrap()
            .count(),
        0
    );
    let late = rig
        .gateway()
        .update(&rig.sandbox, Default::default(), Vec::new())
        .await;
    assert!(matches!(late, Err(GatewayError::NotAttached(_))));
}

#[tokio::test]
async fn an_extra_root_that_is_no_certificate_stops_the_start() {
    let rig = Rig::start(Terms::default()).await;
    let mut config = rig.config();
    let path = rig.folder.path().join("corp.pem");
    fs::write(&path, "not a certificate").unwrap();
    config.egress.extra_roots = vec![path];
    let error = Gateway::start(config, rig.host.clone())
        .await
        .err()
        .unwrap();
    assert!(
        error
            .to_string()
            .contains("corp.pem holds no PEM certificate"),
        "{error}"
    );
}
