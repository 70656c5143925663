//! A TCP connection to a port in a sandbox, made with the caller's own credential.

use futures::{SinkExt, StreamExt};
use reqwest::{Method, Upgraded};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::protocol::Role;
use tokio_util::io::ReaderStream;

use crate::{Error, Result, Sandbox};

const READ_BYTES: usize = 64 << 10;

/// An open connection to a port. The server ends one that is not carried within 90 seconds.
#[derive(Debug)]
pub struct Tunnel(WebSocketStream<Upgraded>);

impl Sandbox {
    /// Connects to a port, also to one that needs a token or is bound to the sandbox's loopback.
    pub async fn tunnel(&self, port: u16) -> Result<Tunnel> {
        let call = self
            .call(Method::GET, &["ports", &port.to_string(), "tunnel"])?
            .header("connection", "upgrade")
            .header("upgrade", "websocket")
            .header("sec-websocket-version", "13")
            .header("sec-websocket-key", &generate_key());
        let connection = self.client.upgrade(call).await?;
        let socket = WebSocketStream::from_raw_socket(connection, Role::Client, None);
        Ok(Tunnel(socket.await))
    }
}

impl Tunnel {
    /// Passes `input` to the port and its answers to `output`, until either side closes.
    pub async fn carry(
        self,
        input: impl AsyncRead + Unpin,
        mut output: impl AsyncWrite + Unpin,
    ) -> Result<()> {
        let (mut sender, mut receiver) = self.0.split();
        let upstream = async {
            let mut chunks = ReaderStream::with_capacity(input, READ_BYTES);
            while let Some(chunk) = chunks.next().await {
                let message = Message::Binary(chunk.map_err(interrupted)?);
                sender.send(message).await.map_err(interrupted)?;
            }
            sender.close().await.map_err(interrupted)
        };
        let downstream = async {
            while let Some(message) = receiver.next().await {
                match message.map_err(interrupted)? {
                    Message::Binary(bytes) => {
                        output.write_all(&bytes).await.map_err(interrupted)?;
                    }
                    Message::Close(_) => break,
                    _ => {}
                }
            }
            output.shutdown().await.map_err(interrupted)
        };
        tokio::select! {
            outcome = upstream => outcome,
            outcome = downstream => outcome,
        }
    }
}

fn interrupted(cause: impl std::fmt::Display) -> Error {
    Error::Interrupted(cause.to_string())
}
