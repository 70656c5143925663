//! Plain TCP between the benchmark and a program in the guest, from inside the sandbox's namespace.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use berth_host_agent::guest::Link;
use berth_host_agent::slot::Slot;
use berth_proto::wire::GUEST_ADDRESS;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};

use super::{Content, MIB};
use crate::e2b::Sandbox;
use crate::server::Server;

const PEER: &str = include_str!("peer.py");
const PORT: u16 = 7000;
const REDIAL_PAUSE: Duration = Duration::from_millis(20);

pub struct PlainTcp<'a> {
    server: &'a Server,
    sandbox: &'a Sandbox,
    slot: Slot,
}

impl<'a> PlainTcp<'a> {
    pub fn to(server: &'a Server, sandbox: &'a Sandbox) -> Result<Self> {
        let machine = server.machine_of(&sandbox.id)?.spec.id;
        Ok(Self {
            slot: Slot::open(&server.installation()?, &machine)?,
            server,
            sandbox,
        })
    }

    /// In MiB/s. Without a `path` the guest throws the bytes away.
    pub async fn upload(&self, content: &Content, path: Option<&str>) -> Result<f64> {
        self.with_peer("receive", content, path, async |stream| {
            for _ in 0..content.mib {
                stream.write_all(&content.block).await?;
            }
            stream.read_u8().await?;
            Ok(())
        })
        .await
    }

    /// In MiB/s. Without a `path` the guest sends one buffer again and again.
    pub async fn download(&self, content: &Content, path: Option<&str>) -> Result<f64> {
        self.with_peer("send", content, path, async |stream| {
            stream.write_u8(0).await?;
            let (mut buffer, mut left) = (vec![0; MIB], content.bytes());
            while left > 0 {
                let length = stream.read(&mut buffer).await?;
                ensure!(length > 0, "the connection was cut");
                left = left.saturating_sub(length);
            }
            Ok(())
        })
        .await
    }

    /// The clock starts once the peer has greeted, so Python's start is not counted.
    async fn with_peer(
        &self,
        direction: &str,
        content: &Content,
        path: Option<&str>,
        transfer: impl AsyncFnOnce(&mut TcpStream) -> Result<()>,
    ) -> Result<f64> {
        let (port, mib) = (PORT.to_string(), content.mib.to_string());
        let mut args = vec!["-c", PEER, &port, direction, &mib];
        args.extend(path);
        let near = async {
            let mut stream = self.connect().await?;
            stream.read_u8().await?;
            let start = Instant::now();
            transfer(&mut stream).await?;
            Ok(content.speed_since(start))
        };
        let far = self.server.e2b.run(self.sandbox, "python3", &args);
        Ok(tokio::try_join!(near, far)?.0)
    }

    /// Tries until the peer listens. A peer that fails ends the attempt.
    async fn connect(&self) -> Result<TcpStream> {
        loop {
            let socket = self.slot.tcp_socket()?;
            socket.set_nonblocking(true)?;
            let socket = TcpSocket::from_std_stream(socket.into());
            match socket
                .connect(SocketAddr::from((GUEST_ADDRESS, PORT)))
                .await
            {
                Ok(stream) => return Ok(stream),
                Err(_) => tokio::time::sleep(REDIAL_PAUSE).await,
            }
        }
    }
}
