//! Where the guest agent is, and how messages to and from it are framed.

use std::io;
use std::net::Ipv4Addr;

use bytes::{BufMut, Bytes, BytesMut};
use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::guest::{End, Error, ErrorCode, Frame, Request, frame::Body, request::Call};

pub const VERSION: u32 = 1;

/// Every guest has the same address, so that any snapshot restores into any slot.
pub const GUEST_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 21, 2);
pub const GATEWAY_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 21, 1);
pub const PREFIX_LENGTH: u8 = 30;

/// Below 1024, so that only root could take it.
pub const AGENT_PORT: u16 = 1021;
pub const GATEWAY_TCP_PORT: u16 = 1022;
pub const GATEWAY_DNS_PORT: u16 = 53;
/// Serves a Firecracker guest's volumes as `/0`, `/1` and so on.
pub const GATEWAY_NFS_PORT: u16 = 2049;
/// Holds a gVisor guest's volumes under the same names, in the root that it boots with.
pub const GVISOR_VOLUMES_DIR: &str = "/.berth/volumes";

/// Leaves room for a command with the kernel's 2 MiB of arguments.
pub const MAX_MESSAGE_BYTES: usize = 3 << 20;
/// The most that a sender should put in one `data` or `output` frame.
pub const CHUNK_BYTES: usize = 256 << 10;

#[derive(Debug, thiserror::Error)]
pub enum WireError {
    #[error("a message of {0} bytes is over the limit of {MAX_MESSAGE_BYTES}")]
    TooLarge(usize),
    #[error("malformed message: {0}")]
    Malformed(#[from] prost::DecodeError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Reads messages from a stream. A read may be cancelled without losing bytes.
pub struct Reader<R> {
    stream: R,
    buffer: BytesMut,
}

impl<R: AsyncRead + Unpin> Reader<R> {
    pub fn new(stream: R) -> Self {
        let buffer = BytesMut::new();
        Self { stream, buffer }
    }

    /// Gives `None` if the stream ends between two messages.
    pub async fn read<M: Message + Default>(&mut self) -> Result<Option<M>, WireError> {
        const HEADER: usize = size_of::<u32>();
        const SMALL_READ: usize = 4096;
        loop {
            let mut needed = HEADER;
            if let Some(header) = self.buffer.first_chunk() {
                // The peer picks this length, so check it before allocating.
                let length = u32::from_be_bytes(*header) as usize;
                if length > MAX_MESSAGE_BYTES {
                    return Err(WireError::TooLarge(length));
                }
                needed += length;
                if self.buffer.len() >= needed {
                    let message = self.buffer.split_to(needed).freeze().slice(HEADER..);
                    return Ok(Some(M::decode(message)?));
                }
            }
            self.buffer
                .reserve((needed - self.buffer.len()).max(SMALL_READ));
            if self.stream.read_buf(&mut self.buffer).await? == 0 {
                return match self.buffer.is_empty() {
                    true => Ok(None),
                    false => Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
                };
            }
        }
    }
}

/// Appends a message behind its length, so that several can share one write.
pub fn encode(message: &impl Message, into: &mut Vec<u8>) -> Result<(), WireError> {
    let length = message.encoded_len();
    let header = u32::try_from(length)
        .ok()
        .filter(|_| length <= MAX_MESSAGE_BYTES)
        .ok_or(WireError::TooLarge(length))?;
    into.reserve(size_of::<u32>() + length);
    into.put_u32(header);
    Ok(message.encode(into).map_err(io::Error::other)?)
}

pub async fn write(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &impl Message,
) -> Result<(), WireError> {
    let mut bytes = Vec::new();
    encode(message, &mut bytes)?;
    Ok(stream.write_all(&bytes).await?)
}

impl From<Body> for Frame {
    fn from(body: Body) -> Self {
        Self { body: Some(body) }
    }
}

impl Frame {
    pub fn data(bytes: impl Into<Bytes>) -> Self {
        Body::Data(bytes.into()).into()
    }

    pub fn end() -> Self {
        Body::End(End {}).into()
    }

    pub fn error(code: ErrorCode, message: impl Into<String>) -> Self {
        let (code, message) = (code.into(), message.into());
        Body::Error(Error { code, message }).into()
    }
}

/// A request on behalf of the sandbox's default user.
impl From<Call> for Request {
    fn from(call: Call) -> Self {
        let (user, call) = (String::new(), Some(call));
        Self { user, call }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn frames_survive_being_split_anywhere() {
        let frames = [Frame::data(vec![7; 10_000]), Frame::default(), Frame::end()];
        let (mut near, far) = tokio::io::duplex(3);
        let sent = frames.clone();
        tokio::spawn(async move {
            for frame in &sent {
                write(&mut near, frame).await.unwrap();
            }
        });
        let mut reader = Reader::new(far);
        for frame in frames {
            assert_eq!(reader.read::<Frame>().await.unwrap(), Some(frame));
        }
        assert_eq!(reader.read::<Frame>().await.unwrap(), None);
    }

    #[tokio::test]
    async fn an_oversized_length_is_refused_before_its_body_arrives() {
        let error = Reader::new(&[0xff; 4][..]).read::<Frame>().await;
        assert!(matches!(error, Err(WireError::TooLarge(_))));
    }

    #[tokio::test]
    async fn a_cut_message_is_an_error() {
        let error = Reader::new(&[0, 0, 0, 9, 1][..]).read::<Frame>().await;
        assert!(matches!(error, Err(WireError::Io(_))));
    }
}
