//! What the `[api]` table means for the public port: its TLS, and the names that clients use.

use std::net::SocketAddr;

use anyhow::{Context, Result, bail};
use berth_api::{ApiConfig, Tls};

use super::config::ApiSettings;

impl ApiSettings {
    /// Reads the certificate, so call it before starting anything slow.
    pub fn front(&self) -> Result<ApiConfig> {
        let tls = match (&self.tls_certificate, &self.tls_key) {
            (Some(certificate), Some(key)) => {
                Some(Tls::load(certificate, key).context("cannot serve TLS")?)
            }
            (None, None) => None,
            _ => bail!("api.tls_certificate and api.tls_key must be set together"),
        };
        let sandbox_domain = self.sandbox_domain.clone().map(|domain| domain.0);
        Ok(ApiConfig {
            sandbox_domain,
            tls,
            console: berth_console::router(),
        })
    }

    /// Where clients reach the API that listens at `address`.
    pub fn url(&self, address: SocketAddr) -> String {
        match (&self.tls_certificate, &self.sandbox_domain) {
            (None, _) => format!("http://{address}"),
            (Some(_), None) => format!("https://{address}"),
            (Some(_), Some(domain)) => format!("https://api.{}", domain.0),
        }
    }
}
