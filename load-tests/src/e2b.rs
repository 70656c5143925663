//! The requests that E2B's SDK sends, without the cost of its own interpreter.

use std::collections::HashSet;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::{Buf, BufMut, BytesMut};
use reqwest::{Body, Client, Method, RequestBuilder, Response};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use crate::probe::{Probe, Ran};

const ENVD_PORT: &str = "49983";
const INTERPRETER_PORT: &str = "49999";
/// Ends what an interrupted run leaves on another's server.
const LIFETIME_SECONDS: u32 = 1800;
const FRAME_HEADER_BYTES: usize = 5;
const LAST_FRAME_FLAG: u8 = 2;

pub struct E2b {
    http: Client,
    url: String,
    key: String,
    pub template: String,
    pub sandbox_url: Option<String>,
    /// Created here and not yet killed.
    alive: Mutex<HashSet<String>>,
}

#[derive(Deserialize)]
pub struct Sandbox {
    #[serde(rename = "sandboxID")]
    pub id: String,
    #[serde(rename = "envdAccessToken")]
    access_token: Option<String>,
    domain: Option<String>,
}

impl E2b {
    pub fn new(url: &str, key: &str) -> Result<Self> {
        Ok(Self {
            http: Client::builder().no_proxy().build()?,
            url: url.trim_end_matches('/').to_owned(),
            key: key.to_owned(),
            template: "base".into(),
            sandbox_url: None,
            alive: Mutex::default(),
        })
    }

    pub async fn create(&self, network: Option<Value>) -> Result<Sandbox> {
        self.create_from(&self.template, network).await
    }

    pub async fn create_from(&self, template: &str, network: Option<Value>) -> Result<Sandbox> {
        let mut body = json!({"templateID": template, "timeout": LIFETIME_SECONDS});
        if let Some(network) = network {
            body["network"] = network;
        }
        let request = self.control(Method::POST, "/v2/sandboxes").json(&body);
        let sandbox: Sandbox = send(request).await?.json().await?;
        self.alive.lock().await.insert(sandbox.id.clone());
        Ok(sandbox)
    }

    pub async fn kill(&self, sandbox: &Sandbox) -> Result<()> {
        self.kill_by_id(&sandbox.id).await
    }

    /// Tries every sandbox that was created here, and gives the first failure.
    pub async fn kill_all(&self) -> Result<()> {
        let alive = self.alive.lock().await.clone();
        let kills = futures::future::join_all(alive.iter().map(|id| self.kill_by_id(id)));
        kills.await.into_iter().collect()
    }

    async fn kill_by_id(&self, id: &str) -> Result<()> {
        send(self.control(Method::DELETE, &format!("/sandboxes/{id}"))).await?;
        self.alive.lock().await.remove(id);
        Ok(())
    }

    /// Gives the standard output of a command, which must succeed.
    pub async fn run(&self, sandbox: &Sandbox, program: &str, args: &[&str]) -> Result<String> {
        Ok(self.start(sandbox, program, args).await?.stdout)
    }

    pub async fn probe(&self, sandbox: &Sandbox, probe: &Probe) -> Result<Ran> {
        probe.check(self.start(sandbox, probe.program, probe.args).await?)
    }

    async fn start(&self, sandbox: &Sandbox, program: &str, args: &[&str]) -> Result<Ran> {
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
        let events = send(request.body(frame)).await?;
        follow(events)
            .await
            .with_context(|| format!("run {program}"))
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

    /// Posts to the code interpreter, and gives its whole answer.
    pub async fn interpreter(&self, sandbox: &Sandbox, path: &str, body: &Value) -> Result<String> {
        let request = self.to_port(INTERPRETER_PORT, Method::POST, path, sandbox);
        Ok(send(request.json(body)).await?.text().await?)
    }

    fn control(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.http.request(method, format!("{}{path}", self.url));
        request.header("X-API-Key", &self.key)
    }

    fn envd(&self, method: Method, path: &str, sandbox: &Sandbox) -> RequestBuilder {
        self.to_port(ENVD_PORT, method, path, sandbox)
    }

    fn to_port(&self, port: &str, method: Method, path: &str, sandbox: &Sandbox) -> RequestBuilder {
        let origin = match (&self.sandbox_url, &sandbox.domain) {
            (Some(url), _) => url.trim_end_matches('/').to_owned(),
            (None, Some(domain)) if self.url.starts_with("https:") => {
                format!("https://{port}-{}.{domain}", sandbox.id)
            }
            (None, _) => self.url.clone(),
        };
        let request = (self.http.request(method, origin + path))
            .header("E2b-Sandbox-Id", &sandbox.id)
            .header("E2b-Sandbox-Port", port);
        match &sandbox.access_token {
            Some(token) => request.header("X-Access-Token", token),
            None => request,
        }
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

/// Reads a command's events as they come.
async fn follow(mut events: Response) -> Result<Ran> {
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    let (mut unread, mut first_output) = (BytesMut::new(), None);
    loop {
        let Some((flag, message)) = take_frame(&mut unread) else {
            unread.put(events.chunk().await?.context("the stream was cut")?);
            continue;
        };
        let (now, message) = (Instant::now(), serde_json::from_slice::<Value>(&message)?);
        if flag == LAST_FRAME_FLAG {
            bail!("the command did not end: {message}");
        }
        for (name, kept) in [("stdout", &mut stdout), ("stderr", &mut stderr)] {
            if let Some(data) = message["event"]["data"][name].as_str() {
                STANDARD.decode_vec(data, kept)?;
                first_output.get_or_insert(now);
            }
        }
        if let Some(end) = message["event"].get("end") {
            let succeeded = end["exitCode"].as_i64().unwrap_or(0) == 0;
            ensure!(succeeded, "{end}: {}", String::from_utf8_lossy(&stderr));
            // Only a connection that was read to its end is used again.
            events.bytes().await?;
            return Ok(Ran {
                stdout: String::from_utf8(stdout)?,
                first_output: first_output.unwrap_or(now),
                ended: now,
            });
        }
    }
}

/// Gives the flag and the message of the first frame, once all of it is there.
fn take_frame(unread: &mut BytesMut) -> Option<(u8, BytesMut)> {
    let mut header = unread.get(..FRAME_HEADER_BYTES)?;
    let (flag, length) = (header.get_u8(), header.get_u32() as usize);
    if unread.len() < FRAME_HEADER_BYTES + length {
        return None;
    }
    unread.advance(FRAME_HEADER_BYTES);
    Some((flag, unread.split_to(length)))
}
