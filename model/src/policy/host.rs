//! Hosts in their one canonical spelling, and the patterns that select them.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::str::FromStr;

use ipnet::IpNet;

const MAX_NAME_BYTES: usize = 253;
const MAX_LABEL_BYTES: usize = 63;
const WEB_PORTS: [u16; 2] = [80, 443];
const ALL_PORTS: RangeInclusive<u16> = 1..=u16::MAX;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} {problem}")]
pub struct PatternError {
    text: String,
    problem: &'static str,
}

impl PatternError {
    const MAX_QUOTED_CHARS: usize = 100;

    pub(super) fn new(text: &str, problem: &'static str) -> Self {
        // What precedes an `@` may be a password.
        let text = match text.rsplit_once('@') {
            Some((before, after)) if !before.is_empty() => format!("***@{after}"),
            _ => text.to_owned(),
        };
        let text = text.chars().take(Self::MAX_QUOTED_CHARS).collect();
        Self { text, problem }
    }
}

/// A lower-case ASCII name without a trailing dot, or an address however it was spelled.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Host {
    Name(String),
    Address(IpAddr),
}

impl FromStr for Host {
    type Err = PatternError;

    fn from_str(text: &str) -> Result<Self, PatternError> {
        let invalid = || PatternError::new(text, "is not a host name or an address");
        if let Ok(address) = text.parse::<Ipv6Addr>() {
            return Ok(Self::Address(address.to_canonical()));
        }
        // The URL standard reads `0x7f.1` and `2130706433` as addresses, as resolvers do.
        match url::Host::parse(text).map_err(|_| invalid())? {
            url::Host::Ipv4(address) => Ok(Self::Address(address.into())),
            url::Host::Ipv6(address) => Ok(Self::Address(address.to_canonical())),
            url::Host::Domain(name) => {
                let name = name.strip_suffix('.').unwrap_or(&name);
                let valid = name.len() <= MAX_NAME_BYTES && name.split('.').all(is_label);
                valid.then(|| Self::Name(name.into())).ok_or_else(invalid)
            }
        }
    }
}

fn is_label(label: &str) -> bool {
    let known = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_';
    (1..=MAX_LABEL_BYTES).contains(&label.len()) && label.bytes().all(known)
}

impl fmt::Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => formatter.write_str(name),
            Self::Address(IpAddr::V4(address)) => write!(formatter, "{address}"),
            Self::Address(IpAddr::V6(address)) => write!(formatter, "[{address}]"),
        }
    }
}

serde_as_text!(Host, "a host name or an address");

/// A host and a port.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    pub host: Host,
    pub port: u16,
}

impl Endpoint {
    /// Reads `host` or `host:port`, as in a `Host` header.
    pub fn with_default_port(text: &str, default: u16) -> Result<Self, PatternError> {
        let (host, port) = split_port(text);
        let port = port.map_or(Ok(default), |port| parse_port(port, text))?;
        let host = host.parse()?;
        Ok(Self { host, port })
    }
}

impl FromStr for Endpoint {
    type Err = PatternError;

    fn from_str(text: &str) -> Result<Self, PatternError> {
        match Self::with_default_port(text.trim(), 0)? {
            Self { port: 0, .. } => Err(PatternError::new(text, "needs a port, as in host:443")),
            endpoint => Ok(endpoint),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.host, self.port)
    }
}

serde_as_text!(Endpoint, "host:port");

/// An IPv6 address or range has a port only if it is in brackets.
fn split_port(text: &str) -> (&str, Option<&str>) {
    match text.rsplit_once(':') {
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => (host, Some(port)),
        _ => (text, None),
    }
}

