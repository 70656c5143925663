//! What a sandbox asks of the network, in E2B's terms, and how the team's policy bounds it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use super::preset::expand;
use super::sandbox::FORMAT_VERSION;
use super::{
    Action, Endpoint, Entry, HeaderRule, HeaderTemplate, Host, HostPattern, Layer, PatternError,
    Piece, Rule, SandboxPolicy, TeamPolicy,
};

const MAX_ENTRIES: usize = 1000;
const MAX_DNS_SERVERS: usize = 10;
const MAX_HEADERS_PER_HOST: usize = 64;
const MAX_HEADER_BYTES: usize = 16 * 1024;
/// SOCKS5 gives a user name and a password one byte of length each.
const MAX_PROXY_CREDENTIAL_BYTES: usize = 255;
const MAX_PROXY_CA_BYTES: usize = 8192;
const DNS_PORT: u16 = 53;
/// Setting one of these would change a request after it was decided on, or break its framing.
const FIXED_HEADERS: [&str; 9] = [
    "connection",
    "content-length",
    "host",
    "te",
    "transfer-encoding",
    "upgrade",
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
];

/// Servers commonly repeat these in an altered form, which masking would miss.
const ECHOED_HEADERS: [&str; 5] = [
    "access-control-request-headers",
    "access-control-request-method",
    "origin",
    "range",
    "referer",
];

/// Whether a secret may be put into the header with this lower-case name.
pub fn header_may_hold_secret(name: &str) -> bool {
    !FIXED_HEADERS.contains(&name) && !ECHOED_HEADERS.contains(&name)
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RequestError {
    #[error("{0}")]
    Invalid(String),
    #[error("{0} is above the {1}'s egress ceiling; {who} can add it to the policy", who = .1.keeper())]
    AboveCeiling(String, Layer),
}

fn invalid(field: &str, problem: impl fmt::Display) -> RequestError {
    RequestError::Invalid(format!("{field}: {problem}"))
}

/// Kept as the caller wrote it. Header values and the proxy's password may be credentials.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NetworkRequest {
    #[serde(rename = "allow_internet_access")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_internet_access: Option<bool>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub allow_out: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub deny_out: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub dns_servers: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub egress_proxy: Option<EgressProxy>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub rules: BTreeMap<String, Vec<NetworkRule>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NetworkRule {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transform: Option<Transform>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transform {
    #[serde(default)]
    pub headers: BTreeMap<String, HeaderTemplate>,
}

/// A SOCKS5 proxy that carries all of the sandbox's connections.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EgressProxy {
    pub address: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub username: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub password: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls: Option<ProxyTls>,
}

impl fmt::Debug for EgressProxy {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("EgressProxy");
        fields
            .field("address", &self.address)
            .finish_non_exhaustive()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ProxyTls {
    pub enabled: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server_name: Option<String>,
    /// PEM certificates that replace the host's roots.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca_cert: Option<String>,
}

impl EgressProxy {
    pub fn endpoint(&self) -> Result<Endpoint, PatternError> {
        self.address.parse()
    }

    fn validate(&self) -> Result<Endpoint, RequestError> {
        let refuse = |problem: &dyn fmt::Display| invalid("egressProxy", problem);
        let mut credentials = self.username.iter().chain(&self.password);
        if credentials.any(|text| text.len() > MAX_PROXY_CREDENTIAL_BYTES) {
            return Err(refuse(&"username and password may have 255 bytes each"));
        }
        if let Some(tls) = &self.tls {
            if !tls.enabled && *tls != ProxyTls::default() {
                return Err(refuse(&"tls has settings but is not enabled"));
            }
            if let Some(Err(error)) = tls.server_name.as_deref().map(str::parse::<Host>) {
                return Err(refuse(&error));
            }
            let is_pem = |pem: &String| {
                pem.len() <= MAX_PROXY_CA_BYTES && pem.contains("-----BEGIN CERTIFICATE-----")
            };
            if !tls.ca_cert.as_ref().is_none_or(is_pem) {
                return Err(refuse(
                    &"caCert must be PEM certificates, 8192 bytes at most",
                ));
            }
        }
        self.endpoint().map_err(|error| refuse(&error))
    }
}

impl NetworkRequest {
    /// The secrets that header rules use, in lower case.
    pub fn secret_names(&self) -> BTreeSet<String> {
        let name = |piece| match piece {
            Piece::Secret(name) => Some(name),
            _ => None,
        };
        self.pieces().filter_map(name).collect()
    }

