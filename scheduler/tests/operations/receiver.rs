//! The far end of a webhook.

use std::time::Duration;

use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::time::timeout;

pub struct Receiver {
    pub url: String,
    listener: TcpListener,
}

impl Receiver {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        Self { url, listener }
    }

    /// Answers the next message with `status` and checks its signature. Gives its ID and body.
    pub async fn answer(&self, status: &str, key: &[u8]) -> (String, String) {
        let accepted = timeout(Duration::from_secs(60), self.listener.accept()).await;
        let (mut stream, mut request) = (accepted.unwrap().unwrap().0, Vec::new());
        while !request.ends_with(b"}") {
            assert_ne!(stream.read_buf(&mut request).await.unwrap(), 0);
        }
        let answer = format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: 0\r\n\r\n");
        stream.write_all(answer.as_bytes()).await.unwrap();

        let request = String::from_utf8(request).unwrap();
        let (head, body) = request.split_once("\r\n\r\n").unwrap();
        let header = |name| {
            let mut lines = head.lines();
            lines.find_map(|line| line.strip_prefix(name)).unwrap()
        };
        let id = header("webhook-id: ");
        let signed = format!("{id}.{}.{body}", header("webhook-timestamp: "));
        let signature = BASE64_STANDARD.decode(header("webhook-signature: v1,"));
        let key = hmac::Key::new(hmac::HMAC_SHA256, key);
        hmac::verify(&key, signed.as_bytes(), &signature.unwrap()).unwrap();
        (id.to_owned(), body.to_owned())
    }
}
