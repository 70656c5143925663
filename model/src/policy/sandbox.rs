//! The policy of one sandbox, and every decision made from it.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::num::NonZeroU32;
use std::time::Duration;

use ipnet::IpNet;
use serde::de::Error as _;
use serde::{Deserialize, Serialize};

use super::{
    Action, AddressGuard, CommandRefused, Decision, EgressProxy, Endpoint, HeaderTemplate, Host,
    HostPattern, Layer, NetworkRequest, PatternError, Rule, TeamPolicy, command, path,
};

pub(super) const FORMAT_VERSION: u32 = 1;

/// Headers to set on HTTPS requests to a host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeaderRule {
    pub host: HostPattern,
    pub headers: Vec<(String, HeaderTemplate)>,
}

/// A host refuses fields that it does not know, as it could not enforce them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SandboxPolicy {
    pub(super) version: u32,
    pub(super) requested: Vec<HostPattern>,
    pub(super) default: Vec<HostPattern>,
    pub(super) ceiling: Vec<HostPattern>,
    /// The sandbox has turned down the team's default.
    pub(super) only_requested: bool,
    pub(super) denied_ranges: Vec<IpNet>,
    pub(super) rules: Vec<Rule>,
    pub(super) organisation_ceiling: Vec<HostPattern>,
    pub(super) organisation_rules: Vec<Rule>,
    pub(super) header_rules: Vec<HeaderRule>,
    pub(super) dns_servers: Vec<Ipv4Addr>,
    pub(super) egress_proxy: Option<EgressProxy>,
    pub(super) open_all_tls: bool,
    pub(super) max_connections: u32,
    pub(super) max_megabits_per_second: Option<NonZeroU32>,
    pub(super) approval_timeout_seconds: u64,
    pub(super) root_denied: bool,
    pub(super) commands: Option<Vec<String>>,
    pub(super) record_keystrokes: bool,
}

/// Allows no egress.
impl Default for SandboxPolicy {
    fn default() -> Self {
        let mut team = TeamPolicy::default();
        team.egress.default.clear();
        team.for_sandbox(&NetworkRequest::default(), &[])
    }
}

impl SandboxPolicy {
    /// The empty text allows no egress.
    pub fn from_json(json: &str) -> Result<Self, serde_json::Error> {
        if json.is_empty() {
            return Ok(Self::default());
        }
        let policy: Self = serde_json::from_str(json)?;
        if policy.version != FORMAT_VERSION {
            let problem = format!("unknown policy format {}", policy.version);
            return Err(serde_json::Error::custom(problem));
        }
        Ok(policy)
    }

    pub fn root_denied(&self) -> bool {
        self.root_denied
    }

    pub fn records_keystrokes(&self) -> bool {
        self.record_keystrokes
    }

    pub fn allows_command(
        &self,
        program: &str,
        arguments: &[String],
    ) -> Result<(), CommandRefused> {
        match &self.commands {
            Some(allowed) => command::check(allowed, program, arguments),
            None => Ok(()),
        }
    }

    pub fn max_connections(&self) -> u32 {
        self.max_connections
    }

    pub fn max_bytes_per_second(&self) -> Option<u64> {
        let megabits = self.max_megabits_per_second?.get();
        Some(u64::from(megabits) * 1_000_000 / 8)
    }

    pub fn approval_timeout(&self) -> Duration {
        Duration::from_secs(self.approval_timeout_seconds)
    }

    pub fn dns_servers(&self) -> &[Ipv4Addr] {
        &self.dns_servers
    }

    pub fn egress_proxy(&self) -> Option<&EgressProxy> {
        self.egress_proxy.as_ref()
    }

    /// Explains what would happen to a request. `url` may be a bare `host` or `host:port`.
    /// What a name resolves to, and which private ranges are open, only the host knows.
    pub fn check(&self, method: &str, url: &str) -> Result<Decision, PatternError> {
        let url = url.trim();
        let (scheme, rest) = url.split_once("://").unwrap_or(("https", url));
        let (authority, target) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let authority = authority.rsplit('@').next().unwrap_or(authority);
        let (endpoint, is_http) = match scheme.to_ascii_lowercase().as_str() {
            "http" | "ws" => (Endpoint::with_default_port(authority, 80)?, true),
            "https" | "wss" => (Endpoint::with_default_port(authority, 443)?, true),
            "ssh" => (Endpoint::with_default_port(authority, 22)?, false),
            _ => (authority.parse()?, false),
        };
        if let Host::Address(address) = endpoint.host
            && let Err(closed) = AddressGuard::default().check(address)
        {
            let reason = format!(
                "{address} is {closed}, which is closed unless the operator lists it in \
                 `private_ranges_allowed`"
            );
            return Ok(Decision::new(Action::Deny, reason));
        }
        Ok(match is_http {
            true => self.decide_request(&endpoint, method, target),
            false => self.decide_unopened(&endpoint),
        })
    }