    pub fn identity_token_names(&self) -> BTreeSet<String> {
        let name = |piece| match piece {
            Piece::IdentityToken(name) => Some(name.to_owned()),
            _ => None,
        };
        self.pieces().filter_map(name).collect()
    }

    /// The request as an API may show it again: without the proxy's password and certificates.
    pub fn without_password(&self) -> Self {
        let mut shown = self.clone();
        if let Some(proxy) = &mut shown.egress_proxy {
            proxy.password = None;
            proxy.tls.iter_mut().for_each(|tls| tls.ca_cert = None);
        }
        shown
    }

    /// E2B's API refuses such a request, since there it would restrict nothing.
    pub fn allows_names_without_denying_all(&self) -> bool {
        !self.denies_all() && parsed(&self.allow_out).any(|hosts: HostPattern| hosts.is_name())
    }

    fn denies_all(&self) -> bool {
        self.allow_internet_access == Some(false)
            || parsed(&self.deny_out).any(|hosts: HostPattern| hosts.is_any_host())
    }

    fn pieces(&self) -> impl Iterator<Item = Piece<'_>> {
        let headers = self.rules.values().flat_map(|rules| headers(rules));
        headers.filter_map(|(_, value)| value.pieces()).flatten()
    }

    fn fits_under(
        &self,
        layer: Layer,
        ceiling: &[Entry],
        registries: &[String],
    ) -> Result<(), RequestError> {
        let ceiling = expand(ceiling, registries);
        for text in &self.allow_out {
            let entry: Entry = text.parse().map_err(|error| invalid("allowOut", error))?;
            let admitted = |hosts| ceiling.iter().any(|limit| limit.admits(hosts));
            let wanted = expand(std::slice::from_ref(&entry), registries);
            if !wanted.iter().all(admitted) {
                return Err(RequestError::AboveCeiling(entry.to_string(), layer));
            }
        }
        let mut helpers = Vec::new();
        for text in &self.dns_servers {
            let problem = |_| invalid("dnsServers", format!("{text:?} is not an IPv4 address"));
            helpers.push(resolver_endpoint(text.trim().parse().map_err(problem)?));
        }
        if let Some(proxy) = &self.egress_proxy {
            helpers.push(proxy.validate()?);
        }
        let above = |helper: &&Endpoint| !ceiling.iter().any(|limit| limit.grants(helper));
        match helpers.iter().find(above) {
            Some(helper) => Err(RequestError::AboveCeiling(helper.to_string(), layer)),
            None => Ok(()),
        }
    }

    fn validate_denials(&self) -> Result<(), RequestError> {
        for text in &self.deny_out {
            let hosts: HostPattern = text.parse().map_err(|error| invalid("denyOut", error))?;
            if hosts.is_name() || hosts.has_port() {
                let problem = format!("{text:?} is not an address or a CIDR range");
                return Err(invalid("denyOut", problem));
            }
        }
        Ok(())
    }

    fn validate_header_rules(&self) -> Result<(), RequestError> {
        for (host, rules) in &self.rules {
            let hosts: HostPattern = host.parse().map_err(|error| invalid("rules", error))?;
            let field = format!("rules for {hosts}");
            if headers(rules).count() > MAX_HEADERS_PER_HOST {
                return Err(invalid(
                    &field,
                    format!("at most {MAX_HEADERS_PER_HOST} headers"),
                ));
            }
            for (name, value) in headers(rules) {
                if let Some(problem) = header_problem(name, value) {
                    return Err(invalid(&field, format!("the header {name:?} {problem}")));
                }
            }
        }
        Ok(())
    }
}

fn parsed<T: std::str::FromStr>(texts: &[String]) -> impl Iterator<Item = T> {
    texts.iter().filter_map(|text| text.trim().parse().ok())
}

fn headers(rules: &[NetworkRule]) -> impl Iterator<Item = (&String, &HeaderTemplate)> {
    let transforms = rules.iter().filter_map(|rule| rule.transform.as_ref());
    transforms.flat_map(|transform| &transform.headers)
}

