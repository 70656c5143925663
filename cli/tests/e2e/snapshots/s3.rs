//! Snapshots in a real S3 server.

use std::net::TcpListener;
use std::process::Stdio;

use berth_sdk::Keep;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;
use tempfile::TempDir;
use tokio::process::{Child, Command};

use super::{COUNTER, ask, create, serve};
use crate::harness::{Berth, eventually};

struct Seaweed {
    server: Child,
    endpoint: String,
    _dir: TempDir,
}

impl Seaweed {
    async fn start() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let identities = json!({ "identities": [{
            "name": "berth",
            "credentials": [{ "accessKey": "test-key", "secretKey": "test-secret" }],
            "actions": ["Admin", "Read", "Write", "List"],
        }] });
        std::fs::write(dir.path().join("s3.json"), identities.to_string()).unwrap();
        let mut weed = Command::new("weed");
        weed.args(["server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"])
            .args([
                "-master.telemetry=false",
                "-master.volumeSizeLimitMB=256",
                "-volume.max=32",
            ])
            .args(["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"]);
        let mut listeners = Vec::new();
        for role in ["master", "volume", "filer", "s3"] {
            for flag in ["port.grpc", "port"] {
                let listener = TcpListener::bind("127.0.0.1:0").unwrap();
                weed.arg(format!(
                    "-{role}.{flag}={}",
                    listener.local_addr().unwrap().port()
                ));
                listeners.push(listener);
            }
        }
        let endpoint = format!("http://{}", listeners.last().unwrap().local_addr().unwrap());
        drop(listeners);
        weed.current_dir(&dir)
            .stderr(Stdio::null())
            .kill_on_drop(true);
        let server = weed.spawn().unwrap();
        let put = async |path: &str| {
            let mut curl = Command::new("curl");
            curl.args(["-sf", "-X", "PUT", "--aws-sigv4", "aws:amz:us-east-1:s3"])
                .args(["--user", "test-key:test-secret", "--max-time", "30"])
                .args(["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"])
                .args(path.contains('/').then_some("-dready"))
                .arg(format!("{endpoint}/{path}"));
            curl.output().await.unwrap().status.success().then_some(())
        };
        eventually("the bucket to be made", async || put("bucket").await).await;
        // It takes objects only once its volume server has joined.
        eventually("an object to be taken", async || put("bucket/ready").await).await;
        Self {
            server,
            endpoint,
            _dir: dir,
        }
    }

    fn signal(&self, signal: Signal) {
        kill(
            Pid::from_raw(self.server.id().unwrap().cast_signed()),
            signal,
        )
        .unwrap();
    }
}

#[tokio::test]
async fn a_store_that_times_out_once_blocks_neither_resume_nor_kill() {
    let store = Seaweed::start().await;
    let server = Berth::private(&format!(
        "[objects]\nurl = 's3://bucket/prefix'\nendpoint = '{}'\n\
         access_key_id = 'test-key'\nsecret_access_key = 'test-secret'\n",
        store.endpoint
    ))
    .await;
    let sandbox = create(&server).await;
    serve(&sandbox, COUNTER).await;
    sandbox.pause(Keep::Everything).await.unwrap();
    super::faults::lose_cache(&server);

    store.signal(Signal::SIGSTOP);
    let error = sandbox.resume(Keep::Everything, None).await.unwrap_err();
    assert!(
        error.to_string().contains("the object store failed"),
        "{error}"
    );
    store.signal(Signal::SIGCONT);
    sandbox.resume(Keep::Everything, None).await.unwrap();
    assert_eq!(ask(&sandbox).await, "2");

    sandbox.pause(Keep::Everything).await.unwrap();
    store.signal(Signal::SIGSTOP);
    sandbox.kill().await.unwrap();
}