    /// Whether a name may be looked up: only if some port of it can be reached.
    pub fn may_look_up(&self, host: &Host) -> bool {
        let matches = |hosts: &HostPattern| hosts.matches_host(host);
        let passes = |layer| {
            let first = self.rules_of(layer).iter().find(|rule| matches(&rule.host));
            let forbidden = first.is_some_and(|rule| {
                rule.action == Action::Deny && rule.covers_every_request() && !rule.host.has_port()
            });
            !forbidden && self.ceiling_of(layer).iter().any(matches)
        };
        self.granted().any(matches) && Layer::ALL.into_iter().all(passes)
    }

    /// The names that are granted one by one on `port`.
    pub fn names_granted_on(&self, port: u16) -> impl Iterator<Item = Host> {
        let endpoints = self.granted().filter_map(move |hosts| {
            let host = Host::Name(hosts.exact_name()?.to_owned());
            Some(Endpoint { host, port }).filter(|endpoint| hosts.grants(endpoint))
        });
        endpoints
            .map(|endpoint| endpoint.host)
            .filter(|host| self.may_look_up(host))
    }

    /// Whether anything at all may be sent to `endpoint`: allow or deny.
    pub fn decide_connection(&self, endpoint: &Endpoint) -> Decision {
        let deny = |reason| Decision::new(Action::Deny, reason);
        let mut layers = Layer::ALL.into_iter();
        if let Some(denial) = layers.find_map(|layer| self.closed_by(layer, endpoint)) {
            return denial;
        }
        let Some(entry) = self.granted().find(|hosts| hosts.grants(endpoint)) else {
            return deny(self.explain_unlisted(endpoint));
        };
        if let Host::Address(address) = endpoint.host {
            if let Some(range) = self.denied_range(endpoint, address) {
                return deny(format!(
                    "{address} is in {range}, which the sandbox's denyOut closes"
                ));
            }
            if let Some(reason) = self.way_round_a_wildcard(endpoint, address) {
                return deny(reason);
            }
        }
        let list = match self.requested.contains(entry) {
            true => "the sandbox's own list",
            false => "the team's default",
        };
        Decision::new(
            Action::Allow,
            format!("{endpoint} matches {entry} in {list}"),
        )
    }

    fn closed_by(&self, layer: Layer, endpoint: &Endpoint) -> Option<Decision> {
        if let Some((index, rule)) = self.rules_for(layer, endpoint).next()
            && rule.action == Action::Deny
            && rule.covers_every_request()
        {
            return Some(Decision::by_rule(layer, index, rule));
        }
        if self.is_under(layer, endpoint) {
            return None;
        }
        let (keeper, command) = (layer.keeper(), layer.apply_command());
        let reason = format!(
            "{endpoint} is above the {layer}'s egress ceiling; {keeper} can add it to `ceiling` \
             with {command}"
        );
        Some(Decision::new(Action::Deny, reason))
    }

    /// The addresses behind a wildcard cannot be listed, so any address might be one. Only whoever
    /// made the rule can vouch for one.
    fn way_round_a_wildcard(&self, endpoint: &Endpoint, address: IpAddr) -> Option<String> {
        let listed = |hosts: &HostPattern| !hosts.is_any_host() && hosts.grants(endpoint);
        Layer::ALL.into_iter().find_map(|layer| {
            let restricts = |rule: &&Rule| rule.action != Action::Allow;
            let mut rules = self.rules_of(layer).iter().filter(restricts);
            let rule = rules.find(|rule| rule.host.is_wildcard_name())?;
            let remedy = match layer {
                _ if self.ceiling_of(layer).iter().any(listed) => return None,
                Layer::Team if self.default.iter().any(listed) => return None,
                Layer::Team => format!("run `berth policy allow {address}`"),
                Layer::Organisation => format!("have {address} put in the organisation's ceiling"),
            };
            Some(format!(
                "a bare address could be a way round the rule `{rule}`; use the host's name, or \
                 {remedy}"
            ))
        })
    }

    /// Decides on bytes that the gateway cannot read as HTTP.
    pub fn decide_unopened(&self, endpoint: &Endpoint) -> Decision {
        let connection = self.decide_connection(endpoint);
        match self.restriction_on(endpoint) {
            Some(rule) if connection.action == Action::Allow => Decision {
                action: Action::Deny,
                rule: Some(rule.to_string()),
                reason: format!(
                    "{endpoint} has the rule `{rule}`, so it can be reached only by HTTP or HTTPS \
                     that names it"
                ),
            },
            _ => connection,
        }
    }

    /// `target` is the path as it was sent, with or without its query.
    pub fn decide_request(&self, endpoint: &Endpoint, method: &str, target: &str) -> Decision {
        let connection = self.decide_connection(endpoint);
        if connection.action == Action::Deny || !self.has_rule_for(endpoint) {
            return connection;
        }
        let readings = path::readings(target);
        let decide = |layer| self.decide_by_rules(layer, endpoint, method, &readings);
        let decisions = Layer::ALL.into_iter().filter_map(decide);
        decisions.reduce(Decision::and).unwrap_or(connection)
    }

