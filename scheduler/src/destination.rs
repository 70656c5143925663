//! Where a URL that a tenant chose may lead, since replicas sit beside the database.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use berth_model::policy::AddressGuard;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{ClientBuilder, Url, redirect};

const MAX_URL_BYTES: usize = 2048;

/// As a resolver it gives only open addresses, so the address that is checked is the one dialled.
#[derive(Clone)]
pub(crate) struct Destinations {
    guard: Arc<AddressGuard>,
    /// The table of the operator's configuration that opens addresses.
    table: &'static str,
}

impl Destinations {
    pub fn new(guard: AddressGuard, table: &'static str) -> Self {
        let guard = Arc::new(guard);
        Self { guard, table }
    }

    /// A proxy would resolve names itself, and a redirect could name a closed address.
    pub fn confine(&self, client: ClientBuilder) -> ClientBuilder {
        let client = client.no_proxy().redirect(redirect::Policy::none());
        client.dns_resolver(self.clone())
    }

    /// A name is judged only when it is resolved.
    pub fn check(&self, text: &str) -> Result<Url, String> {
        if text.len() > MAX_URL_BYTES {
            return Err(format!("the URL is over {MAX_URL_BYTES} bytes long"));
        }
        let url = Url::parse(text).ok();
        let url = url.filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or("the URL must be a valid one that starts with https:// or http://")?;
        let host = url.host_str().unwrap_or_default();
        if let Ok(address) = host.trim_matches(['[', ']']).parse() {
            self.check_address(host, address)?;
        }
        Ok(url)
    }

    fn check_address(&self, host: &str, address: IpAddr) -> Result<(), String> {
        let table = self.table;
        self.guard.check(address).map_err(|closed| {
            format!("{host} is {closed}; an operator can open it in {table}.private_ranges_allowed")
        })
    }
}

impl Resolve for Destinations {
    fn resolve(&self, name: Name) -> Resolving {
        let destinations = self.clone();
        Box::pin(async move {
            let found = tokio::net::lookup_host((name.as_str(), 0)).await?;
            let found: Vec<SocketAddr> = found.collect();
            for address in &found {
                destinations.check_address(name.as_str(), address.ip())?;
            }
            Ok(Box::new(found.into_iter()) as Addrs)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_closed_address_is_refused_however_it_is_spelled() {
        let destinations = Destinations::new(AddressGuard::default(), "webhooks");
        for (url, words) in [
            ("http://169.254.169.254/latest", "a cloud metadata address"),
            ("http://2852039166/", "a cloud metadata address"),
            ("http://0x7f.1:5432/", "a loopback address"),
            ("https://[::ffff:10.0.0.1]/", "a private address"),
            ("https://example.com@192.168.0.1/", "a private address"),
            ("file:///etc/passwd", "must be a valid one"),
            ("example.com", "must be a valid one"),
        ] {
            let refusal = destinations.check(url).unwrap_err();
            assert!(refusal.contains(words), "{url}: {refusal}");
        }
        assert!(destinations.check("https://hooks.example.com/a?b").is_ok());
    }
}