fn parse_port(port: &str, whole: &str) -> Result<u16, PatternError> {
    port.parse()
        .ok()
        .filter(|number| *number != 0 && !port.starts_with('+'))
        .ok_or_else(|| PatternError::new(whole, "has a port that is not between 1 and 65535"))
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Hosts {
    Any,
    Name(String),
    /// Names below this one at any depth, but not the name itself.
    Below(String),
    Range(IpNet),
}

/// `example.com`, `*.example.com`, `192.0.2.7`, `192.0.2.0/24` or `*`, each with an optional
/// `:22`, `:8000-8100` or `:*`. A pasted URL stands for its host and port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPattern {
    hosts: Hosts,
    ports: Option<RangeInclusive<u16>>,
}

impl HostPattern {
    pub(super) const EVERYTHING: Self = Self {
        hosts: Hosts::Any,
        ports: None,
    };

    /// Whether the pattern, in a list of what may be reached, grants `endpoint`. Without a port a
    /// name means ports 80 and 443; an address, a range and `*` mean every port.
    pub fn grants(&self, endpoint: &Endpoint) -> bool {
        self.matches_host(&endpoint.host) && self.grants_port(endpoint.port)
    }

    /// Whether a rule or a credential with this pattern concerns `endpoint`. Without a port that
    /// is every port, so that another port is no way round a rule.
    pub fn concerns(&self, endpoint: &Endpoint) -> bool {
        let ports = self.ports.as_ref().unwrap_or(&ALL_PORTS);
        self.matches_host(&endpoint.host) && ports.contains(&endpoint.port)
    }

    pub fn matches_host(&self, host: &Host) -> bool {
        match (&self.hosts, host) {
            (Hosts::Any, _) => true,
            (Hosts::Name(own), Host::Name(name)) => own == name,
            (Hosts::Below(parent), Host::Name(name)) => is_below(name, parent),
            (Hosts::Range(range), Host::Address(address)) => range.contains(address),
            _ => false,
        }
    }

    /// The one name that the pattern selects, if it is no wildcard, address or range.
    pub fn exact_name(&self) -> Option<&str> {
        match &self.hosts {
            Hosts::Name(name) => Some(name),
            _ => None,
        }
    }

    pub(super) fn range(&self) -> Option<IpNet> {
        match self.hosts {
            Hosts::Range(range) => Some(range),
            _ => None,
        }
    }

    pub(super) fn is_any_host(&self) -> bool {
        self.hosts == Hosts::Any
    }

    pub(super) fn is_wildcard_name(&self) -> bool {
        matches!(self.hosts, Hosts::Below(_))
    }

    pub(super) fn is_name(&self) -> bool {
        matches!(self.hosts, Hosts::Name(_) | Hosts::Below(_))
    }

    pub(super) fn has_port(&self) -> bool {
        self.ports.is_some()
    }

    /// Greater for an exact host than for any wildcard, and for a longer wildcard than a shorter.
    pub(super) fn specificity(&self) -> (usize, bool) {
        let hosts = match &self.hosts {
            Hosts::Any => 0,
            Hosts::Below(parent) => parent.len(),
            Hosts::Range(range) => range.prefix_len().into(),
            Hosts::Name(_) => usize::MAX,
        };
        (hosts, self.has_port())
    }

    /// Whether this pattern grants all of `other`'s hosts, on at least one of its ports.
    pub(super) fn admits(&self, other: &Self) -> bool {
        let hosts = match (&self.hosts, &other.hosts) {
            (Hosts::Any, _) => true,
            (Hosts::Name(own), Hosts::Name(name)) => own == name,
            (Hosts::Below(parent), Hosts::Name(name)) => is_below(name, parent),
            (Hosts::Below(parent), Hosts::Below(name)) => name == parent || is_below(name, parent),
            (Hosts::Range(own), Hosts::Range(range)) => own.contains(range),
            _ => false,
        };
        // Two sets of ports that overlap share the first port of one of them.
        let starts = [&self.ports, &other.ports].into_iter().flatten();
        let mut candidates = starts.map(|ports| *ports.start()).chain(WEB_PORTS);
        hosts && candidates.any(|port| self.grants_port(port) && other.grants_port(port))
    }

