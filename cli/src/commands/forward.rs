//! `forward`: a web application in a sandbox, for the browser on this machine.
//!
//! It is served under a random name below `localhost`. Other users of this machine and other pages
//! cannot guess that name, and the browser sends it no cookie of a console on `127.0.0.1`.

use std::net::Ipv4Addr;
use std::num::NonZeroU16;
use std::time::Duration;

use anyhow::{Context, Result};
use berth_sdk::{Client, Sandbox};
use clap::Args;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::output::Output;

const MAX_CONNECTIONS: usize = 256;
const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_HEADERS: usize = 128;
const HEAD_WAIT: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct Forward {
    /// Its ID or name
    sandbox: String,
    /// The port in the sandbox. The desktop template's VS Code is on 49998
    port: NonZeroU16,
    /// The port on this machine; any free one by default
    #[arg(long, value_name = "PORT")]
    local_port: Option<u16>,
}

impl Forward {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let (sandbox, port) = (client.get(&self.sandbox).await?, self.port.get());
        // A closed port is better reported here than in the browser.
        sandbox.tunnel(port).await?;
        let wanted = self.local_port.unwrap_or_default();
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, wanted)).await;
        let listener = listener.with_context(|| format!("cannot listen on port {wanted}"))?;
        let local_port = listener.local_addr()?.port();
        let name = format!("{:032x}.localhost", rand::random::<u128>());
        let url = format!("http://{name}:{local_port}/");
        output.item(&json!({ "url": url }), &url)?;

        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => {
                    let (browser, _) = accepted.context("cannot accept a connection")?;
                    connections.spawn(serve(browser, name.clone(), sandbox.clone(), port));
                }
                // The browser shows what went wrong with a connection.
                Some(_) = connections.join_next() => {}
            }
        }
    }
}

/// Only the first request is checked, since whoever sent it knows the name.
async fn serve(mut browser: TcpStream, name: String, sandbox: Sandbox, port: u16) -> Result<()> {
    browser.set_nodelay(true)?;
    let mut received = Vec::new();
    let asked_name = timeout(HEAD_WAIT, read_host_name(&mut browser, &mut received)).await??;
    // Hashes compare in constant time.
    if blake3::hash(asked_name.as_bytes()) != blake3::hash(name.as_bytes()) {
        let advice = "use the address that `berth forward` printed";
        return refuse(browser, "403 Forbidden", advice).await;
    }
    match sandbox.tunnel(port).await {
        Ok(tunnel) => {
            let (input, output) = browser.split();
            let input = received.as_slice().chain(input);
            Ok(tunnel.carry(input, output).await?)
        }
        Err(error) => refuse(browser, "502 Bad Gateway", &error.to_string()).await,
    }
}

/// Empty if the request names no host.
async fn read_host_name(browser: &mut TcpStream, received: &mut Vec<u8>) -> Result<String> {
    loop {
        anyhow::ensure!(received.len() < MAX_HEAD_BYTES, "the head is too long");
        anyhow::ensure!(browser.read_buf(received).await? > 0, "the head is cut off");
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        if request.parse(received)?.is_complete() {
            let mut headers = request.headers.iter();
            let host = headers.find(|header| header.name.eq_ignore_ascii_case("host"));
            let host = String::from_utf8_lossy(host.map_or(&[][..], |header| header.value));
            return Ok(host.split(':').next().unwrap_or_default().to_owned());
        }
    }
}

async fn refuse(mut browser: TcpStream, status: &str, message: &str) -> Result<()> {
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; charset=utf-8\r\n\
         X-Content-Type-Options: nosniff\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{message}",
        message.len()
    );
    Ok(browser.write_all(response.as_bytes()).await?)
}
