//! Tells from a guest's first bytes what it is speaking.

use std::io;
use std::time::Duration;

use berth_model::policy::Host;
use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::time::{Instant, timeout_at};

use super::tls::{HTTP_1, HTTP_2};

const MAX_OPENING_BYTES: usize = 64 * 1024;
const READ_BYTES: usize = 4096;
const TLS_HANDSHAKE: u8 = 0x16;
const HTTP_2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n";

#[derive(Debug, PartialEq, Eq)]
pub enum Opening {
    Tls(Hello),
    Http1,
    Http2,
    Other,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Hello {
    pub server_name: Option<Host>,
    pub offers_http: bool,
}

/// Reads into `seen` until the protocol is clear. What stays unclear for `patience` is `Other`.
pub async fn sniff(
    guest: &mut (impl AsyncRead + Unpin),
    seen: &mut Vec<u8>,
    patience: Duration,
) -> io::Result<Opening> {
    let deadline = Instant::now() + patience;
    let mut hello = Acceptor::default();
    let mut hello_bytes = 0;
    while seen.len() < MAX_OPENING_BYTES {
        seen.reserve(READ_BYTES);
        match timeout_at(deadline, guest.read_buf(seen)).await {
            Ok(Ok(0)) | Err(_) => break,
            Ok(read) => read?,
        };
        let opening = match seen.first() {
            Some(&TLS_HANDSHAKE) => read_hello(&mut hello, &seen[hello_bytes..]),
            _ => read_request_line(seen),
        };
        hello_bytes = seen.len();
        if let Some(opening) = opening {
            return Ok(opening);
        }
    }
    Ok(Opening::Other)
}

fn read_hello(acceptor: &mut Acceptor, mut new_bytes: &[u8]) -> Option<Opening> {
    while !new_bytes.is_empty() {
        if !matches!(acceptor.read_tls(&mut new_bytes), Ok(1..)) {
            return Some(Opening::Other);
        }
        let accepted = match acceptor.accept() {
            Ok(None) => continue,
            Ok(Some(accepted)) => accepted,
            Err(_) => return Some(Opening::Other),
        };
        let hello = accepted.client_hello();
        let Ok(server_name) = hello.server_name().map(str::parse).transpose() else {
            return Some(Opening::Other);
        };
        let mut protocols = hello.alpn().into_iter().flatten();
        let offers_http = protocols.any(|protocol| protocol == HTTP_1 || protocol == HTTP_2);
        return Some(Opening::Tls(Hello {
            server_name,
            offers_http,
        }));
    }
    None
}

fn read_request_line(seen: &[u8]) -> Option<Opening> {
    if seen.starts_with(HTTP_2_PREFACE) {
        return Some(Opening::Http2);
    }
    let mut method = seen.iter().take_while(|byte| **byte != b' ');
    if !method.all(|byte| byte.is_ascii_alphabetic() || *byte == b'-') {
        return Some(Opening::Other);
    }
    let line = seen[..memchr::memchr(b'\n', seen)?].trim_ascii_end();
    let is_http = line.ends_with(b" HTTP/1.1") || line.ends_with(b" HTTP/1.0");
    Some(if is_http {
        Opening::Http1
    } else {
        Opening::Other
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_request_line_is_http() {
        assert_eq!(read_request_line(b"GET /a HTT"), None);
        assert_eq!(
            read_request_line(b"GET /a HTTP/1.1\r\n"),
            Some(Opening::Http1)
        );
        assert_eq!(
            read_request_line(b"PRI * HTTP/2.0\r\n"),
            Some(Opening::Http2)
        );
        for other in [
            &b"GET key\r\n"[..],
            b"SSH-2.0-x",
            b"\0\0\0\x08\x04\xd2\x16\x2f",
        ] {
            assert_eq!(read_request_line(other), Some(Opening::Other));
        }
    }
}