    fn grants_port(&self, port: u16) -> bool {
        match &self.ports {
            Some(ports) => ports.contains(&port),
            None => !self.is_name() || WEB_PORTS.contains(&port),
        }
    }
}

fn is_below(name: &str, parent: &str) -> bool {
    name.strip_suffix(parent)
        .is_some_and(|front| front.ends_with('.'))
}

impl FromStr for HostPattern {
    type Err = PatternError;

    fn from_str(text: &str) -> Result<Self, PatternError> {
        let text = text.trim();
        let (scheme, authority) = match text.split_once("://") {
            Some((scheme, rest)) => (scheme, rest.split(['/', '?', '#']).next().unwrap_or(rest)),
            None => ("", text),
        };
        if authority.contains('@') {
            let problem = "has user information; write the host alone";
            return Err(PatternError::new(text, problem));
        }
        let (hosts, ports) = split_port(authority);
        let ports = match (ports, scheme.to_ascii_lowercase().as_str()) {
            (Some(ports), _) => Some(parse_ports(ports, text)?),
            (None, "" | "http" | "https" | "ws" | "wss") => None,
            (None, "ssh") => Some(22..=22),
            (None, _) => return Err(PatternError::new(text, "needs a port, as in host:5432")),
        };
        let hosts = parse_hosts(hosts).ok_or_else(|| {
            let problem = "is not a host; write it like example.com, *.example.com, \
                           example.com:22 or 192.0.2.0/24";
            PatternError::new(text, problem)
        })?;
        Ok(Self { hosts, ports })
    }
}

fn parse_ports(ports: &str, whole: &str) -> Result<RangeInclusive<u16>, PatternError> {
    if ports == "*" {
        return Ok(ALL_PORTS);
    }
    let (first, last) = ports.split_once('-').unwrap_or((ports, ports));
    let ports = parse_port(first, whole)?..=parse_port(last, whole)?;
    if ports.is_empty() {
        return Err(PatternError::new(
            whole,
            "has a port range that runs backwards",
        ));
    }
    Ok(ports)
}

fn parse_hosts(text: &str) -> Option<Hosts> {
    if text == "*" {
        return Some(Hosts::Any);
    }
    if let Some(parent) = text.strip_prefix("*.") {
        return match parent.parse().ok()? {
            Host::Name(parent) => Some(Hosts::Below(parent)),
            Host::Address(_) => None,
        };
    }
    if let Ok(range) = text.trim_matches(['[', ']']).parse::<IpNet>() {
        // E2B writes "all traffic", names included, as 0.0.0.0/0.
        return Some(match range {
            IpNet::V4(range) if range.prefix_len() == 0 => Hosts::Any,
            _ => Hosts::Range(range.trunc()),
        });
    }
    Some(match text.parse().ok()? {
        Host::Name(name) => Hosts::Name(name),
        Host::Address(address) => Hosts::Range(address.into()),
    })
}

impl fmt::Display for HostPattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts {
            Hosts::Any => formatter.write_str("*"),
            Hosts::Name(name) => formatter.write_str(name),
            Hosts::Below(parent) => write!(formatter, "*.{parent}"),
            Hosts::Range(range) if range.prefix_len() == range.max_prefix_len() => {
                Host::Address(range.addr()).fmt(formatter)
            }
            Hosts::Range(IpNet::V4(range)) => write!(formatter, "{range}"),
            Hosts::Range(IpNet::V6(range)) => write!(formatter, "[{range}]"),
        }?;
        match &self.ports {
            None => Ok(()),
            Some(ports) if *ports == ALL_PORTS => formatter.write_str(":*"),
            Some(ports) if ports.start() == ports.end() => write!(formatter, ":{}", ports.start()),
            Some(ports) => write!(formatter, ":{}-{}", ports.start(), ports.end()),
        }
    }
}

serde_as_text!(HostPattern, "a host pattern");