fn header_problem(name: &str, value: &HeaderTemplate) -> Option<&'static str> {
    let in_token = |byte: u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte);
    if name.is_empty() || !name.bytes().all(in_token) {
        Some("has an invalid name")
    } else if FIXED_HEADERS.contains(&name.to_ascii_lowercase().as_str()) {
        Some("cannot be set by a rule")
    } else if name.len() + value.0.len() > MAX_HEADER_BYTES {
        Some("is longer than 16 KiB")
    } else if value.0.chars().any(|c| c.is_ascii_control() && c != '\t') {
        Some("has a line break or another control character in its value")
    } else if value.pieces().is_none() {
        Some("has a reference other than ${e2b.secrets.NAME} or ${e2b.identity.tokens.NAME}")
    } else if !header_may_hold_secret(&name.to_ascii_lowercase())
        && value.pieces().is_some_and(|pieces| pieces.len() > 1)
    {
        Some("is often repeated by servers, so it cannot hold a secret")
    } else {
        None
    }
}

fn resolver_endpoint(address: Ipv4Addr) -> Endpoint {
    Endpoint {
        host: Host::Address(address.into()),
        port: DNS_PORT,
    }
}

impl TeamPolicy {
    /// Checks a new request: it must be well formed and stay under the ceiling.
    pub fn admit(
        &self,
        request: &NetworkRequest,
        registries: &[String],
    ) -> Result<(), RequestError> {
        let lengths = [
            ("allowOut", request.allow_out.len(), MAX_ENTRIES),
            ("denyOut", request.deny_out.len(), MAX_ENTRIES),
            ("rules", request.rules.len(), MAX_ENTRIES),
            ("dnsServers", request.dns_servers.len(), MAX_DNS_SERVERS),
        ];
        if let Some((field, _, limit)) = lengths.iter().find(|(_, length, limit)| length > limit) {
            return Err(invalid(
                field,
                format!("at most {limit} entries are allowed"),
            ));
        }
        request.validate_denials()?;
        request.validate_header_rules()?;

        let ceilings = [
            (Layer::Organisation, &self.organisation.ceiling),
            (Layer::Team, &self.egress.ceiling),
        ];
        (ceilings.into_iter())
            .try_for_each(|(layer, ceiling)| request.fits_under(layer, ceiling, registries))
    }

    /// The policy that a host enforces. It cannot fail, because the team's policy may have been
    /// tightened since the request was admitted: what now lies above the ceiling is not granted.
    pub fn for_sandbox(&self, request: &NetworkRequest, registries: &[String]) -> SandboxPolicy {
        let egress = &self.egress;
        let ceiling = expand(&egress.ceiling, registries);
        let organisation_ceiling = expand(&self.organisation.ceiling, registries);
        let under_ceiling = |address: &Ipv4Addr| {
            let resolver = resolver_endpoint(*address);
            let restricts =
                |rule: &Rule| rule.action != Action::Allow && rule.host.concerns(&resolver);
            let grants = |limit: &HostPattern| limit.grants(&resolver);
            ceiling.iter().any(grants)
                && organisation_ceiling.iter().any(grants)
                && !(egress.rules.iter().chain(&self.organisation.rules)).any(restricts)
        };
        let header_rule = |(host, rules): (&String, &Vec<NetworkRule>)| {
            let owned = headers(rules).map(|(name, value)| (name.clone(), value.clone()));
            let (host, headers) = (host.parse().ok()?, owned.collect());
            Some(HeaderRule { host, headers })
        };
        let denied = parsed(&request.deny_out).filter_map(|hosts: HostPattern| hosts.range());
        SandboxPolicy {
            version: FORMAT_VERSION,
            requested: expand(&parsed(&request.allow_out).collect::<Vec<_>>(), registries),
            default: expand(&egress.default, registries),
            only_requested: request.denies_all(),
            denied_ranges: denied.collect(),
            rules: egress.rules.clone(),
            header_rules: request.rules.iter().filter_map(header_rule).collect(),
            dns_servers: parsed(&request.dns_servers).filter(under_ceiling).collect(),
            egress_proxy: request.egress_proxy.clone(),
            open_all_tls: egress.open_all_tls,
            max_connections: egress.max_connections.get(),
            max_megabits_per_second: egress.max_megabits_per_second,
            approval_timeout_seconds: self.approvals.timeout_seconds,
            root_denied: !self.sandbox.root,
            commands: self.sandbox.commands.clone(),
            record_keystrokes: self.audit.record_keystrokes,
            organisation_rules: self.organisation.rules.clone(),
            organisation_ceiling,
            ceiling,
        }
    }
}
