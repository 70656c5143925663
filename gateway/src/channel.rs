//! The socket between parent and child: JSON messages behind their lengths, with descriptors.
//!
//! Both ends are one binary, so the messages carry no version. They hold secrets, so they have no
//! `Debug`.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use berth_model::SandboxId;
use berth_model::policy::{Host, SandboxPolicy};
use bytes::{Buf, BytesMut};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};

use crate::authority::Intermediate;
use crate::{EgressConfig, EventError, HeldRequest, Secret};

/// Tells the child which user to become.
pub const USER_VARIABLE: &str = "BERTH_GATEWAY_USER_ID";
/// Messages that may wait to be written, in each direction.
pub const QUEUE_LENGTH: usize = 16 * 1024;
const MAX_MESSAGE_BYTES: usize = 64 << 20;
const LENGTH_BYTES: usize = size_of::<u32>();
const READ_BYTES: usize = 64 << 10;
const DESCRIPTORS_PER_MESSAGE: usize = 2;

#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    pub egress: EgressConfig,
    /// DER, in base64.
    pub upstream_roots: Vec<String>,
    pub own_addresses: Vec<IpAddr>,
    pub intermediate: Intermediate,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Terms {
    pub policy: SandboxPolicy,
    pub secrets: Vec<Secret>,
}

/// An address that a guest was told, and the name that it had asked for.
pub type Answered = (Ipv4Addr, Host);

#[derive(Serialize, Deserialize)]
pub enum ToChild {
    Setup(Box<Setup>),
    Renew(Intermediate),
    /// Comes with the sandbox's TCP listener and DNS socket, in that order.
    Attach(SandboxId, Box<Terms>, Vec<Answered>),
    Update(SandboxId, Box<Terms>),
    ResetConnections(SandboxId),
    Detach(SandboxId),
    /// Answered once every earlier message has taken effect.
    Sync(u64),
    Reply(u64, Result<serde_json::Value, EventError>),
}

#[derive(Serialize, Deserialize)]
pub enum ToParent {
    Ready { landlock: bool },
    Synced(u64),
    Call(u64, SandboxId, Call),
    Cancel(u64),
}

#[derive(Serialize, Deserialize)]
pub enum Call {
    Record(Kind, Outcome, serde_json::Value),
    Remember(Vec<Answered>),
    Ask(HeldRequest),
    Mcp { server: String, json: String },
    IdentityToken(String),
}

/// The only audit rows that the child can cause.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Kind {
    Dns,
    Connect,
    Request,
    SecretUse,
}

impl Kind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Dns => "egress.dns",
            Self::Connect => "egress.connect",
            Self::Request => "egress.request",
            Self::SecretUse => "secret.use",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Allowed,
    Denied,
    Expired,
    Failed,
}

impl Outcome {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Allowed => "allowed",
            Self::Denied => "denied",
            Self::Expired => "expired",
            Self::Failed => "failed",
        }
    }
}

pub async fn send(
    socket: &mut OwnedWriteHalf,
    message: &impl Serialize,
    descriptors: &[RawFd],
) -> io::Result<()> {
    let mut frame = vec![0; LENGTH_BYTES];
    serde_json::to_writer(&mut frame, message)?;
    let length = u32::try_from(frame.len() - LENGTH_BYTES).map_err(io::Error::other)?;
    frame[..LENGTH_BYTES].copy_from_slice(&length.to_le_bytes());
    let mut sent = 0;
    if !descriptors.is_empty() {
        let stream = socket.as_ref();
        let rights = [ControlMessage::ScmRights(descriptors)];
        let (bytes, flags) = ([IoSlice::new(&frame)], MsgFlags::MSG_NOSIGNAL);
        let attempt = || {
            Ok(sendmsg::<()>(
                stream.as_raw_fd(),
                &bytes,
                &rights,
                flags,
                None,
            )?)
        };
        sent = stream.async_io(Interest::WRITABLE, attempt).await?;
    }
    socket.write_all(&frame[sent..]).await
}

pub struct Receiver {
    socket: OwnedReadHalf,
    scratch: Vec<u8>,
    unread: BytesMut,
    descriptors: VecDeque<OwnedFd>,
}

impl Receiver {
    pub fn new(socket: OwnedReadHalf) -> Self {
        Self {
            socket,
            scratch: vec![0; READ_BYTES],
            unread: BytesMut::new(),
            descriptors: VecDeque::new(),
        }
    }

    /// Loses nothing if it is cancelled.
    pub async fn next<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        loop {
            if let Some(length) = self.unread.first_chunk().copied().map(u32::from_le_bytes) {
                let length = length as usize;
                if length > MAX_MESSAGE_BYTES {
                    return Err(io::Error::other("a message is too long"));
                }
                if self.unread.len() >= LENGTH_BYTES + length {
                    self.unread.advance(LENGTH_BYTES);
                    // The parser's own message might quote a secret.
                    let malformed = |_| io::Error::other("a message is malformed");
                    return serde_json::from_slice(&self.unread.split_to(length))
                        .map_err(malformed);
                }
            }
            self.fill().await?;
        }
    }

    /// The next descriptor that came with the messages so far.
    pub fn descriptor(&mut self) -> io::Result<OwnedFd> {
        let missing = || io::Error::other("a descriptor is missing");
        self.descriptors.pop_front().ok_or_else(missing)
    }

    #[expect(unsafe_code, reason = "nix returns received descriptors as numbers")]
    async fn fill(&mut self) -> io::Result<()> {
        let stream = self.socket.as_ref();
        let attempt = || {
            let mut control = nix::cmsg_space!([RawFd; DESCRIPTORS_PER_MESSAGE]);
            let mut bytes = [IoSliceMut::new(&mut self.scratch)];
            let flags = MsgFlags::MSG_CMSG_CLOEXEC;
            let received =
                recvmsg::<()>(stream.as_raw_fd(), &mut bytes, Some(&mut control), flags)?;
            for message in received.cmsgs()? {
                if let ControlMessageOwned::ScmRights(numbers) = message {
                    // SAFETY: the kernel has just made these descriptors, and nothing else owns them.
                    let own = |number| unsafe { OwnedFd::from_raw_fd(number) };
                    self.descriptors.extend(numbers.into_iter().map(own));
                }
            }
            Ok(received.bytes)
        };
        let count = stream.async_io(Interest::READABLE, attempt).await?;
        if count == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        // One message's may wait while the next one's arrive.
        if self.descriptors.len() > 2 * DESCRIPTORS_PER_MESSAGE {
            return Err(io::Error::other("descriptors came that no message uses"));
        }
        self.unread.extend_from_slice(&self.scratch[..count]);
        Ok(())
    }
}
