//! Policy files, a sandbox's own requests, and what is decided from them.

use std::fmt::{Debug, Display};
use std::str::FromStr;
use std::sync::LazyLock;

use berth_model::policy::{
    Action, Endpoint, Host, HostPattern, NetworkRequest, OrganisationPolicy, SandboxPolicy,
    TeamPolicy, allow_host, deny_host,
};
use percent_encoding::percent_decode_str;
use url::Url;

use crate::input::{text, texts};

fn policy_of(team: &TeamPolicy) -> SandboxPolicy {
    team.for_sandbox(&NetworkRequest::default(), &[])
}

fn fixed(file: &str) -> TeamPolicy {
    TeamPolicy::parse(file).expect("a valid policy")
}

/// Hosts get a policy as text, so what is written must read back the same.
fn reads_back<T: FromStr + Display + Debug + PartialEq>(text: &str) -> Option<T> {
    let parsed: T = text.parse().ok()?;
    assert_eq!(parsed.to_string().parse().ok().as_ref(), Some(&parsed));
    Some(parsed)
}

fn assert_reaches_hosts_unchanged(policy: &SandboxPolicy) {
    let json = serde_json::to_string(policy).expect("a policy can be written");
    let received = SandboxPolicy::from_json(&json).expect("a host can read the policy");
    assert_eq!(received, *policy);
}

pub fn host_pattern(input: &[u8]) -> Option<()> {
    let text = text(input)?;
    let (host, endpoint) = (reads_back::<Host>(text), reads_back::<Endpoint>(text));
    let pattern = reads_back::<HostPattern>(text)?;
    assert!(host.is_none_or(|host| pattern.matches_host(&host)));
    assert!(endpoint.is_none_or(|endpoint| pattern.grants(&endpoint)));
    Some(())
}

/// A file, and a host to allow and to deny in it.
pub fn file(input: &[u8]) -> Option<()> {
    let [file, host] = texts(input)?;
    if let Ok(caps) = OrganisationPolicy::parse(file) {
        assert_reaches_hosts_unchanged(&policy_of(&TeamPolicy::default().capped_by(caps)));
    }
    let before = TeamPolicy::parse(file).ok()?;
    assert_reaches_hosts_unchanged(&policy_of(&before));
    let endpoint = Endpoint {
        host: host.parse().ok()?,
        port: 443,
    };
    let denied = fixed(&deny_host(file, host).expect("any host can be denied"));
    let decision = policy_of(&denied).decide_connection(&endpoint);
    assert_eq!(decision.action, Action::Deny);
    assert!(denied.egress.rules.ends_with(&before.egress.rules));

    let allowed = fixed(&allow_host(file, host).ok()?);
    assert!(allowed.egress.default.starts_with(&before.egress.default));
    for edited in [denied, allowed] {
        assert_eq!(edited.egress.ceiling, before.egress.ceiling);
        assert_eq!(edited.sandbox, before.sandbox);
    }
    Some(())
}

/// A request's path. No server that reads it as a URL may take it for a denied one.
pub fn path_rule(input: &[u8]) -> Option<()> {
    static POLICY: LazyLock<SandboxPolicy> = LazyLock::new(|| {
        policy_of(&fixed(
            r#"[egress]
            default = ["a.test"]
            rules = [
                { host = "a.test", path = "/k/o*n", action = "allow" },
                { host = "a.test", path = "/k/**", action = "deny" },
            ]"#,
        ))
    });
    let target = text(input).filter(|target| target.starts_with('/'))?;
    // Nothing else gets past the HTTP parser.
    target.parse::<http::uri::PathAndQuery>().ok()?;
    let endpoint: Endpoint = "a.test:443".parse().ok()?;
    let action = POLICY.decide_request(&endpoint, "GET", target).action;

    let origin = "https://a.test";
    let appended = Url::parse(&format!("{origin}{target}"));
    let joined = Url::parse(origin).ok()?.join(target);
    for url in [appended, joined].iter().flatten() {
        let path = percent_decode_str(url.path()).decode_utf8_lossy();
        let is_denied = match Vec::from_iter(path.split('/').filter(|name| !name.is_empty()))[..] {
            ["k", name] if name.starts_with('o') && name.ends_with('n') => false,
            ["k", ..] => true,
            _ => false,
        };
        assert!(!is_denied || action == Action::Deny, "{target} is {path}");
    }
    Some(())
}

/// E2B's `network`, and an endpoint that the sandbox then dials.
pub fn network_request(input: &[u8]) -> Option<()> {
    static TEAM: LazyLock<TeamPolicy> = LazyLock::new(|| {
        fixed("egress = { default = [], ceiling = ['*.a.test', '192.0.2.0/24'] }")
    });
    let [json, endpoint] = texts(input)?;
    let request: NetworkRequest = serde_json::from_str(json).ok()?;
    let policy = TEAM.for_sandbox(&request, &[]);
    assert_reaches_hosts_unchanged(&policy);

    let endpoint: Endpoint = endpoint.parse().ok()?;
    let is_under_ceiling = match &endpoint.host {
        Host::Name(name) => name.ends_with(".a.test") && matches!(endpoint.port, 80 | 443),
        Host::Address(address) => address.to_string().starts_with("192.0.2."),
    };
    assert!(is_under_ceiling || policy.decide_connection(&endpoint).action == Action::Deny);

    TEAM.admit(&request, &[]).ok()?;
    let rule = policy.header_rule(&endpoint)?;
    for (name, template) in &rule.headers {
        let name = http::HeaderName::try_from(name).expect("an admitted name is valid");
        assert_ne!(name, http::header::HOST);
        http::HeaderValue::try_from(&template.0).expect("an admitted value is valid");
        template.pieces().expect("an admitted value can be filled");
    }
    Some(())
}

/// A script. If it is allowed, it hides no command that comes after it.
pub fn command(input: &[u8]) -> Option<()> {
    static POLICY: LazyLock<SandboxPolicy> =
        LazyLock::new(|| policy_of(&fixed("sandbox.commands = ['ls']")));
    let allows = |script: String| {
        let arguments = ["-l".into(), "-c".into(), script];
        POLICY.allows_command("/bin/bash", &arguments).is_ok()
    };
    let script = text(input).filter(|script| allows(script.to_string()))?;
    assert!(!allows(format!("{script}\nrm x")));
    Some(())
}
