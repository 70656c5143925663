//! Stands between the fleet and its object store, and makes that slow, failing or full.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use berth_host_agent::slot::Namespace;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::network::{BUFFER_BYTES, Relay, prompt};

const DELAY: Duration = Duration::from_secs(2);
/// A client sends a request only after the last answer, so each begins a read.
const REQUESTS: [&[u8]; 5] = [b"GET /", b"HEAD /", b"PUT /", b"POST /", b"DELETE /"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreTrouble {
    /// Each request arrives late, even if its client has given up.
    Slow,
    /// Each request gets a 503.
    Failing,
    /// Writes get a 507. Reads and deletes work.
    Full,
}

pub struct StoreFront {
    trouble: watch::Sender<Option<StoreTrouble>>,
    _relay: Relay,
}

impl StoreFront {
    pub(crate) fn start(listener: TcpListener, switch: Arc<Namespace>, store: SocketAddr) -> Self {
        let (trouble, current) = watch::channel(None);
        let accept = async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                let (socket, current) = (switch.within(TcpSocket::new_v4), current.clone());
                connections.spawn(async move {
                    let server = socket?.connect(store).await?;
                    pass(prompt(client)?, prompt(server)?, current).await
                });
            }
        };
        let _relay = AbortOnDropHandle::new(tokio::spawn(accept));
        Self { trouble, _relay }
    }

    pub fn set(&self, trouble: Option<StoreTrouble>) {
        self.trouble.send_replace(trouble);
    }
}

async fn pass(
    mut client: TcpStream,
    mut server: TcpStream,
    current: watch::Receiver<Option<StoreTrouble>>,
) -> io::Result<()> {
    let (mut asked, mut answered) = (vec![0; BUFFER_BYTES], vec![0; BUFFER_BYTES]);
    loop {
        let bytes = tokio::select! {
            length = client.read(&mut asked) => &asked[..length?],
            length = server.read(&mut answered) => match length? {
                0 => return Ok(()),
                length => {
                    client.write_all(&answered[..length]).await?;
                    continue;
                }
            },
        };
        if bytes.is_empty() {
            return Ok(());
        }
        let is_request = REQUESTS.iter().any(|start| bytes.starts_with(start));
        let trouble = current.borrow().filter(|_| is_request);
        match trouble {
            Some(StoreTrouble::Slow) => tokio::time::sleep(DELAY).await,
            Some(StoreTrouble::Failing) => return refuse(client, "503 Service Unavailable").await,
            Some(StoreTrouble::Full) if bytes.starts_with(b"PUT") => {
                return refuse(client, "507 Insufficient Storage").await;
            }
            _ => {}
        }
        server.write_all(bytes).await?;
    }
}

async fn refuse(mut client: TcpStream, status: &str) -> io::Result<()> {
    let answer = format!("HTTP/1.1 {status}\r\ncontent-length: 0\r\nconnection: close\r\n\r\n");
    client.write_all(answer.as_bytes()).await?;
    // Closing with its body unread would reset the connection, and lose the answer.
    let unread = tokio::io::copy(&mut client, &mut tokio::io::sink()).await;
    unread.map(drop)
}
