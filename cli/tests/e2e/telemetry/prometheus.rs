//! A real Prometheus that scrapes one target.

use std::net::TcpListener;
use std::process::Stdio;

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::harness::{PATIENCE, eventually};

pub struct Prometheus {
    address: String,
    _server: Child,
    _dir: TempDir,
}

impl Prometheus {
    pub fn scraping(target: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let config = json!({ "scrape_configs": [{
            "job_name": "berth",
            "scrape_interval": "1s",
            "static_configs": [{ "targets": [target] }],
        }] });
        std::fs::write(dir.path().join("prometheus.yml"), config.to_string()).unwrap();
        let free = TcpListener::bind("127.0.0.1:0").unwrap().local_addr();
        let address = free.unwrap().to_string();
        let mut server = Command::new("prometheus");
        server.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
        server.args(["--web.listen-address", &address]);
        server.current_dir(&dir).stderr(Stdio::null());
        Self {
            address,
            _server: server.kill_on_drop(true).spawn().unwrap(),
            _dir: dir,
        }
    }

    /// Waits until a PromQL expression has a result.
    pub async fn sees(&self, expression: &str) {
        let http = reqwest::Client::builder().no_proxy().timeout(PATIENCE);
        let http = http.tls_certs_only([]).build().unwrap();
        eventually(expression, async || {
            let query = http.get(format!("http://{}/api/v1/query", self.address));
            let answer = query.query(&[("query", expression)]).send().await.ok()?;
            let answer: Value = answer.json().await.ok()?;
            answer["data"]["result"].get(0).map(drop)
        })
        .await;
    }
}
