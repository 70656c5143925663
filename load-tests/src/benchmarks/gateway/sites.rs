//! Sinks on loopback, and the settings under which a guest reaches them by name.

use std::net::TcpListener;

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::MARK;
use super::sink::{Certificates, Sink};

pub const PLAIN_HOST: &str = "plain.bench.test";
/// The gateway opens TLS to this one.
pub const OPENED_HOST: &str = "opened.bench.test";

pub struct Sites {
    http: Sink,
    https: Sink,
    roots: NamedTempFile,
}

impl Sites {
    /// Every answer has a body of `mib`.
    pub fn serve(mib: u32) -> Result<Self> {
        let certificates = Certificates::issue(&[PLAIN_HOST, OPENED_HOST])?;
        let loopback = || TcpListener::bind("127.0.0.1:0");
        let roots = NamedTempFile::new()?;
        std::fs::write(&roots, &certificates.root_pem)?;
        Ok(Self {
            http: Sink::serve(loopback()?, None, mib)?,
            https: Sink::serve(loopback()?, Some(certificates.server), mib)?,
            roots,
        })
    }

    /// The server's `[egress]` tables.
    pub fn config(&self) -> String {
        format!(
            r#"[egress]
            extra_roots = [{roots:?}]
            [egress.hosts]
            "{PLAIN_HOST}:80" = "{http}"
            "{PLAIN_HOST}:443" = "{https}"
            "{OPENED_HOST}:443" = "{https}""#,
            roots = self.roots.path(),
            http = self.http.address,
            https = self.https.address,
        )
    }

    /// A sandbox's `network`.
    pub fn network() -> Value {
        json!({
            "allowOut": [PLAIN_HOST, OPENED_HOST],
            "denyOut": ["0.0.0.0/0"],
            "rules": {OPENED_HOST: [{"transform": {"headers": {MARK: "1"}}}]},
        })
    }
}
