//! A real S3 server, with one bucket.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Result, ensure};
use berth_host_agent::slot::Namespace;
use berth_snapshotter::ObjectsConfig;
use object_store::ObjectStore;
use serde_json::json;
use tempfile::TempDir;

use crate::process::{Process, User, command, run, until};

const URL: &str = "s3://bucket/prefix";
const KEY: &str = "test-key";
const SECRET: &str = "test-secret";

pub struct Seaweed {
    pub process: Process,
    pub(crate) address: SocketAddr,
    _dir: TempDir,
}

impl Seaweed {
    pub async fn on_loopback() -> Result<Self> {
        let own = Namespace::open(Path::new("/proc/self/ns/net"))?;
        Self::start(&std::env::temp_dir(), Arc::new(own), Ipv4Addr::LOCALHOST).await
    }

    pub(crate) async fn start(
        parent: &Path,
        namespace: Arc<Namespace>,
        ip: Ipv4Addr,
    ) -> Result<Self> {
        let dir = tempfile::tempdir_in(parent)?;
        let identities = json!({ "identities": [{
            "name": "berth",
            "credentials": [{ "accessKey": KEY, "secretKey": SECRET }],
            "actions": ["Admin", "Read", "Write", "List"],
        }] });
        std::fs::write(dir.path().join("s3.json"), identities.to_string())?;
        let mut weed = command("weed", User::Root);
        weed.args([
            "server",
            "-dir=.",
            &format!("-ip={ip}"),
            &format!("-ip.bind={ip}"),
        ]);
        weed.args([
            "-master.telemetry=false",
            "-master.volumeSizeLimitMB=1024",
            "-volume.max=32",
        ]);
        weed.args(["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"]);
        let (mut held, mut port) = (Vec::new(), 0);
        for role in ["master", "volume", "filer", "s3"] {
            for flag in ["port.grpc", "port"] {
                let listener = namespace.within(|| TcpListener::bind((ip, 0)))?;
                port = listener.local_addr()?.port();
                weed.arg(format!("-{role}.{flag}={port}"));
                held.push(listener);
            }
        }
        drop(held);
        weed.current_dir(&dir);
        let process = Process::spawn(weed, Some(namespace.clone()), &dir.path().join("log"))?;

        let endpoint = format!("http://{ip}:{port}");
        // It takes objects only once its volume server has joined.
        for path in ["bucket", "bucket/ready"] {
            let mut curl = Command::new("curl");
            curl.args([
                "-sf",
                "--noproxy",
                "*",
                "-X",
                "PUT",
                "--aws-sigv4",
                "aws:amz:us-east-1:s3",
            ]);
            curl.args(["--user", &format!("{KEY}:{SECRET}"), "--max-time", "30"]);
            curl.args(["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]);
            curl.args(path.contains('/').then_some("-dready"));
            curl.arg(format!("{endpoint}/{path}"));
            let put = async || {
                ensure!(
                    process.is_running(),
                    "SeaweedFS's `weed` is not on PATH, or has ended"
                );
                Ok(run(&mut curl, &namespace).is_ok())
            };
            until("SeaweedFS to take objects", put).await?;
        }
        Ok(Self {
            process,
            address: (ip, port).into(),
            _dir: dir,
        })
    }

    /// The `[objects]` table that leads here.
    pub fn config(&self) -> String {
        Self::config_at(self.address)
    }

    pub(crate) fn open_at(address: &str) -> Result<Arc<dyn ObjectStore>> {
        let config = ObjectsConfig {
            url: Some(URL.into()),
            endpoint: Some(format!("http://{address}")),
            access_key_id: Some(KEY.into()),
            secret_access_key: Some(SECRET.into()),
            ..ObjectsConfig::default()
        };
        Ok(config.open(Path::new(""))?)
    }

    pub(crate) fn config_at(address: SocketAddr) -> String {
        format!(
            "[objects]\nurl = '{URL}'\nendpoint = 'http://{address}'\n\
             access_key_id = '{KEY}'\nsecret_access_key = '{SECRET}'\n"
        )
    }
}
