use proptest::prelude::*;

use super::*;

const GUARDED: &str = r#"
[egress]
default = ["*"]
rules = [
    { host = "api.example.test", path = "/deploy/status", action = "allow" },
    { host = "api.example.test", methods = ["post"], path = "/deploy/**", action = "ask" },
    { host = "api.example.test", methods = ["post"], path = "/bill/**", action = "ask" },
    { host = "api.example.test", path = "/repos/*/key*", action = "deny" },
    { host = "bad.example.test", action = "deny" },
]"#;

#[test]
fn the_default_reaches_its_presets_and_explains_the_rest() {
    let policy = policy("");
    for url in [
        "mirror.example.test",
        "ssh://git@github.com/a/b",
        "https://api.openai.com/v1",
    ] {
        assert!(reaches(&policy, url), "{url}");
    }
    let refused = policy
        .check("GET", "https://other.example.test:8443/")
        .unwrap();
    assert_eq!(refused.action, Action::Deny);
    assert!(
        refused
            .reason
            .contains("`berth policy allow other.example.test:8443`")
    );
    assert!(!reaches(
        &SandboxPolicy::from_json("").unwrap(),
        "github.com"
    ));
}

#[test]
fn names_wildcards_ports_and_ranges_match_what_they_say() {
    let policy = policy(
        "egress.default = ['a.test', '*.b.test', 'c.test:5432', 'd.test:8000-8001', '192.0.2.0/25']",
    );
    for url in [
        "http://a.test",
        "A.TEST.",
        "x.y.b.test",
        "tcp://c.test:5432",
        "d.test:8001",
        "192.0.2.9:25",
    ] {
        assert!(reaches(&policy, url), "{url}");
    }
    for url in [
        "a.test:22",
        "x.a.test",
        "b.test",
        "xb.test",
        "c.test",
        "d.test:8002",
        "192.0.2.200",
        "https://a.test@evil.test/",
        "https://evil.test#@a.test",
    ] {
        assert!(!reaches(&policy, url), "{url}");
    }
}

#[test]
fn the_first_matching_rule_wins() {
    let policy = policy(GUARDED);
    for (method, path, expected) in [
        ("POST", "/deploy", Action::Ask),
        ("POST", "/deploy/a/b?x=1", Action::Ask),
        ("POST", "/deploy/status", Action::Allow),
        ("GET", "/deploy/a", Action::Allow),
        ("POST", "/deployment", Action::Allow),
        ("GET", "/repos/a/keys", Action::Deny),
        ("GET", "/repos/a/b/keys", Action::Allow),
    ] {
        let url = format!("https://api.example.test{path}");
        assert_eq!(action(&policy, method, &url), expected, "{method} {path}");
    }
    let held = policy
        .check("post", "api.example.test:8443/deploy/x")
        .unwrap();
    assert_eq!(
        held.rule.as_deref(),
        Some("ask POST api.example.test/deploy/**")
    );
}

#[test]
fn a_path_rule_holds_however_the_path_is_written() {
    let policy = policy(GUARDED);
    for path in [
        "//deploy//x",
        "//host/deploy/x",
        "/./deploy/x",
        "/a/../deploy/x",
        "/%64eploy/x",
        "/deploy%2Fx",
        "/%2564eploy/x",
        "/a/%2e%2E/deploy/x",
        "/a/..;/deploy/x",
        "/deploy;v=1/x",
        "/a\\..\\deploy/x",
        "/DEPLOY/x",
        "/deploy/../other",
        "/deploy/status/../x",
        "/deploy/x/../status",
        "/a/../deploy//../x",
        "/a%2Fb/../deploy/x",
        "/deploy%00.png",
        "/deploy/STATUS",
    ] {
        let url = format!("https://api.example.test{path}");
        assert_eq!(action(&policy, "POST", &url), Action::Ask, "{path}");
    }
    assert_eq!(
        action(&policy, "POST", "api.example.test/deploy/../bill/x"),
        Action::Deny
    );
}

#[test]
fn a_restricted_host_takes_no_raw_tcp_and_a_denied_one_is_not_looked_up() {
    let policy = policy(GUARDED);
    assert!(!reaches(&policy, "ssh://api.example.test"));
    assert!(reaches(&policy, "ssh://other.example.test"));
    assert!(policy.may_look_up(&"api.example.test".parse().unwrap()));
    assert!(!policy.may_look_up(&"bad.example.test".parse().unwrap()));
}

#[test]
fn a_wildcard_restriction_closes_unlisted_addresses() {
    let policy = policy(
        "egress.default = ['*', '192.0.2.1']\negress.rules = [{ host = '*.a.test', action = 'ask' }]",
    );
    assert!(reaches(&policy, "192.0.2.1"));
    assert!(!reaches(&policy, "192.0.2.2"));
    let rule = "egress.rules = [{ host = '*.a.test', action = 'deny' }]";
    let own_list = policy_with(rule, serde_json::json!({"allowOut": ["192.0.2.0/24"]}));
    assert!(!reaches(&own_list, "192.0.2.2"));
}

#[test]
fn a_rule_grants_nothing() {
    assert!(!reaches(
        &policy("egress.rules = [{ host = 'a.test', action = 'allow' }]"),
        "a.test"
    ));
}

#[test]
fn check_reports_closed_addresses() {
    let decision = policy(GUARDED).check("GET", "http://0xa9fea9fe/").unwrap();
    assert_eq!(decision.action, Action::Deny);
    assert!(
        decision
            .reason
            .contains("169.254.169.254 is a cloud metadata address")
    );
}

proptest! {
    #[test]
    fn no_disguise_of_a_held_path_is_allowed(
        detours in prop::collection::vec(prop::sample::select(vec!["/", "/.", "/x/..", "/%2e", "/x/%2e%2e"]), 0..4),
        encoded in prop::collection::vec(any::<bool>(), 8),
    ) {
        let spell = |(c, encode): (char, &bool)| match encode {
            true => format!("%{:02x}", u32::from(c)),
            false => c.to_string(),
        };
        let rest: String = "deploy/x".chars().zip(&encoded).map(spell).collect();
        let url = format!("https://api.example.test{}/{rest}", detours.concat());
        prop_assert_eq!(action(&policy(GUARDED), "POST", &url), Action::Ask);
    }
}
