//! What the operator and the host agent tell the gateway.

use std::collections::HashMap;
use std::fmt;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::PathBuf;

use berth_model::policy::{Endpoint, HostPattern};
use ipnet::IpNet;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use crate::Authority;

pub struct GatewayConfig {
    pub egress: EgressConfig,
    pub authority: Authority,
    /// The gateway's own folder, for the addresses that each guest was told.
    pub state_dir: PathBuf,
    /// With `arguments`, a command that calls [`crate::run_child`].
    pub program: PathBuf,
    pub arguments: Vec<String>,
}

/// The `[egress]` table of the operator's configuration.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct EgressConfig {
    pub private_ranges_allowed: Vec<IpNet>,
    /// PEM files trusted upstream, beside the host's own roots.
    pub extra_roots: Vec<PathBuf>,
    /// Dial this address for this name and port, even a private one.
    pub hosts: HashMap<Endpoint, SocketAddr>,
    /// Added to `@registries`.
    #[serde(deserialize_with = "host_patterns")]
    pub registries: Vec<String>,
    pub upstream_proxy: Option<UpstreamProxy>,
    /// Hosts that are dialled directly although there is an upstream proxy.
    pub no_proxy: Vec<HostPattern>,
    /// Asked in place of the host's own resolver.
    pub dns_servers: Vec<SocketAddr>,
    /// The user and group ID of the child. No account needs to exist for it.
    pub user_id: NonZeroU32,
    /// Refuse to start on a kernel without Landlock, rather than warn.
    pub require_landlock: bool,
}

impl Default for EgressConfig {
    fn default() -> Self {
        Self {
            private_ranges_allowed: Vec::new(),
            extra_roots: Vec::new(),
            hosts: HashMap::new(),
            registries: Vec::new(),
            upstream_proxy: None,
            no_proxy: Vec::new(),
            dns_servers: Vec::new(),
            // Neither Debian nor systemd hands this one out.
            user_id: const { NonZeroU32::new(65_530).expect("not zero") },
            require_landlock: false,
        }
    }
}

fn host_patterns<'de, D: serde::Deserializer<'de>>(source: D) -> Result<Vec<String>, D::Error> {
    let patterns = Vec::<HostPattern>::deserialize(source)?;
    Ok(patterns.iter().map(HostPattern::to_string).collect())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ProxyProtocol {
    Http,
    Https,
    Socks5,
}

/// The company's proxy: `http://`, `https://` or `socks5://`, with an optional `user:password@`.
#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct UpstreamProxy {
    url: String,
    pub(crate) protocol: ProxyProtocol,
    pub(crate) endpoint: Endpoint,
    pub(crate) login: Option<(String, String)>,
}

impl TryFrom<String> for UpstreamProxy {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, &'static str> {
        let expected = "write the proxy as http://, https:// or socks5://[user:password@]host:port";
        let url = url::Url::parse(&text).map_err(|_| expected)?;
        let (protocol, default_port) = match url.scheme() {
            "http" => (ProxyProtocol::Http, 80),
            "https" => (ProxyProtocol::Https, 443),
            "socks5" | "socks5h" => (ProxyProtocol::Socks5, 1080),
            _ => return Err(expected),
        };
        let host = url.host_str().and_then(|host| host.parse().ok());
        let (host, port) = (host.ok_or(expected)?, url.port().unwrap_or(default_port));
        let decode = |part: &str| percent_decode_str(part).decode_utf8_lossy().into_owned();
        let login = (decode(url.username()), decode(url.password().unwrap_or("")));
        Ok(Self {
            url: text,
            protocol,
            endpoint: Endpoint { host, port },
            login: Some(login).filter(|(user, _)| !user.is_empty()),
        })
    }
}

impl From<UpstreamProxy> for String {
    fn from(proxy: UpstreamProxy) -> Self {
        proxy.url
    }
}

/// Leaves the password out.
impl fmt::Debug for UpstreamProxy {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?} proxy at {}", self.protocol, self.endpoint)
    }
}