    fn decide_by_rules(
        &self,
        layer: Layer,
        endpoint: &Endpoint,
        method: &str,
        readings: &BTreeSet<String>,
    ) -> Option<Decision> {
        let first_match = |reading: &String| {
            let mut rules = self.rules_for(layer, endpoint);
            rules.find(|(_, rule)| rule.matches_request(method, reading))
        };
        let matched: Vec<_> = readings.iter().filter_map(first_match).collect();
        let (index, rule) = matched.iter().max_by_key(|(_, rule)| rule.action)?;
        // An approval for the sandbox's life covers one rule, and must not carry a request past
        // a second one.
        let asks_too =
            |(other, rule): &(usize, &Rule)| rule.action == Action::Ask && other != index;
        if rule.action == Action::Ask && matched.iter().any(asks_too) {
            let reason = "the path can be read in ways that fall under different rules; send it \
                          without dot segments or encoded slashes";
            return Some(Decision::new(Action::Deny, reason.to_owned()));
        }
        Some(Decision::by_rule(layer, *index, rule))
    }

    /// The range of the sandbox's `denyOut` that closes `address`, which `endpoint` resolved to.
    /// What the sandbox asked for by name or by address stays open.
    pub fn denied_range(&self, endpoint: &Endpoint, address: IpAddr) -> Option<IpNet> {
        let range = self.denied_ranges.iter().find(|r| r.contains(&address))?;
        let by_address = Endpoint {
            host: Host::Address(address),
            port: endpoint.port,
        };
        let asked = |hosts: &HostPattern| hosts.grants(endpoint) || hosts.grants(&by_address);
        (!self.requested.iter().any(asked)).then_some(*range)
    }

    pub fn is_under_ceiling(&self, endpoint: &Endpoint) -> bool {
        (Layer::ALL.into_iter()).all(|layer| self.is_under(layer, endpoint))
    }

    /// The first `deny` or `ask` rule that concerns `endpoint`.
    pub fn restriction_on(&self, endpoint: &Endpoint) -> Option<&Rule> {
        self.restrictions()
            .find(|rule| rule.host.concerns(endpoint))
    }

    /// Every `deny` and `ask` rule.
    pub fn restrictions(&self) -> impl Iterator<Item = &Rule> {
        let rules = self.organisation_rules.iter().chain(&self.rules);
        rules.filter(|rule| rule.action != Action::Allow)
    }

    /// Whether policy has TLS to `endpoint` opened. Credentials open it too.
    pub fn opens_tls(&self, endpoint: &Endpoint) -> bool {
        self.open_all_tls || self.has_rule_for(endpoint)
    }

    /// Whether every host may be reached unread, so that disguising one as another gains nothing.
    pub fn is_unrestricted(&self) -> bool {
        !self.open_all_tls
            && self.restrictions().next().is_none()
            && self.granted().any(HostPattern::is_any_host)
            && self.ceiling.iter().any(HostPattern::is_any_host)
            && (self.organisation_ceiling.iter()).any(HostPattern::is_any_host)
    }

    /// An exact host wins, then the longest wildcard. Rules do not merge.
    pub fn header_rule(&self, endpoint: &Endpoint) -> Option<&HeaderRule> {
        let rules = self.header_rules.iter();
        let matching = rules.filter(|rule| rule.host.concerns(endpoint));
        matching.max_by_key(|rule| rule.host.specificity())
    }

    fn granted(&self) -> impl Iterator<Item = &HostPattern> {
        let default = self.default.iter().filter(|_| !self.only_requested);
        self.requested.iter().chain(default)
    }

    fn ceiling_of(&self, layer: Layer) -> &[HostPattern] {
        match layer {
            Layer::Organisation => &self.organisation_ceiling,
            Layer::Team => &self.ceiling,
        }
    }

    fn is_under(&self, layer: Layer, endpoint: &Endpoint) -> bool {
        (self.ceiling_of(layer).iter()).any(|limit| limit.grants(endpoint))
    }

    fn rules_of(&self, layer: Layer) -> &[Rule] {
        match layer {
            Layer::Organisation => &self.organisation_rules,
            Layer::Team => &self.rules,
        }
    }

    fn has_rule_for(&self, endpoint: &Endpoint) -> bool {
        (Layer::ALL.into_iter()).any(|layer| self.rules_for(layer, endpoint).next().is_some())
    }

    fn rules_for(&self, layer: Layer, endpoint: &Endpoint) -> impl Iterator<Item = (usize, &Rule)> {
        let rules = self.rules_of(layer).iter().enumerate();
        rules.filter(|(_, rule)| rule.host.concerns(endpoint))
    }

    fn explain_unlisted(&self, endpoint: &Endpoint) -> String {
        let entry = match endpoint.port {
            80 | 443 => endpoint.host.to_string(),
            _ => endpoint.to_string(),
        };
        if self.only_requested {
            format!(
                "{endpoint} is not allowed: this sandbox's network policy denies all but its own \
                 list; add {entry} to its allowOut"
            )
        } else {
            format!(
                "{endpoint} is not allowed by the team's egress policy; run \
                 `berth policy allow {entry}`, or add it to the sandbox's allowOut"
            )
        }
    }
}
