//! Snapshots in a real S3 server.

use berth_sdk::Keep;
use berth_test_fleet::Seaweed;
use nix::sys::signal::Signal;

use super::{COUNTER, ask, create, serve};
use crate::harness::Berth;

#[tokio::test]
async fn a_store_that_times_out_once_blocks_neither_resume_nor_kill() {
    let store = Seaweed::on_loopback().await.unwrap();
    let server = Berth::private(&store.config()).await;
    let sandbox = create(&server).await;
    serve(&sandbox, COUNTER).await;
    sandbox.pause(Keep::Everything).await.unwrap();
    super::faults::lose_cache(&server);

    store.process.signal(Signal::SIGSTOP);
    let error = sandbox.resume(Keep::Everything, None).await.unwrap_err();
    assert!(
        error.to_string().contains("the object store failed"),
        "{error}"
    );
    store.process.signal(Signal::SIGCONT);
    sandbox.resume(Keep::Everything, None).await.unwrap();
    assert_eq!(ask(&sandbox).await, "2");

    sandbox.pause(Keep::Everything).await.unwrap();
    store.process.signal(Signal::SIGSTOP);
    sandbox.kill().await.unwrap();
}
