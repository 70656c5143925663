//! The requests that E2B's SDK sends, without the cost of its own interpreter.

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::{Buf, BufMut, Bytes};
use reqwest::{Body, Client, Method, RequestBuilder, Response};
use serde::Deserialize;
use serde_json::{Value, json};

const ENVD_PORT: &str = "49983";
const LAST_FRAME_FLAG: u8 = 2;

pub struct E2b {
    http: Client,
    url: String,
    key: String,
}

#[derive(Deserialize)]
pub struct Sandbox {
    #[serde(rename = "sandboxID")]
    pub id: String,
    #[serde(rename = "envdAccessToken")]
    access_token: String,
}

impl E2b {
    pub fn new(url: &str, key: &str) -> Result<Self> {
        let http = Client::builder().no_proxy().build()?;
        let (url, key) = (url.to_owned(), key.to_owned());
        Ok(Self { http, url, key })
    }

    pub async fn create(&self, network: Option<Value>) -> Result<Sandbox> {
        let mut body =
            json!({"templateID": "base", "timeout": 3600, "metadata": {}, "envVars": {}});
        if let Some(network) = network {
            body["network"] = network;
        }
        let request = self.control(Method::POST, "/v2/sandboxes").json(&body);
        Ok(send(request).await?.json().await?)
    }

    pub async fn kill(&self, sandbox: &Sandbox) -> Result<()> {
        let path = format!("/sandboxes/{}", sandbox.id);
        send(self.control(Method::DELETE, &path)).await.map(drop)
    }

    /// Gives the standard output of a command, which must succeed.
    pub async fn run(&self, sandbox: &Sandbox, program: &str, args: &[&str]) -> Result<String> {
        let start = json!({"process": {"cmd": program, "args": args}, "stdin": false}).to_string();
        let mut frame = vec![0];
        frame.put_u32(start.len().try_into()?);
        frame.put(start.as_bytes());
        let request = self
            .envd(Method::POST, "/process.Process/Start", sandbox)
            .header("Content-Type", "application/connect+json")
            .header("Connect-Protocol-Version", "1")
            .header("Connect-Timeout-Ms", "600000")
            .header("Keepalive-Ping-Interval", "50");
        let frames = send(request.body(frame)).await?.bytes().await?;
        output(frames).with_context(|| format!("{program} {args:?}"))
    }

    pub async fn upload(&self, sandbox: &Sandbox, path: &str, content: Body) -> Result<()> {
        let request = self
            .envd(Method::POST, "/files", sandbox)
            .query(&[("path", path)]);
        let request = request.header("Content-Type", "application/octet-stream");
        send(request.body(content)).await.map(drop)
    }

    pub async fn download(&self, sandbox: &Sandbox, path: &str) -> Result<Response> {
        send(
            self.envd(Method::GET, "/files", sandbox)
                .query(&[("path", path)]),
        )
        .await
    }

    fn control(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.http.request(method, format!("{}{path}", self.url));
        request.header("X-API-Key", &self.key)
    }

    fn envd(&self, method: Method, path: &str, sandbox: &Sandbox) -> RequestBuilder {
        self.http
            .request(method, format!("{}{path}", self.url))
            .header("E2b-Sandbox-Id", &sandbox.id)
            .header("E2b-Sandbox-Port", ENVD_PORT)
            .header("X-Access-Token", &sandbox.access_token)
    }
}

async fn send(request: RequestBuilder) -> Result<Response> {
    let response = request.send().await?;
    let (status, path) = (response.status(), response.url().path().to_owned());
    ensure!(
        status.is_success(),
        "{path}: {status}: {}",
        response.text().await?
    );
    Ok(response)
}

fn output(mut frames: Bytes) -> Result<String> {
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    loop {
        let (flag, length) = (frames.try_get_u8()?, frames.try_get_u32()? as usize);
        ensure!(length <= frames.len(), "a frame was cut short");
        let message: Value = serde_json::from_slice(&frames.split_to(length))?;
        if flag == LAST_FRAME_FLAG {
            bail!("the command did not end: {message}");
        }
        for (name, kept) in [("stdout", &mut stdout), ("stderr", &mut stderr)] {
            if let Some(data) = message["event"]["data"][name].as_str() {
                STANDARD.decode_vec(data, kept)?;
            }
        }
        if let Some(end) = message["event"].get("end") {
            let succeeded = end["exitCode"].as_i64().unwrap_or(0) == 0;
            ensure!(succeeded, "{end}: {}", String::from_utf8_lossy(&stderr));
            return Ok(String::from_utf8(stdout)?);
        }
    }
}
