use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;

fn admit(file: &str, request: Value) -> Result<(), RequestError> {
    TeamPolicy::parse(file)
        .unwrap()
        .admit(&serde_json::from_value(request).unwrap(), &[])
}

fn header(host: &str, name: &str, value: &str) -> Value {
    json!({"rules": {host: [{"transform": {"headers": {name: value}}}]}})
}

#[test]
fn a_sandbox_adds_to_the_default_or_replaces_it() {
    let added = policy_with("", json!({"allowOut": ["a.test"]}));
    assert!(reaches(&added, "a.test") && reaches(&added, "github.com"));
    for request in [
        json!({"allowOut": ["a.test"], "denyOut": ["0.0.0.0/0"]}),
        json!({"allowOut": ["a.test"], "allow_internet_access": false}),
    ] {
        let only = policy_with("", request);
        assert!(reaches(&only, "a.test") && !reaches(&only, "github.com"));
    }
}

#[test]
fn allow_beats_deny() {
    let request = json!({"allowOut": ["192.0.2.1", "a.test"], "denyOut": ["192.0.2.0/24"]});
    let policy = policy_with("egress.default = ['*']", request);
    assert!(reaches(&policy, "192.0.2.1") && !reaches(&policy, "192.0.2.2"));
    let resolved = "192.0.2.2".parse().unwrap();
    assert!(
        policy
            .denied_range(&"a.test:443".parse().unwrap(), resolved)
            .is_none()
    );
    assert!(
        policy
            .denied_range(&"b.test:443".parse().unwrap(), resolved)
            .is_some()
    );
}

#[test]
fn hosts_proxies_and_resolvers_are_held_to_the_ceiling() {
    let file = "egress.ceiling = ['*.a.test', '192.0.2.0/24']";
    let within = json!({
        "allowOut": ["x.a.test", "*.y.a.test", "192.0.2.8/30"],
        "dnsServers": ["192.0.2.53"],
        "egressProxy": {"address": "192.0.2.1:1080"},
    });
    assert_eq!(admit(file, within), Ok(()));
    for request in [
        json!({"allowOut": ["a.test"]}),
        json!({"allowOut": ["*.test"]}),
        json!({"allowOut": ["x.a.test:22"]}),
        json!({"allowOut": ["0.0.0.0/0"]}),
        json!({"allowOut": ["@git"]}),
        json!({"dnsServers": ["198.51.100.53"]}),
        json!({"egressProxy": {"address": "x.a.test:1080"}}),
    ] {
        let refused = admit(file, request.clone());
        assert!(
            matches!(refused, Err(RequestError::AboveCeiling(..))),
            "{request}"
        );
    }
}

#[test]
fn a_malformed_request_names_its_field_and_no_value() {
    for (request, cause) in [
        (json!({"allowOut": ["a b"]}), "allowOut"),
        (json!({"denyOut": ["a.test"]}), "denyOut"),
        (json!({"dnsServers": ["dns.test"]}), "dnsServers"),
        (
            json!({"egressProxy": {"address": "proxy.test"}}),
            "needs a port",
        ),
        (
            json!({"egressProxy": {"address": "me:hunter2@proxy.test:1"}}),
            "egressProxy",
        ),
        (header("a.test", "X-Key", "hunter2\r\nX: y"), "line break"),
        (header("a.test", "Host", "hunter2"), "cannot be set"),
        (
            header("a.test", "X-HTTP-Method-Override", "POST"),
            "cannot be set",
        ),
        (
            header("a.test", "Origin", "${e2b.secrets.a}"),
            "cannot hold a secret",
        ),
        (header("a.test", "X Key", "hunter2"), "invalid name"),
        (
            header("a.test", "X-Key", "hunter2${e2b.secret.x}"),
            "reference",
        ),
    ] {
        let message = admit("", request).unwrap_err().to_string();
        assert!(
            message.contains(cause) && !message.contains("hunter2"),
            "{message}"
        );
    }
}

#[test]
fn header_rules_name_their_secrets_and_tokens() {
    let value = "Bearer ${e2b.secrets.My_Key} ${e2b.identity.tokens.Aws} ${HOME}";
    let request: NetworkRequest = serde_json::from_value(header("a.test", "X", value)).unwrap();
    assert_eq!(Vec::from_iter(request.secret_names()), ["my_key"]);
    assert_eq!(Vec::from_iter(request.identity_token_names()), ["Aws"]);
    assert!(!format!("{request:?}").contains("Bearer"));
}

#[test]
fn the_exact_header_rule_wins_and_then_the_longest_wildcard() {
    let policy = policy_with(
        "",
        json!({"rules": {"*.test": [], "*.a.test": [], "x.a.test": []}}),
    );
    for (host, expected) in [
        ("x.a.test", "x.a.test"),
        ("y.z.a.test", "*.a.test"),
        ("a.test", "*.test"),
    ] {
        let rule = policy
            .header_rule(&format!("{host}:443").parse().unwrap())
            .unwrap();
        assert_eq!(rule.host.to_string(), expected);
        assert!(!reaches(&policy, host));
    }
}

proptest! {
    #[test]
    fn nothing_above_the_ceiling_is_ever_reached(
        lists in prop::array::uniform3(prop::collection::vec(r"(\*|(\*\.)?([ab]\.)?[ab]\.test)(:22|:443|:\*)?", 0..3)),
        endpoint in r"([ab]\.){1,3}test:(22|80|443)",
    ) {
        let [ceiling, default, requested] = lists;
        let file = format!("[egress]\nceiling = {ceiling:?}\ndefault = {default:?}");
        let policy = policy_with(&file, json!({"allowOut": requested}));
        let endpoint: Endpoint = endpoint.parse().unwrap();
        let grants = |text: &String| text.parse::<HostPattern>().unwrap().grants(&endpoint);
        let expected = ceiling.iter().any(grants) && default.iter().chain(&requested).any(grants);
        prop_assert_eq!(policy.decide_connection(&endpoint).action == Action::Allow, expected);
    }
}
